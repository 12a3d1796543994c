"""Every private part of Triton that buildtool uses, and every name that differs between the supported versions."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import interpreter

# ---- compiling ----


def compile_kernel(
    function: Any, signature: dict[str, str], divisors: list[int], target: list[Any], options: dict[str, Any]
) -> Any:
    """Ahead of time, for a target of back end, architecture and warp size."""
    source_class = ASTSource
    if function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource  # slow to import

        source_class = GluonASTSource

    hints = {(at,): [["tt.divisibility", divisor]] for at, divisor in enumerate(divisors) if divisor > 1}
    source = source_class(function, signature, attrs=hints)
    # Triton hashes its own 500 MB to key its cache. We keep our own, so a key that never hits will do.
    with patch("triton.runtime.cache.triton_key", lambda: uuid.uuid4().hex, create=True):
        return triton.compile(source, target=GPUTarget(*target), options=options)


def rewrite_ptx_with(rewrite: Callable[[str, int], str]) -> None:
    """From now on, this process's PTX goes through `rewrite`, with the capability, before it is assembled."""

    def hook(backend: Any = None, stages: dict[str, Any] | None = None, *_: Any) -> tuple[str, str]:
        if stages and "ptx" in stages:
            make_ptx = stages["ptx"]
            stages["ptx"] = lambda module, metadata: rewrite(make_ptx(module, metadata), backend.target.arch)
        return "buildtool", "buildtool"  # called with no arguments, it gives a key for Triton's cache

    triton.knobs.runtime.add_stages_inspection_hook = hook


def gluon_builtins() -> tuple[Any, Any, Any]:
    """The barrier among a warp group's threads, TMA's load, and TMA's store."""
    import triton.experimental.gluon.language as gl
    from triton.experimental.gluon.language.nvidia.hopper import tma

    return (
        getattr(gl, "barrier", None) or gl.thread_barrier,
        getattr(tma, "async_load", None) or tma.async_copy_global_to_shared,
        getattr(tma, "async_store", None) or tma.async_copy_shared_to_global,
    )


# ---- interpreting ----

interpreted = functools.cache(interpreter.InterpretedFunction)


def array_of(tensor: Any) -> np.ndarray:
    return tensor.handle.data  # type: ignore[no-any-return]


def tensor_like(other: Any, array: np.ndarray, dtype: Any) -> Any:
    kind = other.type.with_element_ty(dtype) if other.shape else dtype
    return tl.tensor(interpreter.TensorHandle(array, dtype), kind)


@contextlib.contextmanager
def quick_interpreter() -> Iterator[None]:
    """By default it patches the language again for every function call, and checks for overflows that it ignores."""
    patch_tensor, builder = interpreter._patch_lang_tensor, interpreter.interpreter_builder
    binary_op = builder.binary_op

    def patch_with_index(tensor: Any, scope: Any) -> None:
        """Triton 3.6 takes int() of an array with one element, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def typed_binary_op(left: Any, right: Any, function: Any) -> Any:
        """A comparison's result is labelled with its operands' dtype, so broadcasting a scalar mask makes integers."""
        result = binary_op(left, right, function)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    with (
        np.errstate(all="ignore"),
        patch.object(interpreter, "_patch_lang_tensor", patch_with_index),
        patch.object(builder, "binary_op", typed_binary_op),
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        patch.object(interpreter.InterpretedFunction, "__call__", lambda self, *a, **k: self.rewrite()(*a, **k)),
    ):
        scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            yield
        finally:
            scope.restore()
