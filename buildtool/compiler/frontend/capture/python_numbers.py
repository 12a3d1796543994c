"""Lets the model's `int()`, `float()` and `math.sqrt()` take a dynamic size. Python's own would fix its value."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch

from buildtool.compiler.frontend.blame import is_models_file, is_users_file

_SYMBOLIC = torch.SymInt, torch.SymFloat


def _or_symbolic(plain: Callable[..., Any], symbolic: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *given: symbolic(*given) if given and isinstance(given[0], _SYMBOLIC) else plain(*given)


def _like(kind: type, symbolic: Callable[[Any], Any]) -> type:
    members = {
        "__call__": staticmethod(_or_symbolic(kind, symbolic)),
        "__instancecheck__": lambda _, value: isinstance(value, kind),
        "__eq__": lambda _, other: other == kind,
        "__hash__": lambda _: hash(kind),
    }
    return type("Like", (type,), members)(kind.__name__, (kind,), {})  # type: ignore[no-any-return]


@contextlib.contextmanager
def symbolic_numbers(model: torch.nn.Module) -> Iterator[None]:
    """Only the model's own files see these names, since torch needs the real ones."""
    classes = {kind for module in model.modules() for kind in type(module).__mro__}
    spaces = [getattr(vars(kind).get("forward"), "__globals__", {}) for kind in classes]
    spaces += [vars(sys.modules[kind.__module__]) for kind in classes if kind.__module__ in sys.modules]
    spaces += [x for each in list(sys.modules.values()) if is_users_file(_file_of(x := getattr(each, "__dict__", {})))]
    names = {"int": _like(int, torch.sym_int), "float": _like(float, torch.sym_float)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(math, "sqrt", _or_symbolic(math.sqrt, torch.sym_sqrt)))
        for space in (each for each in spaces if is_models_file(_file_of(each))):
            for name in names.keys() - space.keys():
                space[name] = names[name]
                stack.callback(space.pop, name)
        yield


def _file_of(space: dict[str, Any]) -> str:
    return str(space.get("__file__") or "<none>")
