"""Scatters: operators that write at indices from data. An index out of range fails the call and writes nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from buildtool.compiler.frontend.torch_internals import correct_traced_counts
from buildtool.compiler.frontend.translation.builder import (
    Builder,
    Element,
    Operand,
    Tensor,
    element_as,
    filled,
    formula_of,
    is_unbounded,
    replaced,
    view,
)
from buildtool.compiler.frontend.translation.operators.indexing import Positions, Subscript, at_least_one_dimension
from buildtool.compiler.frontend.translation.operators.permutations import inverse_of
from buildtool.compiler.frontend.translation.operators.pointwise import floored_quotient, is_nan
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import reshaped
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import CallKernel, Combine, Update, Write
from buildtool.compiler.ir.index import (
    ONE,
    ZERO,
    Index,
    IndexLike,
    Shape,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    power_of_two,
    product,
)
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.value import (
    TRUE,
    ReduceOp,
    Value,
    apply,
    axes_of,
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

_ENDS: tuple[ReduceOp, ...] = ("min", "max")
_MANY, _CROWDED, _FEWEST_COPIES, _MOST_COPIES = 1 << 16, 16, 8, 256  # additions: in all, and to each place
_MOST_BINS = 1 << 20  # of a bincount, where the model gives no bound
_FEW_BINS, _COUNTED_TILE = 256, 4096  # for a GPU's block that counts by itself
_EXACT_COUNTS = 1 << 24  # in a float32


@dataclass(frozen=True)
class Destinations:
    """For each point of `shape`, the `position` that it writes to, if that is `valid`."""

    b: Builder
    shape: Shape
    position: Callable[..., Sequence[Index]]
    valid: Element

    def write(self, x: Tensor, value: Element, combine: Combine) -> Tensor:
        if ZERO in self.shape:
            return x
        # Narrow sums would round at every step, and a GPU cannot add them atomically.
        narrow = combine == "add" and dtypes.BYTES[x.dtype] < 4 and x.dtype != "bool"
        dtype = x.dtype if not narrow else "float32" if dtypes.is_float(x.dtype) else "int32"
        copies = min(typical(product(self.shape)) // (_CROWDED * max(product(x.shape).bounds[1], 1)), _MOST_COPIES)
        copies = min(copies, typical(self.shape[0])) if self.shape else 0
        if (
            combine == "add"
            and x.dtype != "bool"
            and copies >= _FEWEST_COPIES
            and typical(product(self.shape)) >= _MANY
        ):
            return self._add_privately(x, value, dtype, copies)
        base, axes = self.b.compute(x.shape, dtype, x) if narrow else x, axes_of(self.shape)
        point = [axis.index for axis in axes]
        new = cast(value(*point), dtypes.computed_as(dtype))
        write = Write(axes, tuple(self.position(*point)), new, self.valid(*point), combine)
        return self.b.add(Update(base.formula, (write,)), x.shape, dtype, keeps_precision=combine != "set")

    def _add_privately(self, x: Tensor, value: Element, dtype: str, copies: int) -> Tensor:
        """Many additions to few places would queue, as a histogram's do. Each stretch adds to a copy of its own."""
        b, stretch = self.b, ceil_divide(self.shape[0], copies)
        copy, step, *others = axes = axes_of((copies, stretch, *self.shape[1:]))
        point = [minimum(first := copy.index * stretch + step, self.shape[0] - 1), *(axis.index for axis in others)]
        real = inside(first, self.shape[0]) & self.valid(*point)
        write = Write(axes, (copy.index, *self.position(*point)), cast(value(*point), dtype), real, "add")
        parts = b.add(Update(filled((copies, *x.shape), dtype, 0).formula, (write,)), (copies, *x.shape), dtype, True)
        return b.statistic(
            x.shape, dtype, lambda *i: cast(x(*i), dtype) + b.reduce("add", [copies], lambda c: parts(c, *i))
        )


def _permuted(b: Builder, x: Tensor, along: int, positions: Tensor, source: Tensor) -> Tensor | None:
    """`source` put at `positions` along a dimension of `x`, if those are known to be a permutation of it."""
    if positions.shape != x.shape[along : along + 1] or not (ranks := inverse_of(b, positions)):
        return None
    return b.compute(
        x.shape, x.dtype, lambda *i: source(*replaced(i, along, indirect(ranks(i[along]), x.shape[along])))
    )


@translates("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    b: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, add: bool = False, unsafe: bool = False
) -> Tensor:
    masks = [(d, mask) for d, mask in enumerate(indices) if mask is not None]
    if len(masks) == 1 and masks[0][1].dtype == "bool" and all(extent is ONE for extent in values.shape):
        first, mask = masks[0]
        fill = cast(values(*[0] * values.rank), x.dtype)
        return b.result(lambda *i: where(mask(*i[first : first + mask.rank]), x(*i) + fill if add else fill, x(*i)))
    if len(masks) == 1 and not add and values.shape == x.shape and (moved := _permuted(b, x, *masks[0], values)):
        return moved
    at = Subscript(b, x, indices)
    fitted = reshaped(values, values.shape[max(values.rank - len(at.shape), 0) :])
    for given, needed in zip(reversed(fitted.shape), reversed(at.shape), strict=False):
        if given is not ONE:
            b.require_same_size(given, needed)
    places = Destinations(b, at.shape, at, at.valid)
    return places.write(x, lambda *i: element_as(fitted, x.dtype, i), "add" if add else "set")


def _scatter(
    b: Builder, x: Tensor, dimension: int, positions: Tensor, source: Operand, how: str, include_self: bool = True
) -> Tensor:
    x, positions = at_least_one_dimension(x), at_least_one_dimension(positions)
    if ZERO in positions.shape:
        return reshaped(x, b.shape)
    along = x.dimension(dimension)
    at = Positions(b, positions, x.shape[along])
    places = Destinations(b, positions.shape, lambda *i: replaced(i, along, at(*i)), at.valid)

    def value(*index: Index) -> Value:
        if isinstance(source, Tensor):
            return at_least_one_dimension(source)(*index)
        return cast(element_as(source, x.dtype), x.dtype)

    if how == "set":
        return reshaped(places.write(x, value, "set"), b.shape)
    counts = places.write(filled(x.shape, "int32", 0), lambda *_: const(1, "int32"), "add")
    neutral = {"prod": 1, "amax": dtypes.limits(x.dtype)[0], "amin": dtypes.limits(x.dtype)[1]}.get(how, 0)
    start = x if include_self else filled(x.shape, x.dtype, neutral)
    if how == "prod":
        combined = _scatter_prod(b, start, along, positions, value)
    elif how in ("amax", "amin"):
        combined = _extremes(places, start, value, how == "amin")
    else:
        combined = places.write(start, value, "add")

    def element(*index: Index) -> Value:
        result = cast(combined(*index), dtypes.computed_as(x.dtype))
        if how == "mean":
            count = cast(apply("max", counts(*index) + int(include_self), 1), result.dtype)
            result = result / count if dtypes.is_float(x.dtype) else floored_quotient(result, count)
        return result if include_self else where(counts(*index) > 0, result, x(*index))

    return reshaped(b.compute(x.shape, x.dtype, element), b.shape)


def _scatter_prod(b: Builder, start: Tensor, along: int, positions: Tensor, value: Element) -> Tensor:
    """There is no atomic multiply, so each element searches its whole line of indices."""

    def element(*index: Index) -> Value:
        real: Value = TRUE
        for dimension, extent in enumerate(positions.shape):
            real = real & (dimension == along or non_negative(extent - 1 - index[dimension]))

        def factor(step: Index) -> Value:
            source = replaced(index, along, step)
            mine = real & apply("eq", cast(positions(*source), "int64"), from_index(index[along]))
            return guarded(where(mine, value(*source), 1), real)

        return start(*index) * b.reduce("mul", [positions.shape[along]], factor)

    return b.statistic(start.shape, start.dtype, element)


def _extremes(places: Destinations, start: Tensor, value: Element, smallest: bool) -> Tensor:
    """Only integers have an atomic maximum everywhere, so floats map to integers in the same order, NaN highest."""
    dtype, b = dtypes.computed_as(start.dtype), places.b
    is_float, whole = dtypes.is_float(dtype), "int32" if dtype == "float32" else "int64"
    top = dtypes.limits(whole)[1]

    def ordered(bits: Value) -> Value:
        return where(bits < 0, apply("xor", bits, top), bits)

    def key(x: Value) -> Value:
        if is_float:
            return where(is_nan(x), top, ordered(reinterpret(-x if smallest else x, whole)))
        return ~cast(x, whole) if smallest else cast(x, whole)

    def number(found: Value) -> Value:
        if is_float:
            return reinterpret(ordered(found), dtype) * (-1 if smallest else 1)
        return ~found if smallest else found

    keys = places.write(b.compute(start.shape, whole, lambda *i: key(start(*i))), lambda *i: key(value(*i)), "max")
    return b.statistic(start.shape, dtype, lambda *i: number(keys(*i)))


@translates("scatter")
def scatter(b: Builder, x: Tensor, dimension: int, positions: Tensor, source: Operand, reduce: str = "set") -> Tensor:
    return _scatter(b, x, dimension, positions, source, {"add": "sum", "multiply": "prod"}.get(reduce, reduce))


@translates("scatter_add")
def scatter_add(b: Builder, x: Tensor, dimension: int, positions: Tensor, source: Tensor) -> Tensor:
    return _scatter(b, x, dimension, positions, source, "sum")


translates("scatter_reduce")(_scatter)


@translates("index_copy", "index_reduce")
def scatter_slices(
    b: Builder,
    x: Tensor,
    dimension: int,
    positions: Tensor,
    source: Tensor,
    how: str = "set",
    include_self: bool = True,
) -> Tensor:
    source = at_least_one_dimension(source)
    along = source.dimension(dimension)
    if how == "set" and (moved := _permuted(b, x, along, positions, source)):
        return moved
    spread = view(positions, source.shape, lambda *i: positions.broadcast(i[along]))
    return _scatter(b, x, along, spread, source, how, include_self)


@translates("index_add")
def index_add(b: Builder, x: Tensor, dimension: int, positions: Tensor, source: Tensor, alpha: Operand = 1) -> Tensor:
    scaled = b.compute(source.shape, x.dtype, lambda *i: source(*i) * element_as(alpha, x.dtype))
    return scatter_slices(b, x, dimension, positions, scaled, "sum")


@translates("histc")
def histogram(b: Builder, x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    dtype = "float64" if x.dtype == "float64" else "float32"
    first: Value = const(low, dtype)
    last: Value = const(high, dtype)
    if low == high and ZERO not in x.shape:
        first, last = (b.statistic((), dtype, lambda op=op: cast(b.reduce(op, x.shape, x), dtype))() for op in _ENDS)
    if low == high:
        margin = cast(apply("eq", first, last), dtype)
        first, last = first - margin, last + margin
    if low == high or not math.isfinite(high - low):
        finite = (apply("abs", first) < math.inf) & (apply("abs", last) < math.inf)
        b.check((), lambda: finite, "the range of a histogram must be finite")

    def is_counted(*index: Index) -> Value:
        return (cast(x(*index), dtype) >= first) & (cast(x(*index), dtype) <= last)

    def bin_of(*index: Index) -> list[Index]:
        scaled = where(is_counted(*index), (cast(x(*index), dtype) - first) * bins / (last - first), 0)
        return [indirect(cast(scaled, "int64"), as_index(bins))]

    def by_additions() -> list[Tensor]:
        # Counts that are already floats need no kernel to convert them.
        counted_in = dtype if product(x.shape).bounds[1] <= _EXACT_COUNTS else "int64"
        places = Destinations(b, x.shape, bin_of, is_counted)
        counts = places.write(filled([bins], counted_in, 0), lambda *_: const(1, counted_in), "add")
        return [b.compute([bins], x.dtype, counts, keeps_precision=True)]

    def by_tiles() -> list[Tensor]:
        found = formula_of(x.shape, lambda *i: cast(where(is_counted(*i), from_index(bin_of(*i)[0]), -1), "int32"))
        tiles, padded = ceil_divide(product(x.shape), _COUNTED_TILE), power_of_two(max(bins, 64))
        sizes, constants = (product(x.shape),), (_COUNTED_TILE, padded)
        call = CallKernel("ordering.count_bins", (found,), sizes, constants, tiles, 8, False)
        counts = b.add(call, [tiles, padded], "int32")
        total = lambda at: b.reduce("add", [tiles], lambda tile: cast(counts(tile, at), "int64"))  # noqa: E731
        return [b.compute([bins], x.dtype, total, keeps_precision=True)]

    is_crowded = bins <= _FEW_BINS and typical(product(x.shape)) >= _MANY
    return (b.by_device(by_additions, by_tiles) if is_crowded else by_additions())[0]


@translates("bincount")
def count_each(b: Builder, x: Tensor, weights: Tensor | None = None, fewest: IndexLike = 0) -> Tensor:
    def number(at: Index) -> Value:
        return cast(x(at), "int64")

    b.check(x.shape, lambda at: number(at) >= 0, "bincount takes no negative numbers")
    largest = b.compute((), "int64", lambda: b.reduce("max", x.shape, number))
    length = b.result_size(apply("max", apply("max", largest(), -1) + 1, from_index(fewest)))
    length = b.capped(length, maximum(fewest, _MOST_BINS)) if is_unbounded(length) else length
    dtype = "int64" if weights is None else "float32" if weights.dtype == "float32" else "float64"
    value, is_valid = weights or (lambda _: const(1, dtype)), lambda at: number(at) >= 0

    def directly() -> list[Tensor]:
        places = Destinations(b, x.shape, lambda at: [indirect(number(at), length)], is_valid)
        return [places.write(filled([length], dtype, 0), value, "add")]

    def in_copies() -> list[Tensor]:
        """Atomic additions to few bins would queue, so stretches take turns among the copies that fit a fixed room."""
        copies = maximum(minimum(as_index(_MANY) // maximum(length, 1), _MOST_COPIES), 1)
        room = maximum(length, _MANY)

        def place(at: Index) -> list[Index]:
            return [minimum(at // _MOST_COPIES % copies * length + indirect(number(at), length), room - 1)]

        parts = Destinations(b, x.shape, place, is_valid).write(filled([room], dtype, 0), value, "add")
        return [b.statistic([length], dtype, lambda at: b.reduce("add", [copies], lambda n: parts(n * length + at)))]

    return (b.by_device(directly, in_copies) if typical(x.shape[0]) >= _MANY else directly())[0]


correct_traced_counts()
