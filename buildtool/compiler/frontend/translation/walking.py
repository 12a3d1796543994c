"""Interprets an FX graph node by node, for both the forward and the backward translation."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from buildtool.compiler.frontend.torch_internals import OpOverload
from buildtool.compiler.frontend.translation.builder import Unsupported
from buildtool.compiler.frontend.translation.dispatch import Untranslated
from buildtool.compiler.frontend.translation.origins import model_frame
from buildtool.errors import CompileError


def walk(
    module: GraphModule,
    arguments: Sequence[Any],
    call: Callable[[Node, Mapping[Node, Any]], Any],
    constant: Callable[[torch.Tensor], Any] = lambda tensor: tensor,
) -> Any:
    """The graph's results, where `call` gives an operator's value from those of the nodes before it."""
    values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        if node.op == "get_attr":
            found = operator.attrgetter(node.target)(module)
            values[node] = constant(found) if isinstance(found, torch.Tensor) else found
        elif node.op == "call_function":
            try:
                values[node] = call(node, values)
            except Unsupported as reason:
                raise refusal(node, reason) from None
    return map_arg(module.graph.output_node().args[0], values.__getitem__)


def refusal(node: Node, reason: Unsupported) -> CompileError:
    name = node.target if isinstance(node.target, OpOverload) else getattr(node.target, "__name__", node.target)
    message = f"{'this loop' if name == 'repeat' else f'the operator {name}'} is not supported" + (
        f" with {reason}" if str(reason) else ""
    )
    if "triton_kernel" in str(node.target):
        message += "; a Triton kernel is compiled in only from the model's Python, not from a .pt2 file"
    if isinstance(reason, Untranslated):
        if reason.op.namespace not in ("aten", "prims"):
            message += "; give it a decomposition with torch._decomp.register_decomposition"
            message += ", or name its C source under 'operators' in the recipe"
        else:
            is_inner = reason.op.__name__.partition(".")[0] not in str(node.target)
            message += f": it needs {reason.op}" * is_inner
            message += "; give it a decomposition with torch._decomp.register_decomposition" * (";" not in str(reason))
    frame = model_frame(node)
    return CompileError(f"{frame['file']}:{frame['line']}: {message}\n    {frame['code']}" if frame else message)
