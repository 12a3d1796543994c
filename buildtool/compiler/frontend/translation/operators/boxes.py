"""torchvision's operators for detection. Coordinates are rounded just as its kernels for a CPU round them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, element_as, filled, formula_of
from buildtool.compiler.frontend.translation.operators.from_data import true_coordinates
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.sorting import sorting_order
from buildtool.compiler.frontend.translation.operators.views import permuted, reshaped
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Convolution, Overwrite, Write
from buildtool.compiler.ir.index import ZERO, Index, IndexLike, as_index, ceil_divide, minimum
from buildtool.compiler.ir.value import (
    TRUE,
    Reduce,
    Value,
    apply,
    axes_of,
    cast,
    const,
    from_index,
    indirect,
    inside,
    non_negative,
    where,
)

_BLOCK = 64  # boxes, whose overlaps with each other fit in a word
_MOST_SHIFTED = 1000  # boxes, up to which `batched_nms` moves the classes apart and does not compare them
_MOST_SAMPLES = 1 << 12  # along one side of a bin


@torch.library.custom_op("buildtool::batched_nms", mutates_args=())
def batched_nms(boxes: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor, threshold: float) -> torch.Tensor:
    from torchvision import ops

    return ops.batched_nms(boxes, scores, classes, threshold)


@batched_nms.register_fake
def _(boxes: torch.Tensor, *_: object) -> torch.Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@translates("buildtool::batched_nms")
def suppress_by_class(b: Builder, boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    is_few = non_negative(_MOST_SHIFTED - boxes.shape[0])
    step = b.statistic((), boxes.dtype, lambda: where(is_few, b.reduce("max", boxes.shape, boxes) + 1, 0))
    moved = b.statistic(
        boxes.shape, boxes.dtype, lambda i, j: boxes(i, j) + element_as(classes, step.dtype, [i]) * step()
    )
    labels = b.statistic(scores.shape, step.dtype, lambda i: where(is_few, 0, element_as(classes, step.dtype, [i])))
    return suppress(b, moved, scores, threshold, None if is_few is TRUE else labels)


@translates("torchvision::nms")
def suppress(b: Builder, boxes: Tensor, scores: Tensor, threshold: float, labels: Tensor | None = None) -> Tensor:
    """By falling score, a block at a time. Its bits settle it, and its survivors then suppress all later boxes."""
    (count,), dtype = scores.shape, dtypes.computed_as(boxes.dtype)
    if count is ZERO:
        return filled([0], "int64", 0)
    order = sorting_order(b, scores, descending=True)
    if dtype == "float32" and float(np.float32(threshold)) > threshold:  # eager compares with a double
        threshold = float(np.nextafter(np.float32(threshold), np.float32(-1)))

    def ranked(value: Callable[[Index], Value]) -> Tensor:
        return b.variable(Tensor(dtype, formula_of([count], lambda i: value(indirect(order(i), count)))))

    left, top, right, bottom = (ranked(lambda i, side=side: boxes(i, side)) for side in range(4))  # type: ignore[misc]
    area = ranked(lambda i: (boxes(i, 2) - boxes(i, 0)) * (boxes(i, 3) - boxes(i, 1)))
    label = labels and ranked(labels)

    def overlap(i: Index, j: Index) -> Value:
        width, height = (
            apply("max", apply("min", end(i), end(j)) - apply("max", start(i), start(j)), 0)
            for start, end in ((left, right), (top, bottom))
        )
        is_large = width * height / (area(i) + area(j) - width * height) > threshold
        return is_large & apply("eq", label(i), label(j)) if label else is_large

    alive, blocks = b.variable(filled([count], "float32", 1)), b.count(ceil_divide(count, _BLOCK))
    start = blocks.turn.index * _BLOCK

    def own(i: Index) -> Index:
        return minimum(start + i, count - 1)

    def word(bit: Callable[[Index], Value]) -> Value:
        return b.reduce("add", [_BLOCK], lambda j: apply("shift_left", cast(bit(j), "int64"), from_index(j)))

    def settle_block() -> list[Any]:
        hits = b.compute([_BLOCK], "int64", lambda i: word(lambda j: non_negative(j - i - 1) & overlap(own(i), own(j))))
        before = b.compute((), "int64", lambda: word(lambda j: (alive(own(j)) < 1) | ~inside(start + j, count)))
        dead = before()
        for i in range(_BLOCK - 1):
            dead = dead | hits(i) & (dead >> i & 1) - 1
        settled = b.variable(Tensor("int64", formula_of((), lambda: dead)))
        (later,) = axes_of([count - start])

        def suppresses(i: Index) -> Value:
            is_kept = apply("eq", settled() >> from_index(i) & 1, 0)
            return cast(is_kept & non_negative(later.index - i - 1) & overlap(own(i), start + later), "float32")

        stays = where(b.reduce("max", [_BLOCK], suppresses) > 0, 0, alive(start + later))
        b.add(Overwrite(alive.formula, Write((later,), (start + later,), stays, TRUE, "set")), (0,), "bool")
        return []

    b.region(blocks, settle_block, repeats=True)
    (kept,) = true_coordinates(b, alive)
    return b.compute(kept.shape, "int64", lambda i: order(indirect(kept(i), count)))


def _image_of(b: Builder, x: Tensor, regions: Tensor) -> Callable[[Index], Index]:
    def number(region: Index) -> Value:
        return cast(regions(region, 0), "int64")

    def is_valid(region: Index) -> Value:
        return (number(region) >= 0) & (number(region) < from_index(x.shape[0]))

    b.check(regions.shape[:1], is_valid, "a box names an image that the batch does not have")
    return lambda region: indirect(number(region), x.shape[0])


def _channels_last(b: Builder, x: Tensor) -> Tensor:
    """So that a pixel's channels are loaded as vectors."""
    return permuted(b.variable(permuted(x, [0, 2, 3, 1])), [0, 3, 1, 2])


@dataclass(frozen=True)
class _Samples:
    """Along one side, for each box, bin and sample: the pixel before it, and the weights of that and the next."""

    before: Tensor
    weights: tuple[Tensor, Tensor]
    counts: Tensor  # for each box


@translates("torchvision::roi_align")
def roi_align(b: Builder, x: Tensor, regions: Tensor, scale: float, *options: Any) -> Tensor:
    (*bins, ratio, aligned), dtype = options, dtypes.computed_as(x.dtype)
    (boxes, _), image, x = regions.shape, _image_of(b, x, regions), _channels_last(b, x)

    def along(side: int, length: Index, bins: IndexLike) -> _Samples:
        def start(box: Index, corner: int = 0) -> Value:
            return regions(box, side + corner) * scale - 0.5 * aligned

        def size(box: Index) -> Value:
            whole = start(box, 2) - start(box)
            return (whole if aligned else apply("max", whole, 1)) / element_as(as_index(bins), dtype)

        counts = b.statistic([boxes], dtype, lambda box: const(ratio, dtype) if ratio > 0 else apply("ceil", size(box)))

        def part(number: int, box: Index, bin: Index, sample: Index) -> Value:
            at = (
                start(box)
                + element_as(bin, dtype) * size(box)
                + (element_as(sample, dtype) + 0.5) * size(box) / counts(box)
            )
            is_real = (at >= -1) & (at <= element_as(length, dtype)) & (element_as(sample, dtype) < counts(box))
            at = where(is_real, apply("min", apply("max", at, 0), element_as(length - 1, dtype)), 0)
            share = at - apply("floor", at)
            return cast(at, "int32") if number == 0 else where(is_real, 1 - share if number == 1 else share, 0)

        # A table's memory would be set aside for the most samples possible.
        shape = [boxes, bins, ratio if ratio > 0 else _MOST_SAMPLES]
        message = f"a box has over {_MOST_SAMPLES} samples along one side of a bin"
        b.check([boxes * (ratio <= 0)], lambda box: counts(box) <= _MOST_SAMPLES, message)
        parts = [formula_of(shape, lambda *i, number=number: part(number, *i)) for number in range(3)]
        before, *weights = (
            b.statistic(shape, each.value.dtype, each) if ratio > 0 else Tensor(each.value.dtype, each)
            for each in parts
        )
        return _Samples(before, (weights[0], weights[1]), counts)

    down, across = along(2, x.shape[2], bins[0]), along(1, x.shape[3], bins[1])

    def element(box: Index, row: Index, column: Index, channel: Index) -> Value:
        def sample(i: Index, j: Index) -> Value:
            def corner(lower: int, right: int) -> Value:
                y = indirect(cast(down.before(box, row, i), "int64") + lower, x.shape[2])
                at = indirect(cast(across.before(box, column, j), "int64") + right, x.shape[3])
                weight = down.weights[lower](box, row, i) * across.weights[right](box, column, j)
                return weight * x(image(box), channel, y, at)

            total = corner(0, 0) + corner(0, 1) + corner(1, 0) + corner(1, 1)
            ends = [cast(side.counts(box), "int64") for side in (down, across)]
            return total if ratio > 0 else where((from_index(i) < ends[0]) & (from_index(j) < ends[1]), total, 0)

        total = b.reduce("add", [down.before.shape[2], across.before.shape[2]], sample)
        return total / apply("max", down.counts(box) * across.counts(box), 1)

    return permuted(b.variable(b.compute([boxes, *bins, x.shape[1]], b.dtype, element)), [0, 3, 1, 2])


@translates("torchvision::roi_pool")
def roi_pool(b: Builder, x: Tensor, regions: Tensor, scale: float, *bins: IndexLike) -> tuple[Tensor, Tensor]:
    (boxes, _), dtype, image = regions.shape, dtypes.computed_as(x.dtype), _image_of(b, x, regions)
    x = _channels_last(b, x)

    def along(side: int, length: Index, bins: IndexLike) -> tuple[Tensor, Tensor]:
        def edge(box: Index, corner: int) -> Value:
            exact = cast(regions(box, side + corner) * scale, "float64")
            return cast(apply("trunc", exact + apply("copysign", 0.5, exact)), dtype)

        def bound(rounding: str, box: Index, bin: Index) -> Value:
            size = apply("max", edge(box, 2) - edge(box, 0) + 1, 1) / element_as(as_index(bins), dtype)
            at = apply(rounding, element_as(bin, dtype) * size) + edge(box, 0)
            return apply("min", apply("max", at, 0), element_as(length, dtype))

        first = b.compute([boxes, bins], "int64", lambda box, bin: bound("floor", box, bin))
        end = b.compute([boxes, bins], "int64", lambda box, bin: bound("ceil", box, bin + 1))
        return first, end

    (top, bottom), (left, right) = along(2, x.shape[2], bins[0]), along(1, x.shape[3], bins[1])

    def over_bin(op: Any, value: Callable[..., Value], *index: Index) -> Value:
        box, row, column, channel = index

        def term(i: Index, j: Index) -> Value:
            y, at = top(box, row) + from_index(i), left(box, column) + from_index(j)
            pixel = x(image(box), channel, indirect(y, x.shape[2]), indirect(at, x.shape[3]))
            height, width = bottom(box, row) - top(box, row), right(box, column) - left(box, column)
            is_real = (from_index(i) < height) & (from_index(j) < width) & apply("eq", pixel, pixel)
            found = value(pixel, y * from_index(x.shape[3]) + at)
            return where(is_real, found, Reduce(op, (), found).neutral)

        return b.reduce(op, x.shape[2:], term)

    def is_empty(box: Index, row: Index, column: Index, _: Index) -> Value:
        return (bottom(box, row) <= top(box, row)) | (right(box, column) <= left(box, column))

    def place(*i: Index) -> Value:
        first = over_bin("min", lambda pixel, at: where(pixel < best(*i), 2**62, at), *i)
        return where(is_empty(*i), -1, first)

    shape, lowest = [boxes, *bins, x.shape[1]], float(np.finfo(dtype).min)

    def largest(*i: Index) -> Value:
        return where(is_empty(*i), 0, apply("max", over_bin("max", lambda pixel, _: pixel, *i), lowest))

    best = b.compute(shape, b.dtype, largest)
    return permuted(b.variable(best), [0, 3, 1, 2]), permuted(b.compute(shape, "int32", place), [0, 3, 1, 2])


@translates("torchvision::deform_conv2d")
def deformable_convolution(
    b: Builder, x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """Samples each window, and then convolves with a window of one."""
    strides, padding, dilation, (groups, offset_groups, is_masked) = (
        options[:2],
        options[2:4],
        options[4:6],
        options[6:],
    )
    (batch, _, *size), (outputs, inputs, height, width) = b.shape, weight.shape
    dtype, taps = dtypes.computed_as(x.dtype), height * width

    def place(side: int, sample: Index, y: Index, at: Index, group: Index, tap: Index) -> Value:
        start = (y, at)[side] * strides[side] - padding[side] + (tap // width, tap % width)[side] * dilation[side]
        return element_as(start, dtype) + offsets(sample, (group * taps + tap) * 2 + side, y, at)

    def corner(part: int, sample: Index, y: Index, at: Index, group: Index, tap: Index, number: Index) -> Value:
        share = mask(sample, group * taps + tap, y, at) if is_masked else const(1, dtype)
        wholes = []
        for side, is_next in enumerate((non_negative(number - 2), non_negative(number % 2 - 1))):
            exact = place(side, sample, y, at, group, tap)
            below = apply("floor", exact)
            whole = below + cast(is_next, dtype)
            is_real = (whole >= 0) & (whole < element_as(x.shape[2 + side], dtype))
            share = share * where(is_real, where(is_next, exact - below, 1 - (exact - below)), 0)
            wholes.append(where(is_real, whole, 0))
        return share if part == 2 else wholes[part]

    shape = [batch, *size, offset_groups, taps, 4]
    rows, columns, shares = (
        b.statistic(shape, kind, lambda *i, part=part: corner(part, *i))
        for part, kind in enumerate(("int32", "int32", dtype))
    )
    sharing, x = x.shape[1] // offset_groups, _channels_last(b, x)

    def sampled(sample: Index, y: Index, at: Index, tap: Index, group: Index, channel: Index) -> Value:
        def term(number: Index) -> Value:
            index = sample, y, at, group, tap, number
            places = (indirect(cast(table(*index), "int64"), x.shape[2 + n]) for n, table in enumerate((rows, columns)))
            return shares(*index) * x(sample, group * sharing + channel, *places)

        return b.reduce("add", [4], term)

    windows = b.compute([batch, *size, taps, offset_groups, sharing], x.dtype, sampled)
    windows = reshaped(windows, [batch, *size, taps, groups, inputs])
    spread = permuted(reshaped(permuted(windows, [0, 1, 2, 4, 3, 5]), [batch, *size, taps * x.shape[1]]), [0, 3, 1, 2])
    flat = reshaped(permuted(weight, [0, 2, 3, 1]), [outputs, taps * inputs, 1, 1])
    operation = Convolution(spread.formula, flat.formula, bias.formula, (1, 1), (0, 0), (1, 1), groups)
    return b.add(operation, b.shape, b.dtype)
