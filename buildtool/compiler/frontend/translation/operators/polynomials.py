"""Orthogonal polynomials, by their three-term recurrences. The degree is data, so the loop runs to the largest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from buildtool.compiler.frontend.translation.builder import Builder, Operand, Tensor, element_as, filled
from buildtool.compiler.frontend.translation.counted_loops import scan
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.ir.index import Index
from buildtool.compiler.ir.value import Value, apply, inside, where

Recurrence = Callable[[Value, Value, Value, Value], Value]  # from x, k and the polynomials of degrees k and k - 1

_HIGHEST_DEGREE = 1 << 20


def _polynomial(first: Callable[[Value], Value], following: Recurrence, b: Builder, x: Operand, n: Operand) -> Tensor:
    shape, dtype = b.shape, b.dtype
    degrees = b.statistic(shape, "float64", lambda *i: apply("trunc", element_as(n, "float64", i)))
    highest = apply("max", b.reduce("max", shape, degrees), 0)

    def step(turn: Index, current: Tensor, before: Tensor) -> list[Tensor]:
        def element(*i: Index) -> Value:
            at, k = element_as(x, "float64", i), element_as(turn, "float64")
            raised = where(inside(turn, 1), first(at), following(at, k, current(*i), before(*i)))
            return where(k < degrees(*i), raised, current(*i))

        return [b.statistic(shape, "float64", element), current]

    turns = b.measure(highest, 0, _HIGHEST_DEGREE, f"a polynomial's degree is over {_HIGHEST_DEGREE}")
    found, _ = scan(b, turns, [filled(shape, "float64", 1)] * 2, step)
    return b.compute(shape, dtype, lambda *i: where(degrees(*i) < 0, 0, found(*i)))


def _chebyshev(slope: int, offset: int, is_shifted: bool) -> Callable[..., Tensor]:
    def moved(x: Value) -> Value:
        return 2 * x - 1 if is_shifted else x

    return partial(_polynomial, lambda x: slope * moved(x) + offset, lambda x, _, p, q: 2 * moved(x) * p - q)


for _kind, _first in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
    translates(f"special_chebyshev_polynomial_{_kind}")(_chebyshev(*_first, False))
    translates(f"special_shifted_chebyshev_polynomial_{_kind}")(_chebyshev(*_first, True))
_OTHERS: dict[str, tuple[Callable[[Value], Value], Recurrence]] = {
    "hermite_polynomial_h": (lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    "hermite_polynomial_he": (lambda x: x, lambda x, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)),
    "legendre_polynomial_p": (lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)),
}
for _name, _functions in _OTHERS.items():
    translates(f"special_{_name}")(partial(_polynomial, *_functions))
