"""The table from PyTorch's operators to their translations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Translation = Callable[..., Any]
F = TypeVar("F", bound=Translation)

_TRANSLATIONS: dict[str, Translation] = {}


def translates(*names: str) -> Callable[[F], F]:
    """Registers a function of a Builder and the operator's own arguments.

    A name is an ATen overload (`max.dim`), or an operator with all its overloads (`add`); one from another namespace
    starts with it (`prims::sum`). In-place forms come for free.
    """

    def register(translation: F) -> F:
        for name in names:
            assert name not in _TRANSLATIONS, f"{name} has two translations"
            _TRANSLATIONS[name] = translation
        return translation

    return register


def translation_of(target: Any) -> Translation | None:
    if not isinstance(target, torch._ops.OpOverload) or any(argument.is_out for argument in target._schema.arguments):
        return None
    name, _, overload = target.__name__.partition(".")
    if target._schema.is_mutable:
        if torch.Tag.inplace_view in target.tags and name != "detach_":
            return None
        name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    if target.namespace != "aten":
        name = f"{target.namespace}::{name}"
    return _TRANSLATIONS.get(f"{name}.{overload}") or _TRANSLATIONS.get(name)
