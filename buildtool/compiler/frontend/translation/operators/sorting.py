"""Sorting and searching. A sort is stable, puts NaN above everything, and is made of ordinary parallel loops."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Operand, Tensor, element_as, view
from buildtool.compiler.frontend.translation.operators.indexing import Positions
from buildtool.compiler.frontend.translation.operators.permutations import below, inverse_of, order_by_rank
from buildtool.compiler.frontend.translation.operators.pointwise import is_nan
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import along_last, reshaped, transposed
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ZERO, Index, IndexLike, Shape, as_index, ceil_divide, maximum, minimum
from buildtool.compiler.ir.value import (
    TRUE,
    FromIndex,
    Value,
    apply,
    cast,
    const,
    from_index,
    guarded,
    indirect,
    inside,
    non_negative,
    reinterpret,
    where,
)

Precedes = Callable[[Value, Value], Value]

_RUN = 64  # elements that are ordered by comparing every pair
_FEW = 8  # a top-k of this many takes one pass over the row for each, and no sort
_MOST_IN_ONE_KERNEL, _SHORT_ROW = 16, 1024  # such a top-k makes all its passes in one kernel
_MOST_KEYS = 1024  # different values, for a counting sort
_ONE_BLOCK = 512  # elements that a counting sort ranks without a table


def rising(x: Value, y: Value) -> Value:
    return (x < y) | (is_nan(y) & ~is_nan(x))


def falling(x: Value, y: Value) -> Value:
    return rising(y, x)


def _taken(b: Builder, x: Tensor, order: Tensor) -> Tensor:
    return b.statistic(order.shape, x.dtype, lambda *i: x(*i[:-1], indirect(order(*i), x.shape[-1])))


def sorting_order(b: Builder, x: Tensor, precedes: Precedes) -> Tensor:
    """Argsort of the last dimension: a rank sort of short runs, and then rounds of merge sort."""
    length = x.shape[-1]
    if precedes is rising and (ranks := inverse_of(b, x)):
        return ranks
    if isinstance(key := x.formula.value, FromIndex) and key.index.bounds[1] - key.index.bounds[0] < _MOST_KEYS:
        return _counting_order(b, x, *key.index.bounds, precedes is falling)
    short = length.bounds[1] <= _RUN

    def rank(*index: Index) -> Value:
        start, mine = ZERO if short else index[-1] // _RUN * _RUN, x(*index)

        def is_ahead(step: Index) -> Value:
            real = non_negative(length - 1 - start - step)
            theirs, earlier = guarded(x(*index[:-1], start + step), real), non_negative(index[-1] - 1 - start - step)
            return cast(real & (precedes(theirs, mine) | (earlier & ~precedes(mine, theirs))), "float32")

        return cast(b.reduce("add", [length if short else _RUN], is_ahead), "int64") + from_index(start)

    order, run = order_by_rank(b, x, rank), _RUN
    while run < length.bounds[1]:
        order = b.compute(x.shape, "int64", partial(_merged, _taken(b, x, order), order, precedes, run))
        run *= 2
    return order


def _counting_order(b: Builder, x: Tensor, low: int, high: int, descending: bool) -> Tensor:
    """A counting sort of integers from `low` to `high`, in two kernels at any length.

    A table says how many of each block's keys lie below each value. An element's rank is its rank within its own
    block, and one entry of the table for each other block.
    """
    *rows, length = x.shape
    is_one_block, values = length.bounds[1] <= _ONE_BLOCK, as_index(high - low + 2)
    size = _ONE_BLOCK if is_one_block else 1 << math.isqrt(length.bounds[1]).bit_length()
    blocks = ceil_divide(length, size)

    def key(*index: Index) -> Value:
        return high - x(*index) if descending else x(*index) - low

    def count(row: Shape, block: Index, holds: Callable[[Index, Value], Value]) -> Value:
        def term(step: Index) -> Value:
            real = non_negative(length - 1 - (at := block * size + step))
            return cast(real & holds(at, guarded(key(*row, at), real)), "int32")

        return b.reduce("add", [minimum(length, size)], term)

    def lower_keys(*index: Index) -> Value:
        return count(index[:-2], index[-1], lambda _, theirs: theirs < from_index(index[-2]))

    table = None if is_one_block else b.compute([*rows, values, blocks], "int32", lower_keys)

    def rank(*index: Index) -> Value:
        row, own, mine = index[:-1], ZERO if is_one_block else index[-1] // size, key(*index)
        ahead = count(row, own, lambda at, theirs: (theirs < mine) | ((theirs <= mine) & inside(at, index[-1])))

        def in_other(block: Index) -> Value:
            assert table
            limit = indirect(mine + cast(inside(block, own), "int64"), values)  # earlier blocks win ties
            return where(inside(block - own, 1), 0, table(*row, limit, block))

        return ahead + b.reduce("add", [blocks], in_other) if table else ahead

    return order_by_rank(b, x, rank)


def _merged(keys: Tensor, order: Tensor, precedes: Precedes, run: int, *index: Index) -> Value:
    """One element of two merged runs. A binary search finds how many of those before it come from the first run.

    This is the Merge Path algorithm, which CUB documents as `cub::MergePath`.
    """
    length, start = keys.shape[-1], index[-1] // (2 * run) * (2 * run)
    middle, end = minimum(start + run, length), minimum(start + 2 * run, length)

    def key(position: Value) -> Value:
        return keys(*index[:-1], indirect(position, length))

    def opposite(position: Value) -> Value:
        return from_index(middle + index[-1]) - position

    left, most = from_index(maximum(start, index[-1] - end + middle)), from_index(minimum(index[-1], middle))
    for power in reversed(range(run.bit_length())):
        trial = left + (1 << power)
        left = where((trial <= most) & ~precedes(key(opposite(trial)), key(trial - 1)), trial, left)
    right = opposite(left)
    from_first = (left < from_index(middle)) & ((right >= from_index(end)) | ~precedes(key(right), key(left)))
    return order(*index[:-1], indirect(where(from_first, left, right), length))


def _results(b: Builder, x: Tensor, order: Tensor, dimension: int) -> tuple[Tensor, ...]:
    order = below(order, x.shape[-1])
    values = b.compute(order.shape, x.dtype, lambda *i: x(*i[:-1], indirect(order(*i), x.shape[-1])))
    return tuple(reshaped(transposed(part, dimension), b.shape) for part in (values, order))


@translates("sort.default", "sort.stable")
def sort(b: Builder, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Tensor, ...]:
    x = along_last(x, dim)
    return _results(b, x, sorting_order(b, x, falling if descending else rising), dim)


@translates("topk")
def top_k(b: Builder, x: Tensor, k: IndexLike, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    x, count = along_last(x, dim), as_index(k)
    b.require(inside(count, x.shape[-1] + 1), f"topk takes {count} from fewer elements")
    is_short = x.shape[-1].bounds[1] <= _SHORT_ROW and dtypes.computed_as(x.dtype) == "float32"
    if count.constant and count.constant <= _MOST_IN_ONE_KERNEL and is_short:
        order = _first_of_short_rows(b, x, count.constant, largest)
    elif count.constant and count.constant <= _FEW and x.shape[-1].bounds[1] > _RUN:
        order = _first_few(b, x, count.constant, largest)
    else:
        order = sorting_order(b, x, falling if largest else rising)
    return _results(b, x, view(order, [*x.shape[:-1], count], order), dim)


def _first_of_short_rows(b: Builder, x: Tensor, count: int, largest: bool) -> Tensor:
    """A float and its position make one integer, so each pass is a plain maximum of those below the last one."""
    last = _SHORT_ROW - 1

    def packed(*index: Index) -> Value:
        number = x(*index)
        bits = reinterpret(apply("abs", number), "int32")
        key = where(is_nan(number), dtypes.limits("int32")[1], where(number < 0, -bits, bits))
        return cast(key if largest else -key, "int64") * _SHORT_ROW + from_index(last - index[-1])

    def best_after(previous: Value | None, row: Shape) -> Value:
        def candidate(at: Index) -> Value:
            key = packed(*row, at)
            return key if previous is None else where(key < previous, key, -(2**62))

        return b.reduce("max", x.shape[-1:], candidate)

    def element(*index: Index) -> Value:
        chosen = best = best_after(None, index[:-1])
        for number in range(1, count):
            best = best_after(best, index[:-1])
            chosen = where(non_negative(index[-1] - number), best, chosen)
        return last - (chosen & last)

    return b.compute([*x.shape[:-1], count], "int64", element)


def _first_few(b: Builder, x: Tensor, count: int, largest: bool) -> Tensor:
    rows, length = x.shape[:-1], x.shape[-1]
    worst = dtypes.limits(x.dtype)[not largest]
    found: list[Tensor] = []

    def is_left(*index: Index) -> Value:
        left: Value = TRUE
        for earlier in found:
            left = left & apply("ne", earlier(*index[:-1]), from_index(index[-1]))
        return left

    def best_value(*row: Index) -> Value:
        def candidate(at: Index) -> Value:
            return where(is_left(*row, at) & (TRUE if largest else ~is_nan(x(*row, at))), x(*row, at), worst)

        return b.reduce("max" if largest else "min", [length], candidate)

    def best_position(best: Tensor, *row: Index) -> Value:
        def candidate(at: Index) -> Value:
            # Where the smallest are wanted, a NaN is taken only once nothing else is left.
            nan = where(is_nan(x(*row, at)), from_index(at if largest else at + length), 2**62)
            return where(is_left(*row, at), where(apply("eq", x(*row, at), best(*row)), from_index(at), nan), 2**62)

        position = b.reduce("min", [length], candidate)
        return where(position < from_index(length), position, position - from_index(length))

    for _ in range(count):
        found.append(b.compute(rows, "int64", partial(best_position, b.statistic(rows, x.dtype, best_value))))

    def element(*index: Index) -> Value:
        chosen = found[0](*index[:-1])
        for number, position in enumerate(found[1:], 1):
            chosen = where(non_negative(index[-1] - number), position(*index[:-1]), chosen)
        return chosen

    return b.compute([*rows, count], "int64", element)


@translates("searchsorted")
def search_sorted(
    b: Builder,
    boundaries: Tensor,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    length, dtype = boundaries.shape[-1], b.call.common_dtype()
    through = sorter and Positions(b, sorter, length)

    def position(*index: Index) -> Value:
        row, wanted = index[: boundaries.rank - 1], element_as(values, dtype, index)
        low, high = const(0, "int64") + 0, from_index(length)
        for _ in range(length.bounds[1].bit_length()):
            middle = apply("shift_right", low + high, 1)
            at = indirect(middle, length)
            found = element_as(boundaries, dtype, (*row, through(*row, at) if through else at))
            found = guarded(found, non_negative(length - 1))
            beyond = (low < high) & ~(found > wanted if right or side == "right" else found >= wanted)
            low, high = where(beyond, middle + 1, low), where(beyond, high, middle)
        return low

    return b.result(position)


@translates("bucketize")
def bucketize(b: Builder, values: Operand, boundaries: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    return search_sorted(b, boundaries, values, right=right)
