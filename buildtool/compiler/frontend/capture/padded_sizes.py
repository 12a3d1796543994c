"""Writes a size that is padded or cropped to a multiple as a product: `n + -n % 7` as `7 * ((n + 6) // 7)`.

So is `math.ceil(n / 7) * 7`. Torch multiplies sums out at each reshape, so a model that pads to its windows would
otherwise take minutes to trace.
"""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

import sympy

from buildtool.compiler.frontend.torch_internals import FloorDiv, rewriting_sizes


def multiples_as_products() -> AbstractContextManager[None]:
    return rewriting_sizes(_as_product)


@functools.lru_cache(maxsize=1 << 12)
def _as_product(total: Any) -> Any:
    rounding, quotient = type(total).__name__, total.args[0] if total.args else None
    if rounding in ("CeilToInt", "FloorToInt") and type(quotient).__name__ == "IntTrueDiv":
        top, bottom = quotient.args  # type: ignore[union-attr]
        if bottom.is_Integer and bottom > 0:
            return FloorDiv(top + (bottom - 1) * int(rounding == "CeilToInt"), bottom)
    for term in total.args if total.is_Add else ():
        sign, remainder = term.as_coeff_Mul()
        if sign in (1, -1) and (divisor := _divisor_of(remainder)):
            rest = total - term
            if _is_multiple(rest + sign * remainder.args[0], divisor):
                return divisor * FloorDiv(rest + (divisor - 1) * (sign == 1), sympy.Integer(divisor))
    return total


def _divisor_of(expression: Any) -> int:
    """0 unless it is the remainder by a positive constant."""
    is_remainder = type(expression).__name__ in ("Mod", "PythonMod") and expression.args[1].is_Integer
    return max(int(expression.args[1]), 0) if is_remainder else 0


def _is_multiple(expression: Any, divisor: int) -> bool:
    parts = _without_remainders(expression, divisor).as_coefficients_dict()
    return all(factor.is_integer and coefficient % divisor == 0 for factor, coefficient in parts.items())


def _without_remainders(expression: Any, divisor: int) -> Any:
    """An expression that is congruent to it."""
    if _divisor_of(expression) == divisor:
        return _without_remainders(expression.args[0], divisor)
    if expression.is_Add or expression.is_Mul:
        return expression.func(*(_without_remainders(each, divisor) for each in expression.args))
    return expression
