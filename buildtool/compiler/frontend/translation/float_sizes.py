"""Sizes that Python computes with floats, such as `int(n * 0.7)`, as exact formulas in integers."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np
import sympy

from buildtool.compiler.frontend.capture.size_search import Undecided, evaluate
from buildtool.compiler.ir.index import Index, as_index, maximum, minimum

_MOST_VALUES, _MOST_PIECES, _LARGEST_DIVISOR = 1 << 24, 24, 100_000


def exact_rounding(expression: Any, leaf: Any, size: Index) -> Index | None:
    """`(p * size + offset) // q`, which is checked at every value of the size.

    `90 * 0.7` is just under 63 and `10 * 0.7` is 7, so the offset may have to change at a few sizes.
    """
    (low, high), symbol = size.bounds, sympy.Dummy(integer=True)
    if high - low > _MOST_VALUES:
        return None
    sizes, expression = np.arange(low, high + 1), expression.xreplace({leaf: symbol})
    try:
        wanted, exact = (evaluate(each, {symbol: sizes}) for each in (expression, expression.args[0]))
    except Undecided:
        return None
    if not np.isfinite(wanted).all():
        return None
    slope = Fraction(float(exact[-1] - exact[0]) / max(high - low, 1)).limit_denominator(_LARGEST_DIVISOR)
    least = wanted.astype(np.int64) * slope.denominator - slope.numerator * sizes  # of the offsets that suit each size
    offset, start, before = as_index(0), 0, 0
    for _ in range(_MOST_PIECES):
        floors, ceilings = np.maximum.accumulate(least[start:]), np.minimum.accumulate(least[start:])
        length = int((floors - ceilings < slope.denominator).sum())
        chosen = int(floors[length - 1])
        offset += (chosen - before) * maximum(minimum(size - (low + start) + 1, 1), 0)
        start, before = start + length, chosen
        if start == len(sizes):
            return (size * slope.numerator + offset) // slope.denominator
    return None
