"""Interpolation, and reflection and replication padding. Coordinates are rounded just as eager rounds them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from buildtool.compiler.frontend.translation.builder import (
    Builder,
    Scalar,
    Tensor,
    Unsupported,
    element_as,
    formula_of,
    replaced,
    view,
)
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Compute
from buildtool.compiler.ir.index import Index, IndexLike, ceil_divide, maximum, minimum
from buildtool.compiler.ir.value import (
    TRUE,
    Value,
    apply,
    cast,
    const,
    from_index,
    guarded,
    indirect,
    inside,
    non_negative,
    where,
)

Resize = Callable[[Builder, Tensor, int, "Scale"], Tensor]
_VECTOR = 16  # taps: a long filter is padded with zeros to whole vectors


class Scale:
    """How one dimension's new positions map to its old ones."""

    def __init__(self, old: Index, new: Index, factor: Scalar | None, align_corners: bool, dtype: str) -> None:
        self.old, self.new, self.factor, self.align_corners, self.dtype = old, new, factor, align_corners, dtype
        if align_corners:
            self.step = where(non_negative(new - 2), self.real(old - 1) / self.real(new - 1), 0)
        else:
            given = factor and cast(1 / element_as(factor, "float64"), dtype)
            self.step = given if isinstance(given, Value) else self.real(old) / self.real(new)

    def ignoring_factor(self, ratios: Sequence[int], when: Value = TRUE) -> Scale:
        """Eager takes the sizes' own ratio in place of the factor, where that ratio is one of these."""
        scale = copy.copy(self)
        for ratio in ratios if self.factor and not self.align_corners else ():
            scale.step = where(when & inside(self.new - self.old * ratio, 1), 1 / ratio, scale.step)
        return scale

    @property
    def repeats(self) -> int | None:
        """How often the nearest rule takes each old position, where floating point is exact."""
        return next((n for n in (1, 2, 4, 8) if self.new is self.old * n and self.factor in (None, n)), None)

    def real(self, index: Index) -> Value:
        return element_as(index, self.dtype)

    def source(self, at: Index) -> Value:
        return self.step * self.real(at) if self.align_corners else self.step * (self.real(at) + 0.5) - 0.5

    def clamped(self, position: Value, shift: int = 0) -> Index:
        return indirect(cast(position + shift if shift else position, "int64"), self.old)


def _nearest(exact: bool, b: Builder, x: Tensor, along: int, scale: Scale) -> Tensor:
    shape = replaced(x.shape, along, scale.new)
    if times := scale.repeats:  # a view needs no gather
        return view(x, shape, lambda *i: x(*replaced(i, along, i[along] // times)))

    def source(at: Index) -> Index:
        return scale.clamped(apply("floor", (scale.real(at) + 0.5 * exact) * scale.step))

    return b.compute(shape, x.dtype, lambda *i: x(*replaced(i, along, source(i[along]))))


_NEAREST, _NEAREST_EXACT = partial(_nearest, False), partial(_nearest, True)


def _linear(b: Builder, x: Tensor, along: int, scale: Scale) -> Tensor:
    def element(*index: Index) -> Value:
        source = apply("max", scale.source(index[along]), 0)
        below = apply("min", apply("floor", source), scale.real(scale.old - 1))
        share = apply("min", source - below, 1)
        first, second = (x(*replaced(index, along, scale.clamped(below, shift))) for shift in (0, 1))
        return first * (1 - share) + second * share

    return x if scale.new is scale.old else b.statistic(replaced(x.shape, along, scale.new), x.dtype, element)


def cubic_weight(distance: Value, slope: float = -0.75) -> Value:
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * slope
    return where(distance < 1, near, where(distance < 2, far, 0))


def _cubic(b: Builder, x: Tensor, along: int, scale: Scale) -> Tensor:
    def element(*index: Index) -> Value:
        source = scale.source(index[along])
        below = apply("floor", source)
        first, *others = (
            x(*replaced(index, along, scale.clamped(below, shift))) * cubic_weight(apply("abs", source - below - shift))
            for shift in range(-1, 3)
        )
        return sum(others, first)

    return b.statistic(replaced(x.shape, along, scale.new), x.dtype, element)


def _filter(reach: int, distance: Value, slope: float) -> Value:
    return apply("max", 1 - apply("abs", distance), 0) if reach == 1 else cubic_weight(apply("abs", distance), slope)


@dataclass(frozen=True)
class _Taps:
    """Each new position takes a weighted sum of old ones from `first` on."""

    first: Callable[[Index], Value]
    weights: Tensor  # [new positions, taps]
    is_inside: bool = False  # whether every tap is, so that they can be loaded as one vector

    def source(self, x: Tensor, along: int, index: Sequence[Index], tap: Index) -> Value:
        first, old = cast(self.first(index[along]), "int64"), x.shape[along]
        if self.is_inside:
            return x(*replaced(index, along, indirect(first, old - self.weights.shape[1] + 1) + tap))
        return x(*replaced(index, along, indirect(first + from_index(tap), old)))


def _stretched(reach: int, b: Builder, scale: Scale) -> _Taps:
    """The filter, which has this `reach` to each side, is stretched by the downsampling ratio."""
    widest = ceil_divide(scale.old, maximum(scale.new - int(scale.align_corners), 1))
    taps, stretch = widest * (2 * reach) + 2, apply("max", scale.step, 1)
    taps = minimum(ceil_divide(taps, _VECTOR) * _VECTOR if taps.bounds[1] > _VECTOR // 2 else taps, scale.old)

    def first_used(at: Index) -> Value:
        return apply("max", apply("trunc", scale.step * (scale.real(at) + 0.5) - stretch * reach + 0.5), 0)

    def first(at: Index) -> Value:
        return apply("min", first_used(at), scale.real(scale.old - taps))

    def weight(at: Index, tap: Index) -> Value:
        position = first(at) + scale.real(tap)
        distance = (position - scale.step * (scale.real(at) + 0.5) + 0.5) / stretch
        return where(position >= first_used(at), _filter(reach, distance, -0.5), 0)

    raw = b.statistic([scale.new, taps], scale.dtype, weight)
    totals = b.statistic([scale.new], scale.dtype, lambda at: b.reduce("add", [taps], partial(raw, at)))
    shares = b.statistic(
        raw.shape, scale.dtype, lambda at, tap: raw(at, tap) / where(apply("eq", totals(at), 0), 1, totals(at))
    )
    return _Taps(b.compute([scale.new], "int64", first), shares, is_inside=True)


def _plain(reach: int, b: Builder, scale: Scale) -> _Taps:
    """The weights of places beyond the border go to the border."""

    def place(at: Index, step: int) -> tuple[Value, Value]:
        source = scale.source(at) if reach == 2 else apply("max", scale.source(at), 0)
        below = apply("min", apply("floor", source), scale.real(scale.old - 1))
        clamped = apply("min", apply("max", below + step, 0), scale.real(scale.old - 1))
        return clamped, _filter(reach, step - apply("min", source - below, 1), -0.75)

    def weight(at: Index, tap: Index) -> Value:
        places = [place(at, step) for step in range(1 - reach, reach + 1)]
        first, *others = (where(apply("eq", to, places[0][0] + scale.real(tap)), share, 0) for to, share in places)
        return sum(others, first)

    first = b.compute([scale.new], "int64", lambda at: place(at, 1 - reach)[0])
    return _Taps(first, b.statistic([scale.new, 2 * reach], scale.dtype, weight))


def _antialiased(reach: int, b: Builder, x: Tensor, along: int, scale: Scale) -> Tensor:
    if scale.new is scale.old:
        return x
    taps = _stretched(reach, b, scale)

    def element(*index: Index) -> Value:
        def term(tap: Index) -> Value:
            weight = taps.weights(index[along], tap)
            return where(apply("eq", weight, 0), 0, taps.source(x, along, index, tap) * weight)

        return b.reduce("add", taps.weights.shape[1:], term)

    return b.statistic(replaced(x.shape, along, scale.new), x.dtype, element)


def _in_fixed_point(
    taps_of: Callable[..., _Taps], reach: int, b: Builder, x: Tensor, along: int, scale: Scale
) -> Tensor:
    """As eager resizes bytes: weights have as many bits as fit in an int16, and each pass rounds to a byte."""
    if scale.new is scale.old:
        return x
    taps = taps_of(reach, b, scale)
    largest = b.statistic((), "float64", lambda: b.reduce("max", taps.weights.shape, taps.weights))

    def fits(bit: Index) -> Value:
        return cast(largest() * apply("exp2", element_as(bit + 1, "float64")) + 0.5 < 2**15, "int32")

    def whole(at: Index, tap: Index) -> Value:
        scaled = taps.weights(at, tap) * cast(apply("shift_left", 1, bits()), "float64")
        return apply("trunc", scaled + apply("copysign", 0.5, scaled))

    bits = b.compute((), "int32", lambda: b.reduce("add", [22], fits))
    weights = b.compute(taps.weights.shape, "int32", whole)

    def element(taps: _Taps, *index: Index) -> Value:
        def term(tap: Index) -> Value:
            return cast(taps.source(x, along, index, tap), "int32") * weights(index[along], tap)

        total = b.reduce("add", weights.shape[1:], term) + apply("shift_left", 1, bits() - 1)
        rounded = cast(apply("min", apply("max", total >> bits(), 0), 255), "uint8")
        is_idle = inside(scale.new - scale.old, 1)
        return where(is_idle, guarded(x(*index), is_idle), rounded)

    def resized(taps: _Taps) -> list[Tensor]:
        return [b.compute(replaced(x.shape, along, scale.new), "uint8", partial(element, taps))]

    def from_table() -> list[Tensor]:
        """A CPU would otherwise work out each first position again for each row, in scalar float64."""
        return resized(replace(taps, first=b.add(Compute(formula_of([scale.new], taps.first)), [scale.new], "int64")))

    return b.by_device(from_table, partial(resized, taps))[0]


_SMOOTH_LINEAR, _SMOOTH_CUBIC = partial(_antialiased, 1), partial(_antialiased, 2)
_FOR_BYTES: dict[Resize, Resize] = {
    _linear: partial(_in_fixed_point, _plain, 1),
    _cubic: partial(_in_fixed_point, _plain, 2),
    _SMOOTH_LINEAR: partial(_in_fixed_point, _stretched, 1),
    _SMOOTH_CUBIC: partial(_in_fixed_point, _stretched, 2),
}


def _shortcuts(resize: Resize, b: Builder, x: Tensor) -> tuple[Sequence[int], Value]:
    """The ratios at which eager's kernel on a CPU ignores the scale factor, and when it uses that kernel."""
    if resize is not _NEAREST:
        return (() if resize in (_NEAREST_EXACT, _cubic) else (1,)), TRUE
    vectorised = non_negative(x.shape[1] - 4) & const(x.rank > 3 and b.call.is_channels_last(), "bool")
    return (1, 2), vectorised | non_negative(128 - b.shape[2] - b.shape[3]) if x.rank == 4 else vectorised


def _resize(resize: Resize, smooth: bool, b: Builder, x: Tensor, _: Any, *options: Any) -> Tensor:
    if smooth and not dtypes.is_float(x.dtype) and resize not in _FOR_BYTES:
        raise Unsupported("integers; convert them with .float() first")
    is_bytes = smooth and x.dtype == "uint8"
    align_corners, *factors = options if smooth else (False, *options)
    factors = list(factors[0]) if factors and isinstance(factors[0], list) else factors
    factors += [None] * (x.rank - 2 - len(factors))
    dtype = "float64" if smooth and x.dtype in ("float64", "uint8") else "float32"
    shortcuts = _shortcuts(resize, b, x) if any(factors) else ((), TRUE)
    # Rows are whole vectors, so it pays to drop them first. Bytes are rounded after each pass, in eager's order.
    is_shrunk_first = resize in (_SMOOTH_LINEAR, _SMOOTH_CUBIC) and not is_bytes
    for along in range(2, x.rank)[:: 1 if is_shrunk_first else -1]:
        scale = Scale(x.shape[along], b.shape[along], factors[along - 2], align_corners, dtype)
        x = (
            _FOR_BYTES[resize](b, x, along, scale)
            if is_bytes
            else resize(b, x, along, scale.ignoring_factor(*shortcuts))
        )
    return b.result(x)


for _count, _linear_name in {1: "linear", 2: "bilinear", 3: "trilinear"}.items():
    translates(f"upsample_nearest{_count}d")(partial(_resize, _NEAREST, False))
    translates(f"_upsample_nearest_exact{_count}d")(partial(_resize, _NEAREST_EXACT, False))
    translates(f"upsample_{_linear_name}{_count}d")(partial(_resize, _linear, True))
translates("upsample_bicubic2d")(partial(_resize, _cubic, True))
translates("_upsample_bilinear2d_aa")(partial(_resize, _SMOOTH_LINEAR, True))
translates("_upsample_bicubic2d_aa")(partial(_resize, _SMOOTH_CUBIC, True))


DIFFERENTIABLE_RESIZES: dict[str, Resize] = {
    **{f"upsample_nearest{count}d": _NEAREST for count in (1, 2, 3)},
    **{f"_upsample_nearest_exact{count}d": _NEAREST_EXACT for count in (1, 2, 3)},
    **{f"upsample_{name}d": _linear for name in ("linear1", "bilinear2", "trilinear3")},
    "upsample_bicubic2d": _cubic,
}
_LIBRARY = torch.library.Library("buildtool", "FRAGMENT")
_LIBRARY.define("resize_backward(Tensor gradient, SymInt[] shape, str name, bool corners, float[] factors) -> Tensor")
torch.library.register_fake("buildtool::resize_backward", lambda x, shape, *_: x.new_empty(shape), lib=_LIBRARY)


@translates("buildtool::resize_backward")
def resize_backward(b: Builder, gradient: Tensor, _: Any, name: str, align_corners: bool, factors: Any) -> Tensor:
    resize, factors = DIFFERENTIABLE_RESIZES[name], factors or [None] * (gradient.rank - 2)
    for along in range(2, gradient.rank):
        dtype = "float64" if resize in (_linear, _cubic) and gradient.dtype == "float64" else "float32"
        scale = Scale(b.shape[along], gradient.shape[along], factors[along - 2], align_corners, dtype)
        gradient = _spread_back(resize, b, gradient, along, scale.ignoring_factor((1,) * (resize is _linear)))
    return b.result(gradient)


def _spread_back(resize: Resize, b: Builder, gradient: Tensor, along: int, scale: Scale) -> Tensor:
    """Each old position gathers from the new ones near it. Its weights are what resizing gives for a one there."""
    shape = replaced(gradient.shape, along, scale.old)
    if resize in (_NEAREST, _NEAREST_EXACT) and (times := scale.repeats):

        def summed(*index: Index) -> Value:
            first, *others = (gradient(*replaced(index, along, index[along] * times + n)) for n in range(times))
            return sum(others, first)

        return b.statistic(shape, gradient.dtype, summed)
    reach = 1 if resize is _linear else 2 if resize is _cubic else 0.5
    taps = minimum(ceil_divide((scale.new + 1) * int(2 * reach), maximum(scale.old - 1, 1)) + 3, scale.new)
    taps = scale.new if scale.old.bounds[0] < 2 and scale.align_corners else taps
    one_hot = Tensor(scale.dtype, formula_of([scale.old] * 2, lambda i, j: cast(inside(i - j, 1), scale.dtype)))
    shares = resize(_Unstored(), one_hot, 1, scale)  # type: ignore[arg-type]

    def first(at: Index) -> Value:
        nearest = (scale.real(at) - reach + 0.5 * (not scale.align_corners)) / apply("max", scale.step, 1e-30)
        return apply("min", apply("max", nearest - 1, 0), scale.real(scale.new - taps))

    firsts = b.compute([scale.old], "int64", first)

    def source(at: Index, tap: Index) -> Index:
        return indirect(firsts(at), scale.new - taps + 1) + tap

    weights = b.statistic([taps, scale.old], scale.dtype, lambda tap, at: shares(at, source(at, tap)))

    def element(*index: Index) -> Value:
        def term(tap: Index) -> Value:
            part = gradient(*replaced(index, along, source(index[along], tap)))
            weight = cast(weights(tap, index[along]), part.dtype)
            return where(apply("eq", weight, 0), 0, part * weight)

        return b.reduce("add", [taps], term)

    return b.statistic(shape, gradient.dtype, element)


class _Unstored:
    """Stands in for a Builder, to get a result as a formula."""

    def compute(self, shape: Sequence[IndexLike], dtype: str, element: Callable[..., Value]) -> Tensor:
        return Tensor(dtype, formula_of(shape, element))

    statistic = compute


def _pad(reflects: bool, b: Builder, x: Tensor, padding: Sequence[IndexLike]) -> Tensor:
    def source(at: Index, extent: Index) -> Index:
        mirrored = minimum(maximum(at, -at), 2 * (extent - 1) - at) if reflects else at
        return maximum(minimum(mirrored, extent - 1), 0)

    for number, amount in enumerate(padding if reflects else ()):
        b.require(non_negative(x.shape[-1 - number // 2] - 1 - amount), "the padding is wider than what it reflects")

    def element(*index: Index) -> Value:
        moved = list(index)
        for back, before in enumerate(padding[::2], 1):
            moved[-back] = source(index[-back] - before, x.shape[-back])
        return x(*moved)

    return b.result(element)


for _count in (1, 2, 3):
    translates(f"reflection_pad{_count}d")(partial(_pad, True))
    translates(f"replication_pad{_count}d")(partial(_pad, False))
