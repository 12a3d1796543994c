"""Pointwise (elementwise) operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Operand, Tensor, element_as
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.value import Const, Value, apply, cast, const, where

Function = Callable[..., Value]


def pointwise(b: Builder, function: Function, *operands: Operand | None, dtype: str | None = None) -> Tensor:
    """Applies `function` to the operands' elements, converted to `dtype` or else to the result's."""
    return b.result(lambda *i: function(*(None if x is None else element_as(x, dtype or b.dtype, i) for x in operands)))


def elementwise(*names: str, dtype: str | None = None) -> Callable[[Function], Function]:
    """Registers a function of elements. Arguments that are strings, and keywords, reach it as they are."""

    def register(function: Function) -> Function:
        @translates(*names)
        def translation(b: Builder, *operands: Any, **keywords: Any) -> Tensor:
            return pointwise(b, partial(function, **keywords), *operands, dtype=dtype)

        return function

    return register


def is_nan(x: Value) -> Value:
    return apply("ne", x, x) if dtypes.is_float(x.dtype) else const(False, "bool")


for _name in [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "copysign",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "hypot",
    "lgamma",
    "log",
    "log10",
    "log1p",
    "log2",
    "neg",
    "nextafter",
    "rsqrt",
    "sigmoid",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]:
    elementwise(_name)(partial(apply, _name))
for _op, _names in {
    "mul": ("mul",),
    "max": ("maximum", "max.other", "clamp_min"),
    "min": ("minimum", "min.other", "clamp_max"),
    "and": ("bitwise_and", "__and__"),
    "or": ("bitwise_or", "__or__"),
    "xor": ("bitwise_xor", "__xor__"),
    "not": ("bitwise_not",),
    "shift_left": ("bitwise_left_shift", "__lshift__"),
    "shift_right": ("bitwise_right_shift", "__rshift__"),
}.items():
    elementwise(*_names)(partial(apply, _op))
for _op in ("and", "or", "xor", "not"):
    elementwise(f"logical_{_op}", dtype="bool")(partial(apply, _op))


def _to_whole(op: str, x: Value) -> Value:
    return apply(op, x) if dtypes.is_float(x.dtype) else x


for _name, _op in {"ceil": "ceil", "floor": "floor", "trunc": "trunc", "round.default": "rint"}.items():
    elementwise(_name)(partial(_to_whole, _op))


def _compare(op: str, mirrored: bool, b: Builder, left: Operand, right: Operand) -> Tensor:
    dtype = b.call.common_dtype()

    def compare(*pair: Value) -> Value:
        # PyTorch rounds a scalar to a 16-bit tensor's dtype before it compares them.
        sides = [cast(side, dtype) if isinstance(side, Const) else side for side in pair]
        return apply(op, *(sides[::-1] if mirrored else sides))

    return pointwise(b, compare, left, right, dtype=dtype)


for _name, _op in {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}.items():
    translates(_name)(partial(_compare, _op, _name != _op))


@translates("add")
def add(b: Builder, left: Operand, right: Operand, alpha: Operand = 1) -> Tensor:
    return pointwise(b, lambda x, y, scale: x + y * scale, left, right, alpha)


@translates("sub")
def subtract(b: Builder, left: Operand, right: Operand, alpha: Operand = 1) -> Tensor:
    return pointwise(b, lambda x, y, scale: x - y * scale, left, right, alpha)


@translates("rsub")
def subtract_from(b: Builder, right: Operand, left: Operand, alpha: Operand = 1) -> Tensor:
    return subtract(b, left, right, alpha)


def _rest(x: Value, y: Value) -> Value:
    return apply("fmod" if dtypes.is_float(x.dtype) else "rest", x, y)


def _overshoots(x: Value, y: Value) -> Value:
    """Whether truncating division has rounded up."""
    rest = _rest(x, y)
    return apply("ne", rest, 0) & apply("xor", rest < 0, y < 0)


def floored_quotient(x: Value, y: Value) -> Value:
    if not dtypes.is_float(x.dtype):
        return apply("quotient", x, y) - cast(_overshoots(x, y), x.dtype)
    # Flooring x / y would be wrong where the quotient rounds up to a whole number.
    near = (x - _rest(x, y)) / y - cast(_overshoots(x, y), x.dtype)
    whole = apply("floor", near)
    whole = where(near - whole > 0.5, whole + 1, whole)
    return where(apply("eq", y, 0), x / y, where(apply("eq", near, 0), apply("copysign", 0, x / y), whole))


def _divide(b: Builder, function: Function, left: Operand, right: Operand) -> Tensor:
    if not dtypes.is_float(b.dtype):
        b.check(b.shape, lambda *i: apply("ne", element_as(right, b.dtype, i), 0), "integer division by zero")
    return pointwise(b, function, left, right)


@translates("div", "true_divide")
def divide(b: Builder, left: Operand, right: Operand, rounding_mode: str | None = None) -> Tensor:
    def truncated(x: Value, y: Value) -> Value:
        return apply("trunc", cast(x / y, b.dtype)) if dtypes.is_float(x.dtype) else apply("quotient", x, y)

    functions: dict[str | None, Function] = {None: partial(apply, "div"), "trunc": truncated, "floor": floored_quotient}
    return _divide(b, functions[rounding_mode], left, right)


@translates("floor_divide")
def floor_divide(b: Builder, left: Operand, right: Operand) -> Tensor:
    return _divide(b, floored_quotient, left, right)


@translates("fmod")
def fmod(b: Builder, left: Operand, right: Operand) -> Tensor:
    return _divide(b, _rest, left, right)


@translates("remainder")
def remainder(b: Builder, left: Operand, right: Operand) -> Tensor:
    return _divide(b, lambda x, y: where(_overshoots(x, y), _rest(x, y) + y, _rest(x, y)), left, right)


@elementwise("pow")
def power(x: Value, y: Value) -> Value:
    exponent = y.value if isinstance(y, Const) else None
    if exponent in (0, 1, 2, 3):
        return (const(1, x.dtype), x, x * x, x * x * x)[int(exponent)]
    if not dtypes.is_float(x.dtype):
        return _integer_power(x, y)
    shortcuts = {0.5: apply("sqrt", x), -0.5: apply("rsqrt", x), -1: 1 / x, -2: 1 / (x * x)}
    return shortcuts[exponent] if exponent in shortcuts else apply("pow", x, y)


def _integer_power(x: Value, y: Value) -> Value:
    result: Value = const(1, x.dtype)
    square = x
    bits = int(y.value).bit_length() if isinstance(y, Const) else 8 * dtypes.BYTES[x.dtype]
    for bit in range(bits):
        result = where(cast(apply("shift_right", y, bit) & 1, "bool"), result * square, result)
        square = square * square
    odd = cast(y & 1, "bool")
    return where(y < 0, where(apply("eq", apply("abs", x), 1), where(odd, x, 1), 0), result)


@elementwise("square")
def square(x: Value) -> Value:
    return x * x


@elementwise("reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@elementwise("sign", "sgn")
def sign(x: Value) -> Value:
    return x if x.dtype == "bool" else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@elementwise("clamp", "clip")
def clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def _ignoring_nan(op: str, x: Value, y: Value) -> Value:
    return where(is_nan(x), y, where(is_nan(y), x, apply(op, x, y)))


elementwise("fmax")(partial(_ignoring_nan, "max"))
elementwise("fmin")(partial(_ignoring_nan, "min"))


@elementwise("round.decimals")
def round_to_decimals(x: Value, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals)
    return apply("rint", x / scale) * scale if decimals < 0 else apply("rint", x * scale) / scale


@elementwise("angle")
def angle(x: Value) -> Value:
    return where(is_nan(x), x, cast(x < 0, x.dtype) * math.pi)


@elementwise("relu")
def relu(x: Value) -> Value:
    return apply("max", x, 0)


@elementwise("relu6")
def relu6(x: Value) -> Value:
    return apply("min", relu(x), 6)


@elementwise("hardtanh")
def hardtanh(x: Value, low: Value | int = -1, high: Value | int = 1) -> Value:
    return apply("min", apply("max", x, low), high)


@elementwise("hardsigmoid")
def hardsigmoid(x: Value) -> Value:
    return relu6(x + 3) * (1 / 6)


@elementwise("hardswish")
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


@elementwise("leaky_relu")
def leaky_relu(x: Value, slope: Value | float = 0.01) -> Value:
    return where(x > 0, x, x * slope)


@elementwise("silu")
def silu(x: Value) -> Value:
    return x * apply("sigmoid", x)


@elementwise("gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return apply("gelu", x)
    scale = 2 * math.sqrt(2 / math.pi)
    return x * apply("sigmoid", x * (x * x * (scale * 0.044715) + scale))


@translates("isnan")
def isnan(b: Builder, x: Tensor) -> Tensor:
    return pointwise(b, is_nan, x, dtype=x.dtype)


@translates("isinf")
def isinf(b: Builder, x: Tensor) -> Tensor:
    return pointwise(b, lambda value: apply("eq", apply("abs", value), math.inf), x, dtype=_as_float(x.dtype))


@translates("signbit")
def signbit(b: Builder, x: Tensor) -> Tensor:
    return pointwise(b, lambda value: apply("copysign", 1, value) < 0, x, dtype=_as_float(x.dtype))


def _as_float(dtype: str) -> str:
    return dtype if dtypes.is_float(dtype) else "float32"


@translates("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def select(b: Builder, condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    return b.result(
        lambda *i: where(
            element_as(condition, "bool", i), element_as(chosen, b.dtype, i), element_as(otherwise, b.dtype, i)
        )
    )


@translates("masked_fill")
def masked_fill(b: Builder, x: Tensor, mask: Tensor, fill: Operand) -> Tensor:
    return select(b, mask, fill, x)


CONVERSIONS = "to", "_to_copy", "type_as"


@translates(*CONVERSIONS, "prims::convert_element_type")
def convert(b: Builder, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x if x.dtype == b.dtype else b.result(x)


@translates("copy", "fill")
def overwrite(b: Builder, _: Tensor, source: Operand, non_blocking: bool = False) -> Tensor:
    return pointwise(b, lambda value: value, source)
