"""What an operator's schema says about aliasing and mutation, and which decompositions it has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from buildtool.compiler.frontend.capture.triton_kernels import launching_body
from buildtool.compiler.frontend.torch_internals import (
    has_composite_kernel,
    pytree,
    registered_decomposition,
    schema_of,
)
from buildtool.compiler.frontend.translation.operators.registry import decomposition_of

# These may return their argument although their schemas do not say so.
_HIDDEN_ALIASES = frozenset(
    {"_unsafe_view", "alpha_dropout", "dropout", "feature_alpha_dropout", "feature_dropout", "type_as"}
    | {"unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
)


def name_of(op: Any) -> str:
    return str(op.__name__.partition(".")[0])


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether the operator is CompositeImplicitAutograd: eager itself runs it as calls of others."""
    return has_composite_kernel(op)


@functools.cache
def may_alias(op: Any) -> bool:
    return name_of(op) in _HIDDEN_ALIASES or any(result.alias_info for result in schema_of(op).returns)


def changes_first_argument(op: Any) -> bool:
    return bool(schema_of(op).is_mutable) and name_of(op).endswith("_")


def out_names(op: Any) -> list[str]:
    return [argument.name for argument in schema_of(op).arguments if argument.is_out]


@functools.cache
def functional_form(op: Any) -> Any:
    """The functional overload of an in-place or `out=` operator, or None."""
    name = name_of(op)
    if changes_first_argument(op):
        name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")

    def types(overload: Any, optional: bool) -> list[str]:
        arguments = schema_of(overload).arguments
        return [str(each.type) for each in arguments if not each.is_out and (optional or not each.kwarg_only)]

    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    found = [overload for overload in overloads if not schema_of(overload).is_mutable]
    return next((each for exact in (True, False) for each in found if types(each, exact) == types(op, exact)), None)


def decompositions(op: Any) -> list[Callable[..., Any]]:
    """Functions that compute the operator from others, the most faithful first."""
    found = [
        decomposition_of(op),
        op.decompose if is_composite(op) else None,
        registered_decomposition(op),
        launching_body(op),
        _copy_of_view(op),
    ]
    return [function for function in found if function]


def _copy_of_view(op: Any) -> Callable[..., Any] | None:
    if torch.Tag.view_copy not in op.tags:
        return None
    viewing = getattr(torch.ops.aten, name_of(op).removesuffix("_copy"))
    return lambda *arguments, **keywords: pytree.tree_map(torch.clone, viewing(*arguments, **keywords))
