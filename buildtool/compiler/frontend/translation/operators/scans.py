"""Scans (cumulative sums, products and extremes), in blocks: each level is one pass, and the work stays linear."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, formula_of, view
from buildtool.compiler.frontend.translation.operators.pointwise import is_nan
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import along_last, reshaped, transposed
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import Index, ceil_divide, maximum, product
from buildtool.compiler.ir.value import Reduce, ReduceOp, Value, apply, cast, from_index, guarded, non_negative, where

_BLOCK = 16
_MOST_DIRECT_TERMS = 1 << 18  # so few that summing each prefix afresh is faster than several kernels


def scanned(b: Builder, op: ReduceOp, x: Tensor) -> Tensor:
    """An inclusive scan along the last dimension."""
    *rows, length = x.shape
    neutral = Reduce(op, (), x.formula.value).neutral
    short = length.bounds[1] <= 2 * _BLOCK or (product(x.shape) * length).bounds[1] <= _MOST_DIRECT_TERMS

    def within_block(*index: Index) -> Value:
        start = index[-1] * 0 if short else index[-1] // _BLOCK * _BLOCK

        def term(step: Index) -> Value:
            counted = non_negative(index[-1] - start - step)
            return where(counted, guarded(x(*index[:-1], start + step), counted), neutral)

        return b.reduce(op, [length if short else _BLOCK], term)

    local = b.statistic(x.shape, x.dtype, within_block)
    if short:
        return local
    earlier_blocks = maximum(ceil_divide(length, _BLOCK) - 1, 0)
    totals = view(local, [*rows, earlier_blocks], lambda *i: local(*i[:-1], (i[-1] + 1) * _BLOCK - 1))
    before = scanned(b, op, totals)

    def element(*index: Index) -> Value:
        later = non_negative(index[-1] - _BLOCK)
        carried = guarded(before(*index[:-1], index[-1] // _BLOCK - 1), later)
        return where(later, apply(op, carried, local(*index)), local(*index))

    return b.statistic(x.shape, x.dtype, element)


def _restored(b: Builder, result: Tensor, dimension: int) -> Tensor:
    return reshaped(transposed(result, dimension), b.shape)


def _accumulate(op: ReduceOp, b: Builder, x: Tensor, dimension: int, dtype: Any = None) -> Tensor:
    converted = Tensor(b.dtype, formula_of(x.shape, lambda *i: cast(x(*i), b.dtype))) if x.dtype != b.dtype else x
    return _restored(b, scanned(b, op, along_last(converted, dimension)), dimension)


translates("cumsum")(partial(_accumulate, "add"))
translates("cumprod")(partial(_accumulate, "mul"))


def _running_extreme(op: ReduceOp, b: Builder, x: Tensor, dimension: int) -> tuple[Tensor, Tensor]:
    x = along_last(x, dimension)
    best = scanned(b, op, x)
    records = b.compute(
        x.shape, "int64", lambda *i: where(apply("eq", x(*i), best(*i)) | is_nan(x(*i)), from_index(i[-1]), 0)
    )
    return _restored(b, best, dimension), _restored(b, scanned(b, "max", records), dimension)


translates("cummax")(partial(_running_extreme, "max"))
translates("cummin")(partial(_running_extreme, "min"))


def _log_add(x: Value, y: Value) -> Value:
    larger, smaller = apply("max", x, y), apply("min", x, y)
    infinite = apply("eq", apply("abs", larger), math.inf)
    return where(infinite, larger, larger + apply("log1p", apply("exp", smaller - larger)))


def _doubling_step(combine: Callable[[Value, Value], Value], x: Tensor, distance: int, *index: Index) -> Value:
    later = non_negative(index[-1] - distance)
    return where(later, combine(guarded(x(*index[:-1], index[-1] - distance), later), x(*index)), x(*index))


@translates("logcumsumexp", "_logcumsumexp")
def log_cumulative_sum(b: Builder, x: Tensor, dimension: int) -> Tensor:
    """A Hillis-Steele scan."""
    x = along_last(x, dimension)
    for power in range(max(x.shape[-1].bounds[1] - 1, 0).bit_length()):
        x = b.statistic(x.shape, dtypes.computed_as(b.dtype), partial(_doubling_step, _log_add, x, 1 << power))
    return _restored(b, x, dimension)
