"""Linear layers and convolutions whose inputs lie on one grid, as 8-bit GEMMs.

Rounding is an ordinary pointwise kernel, so it becomes the epilogue of whatever made the inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Convolution, Linear, Node, Operation
from buildtool.compiler.ir.grids import OnGrid, as_arithmetic
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, maximum, minimum, product, unflatten
from buildtool.compiler.ir.value import (
    TRUE,
    Apply,
    Const,
    Formula,
    Value,
    apply,
    axes_of,
    cast,
    const,
    guarded,
    inside,
    non_negative,
    reduce,
    reinterpret,
    where,
)
from buildtool.compiler.lowering import quantised
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.convolution import channels_last, padded, source_of, window_rows, within
from buildtool.compiler.lowering.matmul import gemm_axes, lower_gemm
from buildtool.compiler.passes.grids import multiplies_steps, reads_pixels

_ROUNDER = 1.5 * 2**23  # adding it rounds a small float, and leaves the integer in its low bits
_ROUNDER_BITS = 0x4B400000
_PIXEL = 4  # elements, with one of padding


@dataclass(frozen=True)
class _Border:
    """How much of a window lies in the padding, before and after the input along one dimension."""

    before: Index
    after: Index
    reach: int
    dilation: int


def has_fixed_scales(context: Context, node: Node, layer: Operation) -> bool:
    if not isinstance(layer, Linear | Convolution) or not isinstance(layer.x.value, OnGrid):
        return False
    has_steps = bool(node.quantised) or isinstance(layer.weight.value, OnGrid)
    can_multiply = layer.x.value.is_fp8 or context.rules.multiplies_int8
    return has_steps and can_multiply and multiplies_steps(node) and context.is_constant(layer.weight)


def lower_with_fixed_scales(context: Context, node: Node, layer: Linear | Convolution) -> None:
    grid, is_linear = layer.x.value, isinstance(layer, Linear)
    assert isinstance(grid, OnGrid)
    operands = context.rules.quantised_operands("fp8" if grid.is_fp8 else "int8")
    (outputs, inputs, *window), channel = layer.weight.shape, len(node.shape) - 1 if is_linear else 1
    places = (*node.shape[:channel], *node.shape[channel + 1 :])
    by_rows = reads_pixels(layer) and not grid.is_fp8
    taps, depths = (window[0], window[1] * _PIXEL) if by_rows else (product(window), inputs)
    axes = gemm_axes(ONE, product(places), outputs, taps, quantised.padded_depth(depths))
    _, row, column, tap, depth = (axis.index for axis in axes)
    at, steps = unflatten(row, places), unflatten(tap, window)

    shift = 0 if grid.is_fp8 else grid.to_unsigned - 128 * (operands.left == "int8")
    is_centred = grid.zero + shift is const(0, "float32")
    exact, scale, mean = layer.weight, grid.scale, grid.mean
    if mean and scale.free_axes:  # each channel's scale moves into the weights
        own = Formula((layer.x.axes[channel],), scale)(exact.axes[1])
        exact, scale, mean = Formula(exact.axes, exact.value * own), const(1, "float32"), mean / scale
    weight, weight_scales = _weight_steps(context, exact, operands.right)
    scales = context.stage(Formula(weight_scales.axes, weight_scales.value * scale), "float32")
    right, borders = weight(column, tap, depth), []
    if by_rows:
        assert isinstance(layer, Convolution)
        pixel = partial(_padded_step, context, layer.x, shift, operands.left)
        left, real = window_rows(context, node, layer, axes, _PIXEL, pixel, operands.left), inside(depth, depths)
        right = where(real, guarded(weight(column, tap * window[1] + depth // _PIXEL, depth % _PIXEL), real), 0)
    else:
        x = _input_steps(context, layer.x, channel, shift, operands.left)
        context.decoded[grid] = _decoded(context, x(*layer.x.axes), grid, shift)
        left = x(*at, depth) if isinstance(layer, Linear) else padded(x, at[0], depth, source_of(layer, at[1:], steps))
        borders = [] if isinstance(layer, Linear) or is_centred else _borders(layer, at[1:])

    # The padding is stored as 0, which is not the zero point. So each kind of border has sums of its own.
    kinds = axes_of([*(limit.bounds[1] + 1 for each in borders for limit in (each.before, each.after)), outputs])
    added = layer.bias(kinds[-1]) if layer.bias else const(0, "float32")
    if mean:
        stored, means = context.stage(weight, operands.right), Formula((layer.x.axes[channel],), mean)
        added = added + _bias_correction(exact, stored, weight_scales, means, kinds[-1])
    if not is_centred:
        added = added - (grid.zero + shift) * scales(kinds[-1]) * _real_sums(weight, window, borders, kinds)
    kind = [limit for each in borders for limit in (each.before, each.after)]
    bias = context.stage(Formula(kinds, as_arithmetic(added)), "float32")(*kind, column)

    context.allocate(node, None if is_linear else channels_last(node))
    position = (*at[:channel], column, *at[channel:])
    lower_gemm(context, node, axes, operands, left, right, position, bias, lambda result: result * scales(column))


def _input_steps(context: Context, x: Formula, channel: int, shift: int, dtype: str) -> Formula:
    shape = (*x.shape[:channel], quantised.padded_depth(x.shape[channel]), *x.shape[channel + 1 :])
    axes = axes_of(shape)
    grid, real = x(*axes), inside(axes[channel], x.shape[channel])
    assert isinstance(grid, OnGrid)
    stored = _stored(
        context, where(real, guarded(_unclamped(as_arithmetic(grid.step), grid), real), 0), grid, shift, dtype
    )
    return context.stage(Formula(axes, stored), dtype, [*range(channel), *range(channel + 1, len(axes)), channel])


def _padded_step(
    context: Context, x: Formula, shift: int, dtype: str, sample: Axis, channel: Axis, source: Sequence[Index]
) -> Value:
    """In a copy that holds its padding, that can be the zero point."""
    real, grid = within(x, channel, source), x(sample, channel, *source)
    assert isinstance(grid, OnGrid)
    step = where(real, guarded(_unclamped(as_arithmetic(grid.step), grid), real), grid.zero)
    return _stored(context, step, grid, shift, dtype)


def _stored(context: Context, step: Value, grid: OnGrid, shift: int, dtype: str) -> Value:
    most = dtypes.LARGEST_FINITE.get(dtype)
    low, high = (-most, most) if most else (grid.low + shift, grid.high + shift)
    match step:
        case Apply("rint", (scaled,)) if context.rules.converts_slowly and not most:
            whole = _clamped(scaled + (_ROUNDER + shift), _ROUNDER + low, _ROUNDER + high)
            stored = cast(reinterpret(whole, "int32"), dtype)
        case Apply("add", (Apply("rint", (scaled,)), zero)) if context.rules.converts_slowly:
            whole = _clamped(scaled + _ROUNDER + (zero + shift), _ROUNDER + low, _ROUNDER + high)
            stored = cast(reinterpret(whole, "int32"), dtype)
        case _:
            stored = cast(_clamped(step + shift if shift else step, low, high), dtypes.computed_as(dtype))
    return stored


def _decoded(context: Context, stored: Value, grid: OnGrid, shift: int) -> Value:
    if grid.zero + shift is const(0, "float32"):
        return cast(stored, "float32") * grid.scale
    if context.rules.converts_slowly:
        biased = reinterpret(cast(stored, "int32") + _ROUNDER_BITS, "float32")
        return (biased - (grid.zero + (_ROUNDER + shift))) * grid.scale
    return (cast(stored, "float32") - (grid.zero + shift)) * grid.scale


def _clamped(value: Value, low: float, high: float) -> Value:
    return apply("min", apply("max", value, low), high)


def _unclamped(step: Value, grid: OnGrid) -> Value:
    match step:
        case Apply("min", (Apply("max", (inner, Const(grid.low))), Const(grid.high))):
            return inner  # type: ignore[no-any-return]
    return step


def _weight_steps(context: Context, weight: Formula, dtype: str) -> tuple[Formula, Formula]:
    """The steps [outputs, taps, padded inputs], and the scale of each output."""
    outputs, inputs, *window = weight.shape
    axes = output, tap, depth = axes_of((outputs, product(window), quantised.padded_depth(inputs)))
    real, element = inside(depth, inputs), weight(output, depth, *unflatten(tap, window))
    if isinstance(element, OnGrid):
        steps = where(real, guarded(as_arithmetic(element.step), real), 0)
        return Formula(axes, cast(steps, dtype)), Formula((output,), element.scale)
    flat = Axis("flat", tap.extent * depth.extent)
    whole = Formula(axes, where(real, guarded(as_arithmetic(element), real), 0))
    matrix = Formula((output, flat), whole(output, *unflatten(flat, whole.shape[1:])))
    rounded, scales, _ = quantised.quantise_weight(context, matrix, dtype)
    return Formula(axes, rounded(output, tap.index * depth.extent + depth)), scales


def _bias_correction(exact: Formula, steps: Formula, scales: Formula, mean: Formula, output: Axis) -> Value:
    """What rounding the weights takes from an output, on average. Inputs that are never negative make that large."""
    tap, depth = axes_of((steps.shape[1], exact.shape[1]), "r")
    lost = exact(output, depth, *unflatten(tap, exact.shape[2:]))
    lost = lost - cast(steps(output, tap, depth), "float32") * scales(output)
    return reduce("add", [tap, depth], lost * mean(depth))


def _borders(convolution: Convolution, at: Sequence[Index]) -> list[_Border]:
    borders = []
    starts = source_of(convolution, at, [ZERO] * len(at))
    sizes = zip(starts, convolution.x.shape[2:], convolution.weight.shape[2:], convolution.dilation, strict=True)
    for (start, length, size, dilation), padding in zip(sizes, convolution.padding, strict=True):
        reach = (size.at({}) - 1) * dilation + 1
        after = minimum(maximum(start + reach - length, 0), min(padding + 1, reach) if padding or reach > 1 else 0)
        borders.append(_Border(minimum(maximum(-start, 0), padding), after, reach, dilation))
    return borders


def _real_sums(weight: Formula, window: Sequence[Index], borders: Sequence[_Border], kinds: Sequence[Axis]) -> Value:
    tap, depth = axes_of(weight.shape[1:], "r")
    real: Value = TRUE
    for border, step, before, after in zip(borders, unflatten(tap, window), kinds[::2], kinds[1::2], strict=False):
        place = step * border.dilation
        real = real & non_negative(place - before) & non_negative(border.reach - 1 - after.index - place)
    return reduce("add", [tap], where(real, reduce("add", [depth], cast(weight(kinds[-1], tap, depth), "float32")), 0))
