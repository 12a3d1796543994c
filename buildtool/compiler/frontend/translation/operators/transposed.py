"""Transposed convolutions as ordinary ones, by polyphase decomposition.

Outputs that are a stride apart use the same taps, and form one phase.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, view
from buildtool.compiler.frontend.translation.operators.matmuls import convolve, per_dimension
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.ir.graph import NARROWEST_GROUP, Convolution, Update, Write
from buildtool.compiler.ir.index import Index, as_index, ceil_divide, dense_strides, flatten, product, unflatten
from buildtool.compiler.ir.value import TRUE, Value, guarded, inside, where

Steps = tuple[int, ...]

_MOST_SEPARATE_PHASES, _FEWEST_SEPARATE_OUTPUTS = 4, 64


@translates("convolution")
def convolution(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, is_transposed, _, groups = options
    if not is_transposed:
        return convolve(b, x, weight, bias, stride, padding, dilation, groups)
    stride, padding, dilation = (per_dimension(values, weight.rank - 2) for values in (stride, padding, dilation))
    window = [extent.constant or 0 for extent in weight.shape[2:]]
    if set(dilation) != {1} or not all(window):
        return _over_inserted_zeros(b, x, weight, bias, stride, padding, dilation, groups)
    weight = _by_output(weight, groups)
    # Separate phases need no copy to interleave them, but a few outputs would leave each one's GEMM mostly padding.
    is_apart = math.prod(stride) <= _MOST_SEPARATE_PHASES and b.shape[1].bounds[1] >= _FEWEST_SEPARATE_OUTPUTS
    is_apart = is_apart and all(map(operator.ge, window, stride)) and all(size.bounds[0] > 0 for size in b.shape[1:])
    operands = b, x, weight, bias, stride, padding, groups
    if is_apart and weight.shape[0].bounds[1] // groups < NARROWEST_GROUP:
        # A CPU's vectors may run along the rows, where it would store a phase's results one by one.
        return b.by_device(lambda: [_phases_as_channels(*operands)], lambda: [_phase_by_phase(*operands)])[0]
    return (_phase_by_phase if is_apart else _phases_as_channels)(*operands)


def _by_output(weight: Tensor, groups: int) -> Tensor:
    """As an ordinary convolution's: [outputs, inputs of a group, ...]."""
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    shape = [outputs * groups, inputs, *weight.shape[2:]]
    return view(weight, shape, lambda n, c, *at: weight(n // outputs * inputs + c, n % outputs, *at))


def _taps_of(first: Sequence[Any], stride: Steps, counts: Sequence[Index], at: Sequence[Index]) -> Any:
    """A phase's window runs backwards through the weight, a stride at a time."""
    return (start + step * (count - 1 - tap) for start, step, count, tap in zip(first, stride, counts, at, strict=True))


def _phase_by_phase(
    b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Steps, padding: Steps, groups: int
) -> Tensor:
    (outputs, inputs, *window), ones = weight.shape, (1,) * len(stride)

    def phase(starts: Steps) -> Tensor:
        shifts, first = zip(*(divmod(at + p, s) for at, p, s in zip(starts, padding, stride, strict=True)), strict=True)
        taps = [ceil_divide(n - at, s) for n, at, s in zip(window, first, stride, strict=True)]
        kernel = view(
            weight, [outputs, inputs, *taps], lambda n, c, *at: weight(n, c, *_taps_of(first, stride, taps, at))
        )
        before = tuple(count.bounds[1] - 1 - shift for count, shift in zip(taps, shifts, strict=True))
        sizes = [ceil_divide(n - at, s) for n, at, s in zip(b.shape[2:], starts, stride, strict=True)]
        operation = Convolution(x.formula, kernel.formula, bias.formula if bias else None, ones, before, ones, groups)
        return b.add(operation, [*b.shape[:2], *sizes], b.dtype)

    phases = {starts: phase(starts) for starts in itertools.product(*map(range, stride))}
    if len(phases) == 1:
        return phases.popitem()[1]
    writes = []
    for starts, part in phases.items():
        axes = sample, channel, *places = part.formula.axes
        spread = (axis.index * step + start for axis, step, start in zip(places, stride, starts, strict=True))
        if all(extent.bounds[1] for extent in part.shape):
            writes.append(Write(axes, (sample.index, channel.index, *spread), part.formula.value, TRUE, "set"))
    return b.add(Update(None, tuple(writes)), b.shape, b.dtype)


def _phases_as_channels(
    b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Steps, padding: Steps, groups: int
) -> Tensor:
    outputs, inputs, *window = weight.shape
    width = outputs // groups
    phases = as_index(groups), *map(as_index, stride), width
    taps = [ceil_divide(n, s) for n, s in zip(window, stride, strict=True)]

    def of_phase(column: Index, channel: Index, *at: Index) -> Value:
        group, *first, output = unflatten(column, phases)
        source = list(_taps_of(first, stride, taps, at))
        real = functools.reduce(operator.and_, map(inside, source, window))
        return where(real, guarded(weight(group * width + output, channel, *source), real), 0)

    def output_of(column: Index) -> Index:
        return column // product(phases[1:]) * width + column % width

    kernel = view(weight, [product(phases), inputs, *taps], of_phase)
    biases = view(bias, [product(phases)], lambda column: bias(output_of(column))).formula if bias else None
    ones, before = (1,) * len(stride), tuple(count.bounds[1] - 1 for count in taps)
    sizes = [ceil_divide(n + p, s) for n, p, s in zip(b.shape[2:], padding, stride, strict=True)]
    operation = Convolution(x.formula, kernel.formula, biases, ones, before, ones, groups)
    folded = b.add(operation, [x.shape[0], product(phases), *sizes], b.dtype)

    def element(sample: Index, output: Index, *at: Index) -> Value:
        moved = [(position + p, s) for position, p, s in zip(at, padding, stride, strict=True)]
        column = flatten([output // width, *(at % s for at, s in moved), output % width], dense_strides(phases))
        return folded(sample, column, *(position // s for position, s in moved))

    return view(folded, b.shape, element)


def _over_inserted_zeros(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """The flipped kernel, over the input with zeros between its elements."""
    stride, padding, dilation, groups = options
    spatial, window, weight = weight.rank - 2, weight.shape[2:], _by_output(weight, groups)
    reach = [(extent - 1) * spread for extent, spread in zip(window, dilation, strict=True)]

    def spread_out(sample: Index, channel: Index, *at: Index) -> Value:
        moved = [position - reach[d] + padding[d] for d, position in enumerate(at)]
        source = [position // stride[d] for d, position in enumerate(moved)]
        real = inside(0, 1)
        for d in range(spatial):
            real = real & inside(moved[d] % stride[d], 1) & inside(source[d], x.shape[2 + d])
        return where(real, guarded(x(sample, channel, *source), real), 0)

    def flipped(output: Index, channel: Index, *at: Index) -> Value:
        mirrored = (extent - 1 - position for extent, position in zip(window, at, strict=True))
        return weight(output, channel, *mirrored)

    wide = b.compute([*x.shape[:2], *(b.shape[2 + d] + reach[d] for d in range(spatial))], x.dtype, spread_out)
    kernel = view(weight, weight.shape, flipped)
    return convolve(b, wide, kernel, bias, (1,), (0,), dilation, groups)
