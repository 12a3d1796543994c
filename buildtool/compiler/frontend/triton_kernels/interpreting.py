"""Runs a model's Triton kernel on the CPU, as it was written."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import JITFunction, interpreter

_TORCH_NAMES = {"rint": "round", "nearbyint": "round"}


def interpret(kernel: JITFunction, grid: tuple[int, ...], arguments: Sequence[Any]) -> None:
    allow_loops_over_tensors()
    with contextlib.ExitStack() as patches, np.errstate(all="ignore"):
        patches.enter_context(patch.object(JITFunction, "__call__", _call))
        for name in vars(libdevice):  # the interpreter has none of these
            if name[0] != "_" and callable(function := getattr(torch, _TORCH_NAMES.get(name, name), None)):
                patches.enter_context(patch.object(libdevice, name, functools.partial(_with_torch, function)))
        _interpreted(kernel.fn)[grid](*arguments)


@functools.cache
def allow_loops_over_tensors() -> None:
    """Triton 3.6 takes int() of an array with one element, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, *scope: Any) -> None:
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


_interpreted = functools.cache(interpreter.InterpretedFunction)


def _call(function: JITFunction, *arguments: Any, **keywords: Any) -> Any:
    return _interpreted(function.fn)(*arguments, **keywords)


def _with_torch(function: Any, first: Any, *others: Any) -> Any:
    first, *others = [first] if not others else tl.broadcast(first, *others)
    result = function(*(torch.from_numpy(x.handle.data.copy()) for x in (first, *others))).numpy()
    dtype = tl.int1 if result.dtype == bool else first.dtype
    return tl.tensor(
        interpreter.TensorHandle(result, dtype), first.type.with_element_ty(dtype) if first.shape else dtype
    )
