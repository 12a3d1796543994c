"""The table from PyTorch's operators to their translations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from buildtool.compiler.frontend.torch_internals import current_dispatch_mode, schema_of

Translation = Callable[..., Any]
F = TypeVar("F", bound=Translation)

_TRANSLATIONS: dict[str, Translation] = {}
_DECOMPOSITIONS: dict[str, Translation] = {}


def translates(*names: str) -> Callable[[F], F]:
    """Registers a function of a Builder and the operator's own arguments.

    A name is an ATen overload (`max.dim`), or an operator with all its overloads (`add`); one from another namespace
    starts with it (`prims::sum`). In-place forms are included.
    """
    return _registrar(_TRANSLATIONS, names)


def decomposes(*names: str) -> Callable[[F], F]:
    """Registers a decomposition: a function of torch's own tensors that computes an operator from others."""
    return _registrar(_DECOMPOSITIONS, names)


def translation_so_far(tensor: Any) -> Any:
    """Inside a decomposition, the symbolic tensor behind a fake tensor."""
    return current_dispatch_mode().reference(tensor).read()


def in_full_precision() -> None:
    """Inside a decomposition, keeps the recipe's precision from the rest of it."""
    current_dispatch_mode().dispatcher.keep_precision()


def _registrar(table: dict[str, Translation], names: tuple[str, ...]) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names:
            assert name not in _TRANSLATIONS and name not in _DECOMPOSITIONS, f"{name} is defined twice"
            table[name] = function
        return function

    return register


def translation_of(op: Any) -> Translation | None:
    name = op.__name__.partition(".")[0]
    if schema_of(op).is_mutable:
        name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    return _look_up(_TRANSLATIONS, op, name)


def decomposition_of(op: Any) -> Translation | None:
    return _look_up(_DECOMPOSITIONS, op, op.__name__.partition(".")[0])


def _look_up(table: dict[str, Translation], op: Any, name: str) -> Translation | None:
    if any(argument.is_out for argument in schema_of(op).arguments):
        return None
    name = name if op.namespace == "aten" else f"{op.namespace}::{name}"
    return table.get(f"{name}.{op.__name__.partition('.')[2]}") or table.get(name)
