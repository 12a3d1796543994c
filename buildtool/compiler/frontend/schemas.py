"""What an operator's schema says about memory, and which of PyTorch's functions can stand in for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from buildtool.compiler.frontend.operators.registry import decomposition_of
from buildtool.compiler.frontend.triton_kernels import launching_body

# These may return their argument although their schemas do not say so.
_HIDDEN_ALIASES = frozenset(
    {"_unsafe_view", "alpha_dropout", "dropout", "feature_alpha_dropout", "feature_dropout", "type_as"}
    | {"unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
)


def name_of(op: Any) -> str:
    return str(op.__name__.partition(".")[0])


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether eager itself runs the operator as calls of others."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return key in op.py_kernels or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@functools.cache
def may_alias(op: Any) -> bool:
    return name_of(op) in _HIDDEN_ALIASES or any(result.alias_info for result in op._schema.returns)


def changes_first_argument(op: Any) -> bool:
    return bool(op._schema.is_mutable) and name_of(op).endswith("_")


def out_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


@functools.cache
def pure_form(op: Any) -> Any:
    """The overload that returns what an in-place or `out=` operator stores, or None."""
    name = name_of(op)
    if changes_first_argument(op):
        name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")

    def types(overload: Any, optional: bool) -> list[str]:
        arguments = overload._schema.arguments
        return [str(each.type) for each in arguments if not each.is_out and (optional or not each.kwarg_only)]

    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    pure = [overload for overload in overloads if not overload._schema.is_mutable]
    return next((each for exact in (True, False) for each in pure if types(each, exact) == types(op, exact)), None)


def _mend_lstm() -> None:
    """Torch 2.11 squeezes the wrong axis of an LSTM's final state, in export's trace and in the decomposition alike."""
    layer = torch._decomp.decompositions.one_layer_lstm

    def mended(*arguments: Any, **keywords: Any) -> Any:
        outputs, state = layer(*arguments, **keywords)
        return outputs, tuple(part.squeeze(0) if part.dim() == 3 else part for part in state)

    torch._decomp.decompositions.one_layer_lstm = mended


_mend_lstm()


def decompositions(op: Any) -> list[Callable[..., Any]]:
    """Functions that compute the operator from others, the most faithful first."""
    found = [
        decomposition_of(op),
        op.decompose if is_composite(op) else None,
        getattr(op, "impl_aten", None) if op.namespace == "prims" else torch._decomp.decomposition_table.get(op),
        launching_body(op),
    ]
    return [function for function in found if function]
