"""Finds the operators that would stay in fp32 after `model.half()`, because the model upcasts their operands itself.

In an fp32 trace, `x.float()` and `x.to(y.dtype)` are the same operator, and a cast under `if x.dtype == torch.float16`
is missing. So the model is called once with fp32 tensors whose `dtype` attribute reports 16 bits.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from buildtool.compiler.frontend.blame import is_models_file
from buildtool.compiler.frontend.torch_internals import pytree
from buildtool.compiler.frontend.translation.normalise import calls
from buildtool.compiler.frontend.translation.origins import WIDENED, model_frame
from buildtool.errors import CompileError

Site = tuple[str, int, str]  # a file, a line and an operator

_NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CASTS = ("to", "float", "type", "type_as")
# Their operands must have one dtype, so a narrow one makes them narrow, as autocast would.
_MATMULS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv", "scaled_dot_product_attention")
# A kernel computes in fp32 anyway, so these may store 16 bits if the model only casts their result down.
_SINGLE_STEPS = ("add", "sub", "mul", "div", "softmax", "layer_norm", "group_norm")


def mark_widened(module: GraphModule, call_model: Callable[[], Any]) -> None:
    casts: dict[Site, list[Node]] = defaultdict(list)
    for node in calls(module):
        if _is_fp32(node) and (_name(node) in _CASTS or torch.float32 in _leaves(node)) and (at := model_frame(node)):
            casts[at["file"], int(at["line"]), "to" if _name(node) in _CASTS else _name(node)].append(node)
    simulated = None
    for precision, dtype in _NARROW.items():
        if not simulated or simulated.was_asked:
            with contextlib.suppress(CompileError), _SimulatedHalf(dtype, casts.keys()) as simulated:
                call_model()
        assert simulated
        stated: dict[Node, bool] = {}
        for node in calls(module) if simulated.wide_lines else ():
            if _is_fp32(node) and (at := model_frame(node)) and (at["file"], int(at["line"])) in simulated.wide_lines:
                stated[node] = True
        for site, nodes in casts.items():
            found = simulated.casts.get(site, [])
            if len(found) != len(nodes):  # eager took another path than the trace
                source = (at := model_frame(nodes[0])) and at["code"]
                is_wide = any(found) if found else any(word in (source or "") for word in ("float()", "32"))
                found = [is_wide] * len(nodes)
            stated |= dict(zip(nodes, found, strict=True))
        if any(stated.values()):
            _propagate(module, [], stated, precision)


def _propagate(module: GraphModule, arguments: Sequence[Any], stated: dict[Node, bool], precision: str) -> Any:
    """Follows torch's promotion of dtypes through the graph, and returns which of its results are wide."""
    wide = dict(zip(reversed(module.graph.find_nodes(op="placeholder")), reversed(arguments), strict=False))
    for node in (node for node in module.graph.nodes if node.op == "call_function"):
        inputs = [each for each in _leaves(node) if isinstance(each, Node)]
        parts = [getattr(module, each.target, None) for each in inputs if each.op == "get_attr"]
        if graphs := [part for part in parts if isinstance(part, GraphModule)]:
            given = [wide.get(each, False) for each in inputs if each.op != "get_attr"]
            wide[node] = [_propagate(graph, given, stated, precision) for graph in graphs][-1]
        elif node.target is operator.getitem:
            whole = wide.get(node.args[0], False)
            wide[node] = whole[node.args[1]] if isinstance(whole, list | tuple) else whole
        else:
            operands = [(wide.get(each, False), each.meta["val"].dim()) for each in inputs if _is_fp32(each)]
            wide[node] = stated.get(node, _promoted(_name(node), operands))
    for node in (node for node, is_wide in wide.items() if is_wide is True):
        if _name(node) not in _SINGLE_STEPS or not all(stated.get(user) is False for user in _readers(node)):
            custom = node.meta.get("custom", {})
            node.meta["custom"] = {**custom, WIDENED: (*custom.get(WIDENED, ()), precision)}
    return pytree.tree_map(lambda result: wide.get(result, False), tuple(module.graph.output_node().args[0]))


def _promoted(name: str, operands: Sequence[tuple[bool, int]]) -> bool:
    """Whether the result is wide, given that of each fp32 operand, with its rank."""
    flags = [is_wide for is_wide, rank in operands if rank] or [is_wide for is_wide, _ in operands]
    if name.startswith(_MATMULS):
        return bool(flags) and all(flags[:3])
    if name.endswith("_") and not name.endswith("__"):
        return bool(operands) and operands[0][0]
    return any(flags)


class _SimulatedHalf(TorchFunctionMode):  # type: ignore[misc]
    """Reports a 16-bit dtype but computes in fp32, since the real 16-bit model may be slow or mix its dtypes."""

    def __init__(self, dtype: torch.dtype, traced: Collection[Site]) -> None:
        super().__init__()
        self.casts: dict[Site, list[bool]] = defaultdict(list)  # whether each gave a wide result
        self.wide_lines: set[tuple[str, int]] = set()  # those that read a widening cast which the trace lacks
        self.was_asked = False  # whether the model read a tensor's dtype
        self._dtype, self._traced = dtype, traced
        self._wide = torch.utils.weak.WeakIdKeyDictionary()  # whether each is the result of such a cast

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        while frame and not is_models_file(frame.f_code.co_filename):
            frame = frame.f_back
        if getattr(function, "__self__", None) is torch.Tensor.dtype:
            is_narrow = args[0].dtype == torch.float32 and args[0] not in self._wide and frame is caller
            self.was_asked |= is_narrow
            return self._dtype if is_narrow else args[0].dtype
        name, leaves = getattr(function, "__name__", ""), pytree.tree_leaves((args, kwargs))
        rereads_bits = name == "view" and args[0].element_size() == self._dtype.itemsize
        dtypes = [leaf for leaf in leaves if isinstance(leaf, torch.dtype) and not rereads_bits]
        args, kwargs = pytree.tree_map(self._as_fp32, (args, kwargs or {})) if dtypes else (args, kwargs or {})
        result = function(*args, **kwargs)
        floats = [leaf for leaf in leaves if _is_fp32(leaf)]
        operands = [(leaf in self._wide, leaf.dim()) for leaf in floats]
        if dtypes or name == "float" or (name == "type" and len(args) > 1):
            is_wide = self._dtype not in dtypes
        else:
            is_wide = _promoted(name, operands[-1:] if name in _CASTS else operands)
        is_untraced = False
        if _is_fp32(result) and (dtypes or name in _CASTS) and frame:
            site = frame.f_code.co_filename, frame.f_lineno, "to" if name in _CASTS else name
            self.casts[site].append(is_wide)
            is_untraced = name in _CASTS and site not in self._traced
            result = result.view_as(result) if name in _CASTS else result  # the source keeps its own width
        for tensor in filter(_is_fp32, pytree.tree_leaves(result)) if is_wide else ():
            self._wide[tensor] = is_untraced
            if frame and any(self._wide.get(leaf) for leaf in floats):
                self.wide_lines.add((frame.f_code.co_filename, frame.f_lineno))
        return result

    def _as_fp32(self, leaf: Any) -> Any:
        return torch.float32 if leaf is self._dtype else leaf


def _is_fp32(value: Any) -> bool:
    value = value.meta.get("val") if isinstance(value, Node) else value
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _leaves(node: Node) -> list[Any]:
    return pytree.tree_leaves((node.args, node.kwargs))  # type: ignore[no-any-return]


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if not _name(user).startswith(("_assert", "sym_"))]
