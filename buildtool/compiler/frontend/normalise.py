"""Brings an exported program down to operators that have a translation.

PyTorch's decompositions retrace the whole model, which takes longer than exporting it. Most models need none, so they
run only where an operator has no translation or a tensor is changed in place behind another's back.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from buildtool.compiler.frontend.operators import translation_of

# These may return their argument although their schemas do not say so.
_HIDDEN_ALIASES = frozenset({"alpha_dropout", "dropout", "feature_alpha_dropout", "feature_dropout", "type_as"})
_MOST_ROUNDS = 4


def normalise(program: ExportedProgram) -> ExportedProgram:
    if all(_is_ready(node) for node in _calls(program.graph_module)):
        return program
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        table = _decompositions()
        program = program.run_decompositions(table)
        # Functionalisation and decomposition can each bring in operators that the other has yet to see.
        for _ in range(_MOST_ROUNDS):
            if not any(node.target in table for node in _calls(program.graph_module)):
                break
            program = program.run_decompositions(table)
    return program


def wrapped_call(node: Node) -> tuple[Node, tuple[Any, ...]] | None:
    """The subgraph and operands of a wrapper that changes no value, such as `torch.no_grad()`."""
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return node.args[1], node.args[2:]
    if name == "wrap_with_autocast" and not node.args[2]:
        return node.args[4], node.args[5:]
    return None


def is_symbolic_scalar(node: Node) -> bool:
    """Whether the node is arithmetic on sizes, whose traced expression says all there is to know."""
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target.__name__.startswith(("sym_size", "sym_numel")))
    scalars = torch.SymInt | torch.SymFloat | torch.SymBool | int | float
    return node.target is not operator.getitem and isinstance(node.meta.get("val"), scalars)


def _decompositions() -> dict[Any, Any]:
    table = dict(torch._decomp.decomposition_table) | torch.export.default_decompositions().materialize()
    return {
        op: function
        for op, function in table.items()
        if isinstance(op, torch._ops.OpOverload)
        and not op._schema.is_mutable
        and op.namespace != "prims"
        and (translation_of(op) is None or _is_composite_alias(op))
    }


def _is_composite_alias(op: Any) -> bool:
    """Functionalisation must see through a composite operator that may return a view."""
    return _may_alias(op) and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _calls(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")


def _is_ready(node: Node) -> bool:
    if node.target is operator.getitem or is_symbolic_scalar(node) or wrapped_call(node):
        return True
    if translation_of(node.target) is None:
        return False
    return not node.target._schema.is_mutable or node.target.__name__.startswith("detach_") or _changes_unseen(node)


def _changes_unseen(node: Node) -> bool:
    """Whether nothing can observe an in-place operator's effect except through its result."""
    changed = node.args[0]
    if changed.op != "call_function" or not isinstance(changed.target, torch._ops.OpOverload):
        return False
    if _may_alias(changed.target) and not changed.target._schema.is_mutable:
        return False
    return all(user is node or (user < node and not _may_alias(user.target)) for user in changed.users)


def _may_alias(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload):
        return True
    named = target.__name__.split(".")[0].rstrip("_") in _HIDDEN_ALIASES
    return named or any(result.alias_info for result in target._schema.returns)
