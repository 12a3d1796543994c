"""FX passes that may change a model's results. The reference cases come from the rewritten graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.loading.user_code import user_function
from buildtool.compiler.frontend.request import Rewrite
from buildtool.compiler.frontend.torch_internals import (
    OpOverload,
    detect_fake_mode,
    portable_lstm,
    python_dispatcher,
    schema_of,
)
from buildtool.compiler.frontend.translation.normalise import calls
from buildtool.compiler.frontend.translation.translate import ExportedEntry
from buildtool.errors import CompileError

aten = torch.ops.aten
Pass = Callable[[GraphModule], Any]


def relu_nan_to_num(module: GraphModule) -> None:
    """After each ReLU, NaN becomes zero and infinity the largest finite number."""
    for node in list(calls(module)):
        if node.target in (aten.relu.default, aten.relu_.default):
            cleaning = aten.nan_to_num_.default if node.target is aten.relu_.default else aten.nan_to_num.default
            with node.graph.inserting_after(node):
                cleaned = node.graph.call_function(cleaning, (node,))
            cleaned.meta.update(node.meta)
            node.replace_all_uses_with(cleaned, lambda user, cleaned=cleaned: user is not cleaned)


def remove_casts(module: GraphModule) -> None:
    """Removes round trips through other float dtypes, such as `x.half().float()`."""
    for node in list(calls(module)):
        source = node
        while _is_float_cast(source) and (source is node or not _may_change(source)):
            source = source.args[0]
            if source.meta["val"].dtype == node.meta["val"].dtype:
                if not _may_change(source):
                    node.target, node.args, node.kwargs = aten.clone.default, (source,), {}
                break


def _is_float_cast(node: Node) -> bool:
    casts = getattr(node.target, "overloadpacket", None) in (aten.to, aten._to_copy, aten.type_as)
    dtypes = {each.meta["val"].dtype for each in (node, node.args[0])} if casts else set()
    return len(dtypes) == 2 and all(dtype.is_floating_point for dtype in dtypes)


def _may_change(node: Node) -> bool:
    """Whether something writes to the tensor, or to a view of it."""
    schemas = ((user, schema_of(user.target)) for user in node.users if isinstance(user.target, OpOverload))
    return any(
        schema.is_mutable
        or (schema.returns and schema.returns[0].alias_info and not _is_float_cast(user) and _may_change(user))
        for user, schema in schemas
    )


_BUILT_IN: dict[str, Pass] = {each.__name__: each for each in (relu_nan_to_num, remove_casts)}


def rewritten(entry: ExportedEntry, rewrites: Sequence[Rewrite]) -> ExportedEntry:
    module = entry.program.graph_module
    for rewrite in rewrites:
        before = _signature(module)
        with blamed_on_model(f"the pass {rewrite.function} fails"):
            result = _load(rewrite)(module)
            result = getattr(result, "graph_module", result)  # torch's PassResult
            if isinstance(result, GraphModule) and result is not module:
                module.graph = result.graph
            module.graph.lint()
            if _signature(module) != before:
                raise CompileError(f"the pass {rewrite.function} must keep the graph's inputs and its count of outputs")
            for part in module.modules():
                if isinstance(part, GraphModule):
                    part.recompile()
            if rewrite.file:
                _propagate_fake_tensors(module)
    return replace(entry, is_rewritten=bool(rewrites))


def _signature(module: GraphModule) -> tuple[int, int]:
    return len(module.graph.find_nodes(op="placeholder")), len(module.graph.output_node().args[0])


def _load(rewrite: Rewrite) -> Pass:
    return _BUILT_IN[rewrite.function] if rewrite.file is None else user_function(rewrite.file, rewrite.function)


def _propagate_fake_tensors(module: GraphModule) -> None:
    """Runs fake tensor propagation, since the user's pass need not keep shapes and dtypes up to date."""
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    propagation = FakeTensorProp(module, detect_fake_mode(inputs))
    propagation.extra_traceback = False
    with torch.no_grad(), python_dispatcher(), portable_lstm():
        propagation.propagate_dont_convert_inputs(*inputs)
