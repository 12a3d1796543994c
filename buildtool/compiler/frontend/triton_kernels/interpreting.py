"""Runs a model's Triton kernel on the CPU, as it was written."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import JITFunction, interpreter

_TORCH_NAMES = {"rint": "round", "nearbyint": "round"}


def interpret(kernel: JITFunction, grid: tuple[int, ...], arguments: Sequence[Any]) -> None:
    with quick_interpreter(), contextlib.ExitStack() as patches:
        patches.enter_context(patch.object(JITFunction, "__call__", _call))
        for name in vars(libdevice):  # the interpreter has none of these
            if name[0] != "_" and callable(function := getattr(torch, _TORCH_NAMES.get(name, name), None)):
                patches.enter_context(patch.object(libdevice, name, functools.partial(_with_torch, function)))
        _interpreted(kernel.fn)[grid](*arguments)


@contextlib.contextmanager
def quick_interpreter() -> Iterator[None]:
    """Left alone, it patches the language again for every function call, and works out overflows that it ignores."""
    patch_tensor, builder = interpreter._patch_lang_tensor, interpreter.interpreter_builder

    def patch_with_index(tensor: Any, scope: Any) -> None:
        """Triton 3.6 takes int() of an array with one element, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with (
        np.errstate(all="ignore"),
        patch.object(interpreter, "_patch_lang_tensor", patch_with_index),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        patch.object(interpreter.InterpretedFunction, "__call__", lambda self, *a, **k: self.rewrite()(*a, **k)),
    ):
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            yield
        finally:
            scope.restore()


_interpreted = functools.cache(interpreter.InterpretedFunction)


def _call(function: JITFunction, *arguments: Any, **keywords: Any) -> Any:
    return _interpreted(function.fn)(*arguments, **keywords)


def _with_torch(function: Any, first: Any, *others: Any) -> Any:
    operands = tl.broadcast(first, *others) if others else [first]
    first, result = operands[0], function(*(torch.from_numpy(x.handle.data.copy()) for x in operands)).numpy()
    dtype = tl.int1 if result.dtype == bool else first.dtype
    return tl.tensor(
        interpreter.TensorHandle(result, dtype), first.type.with_element_ty(dtype) if first.shape else dtype
    )
