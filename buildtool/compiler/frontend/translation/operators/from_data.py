"""Operators whose results have data-dependent (unbacked) sizes."""

from __future__ import annotations

from collections.abc import Sequence

from buildtool.compiler.frontend.translation.builder import (
    Builder,
    Scalar,
    Tensor,
    element_as,
    filled,
    is_unbounded,
    replaced,
    view,
)
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.scans import counting_dtype, scanned
from buildtool.compiler.frontend.translation.operators.views import expanded, reshaped
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import CallRoutine, Update, Write
from buildtool.compiler.ir.index import ZERO, Index, IndexLike, Shape, as_index, product, unflatten
from buildtool.compiler.ir.value import (
    Value,
    apply,
    axes_of,
    cast,
    from_index,
    guarded,
    indirect,
    inside,
    non_negative,
    where,
)

# Where the model gives no bound, there is room for this many repeats of each element, and some more in all.
_USUAL_REPEATS, _SPARE_REPEATS = 32, 4096


@translates("item", "_local_scalar_dense")
def item(b: Builder, x: Tensor) -> Scalar:
    value = x(*[0] * x.rank)
    if dtypes.is_float(x.dtype):
        return value
    low, high = map(int, dtypes.limits(x.dtype))
    return b.result_size(value, low, high)


def _last(sums: Tensor) -> Value:
    return guarded(sums(sums.shape[0] - 1), non_negative(sums.shape[0] - 1))


def _true_positions(b: Builder, x: Tensor, room: Index | None = None) -> Tensor:
    """The row-major position of each true element. With a given `room`, the places left over hold -1."""
    flat = reshaped(x, [product(x.shape)])
    marks = b.compute(flat.shape, counting_dtype(flat.shape[0]), lambda at: element_as(flat, "bool", [at]))
    if ZERO in flat.shape:
        return filled([room or ZERO], "int64", -1)
    (total,), (axis,) = flat.shape, axes_of(flat.shape)

    def by_scan() -> list[Tensor]:
        counts = scanned(b, "add", marks)
        position, is_marked = cast(from_index(axis), marks.dtype), apply("ne", marks(axis), 0)
        write = Write((axis,), (indirect(cast(counts(axis), "int64") - 1, total),), position, is_marked, "set")
        found = b.add(Update(None, (write,)), [total], marks.dtype)
        return [found, b.compute((), marks.dtype, lambda: _last(counts))]

    def by_routine() -> list[Tensor]:
        both = b.add(CallRoutine("scan_marks", (marks.formula,), (total,)), [total + 1], "int32")
        return [view(both, [total], both), view(both, (), lambda: guarded(both(total), non_negative(total - 1)))]

    positions, count = b.by_device(by_routine, by_scan) if marks.dtype == "int32" else by_scan()
    if room is None:
        return b.compute([b.measure(count(), 0, total, "a count is out of range")], "int64", positions)

    def padded(at: Index) -> Value:
        exists = inside(at, total) & (from_index(at) < cast(count(), "int64"))
        return where(exists, guarded(positions(at), exists), -1)

    return b.compute([room], "int64", padded)


def _coordinates(position: Value, shape: Shape) -> Sequence[Value]:
    return [from_index(part) for part in unflatten(indirect(position, product(shape)), shape)]


def true_coordinates(b: Builder, mask: Tensor) -> list[Tensor]:
    """For each dimension of the mask, where its true elements lie."""
    positions = _true_positions(b, mask)

    def along(dimension: int) -> Tensor:
        return b.compute(positions.shape, "int64", lambda at: _coordinates(positions(at), mask.shape)[dimension])

    return [positions] if mask.rank == 1 else [along(dimension) for dimension in range(mask.rank)]


def _table(b: Builder, positions: Tensor, shape: Shape, fill: int | None) -> Tensor:
    def element(row: Index, column: Index) -> Value:
        chosen, *others = _coordinates(positions(row), shape)
        for dimension, coordinate in enumerate(others, 1):
            chosen = where(non_negative(column - dimension), coordinate, chosen)
        return chosen if fill is None else where(positions(row) < 0, fill, chosen)

    return b.compute([positions.shape[0], len(shape)], "int64", element)


@translates("nonzero")
def nonzero(b: Builder, x: Tensor) -> Tensor:
    return _table(b, _true_positions(b, x), x.shape, None)


@translates("nonzero_static")
def nonzero_static(b: Builder, x: Tensor, size: IndexLike, fill_value: int = -1) -> Tensor:
    return _table(b, _true_positions(b, x, as_index(size)), x.shape, fill_value)


@translates("repeat_interleave.Tensor")
def repeated_positions(b: Builder, repeats: Tensor, output_size: IndexLike | None = None) -> Tensor:
    """Each position of `repeats`, as often as it says. Marks where each run ends, and counts the marks."""
    b.check(repeats.shape, lambda at: repeats(at) >= 0, "repeats cannot be negative")
    ends = scanned(b, "add", b.compute(repeats.shape, "int64", repeats))
    if output_size is None:
        length = b.result_size(_last(ends))
        length = (
            b.capped(length, repeats.shape[0] * _USUAL_REPEATS + _SPARE_REPEATS) if is_unbounded(length) else length
        )
    else:
        length = as_index(output_size)
        matches = (_last(ends) <= from_index(length)) & (_last(ends) >= from_index(length))
        b.check((), lambda: matches, "output_size is not the sum of the repeats")
    (axis,) = axes_of(repeats.shape)
    real = (ends(axis) >= 0) & (ends(axis) < from_index(length))
    write = Write((axis,), (indirect(ends(axis), length),), from_index(1), real, "add")
    return scanned(b, "add", b.add(Update(filled([length], "int64", 0).formula, (write,)), [length], "int64"))


@translates("repeat_interleave.self_Tensor", "repeat_interleave.self_int")
def repeat_each(
    b: Builder,
    x: Tensor,
    repeats: Tensor | IndexLike,
    dimension: int | None = None,
    output_size: IndexLike | None = None,
) -> Tensor:
    x = reshaped(x, [product(x.shape)]) if dimension is None else x
    along = x.dimension(dimension or 0)
    if not isinstance(repeats, Tensor):
        times = as_index(repeats)
        return b.result(lambda *i: x(*replaced(i, along, i[along] // times)))
    sources, extent = repeated_positions(b, expanded(repeats, [x.shape[along]]), output_size), x.shape[along]

    def element(*index: Index) -> Value:
        return guarded(x(*replaced(index, along, indirect(sources(index[along]), extent))), non_negative(extent - 1))

    return b.compute(replaced(x.shape, along, sources.shape[0]), x.dtype, element)
