"""The parts of an exported graph that are not operators: wrappers, and arithmetic on sizes."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from buildtool.compiler.frontend.torch_internals import OpOverload, portable_lstm


def normalise(program: ExportedProgram) -> ExportedProgram:
    """Inserts the casts of any `torch.autocast`, and resolves `vmap`. That retraces, so others are left alone."""
    if not any(_needs_retracing(node) for node in calls(program.graph_module)):
        return program
    with warnings.catch_warnings(), portable_lstm():
        warnings.simplefilter("ignore")
        return program.run_decompositions({})


def _needs_retracing(node: Node) -> bool:
    return _name(node) in ("_add_batch_dim", "flat_apply") or (
        _name(node) == "wrap_with_autocast" and bool(node.args[2])
    )


def calls(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")


def wrapped_call(node: Node) -> tuple[Node, tuple[Any, ...]] | None:
    """The subgraph and operands of a wrapper that changes no value, such as `torch.no_grad()`."""
    if _name(node) == "wrap_with_set_grad_enabled":
        return node.args[1], node.args[2:]
    if _name(node) == "wrap_with_autocast" and not node.args[2]:
        return node.args[4], node.args[5:]
    return None


def is_symbolic_scalar(node: Node) -> bool:
    """Whether the node is arithmetic on sizes, which its sympy expression fully describes."""
    if isinstance(node.target, OpOverload):
        return _name(node).startswith(("sym_size", "sym_numel", "sym_stride", "sym_storage_offset"))
    scalars = torch.SymInt | torch.SymFloat | torch.SymBool | int | float
    return node.target is not operator.getitem and isinstance(node.meta.get("val"), scalars)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")
