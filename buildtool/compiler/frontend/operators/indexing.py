"""Operators that read or write at positions given by data. A bad position fails the call and touches nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from buildtool.compiler.frontend.builder import Builder, Operand, Tensor, Unsupported, element_as, replaced, view
from buildtool.compiler.frontend.operators.registry import translates
from buildtool.compiler.frontend.operators.views import reshaped
from buildtool.compiler.ir.graph import Update, Write
from buildtool.compiler.ir.index import ONE, Index, IndexLike, Shape
from buildtool.compiler.ir.value import TRUE, Value, axes_of, cast, from_index, guarded, indirect, non_negative, where


class Positions:
    """A tensor of positions along a dimension of `extent`. Where `wraps`, negative ones count from the end."""

    def __init__(self, b: Builder, positions: Tensor, extent: Index, wraps: bool = False) -> None:
        if positions.dtype in ("bool", "uint8"):
            raise Unsupported("a mask as an index")
        self._positions, self._extent, self._wraps = positions, extent, wraps
        b.check(positions.shape, self.valid, f"an index is out of range for a size of {extent}")

    def _value(self, *index: IndexLike) -> Value:
        value = cast(self._positions.broadcast(*index), "int64")
        return where(value < 0, value + from_index(self._extent), value) if self._wraps else value

    def valid(self, *index: IndexLike) -> Value:
        value = self._value(*index)
        return (value >= 0) & (value < from_index(self._extent))

    def __call__(self, *index: IndexLike) -> Index:
        return indirect(self._value(*index), self._extent)


def _gathered(b: Builder, x: Tensor, position: Any) -> Tensor:
    """Clamping cannot keep a read inside an empty tensor, so that takes a guard."""
    filled: Value = TRUE
    for extent in x.shape:
        filled = filled & non_negative(extent - 1)
    return b.result(lambda *i: guarded(x(*position(*i)), filled))


def _at_least_one_dimension(x: Tensor) -> Tensor:
    return x if x.rank else reshaped(x, [1])


@translates("embedding")
def embedding(b: Builder, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    rows = Positions(b, ids, table.shape[0])
    return _gathered(b, table, lambda *i: (rows(*i[:-1]), i[-1]))


@translates("index_select.default")
def index_select(b: Builder, x: Tensor, dimension: int, positions: Tensor) -> Tensor:
    x = _at_least_one_dimension(x)
    along = x.dimension(dimension)
    at = Positions(b, positions, x.shape[along])
    return _gathered(b, x, lambda *i: replaced(i, along, at(i[along])) if i else [0])


@translates("gather.default")
def gather(b: Builder, x: Tensor, dimension: int, positions: Tensor, sparse_grad: bool = False) -> Tensor:
    x = _at_least_one_dimension(x)
    along = x.dimension(dimension)
    at = Positions(b, positions, x.shape[along])
    return _gathered(b, x, lambda *i: replaced(i, along, at(*i)))


class Subscript:
    """`x[indices]` with tensors among the indices."""

    def __init__(self, b: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        tensors = {d: index for d, index in enumerate(indices) if index is not None}
        self._positions = {d: Positions(b, index, x.shape[d], wraps=True) for d, index in tensors.items()}
        self._rank, self._span = x.rank, max(index.rank for index in tensors.values())
        adjacent = max(tensors) - min(tensors) + 1 == len(tensors)
        self._first = min(tensors) if adjacent else 0
        joint = [ONE] * self._span
        for index in tensors.values():
            for back, extent in enumerate(reversed(index.shape), 1):
                joint[-back] = joint[-back] if extent is ONE else extent
        kept = [extent for d, extent in enumerate(x.shape) if d not in tensors]
        self.shape: Shape = (*kept[: self._first], *joint, *kept[self._first :])

    def __call__(self, *index: Index) -> Shape:
        joint = index[self._first : self._first + self._span]
        kept = iter(index[: self._first] + index[self._first + self._span :])
        return tuple(self._positions[d](*joint) if d in self._positions else next(kept) for d in range(self._rank))

    def valid(self, *index: Index) -> Value:
        condition: Value = TRUE
        for positions in self._positions.values():
            condition = condition & positions.valid(*index[self._first : self._first + self._span])
        return condition


@translates("index.Tensor", "_unsafe_index")
def index(b: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _gathered(b, x, Subscript(b, x, indices))


def _scattered(b: Builder, x: Tensor, shape: Shape, position: Any, valid: Any, values: Any, combine: str) -> Tensor:
    axes = axes_of(shape)
    point = [axis.index for axis in axes]
    write = Write(axes, tuple(position(*point)), values(*point), valid(*point), combine)
    return reshaped(b.add(Update(x.formula, (write,)), x.shape, x.dtype), b.shape)


@translates("index_put", "_unsafe_index_put")
def index_put(b: Builder, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, add: bool = False) -> Tensor:
    masks = [(d, mask) for d, mask in enumerate(indices) if mask is not None]
    if len(masks) == 1 and masks[0][1].dtype == "bool" and all(extent is ONE for extent in values.shape):
        first, mask = masks[0]
        fill = element_as(values, x.dtype, [0] * values.rank)
        return b.result(lambda *i: where(mask(*i[first : first + mask.rank]), x(*i) + fill if add else fill, x(*i)))
    at = Subscript(b, x, indices)
    fitted = reshaped(values, values.shape[max(values.rank - len(at.shape), 0) :])
    return _scattered(b, x, at.shape, at, at.valid, lambda *i: element_as(fitted, x.dtype, i), "add" if add else "set")


def _scatter(b: Builder, x: Tensor, dimension: int, positions: Tensor, source: Operand, combine: str) -> Tensor:
    x, positions = _at_least_one_dimension(x), _at_least_one_dimension(positions)
    along = x.dimension(dimension)
    at = Positions(b, positions, x.shape[along])

    def value(*index: Index) -> Value:
        return _at_least_one_dimension(source)(*index) if isinstance(source, Tensor) else element_as(source, x.dtype)

    return _scattered(b, x, positions.shape, lambda *i: replaced(i, along, at(*i)), at.valid, value, combine)


@translates("scatter.src", "scatter.value")
def scatter(b: Builder, x: Tensor, dimension: int, positions: Tensor, source: Operand) -> Tensor:
    return _scatter(b, x, dimension, positions, source, "set")


@translates("scatter_add.default")
def scatter_add(b: Builder, x: Tensor, dimension: int, positions: Tensor, source: Tensor) -> Tensor:
    return _scatter(b, x, dimension, positions, source, "add")


@translates("index_copy.default")
def index_copy(b: Builder, x: Tensor, dimension: int, positions: Tensor, source: Tensor) -> Tensor:
    source = _at_least_one_dimension(source)
    along = source.dimension(dimension)
    spread = view(positions, source.shape, lambda *i: positions.broadcast(i[along]))
    return _scatter(b, x, along, spread, source, "set")
