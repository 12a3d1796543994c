"""Special functions, from their series and integrals. Most are rare in models, and work in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from buildtool.compiler.frontend.translation.builder import Builder, Operand, Tensor, element_as
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.ir.value import Value, apply, const, where

Function = Callable[..., Value]

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # the even ones, from the second
_SHIFT = 16  # how far a recurrence moves an argument before an asymptotic series takes over
_FAR = 30  # where Bessel functions change from their integrals to their asymptotic series
_ROOT_PI = math.sqrt(math.pi)
# benchmarks/fit_polynomials.py derives these.
_ERFINV_NEAR = [2.84925769e-08, 3.43753124e-07, -3.52837585e-06, -4.39702077e-06, 0.000218600476, -0.00125370691]
_ERFINV_NEAR += [-0.00417770581, 0.246640726, 1.50140942]
_ERFINV_FAR = [-0.000150352379, 7.59515549e-05, 0.0012789776, -0.003649815, 0.00577181345, -0.00762806113]
_ERFINV_FAR += [0.00943403948, 1.00167433, 2.83297703]

_abs, _cos, _erfc, _exp, _floor, _log, _sin, _sqrt = (
    partial(apply, op) for op in ("abs", "cos", "erfc", "exp", "floor", "log", "sin", "sqrt")
)


def special(*names: str, in_float64: bool = True) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        @translates(*names)
        def translation(b: Builder, *operands: Operand) -> Tensor:
            dtype = "float64" if in_float64 else b.dtype
            return b.result(lambda *i: function(b, *(element_as(x, dtype, i) for x in operands)))

        return function

    return register


def _sum(b: Builder, count: int, term: Function) -> Value:
    return b.reduce("add", [count], lambda k: term(element_as(k, "float64")))


def _polynomial(x: Value, lowest_first: Sequence[float]) -> Value:
    result: Value = const(lowest_first[-1], x.dtype)
    for coefficient in reversed(lowest_first[:-1]):
        result = result * x + coefficient
    return result


def _equal(x: Value, y: Value | float) -> Value:
    return apply("eq", x, y)


@special("digamma", in_float64=False)
def digamma(b: Builder, x: Value) -> Value:
    positive, shift = where(x < 0, 1 - x, x), _SHIFT if x.dtype == "float64" else _SHIFT // 4
    far = positive + shift
    series = _polynomial(1 / (far * far), [0, *(number / (2 * k) for k, number in enumerate(_BERNOULLI, 1))])
    result = _log(far) - 0.5 / far - series - sum((1 / (positive + k) for k in range(1, shift)), 1 / positive)
    reflected = result - math.pi / apply("tan", math.pi * (x - apply("rint", x)))
    return where(x < 0, where(_equal(x, _floor(x)), math.nan, reflected), where(_equal(x, 0), -1 / x, result))


def _zeta_of_positive(b: Builder, s: Value, q: Value) -> Value:
    """By the Euler-Maclaurin formula."""
    far = q + _SHIFT
    tail, rising = far / (s - 1) + 0.5, s / far
    for k, number in enumerate(_BERNOULLI, 1):
        tail += rising * (number / math.factorial(2 * k))
        rising = rising * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    scale = apply("pow", far, -s)
    return _sum(b, _SHIFT, lambda k: apply("pow", q + k, -s)) + where(_equal(scale, 0), 0, tail * scale)


@special("special_zeta")
def zeta(b: Builder, s: Value, q: Value) -> Value:
    fraction = q - _floor(q)
    negative_terms = apply("pow", -1, s) * (_zeta_of_positive(b, s, 1 - fraction) - _zeta_of_positive(b, s, 1 - q))
    result = _zeta_of_positive(b, s, where(q < 0, fraction, q))
    result = where(q <= 0, where(_equal(fraction, 0), math.inf, result + negative_terms), result)
    return where(_equal(s, 1), math.inf, where(s < 1, math.nan, result))


@special("polygamma")
def polygamma(b: Builder, order: Value, x: Value) -> Value:
    higher = -apply("pow", -1, order) * _exp(apply("lgamma", order + 1)) * zeta(b, order + 1, x)
    return where(_equal(order, 0), digamma(b, x), higher)


@special("special_erfcx")
def scaled_erfc(b: Builder, x: Value) -> Value:
    series = _polynomial(0.5 / (x * x), [1, -1, 3, -15, 105, -945, 10395]) / (x * _ROOT_PI)
    return where(x > 25, series, _exp(x * x) * _erfc(x))


@special("special_log_ndtr")
def log_normal_distribution(b: Builder, x: Value) -> Value:
    t = x * math.sqrt(0.5)
    return where(x < -1, _log(scaled_erfc(b, -t) / 2) - t * t, apply("log1p", _erfc(t) / -2))


def _inverse_erfc(b: Builder, tail: Value) -> Value:
    """For a tail from 0 to 1. Newton's method on its logarithm, which is concave, from an upper bound."""
    target = _log(tail)
    y = _sqrt(-target)
    for _ in range(6):
        scaled = scaled_erfc(b, y)
        y += (_log(scaled) - y * y - target) * scaled * (_ROOT_PI / 2)
    return where(_equal(tail, 0), math.inf, y)


@special("erfinv", in_float64=False)
def inverse_erf(b: Builder, x: Value) -> Value:
    if x.dtype == "float32":  # in the variable of Mike Giles's "Approximating the erfinv function"
        w = -_log((1 - x) * (1 + x))
        ratio = where(w < 5, _polynomial(w - 2.5, _ERFINV_NEAR[::-1]), _polynomial(_sqrt(w) - 3, _ERFINV_FAR[::-1]))
        return x * where(_equal(_abs(x), 1), math.inf, ratio)
    series = x * _polynomial(x * x * math.pi, [1, 1 / 12, 7 / 480]) * (_ROOT_PI / 2)
    return where(_abs(x) < 1e-3, series, apply("copysign", _inverse_erfc(b, 1 - _abs(x)), x))


@special("special_ndtri")
def normal_quantile(b: Builder, p: Value) -> Value:
    return apply("copysign", _inverse_erfc(b, 2 * apply("min", p, 1 - p)), p - 0.5) * math.sqrt(2)


def _mean_from_0_to_pi(b: Builder, function: Function) -> Value:
    """The midpoint rule, whose error falls exponentially for a periodic function."""
    return _sum(b, 40, lambda k: function((k + 0.5) * (math.pi / 40))) / 40


def _hankel(order: int) -> list[float]:
    """The coefficients of the Bessel functions' series in 1 / x."""
    return [math.prod((4 * order**2 - (2 * j - 1) ** 2) / (8 * j) for j in range(1, k + 1)) for k in range(14)]


def _scaled_bessel_i(order: int, b: Builder, x: Value) -> Value:
    size = _abs(x)
    near = _mean_from_0_to_pi(b, lambda t: _exp(size * (_cos(t) - 1)) * (size * _sin(t) * _sin(t) if order else 1))
    result = where(size > _FAR, _polynomial(-1 / size, _hankel(order)) / _sqrt(size * (2 * math.pi)), near)
    return apply("copysign", result, x) if order else result


def _bessel_i(order: int, b: Builder, x: Value) -> Value:
    return _scaled_bessel_i(order, b, x) * _exp(_abs(x))


def _bessel_j(order: int, b: Builder, x: Value) -> Value:
    size, series = _abs(x), _hankel(order)
    phase, step = size - (2 * order + 1) * math.pi / 4, -1 / (size * size)
    far = _cos(phase) * _polynomial(step, series[::2]) - _sin(phase) * _polynomial(step, series[1::2]) / size
    near = _mean_from_0_to_pi(b, lambda t: _cos(size * _cos(t)) * (size * _sin(t) * _sin(t) if order else 1))
    result = where(size > _FAR, far / _sqrt(size * (math.pi / 2)), near)
    return where(x < 0, -result, result) if order else result


def _scaled_bessel_k(order: int, b: Builder, x: Value) -> Value:
    step = apply("asinh", _sqrt(20 / x)) / 128  # 256 of them reach where the integrand is below exp(-40)

    def integrand(k: Value) -> Value:
        half = apply("sinh", (k + 0.5) * step / 2)
        return _exp(x * half * half * -2) * (half * half * (2 * order) + 1)

    return where(_equal(x, 0), math.inf, _sum(b, 256, integrand) * step)


def _bessel_k(order: int, b: Builder, x: Value) -> Value:
    return _scaled_bessel_k(order, b, x) * _exp(-x)


for _order in (0, 1):
    special(f"special_i{_order}e")(partial(_scaled_bessel_i, _order))
    special("special_i1" if _order else "i0", f"special_modified_bessel_i{_order}")(partial(_bessel_i, _order))
    special(f"special_bessel_j{_order}")(partial(_bessel_j, _order))
    special(f"special_scaled_modified_bessel_k{_order}")(partial(_scaled_bessel_k, _order))
    special(f"special_modified_bessel_k{_order}")(partial(_bessel_k, _order))
