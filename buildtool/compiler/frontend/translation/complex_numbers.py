"""A complex tensor is a real one with a last dimension of 2. It only selects, so each part has its own buffer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, Type, view
from buildtool.compiler.ir.index import ONE, ZERO, Index
from buildtool.compiler.ir.value import Load, Value, non_negative, where

# Their translations know of the last dimension.
NATIVE = frozenset({"complex", "view_as_complex", "view_as_real", "_fft_c2c", "_fft_c2r", "_fft_r2c"})
# Their translations serve for each part. They may be views, which a decomposition's results cannot be.
REARRANGING = frozenset(
    {"alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg"}
    | {"view", "_unsafe_view", "reshape", "reshape_as", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
    | {"expand", "expand_as", "broadcast_to", "permute", "transpose", "t", "slice", "narrow", "select", "unbind"}
    | {"split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk", "unfold", "diagonal"}
    | {"_assert_tensor_metadata"}
)


def parts(pairs: Tensor) -> tuple[Tensor, Tensor]:
    return view(pairs, pairs.shape[:-1], lambda *i: pairs(*i, 0)), view(
        pairs, pairs.shape[:-1], lambda *i: pairs(*i, 1)
    )


def paired(real: Tensor, imaginary: Tensor) -> Tensor:
    def element(*index: Index) -> Value:
        first, second = real(*index[:-1]), imaginary(*index[:-1])
        if isinstance(first, Load) and (first, second) == (_with_last(first, ZERO), _with_last(first, ONE)):
            return _with_last(first, index[-1])  # still a view, which can be written to
        return where(non_negative(index[-1] - 1), second, first)

    return view(real, [*real.shape, 2], element)


def for_each_part(translation: Callable[..., Any], b: Builder, pairs: Tensor, *others: Any, **keywords: Any) -> Any:
    call = b.call
    b.call = replace(call, describe=lambda: [Type(each.shape[:-1], each.dtype) for each in call.results])
    real, imaginary = (translation(b, part, *others, **keywords) for part in parts(pairs))
    b.call = call
    return list(map(paired, real, imaginary)) if isinstance(real, list) else real and paired(real, imaginary)


def _with_last(element: Load, at: Index) -> Load:
    return element.with_field("index", (*element.index[:-1], at))
