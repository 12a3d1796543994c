"""Views: operators that only rearrange elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, Unsupported, replaced, view
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.sizes import UnknownSize
from buildtool.compiler.ir.index import (
    ZERO,
    Index,
    IndexLike,
    Shape,
    as_index,
    ceil_divide,
    dense_strides,
    flatten,
    maximum,
    minimum,
    never_negative,
    product,
    unflatten,
)
from buildtool.compiler.ir.value import Value, inside, non_negative


@translates("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg")
def same(b: Builder, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x


def reshaped(x: Tensor, shape: Sequence[IndexLike]) -> Tensor:
    target = tuple(map(as_index, shape))
    groups = _matching_groups(x.shape, target)

    def element(*index: Index) -> Value:
        source: list[Index] = []
        for old, new in groups:
            source += unflatten(flatten(index[new], dense_strides(target[new])), x.shape[old])
        return x(*source)

    return view(x, target, element)


def _matching_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Splits both shapes into groups with equal numbers of elements, which keeps the indices simple."""
    cuts = [(0, 0)]
    for mine in range(1, len(old)):
        ends = range(cuts[-1][1] + 1, len(new))
        size = product(old[cuts[-1][0] : mine])
        theirs = next((end for end in ends if product(new[cuts[-1][1] : end]) is size and size is not ZERO), None)
        if theirs is not None:
            cuts.append((mine, theirs))
    cuts.append((len(old), len(new)))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise(cuts)]


@translates(
    "view.default", "_unsafe_view", "reshape", "reshape_as", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze"
)
def reshape(b: Builder, x: Tensor, *_: Any) -> Tensor:
    return reshaped(x, b.shape)


def expanded(x: Tensor, shape: Sequence[IndexLike]) -> Tensor:
    return view(x, shape, x.broadcast)


@translates("expand", "expand_as", "broadcast_to")
def expand(b: Builder, x: Tensor, *_: Any, implicit: bool = False) -> Tensor:
    return expanded(x, b.shape)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [x.dimension(number) for number in order]
    return view(x, [x.shape[d] for d in order], lambda *i: x(*(i[order.index(d)] for d in range(x.rank))))


def transposed(x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    order = list(range(x.rank))
    if x.rank > 1:
        order[first], order[second] = order[second], order[first]
    return permuted(x, order)


def along_last(x: Tensor, dimension: int) -> Tensor:
    """With `dimension` and the last one swapped. A scalar gets a dimension."""
    return transposed(x, dimension) if x.rank else reshaped(x, [1])


@translates("permute")
def permute(b: Builder, x: Tensor, order: Sequence[int]) -> Tensor:
    return permuted(x, order)


@translates("transpose", "t")
def transpose(b: Builder, x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    return transposed(x, first, second)


def from_start(position: IndexLike, extent: Index) -> Index:
    """A position that may count from the end, counted from the start."""
    position = as_index(position)
    if never_negative(position):
        return position
    if never_negative(-1 - position):
        return position + extent
    return position - minimum(maximum(position, -1), 0) * extent


def slice_start(start: IndexLike | None, extent: Index) -> Index:
    return ZERO if start is None else maximum(from_start(start, extent), 0)


def _window(b: Builder, x: Tensor, dimension: int, start: Index, length: Index, step: IndexLike = 1) -> Tensor:
    result = view(x, replaced(x.shape, dimension, length), lambda *i: x(*_moved(i, dimension, start, step)))
    # Export takes every dim to be at least 2, and may have sized the window accordingly.
    room = x.shape[dimension] - start - (length - 1) * step - 1
    if b.is_partial or any(symbol.from_data for symbol in room.symbols):
        b.require(non_negative(room) | non_negative(-length), f"{length} elements are taken from {x.shape[dimension]}")
        return result
    smallest = {symbol.name: symbol.low for symbol in room.symbols | length.symbols}
    if length.at(smallest) > 0 and room.at(smallest) < 0:
        raise Unsupported(f"{length} elements taken from {x.shape[dimension]}, which can be fewer; raise the dim's min")
    return result


def _moved(index: Sequence[Index], dimension: int, start: Index, step: IndexLike) -> tuple[Index, ...]:
    return replaced(index, dimension, start + index[dimension] * step)


@translates("slice.Tensor")
def take_slice(
    b: Builder, x: Tensor, dimension: int = 0, start: IndexLike | None = None, end: Any = None, step: IndexLike = 1
) -> Tensor:
    dimension = x.dimension(dimension)
    extent = x.shape[dimension]
    first = slice_start(start, extent)
    try:
        length = b.shape[dimension]
    except UnknownSize:  # tracing could not tell where the ends fall
        stop = extent if end is None else minimum(from_start(end, extent), extent)
        length = ceil_divide(maximum(stop - first, 0), step)
    return _window(b, x, dimension, first, length, step)


@translates("narrow.default")
def narrow(b: Builder, x: Tensor, dimension: int, start: IndexLike, length: IndexLike) -> Tensor:
    dimension = x.dimension(dimension)
    first = from_start(start, x.shape[dimension])
    b.require(non_negative(first), "narrow starts before its tensor")
    return _window(b, x, dimension, first, as_index(length))


def _plane(x: Tensor, dimension: int, position: IndexLike) -> Tensor:
    shape = x.shape[:dimension] + x.shape[dimension + 1 :]
    return view(x, shape, lambda *i: x(*i[:dimension], position, *i[dimension:]))


def checked_position(b: Builder, position: IndexLike, extent: Index) -> Index:
    at = from_start(position, extent)
    message = f"index {position} is out of range for a size of {extent}"
    if any(symbol.from_data for symbol in at.symbols):  # the host knows it, which spares a loop a launch in each turn
        b.require(inside(at, extent), message)
        return at
    b.check((), lambda: inside(at, extent), message)
    return maximum(minimum(at, extent - 1), 0)


@translates("select.int")
def select(b: Builder, x: Tensor, dimension: int, position: IndexLike) -> Tensor:
    dimension = x.dimension(dimension)
    return _plane(x, dimension, checked_position(b, position, x.shape[dimension]))


@translates("unbind.int")
def unbind(b: Builder, x: Tensor, dimension: int = 0) -> list[Tensor]:
    return [_plane(x, x.dimension(dimension), position) for position in range(len(b.results))]


@translates("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
def split(b: Builder, x: Tensor, _: Any, dimension: int = 0) -> list[Tensor]:
    dimension, start, parts = x.dimension(dimension), ZERO, []
    for part in b.results:
        parts.append(_window(b, x, dimension, start, part.shape[dimension]))
        start += part.shape[dimension]
    return parts


@translates("flip")
def flip(b: Builder, x: Tensor, dimensions: Sequence[int]) -> Tensor:
    flipped = {x.dimension(number) for number in dimensions}
    return view(x, x.shape, lambda *i: x(*(x.shape[d] - 1 - at if d in flipped else at for d, at in enumerate(i))))


@translates("repeat")
def repeat(b: Builder, x: Tensor, _: Any) -> Tensor:
    added = len(b.shape) - x.rank
    return view(x, b.shape, lambda *i: x(*(at % extent for at, extent in zip(i[added:], x.shape, strict=True))))


@translates("roll")
def roll(b: Builder, x: Tensor, shifts: Sequence[IndexLike], dimensions: Sequence[int] = ()) -> Tensor:
    rolled = x if dimensions else reshaped(x, [product(x.shape)])
    for shift, dimension in zip(shifts, dimensions or [0], strict=True):
        rolled = _rolled(rolled, rolled.dimension(dimension), as_index(shift))
    return reshaped(rolled, x.shape)


def _rolled(x: Tensor, dimension: int, shift: Index) -> Tensor:
    extent = x.shape[dimension]
    return view(x, x.shape, lambda *i: x(*replaced(i, dimension, (i[dimension] + -shift % extent) % extent)))


@translates("unfold")
def unfold(b: Builder, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.rank:
        return expanded(x, b.shape)
    dimension = x.dimension(dimension)
    return view(x, b.shape, lambda *i: x(*_moved(i[:-1], dimension, i[-1], step)))


@translates("diagonal.default")
def diagonal(b: Builder, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    starts = {x.dimension(first): max(-offset, 0), x.dimension(second): max(offset, 0)}

    def element(*index: Index) -> Value:
        others = iter(index[:-1])
        return x(*(index[-1] + starts[d] if d in starts else next(others) for d in range(x.rank)))

    return view(x, b.shape, element)
