"""The operators of models that were quantised before they came: by PT2E, or by training with fake quantisation."""

from __future__ import annotations

import math
from typing import Any

import torch

from buildtool.compiler.frontend.torch_internals import make_fake_quantisation_traceable, quantised_operator_body
from buildtool.compiler.frontend.translation.builder import Builder, Operand, Tensor, element_as
from buildtool.compiler.frontend.translation.operators.registry import decomposes, translates
from buildtool.compiler.ir.grids import OnGrid
from buildtool.compiler.ir.index import ZERO, Index
from buildtool.compiler.ir.value import Value, apply, cast, const, reinterpret, where

FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
_EXPONENT_BITS = 0x7F800000
_PT2E = "quantized_decomposed"
_DECOMPOSED = (
    *("quantize_per_tensor.default", "quantize_per_tensor.tensor", "quantize_per_channel.default"),
    *("quantize_per_channel_group.default", "quantize_per_token.default", "dequantize_per_token.default"),
    *("choose_qparams_per_token.default", "choose_qparams_per_token_asymmetric.default"),
)


def _parameter(given: Operand | None, *place: Index) -> Value:
    """A scale or a zero point, at `place` if there are several."""
    if isinstance(given, Tensor):
        return cast(given(*place) if place else given(*[ZERO] * given.rank), "float32")
    return const(0, "float32") if given is None else element_as(given, "float32")


def _on_grid(step: Value, scale: Value, zero: Value, low: int, high: int) -> Value:
    return OnGrid(cast(step, "float32"), zero, scale, low, high, False, None)


def _rounded(x: Value, scale: Value, zero: Value, low: int, high: int) -> Value:
    step = apply("rint", cast(x, "float32") * (1 / scale)) + zero
    return _on_grid(apply("min", apply("max", step, low), high), scale, zero, low, high)


def _limits(x: Tensor, low: int, high: int) -> tuple[int, int]:
    """Nothing makes stored steps keep to the limits that come with them, but a nibble's are worth the trust."""
    whole = {"int8": (-128, 127), "uint8": (0, 255)}.get(x.dtype, (-(1 << 31), 1 << 31))
    return (low, high) if high - low < 16 else whole


@translates(f"{_PT2E}::dequantize_per_tensor.default", f"{_PT2E}::dequantize_per_tensor.tensor")
def dequantise(b: Builder, x: Tensor, scale: Operand, zero: Operand, low: int, high: int, *_: Any, **__: Any) -> Tensor:
    return b.result(lambda *i: _on_grid(x(*i), _parameter(scale), _parameter(zero), *_limits(x, low, high)))


@translates(f"{_PT2E}::dequantize_per_channel")
def dequantise_channels(
    b: Builder, x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, low: int, high: int, *_: Any, **__: Any
) -> Tensor:
    limits = _limits(x, low, high)
    return b.result(lambda *i: _on_grid(x(*i), _parameter(scales, i[axis]), _parameter(zeros, i[axis]), *limits))


@translates(f"{_PT2E}::dequantize_per_channel_group")
def dequantise_groups(
    b: Builder, x: Tensor, scales: Tensor, zeros: Tensor | None, low: int, high: int, _: Any, size: int = 128, *__: Any
) -> Tensor:
    def element(row: Index, column: Index) -> Value:
        scale, zero = (_parameter(each, row, column // size) for each in (scales, zeros))
        return _on_grid(x(row, column), scale, zero, *_limits(x, low, high))

    return b.result(element)


@translates("fake_quantize_per_tensor_affine")
def fake_quantise(b: Builder, x: Tensor, scale: Operand, zero: Operand, low: int, high: int) -> Tensor:
    return b.result(lambda *i: _rounded(x(*i), _parameter(scale), _parameter(zero), low, high))


@translates("fake_quantize_per_channel_affine")
def fake_quantise_channels(
    b: Builder, x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int
) -> Tensor:
    def element(*i: Index) -> Value:
        zero = _parameter(zeros, i[axis])
        whole = apply("rint", zero) if "float" in zeros.dtype else zero
        return _rounded(x(*i), _parameter(scales, i[axis]), whole, low, high)

    return b.result(element)


def to_float8(b: Builder, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The float32 numbers that eager's conversion gives."""
    limits = torch.finfo(dtype)
    overflow, infinity = torch.tensor([2 * limits.max, math.inf]).to(dtype).tolist()  # these vary with torch's version

    def element(*index: Index) -> Value:
        number = cast(x(*index), "float32")
        size = apply("abs", number)
        step = (
            apply("max", reinterpret(reinterpret(size, "int32") & _EXPONENT_BITS, "float32"), limits.tiny) * limits.eps
        )
        rounded = apply("rint", size / step) * step
        rounded = where(apply("eq", size, math.inf), infinity, where(rounded > limits.max, overflow, rounded))
        return apply("copysign", rounded, number)

    return b.statistic(x.shape, "float32", element)


make_fake_quantisation_traceable()
for _name in _DECOMPOSED:
    decomposes(f"{_PT2E}::{_name}")(quantised_operator_body(_name))
