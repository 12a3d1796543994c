"""Sorting and searching. A sort is stable, and puts NaN above everything."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from buildtool.compiler.frontend.translation.builder import (
    Builder,
    Operand,
    Tensor,
    Unsupported,
    element_as,
    formula_of,
    view,
)
from buildtool.compiler.frontend.translation.operators.indexing import Positions
from buildtool.compiler.frontend.translation.operators.permutations import below, inverse_of, order_by_rank
from buildtool.compiler.frontend.translation.operators.pointwise import is_nan
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import along_last, permuted, reshaped, transposed
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Sort
from buildtool.compiler.ir.index import ONE, ZERO, Index, IndexLike, Shape, as_index, ceil_divide, minimum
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

Candidate = Callable[[Shape, Index], tuple[Index, Value]]  # for a row and a number: a position, and whether it exists

_SHORT = 64  # elements that are ordered by comparing every pair
_MOST_IN_ONE_KERNEL, _SHORT_ROW = 16, 1024  # such a top-k makes all its passes in one kernel
_MOST_KEYS = 1024  # different values, for a counting sort
_ONE_BLOCK = 512  # elements that a counting sort ranks without a table
_SHORTEST_SEGMENT, _LONGEST_UNSEGMENTED = 16, 2048
_WORD = 1 << 32


def _keys(x: Tensor, descending: bool) -> Tensor:
    """Integers that rise in the order that is wanted."""
    index = x.formula.value.index if isinstance(x.formula.value, FromIndex) else None
    dtype = "int32" if dtypes.BYTES[x.dtype] <= 4 or (index and index.reach < 2**31) else "int64"

    def key(*index: Index) -> Value:
        number = x(*index)
        if dtypes.is_float(x.dtype):
            bits = reinterpret(apply("abs", number), dtype)
            number = where(is_nan(number), dtypes.limits(dtype)[1], where(number < 0, -bits, bits))
        return ~cast(number, dtype) if descending else cast(number, dtype)

    return Tensor(dtype, formula_of(x.shape, key))


def sorting_order(b: Builder, x: Tensor, descending: bool, first: Index = ZERO, count: Index | None = None) -> Tensor:
    """Argsort of the last dimension, or only `count` positions of it from the rank `first` on."""
    *rows, length = x.shape
    count, key = count or length, x.formula.value
    if length.bounds[1] >= _WORD // 2:
        raise Unsupported("a row of 2^31 elements or more")
    if not descending and (ranks := inverse_of(b, x)):
        order = ranks
    elif isinstance(key, FromIndex) and key.index.bounds[1] - key.index.bounds[0] < _MOST_KEYS:
        order = _counting_order(b, x, *key.index.bounds, descending)
    elif length.bounds[1] <= _SHORT:
        order = _rank_order(b, _keys(x, descending))
    else:
        return _selected(b, _keys(x, descending), first, count)
    return view(order, [*rows, count], lambda *i: order(*i[:-1], first + i[-1]))


def _rank_order(b: Builder, keys: Tensor) -> Tensor:
    def rank(*index: Index) -> Value:
        def is_ahead(at: Index) -> Value:
            mine, theirs = stored(*index), stored(*index[:-1], at)
            return cast((theirs < mine) | ((theirs <= mine) & non_negative(index[-1] - 1 - at)), "int32")

        return b.reduce("add", keys.shape[-1:], is_ahead)

    stored = b.compute(keys.shape, keys.dtype, keys)
    return order_by_rank(b, keys, rank)


def _selected(b: Builder, keys: Tensor, first: Index, count: Index) -> Tensor:
    """The first k of a long row lie in the k segments whose own first is earliest, so the others need no sorting."""
    *rows, length = keys.shape
    ratio = length.bounds[1] // max((first + count).bounds[1], 1)
    if length.bounds[1] <= _LONGEST_UNSEGMENTED or ratio < 4 * _SHORTEST_SEGMENT:
        return _sorted(b, keys, length, lambda _, at: (at, TRUE), first, count)
    size = max(1 << math.isqrt(ratio).bit_length(), _SHORTEST_SEGMENT)
    segments = ceil_divide(length, size)

    def earliest(*index: Index) -> Value:
        def key(step: Index) -> Value:
            real = inside(at := index[-1] * size + step, length)
            return where(real, guarded(keys(*index[:-1], at), real), dtypes.limits(keys.dtype)[1])

        return b.reduce("min", [size], key)

    chosen = _selected(b, b.compute([*rows, segments], keys.dtype, earliest), ZERO, minimum(first + count, segments))

    def candidate(row: Shape, number: Index) -> tuple[Index, Value]:
        position = indirect(chosen(*row, number // size), segments) * size + number % size
        return position, inside(position, length)

    return _sorted(b, keys, chosen.shape[-1] * size, candidate, first, count)


def _sorted(b: Builder, keys: Tensor, candidates: Index, candidate: Candidate, first: Index, count: Index) -> Tensor:
    """Each of the items to sort is 32 bits of a key above a position. A key of 64 bits takes two stable rounds.

    Candidates that do not exist get the last items, whose low words are beyond any position.
    """
    (*rows, length), last = keys.shape, dtypes.limits("int64")[1]

    def sort(item: Callable[[Shape, Index], Value], first: Index, count: Index) -> Tensor:
        return b.add(
            Sort(formula_of([*rows, candidates], lambda *i: item(i[:-1], i[-1])), first), [*rows, count], "int64"
        )

    def by_low_word(row: Shape, number: Index) -> Value:
        position, real = candidate(row, number)
        key = cast(guarded(keys(*row, position), real), "int64")
        word = key if keys.dtype == "int32" else (key & _WORD - 1) - _WORD // 2
        return where(real, word * _WORD + from_index(position), last - from_index(number))

    def by_high_word(row: Shape, number: Index) -> Value:
        item = low(*row, number)
        word = keys(*row, indirect(item & _WORD - 1, length)) & -_WORD
        return where((item & _WORD - 1) < _WORD // 2, word + from_index(number), last - from_index(number))

    if keys.dtype == "int32":
        items = sort(by_low_word, first, count)
        return b.compute(items.shape, "int64", lambda *i: items(*i) & _WORD - 1)
    low = sort(by_low_word, ZERO, candidates)
    high = sort(by_high_word, first, count)
    return b.compute(
        high.shape, "int64", lambda *i: low(*i[:-1], indirect(high(*i) & _WORD - 1, candidates)) & _WORD - 1
    )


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


def _results(b: Builder, x: Tensor, order: Tensor, dimension: int) -> tuple[Tensor, ...]:
    order = below(order, x.shape[-1])
    values = b.compute(order.shape, x.dtype, lambda *i: x(*i[:-1], indirect(order(*i), x.shape[-1])))
    return tuple(reshaped(transposed(part, dimension), b.shape) for part in (values, order))


@translates("sort.default", "sort.stable")
def sort(b: Builder, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Tensor, ...]:
    x = along_last(x, dim)
    return _results(b, x, sorting_order(b, x, descending), dim)


@translates("topk")
def top_k(b: Builder, x: Tensor, k: IndexLike, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    x, count = along_last(x, dim), as_index(k)
    b.require(inside(count, x.shape[-1] + 1), f"topk takes {count} from fewer elements")
    is_short = x.shape[-1].bounds[1] <= _SHORT_ROW and dtypes.computed_as(x.dtype) == "float32"
    if count.constant and count.constant <= _MOST_IN_ONE_KERNEL and is_short:
        order = _first_of_short_rows(b, x, count.constant, largest)
    else:
        order = sorting_order(b, x, largest, ZERO, count)
    return _results(b, x, order, dim)


@translates("kthvalue")
def kth_value(b: Builder, x: Tensor, k: IndexLike, dim: int = -1, keep: bool = False) -> tuple[Tensor, ...]:
    last = x.dimension(dim)
    x = permuted(x, [*range(last), *range(last + 1, x.rank), last]) if x.rank else reshaped(x, [1])
    b.require(inside(as_index(k) - 1, x.shape[-1]), f"kthvalue takes number {k} of fewer elements")
    return _results(b, x, sorting_order(b, x, False, as_index(k) - 1, ONE), -1)


def _first_of_short_rows(b: Builder, x: Tensor, count: int, largest: bool) -> Tensor:
    """A float and its position make one integer, so each pass is a plain maximum of those below the last one."""
    last, keys = _SHORT_ROW - 1, _keys(x, not largest)

    def packed(*index: Index) -> Value:
        return cast(keys(*index), "int64") * _SHORT_ROW + from_index(last - index[-1])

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
