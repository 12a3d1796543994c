"""Convolutions as implicit GEMMs, channels-last and without im2col: the GEMM also sums over the window's taps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from buildtool.compiler.ir.graph import NARROWEST_GROUP, Convolution, Node, WeightGradient
from buildtool.compiler.ir.index import ONE, Axis, Index, IndexLike, as_index, ceil_divide, product, unflatten
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.value import TRUE, Formula, Load, Value, axes_of, guarded, inside, load, where
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.matmul import choose_operands, gemm_axes, lower_gemm, suits_gemm, summed
from buildtool.compiler.lowering.winograd import lower_by_winograd, winograd_scheme

_FEW_CHANNELS, _WIDE_GROUP, _WIDE_ROW = 16, 32, 24
_MOST_TAPS = 3 << 16  # a CPU's thread has room for this many pointers into the input


def lower_convolution(context: Context, node: Node, convolution: Convolution) -> None:
    if (bias := convolution.bias) and not isinstance(bias.value, Load) and context.is_constant(bias):
        convolution = Convolution(
            convolution.x, convolution.weight, context.stage(bias, bias.value.dtype), *convolution.fields[3:]
        )
    convolution = _with_wider_groups(context, convolution)
    outputs, inputs, *window = convolution.weight.shape
    narrow = convolution.groups > 1 and min(inputs.bounds[1], outputs.bounds[1] // convolution.groups) < NARROWEST_GROUP
    is_filter = not node.quantised and (outputs * inputs).bounds[1] <= NARROWEST_GROUP
    whole_rows = (
        convolution.groups == 1
        and inputs.bounds[1] < _FEW_CHANNELS + context.rules.packs_panels
        and not product([inputs, *window]).symbols
        and set(convolution.dilation) == {1}
    )
    is_huge = context.rules.packs_panels and product(window[:-1] if whole_rows else window).bounds[1] > _MOST_TAPS
    if narrow or is_filter or is_huge or not suits_gemm(context, node, inputs, *window):
        _lower_as_loop(context, node, convolution)
        return
    context.allocate(node, channels_last(node))
    if scheme := winograd_scheme(context, node, convolution):
        lower_by_winograd(context, node, convolution, scheme)
    elif not whole_rows or product(window) is ONE:
        _lower_by_taps(context, node, convolution)
    elif tuple(window) == tuple(map(as_index, convolution.stride)):
        _lower_by_patches(context, node, convolution)
    else:
        _lower_by_rows(context, node, convolution)


def _with_wider_groups(context: Context, convolution: Convolution) -> Convolution:
    """A GPU's tile would be mostly padding, so neighbouring groups become one, with zeros between their weights."""
    options, groups, weight = context.options, convolution.groups, convolution.weight
    if not context.rules.widens_groups or "widen_groups" in options.disabled_passes:
        return convolution
    outputs, inputs, *window = weight.shape
    sides = inputs.bounds[1], outputs.bounds[1] // groups
    if min(sides) < NARROWEST_GROUP or not context.is_constant(weight):
        return convolution
    joined = max((count for count in range(1, _WIDE_GROUP // max(sides) + 1) if not groups % count), default=1)
    if joined == 1:
        return convolution
    output, channel, *steps = axes = axes_of((outputs, inputs * joined, *window))
    is_own = inside(channel.index // inputs - output.index // sides[1] % joined, 1)
    wider = Formula(axes, where(is_own, weight(output, channel.index % inputs, *steps), 0))
    return convolution.with_field("weight", wider).with_field("groups", groups // joined)


def _bias(convolution: Convolution, channel: IndexLike) -> Value | None:
    return convolution.bias(channel) if convolution.bias else None


def channels_last(node: Node) -> list[int]:
    return [0, *range(2, len(node.shape)), 1]


def within(x: Formula, channel: IndexLike, source: Sequence[Index]) -> Value:
    real: Value = TRUE
    for position, extent in zip((channel, *source), x.shape[1:], strict=True):
        real = real & inside(position, extent)
    return real


def padded(x: Formula, sample: IndexLike, channel: IndexLike, source: Sequence[Index]) -> Value:
    real = within(x, channel, source)
    return where(real, guarded(x(sample, channel, *source), real), 0)


def source_of(convolution: Convolution | WeightGradient, at: Sequence[Index], steps: Sequence[Index]) -> list[Index]:
    parts = zip(at, steps, convolution.stride, convolution.dilation, convolution.padding, strict=True)
    return [position * stride + step * spread - padding for position, step, stride, spread, padding in parts]


def _lower_by_taps(context: Context, node: Node, convolution: Convolution) -> None:
    outputs, inputs, *window = convolution.weight.shape
    places, columns = (node.shape[0], *node.shape[2:]), outputs // convolution.groups
    axes = gemm_axes(convolution.groups, product(places), columns, product(window), inputs)
    group, row, column, tap, depth = (axis.index for axis in axes)
    (sample, *at), steps, channel = unflatten(row, places), unflatten(tap, window), group * columns + column
    operands = choose_operands(context, node, inputs)
    x = context.operand(convolution.x, operands.left, 1)
    left = padded(x, sample, group * inputs + depth, source_of(convolution, at, steps))
    if not isinstance(left, Load):  # every window lies in the padding
        _lower_as_loop(context, node, convolution)
        return
    bias = _bias(convolution, channel)
    lower_gemm(
        context, node, axes, operands, left, convolution.weight(channel, depth, *steps), (sample, channel, *at), bias
    )


def _lower_by_patches(context: Context, node: Node, convolution: Convolution) -> None:
    """Windows that tile the input are the rows of a plain matmul."""
    outputs, *patch = convolution.weight.shape
    places = (node.shape[0], *node.shape[2:])
    axes = _, row, column, _, depth = gemm_axes(ONE, product(places), outputs, ONE, product(patch))
    operands = choose_operands(context, node, depth.extent)
    copied = axes_of((*places, *patch))
    sample, *rest = (axis.index for axis in copied)
    at, channel, steps = rest[: len(patch) - 1], rest[len(patch) - 1], rest[len(patch) :]
    element = padded(convolution.x, sample, channel, source_of(convolution, at, steps))
    place, part = unflatten(row, places), unflatten(depth, patch)
    left = context.stage(Formula(copied, element), operands.left)(*place, *part)
    position, bias = (place[0], column.index, *place[1:]), _bias(convolution, column)
    lower_gemm(context, node, axes, operands, left, convolution.weight(column, *part), position, bias)


def _lower_by_rows(context: Context, node: Node, convolution: Convolution) -> None:
    """With few channels a tap is too short. In a padded copy, a whole row of the window is contiguous."""
    outputs, inputs, *window = convolution.weight.shape
    stride, width = convolution.stride, window[-1].bounds[1]
    boundary = context.rules.window_alignment
    pair = 1 if choose_operands(context, node, as_index(2)).left == "float32" else 2  # of 16-bit elements in a step
    fitting = (count for count in range(inputs.bounds[1], 2 * _FEW_CHANNELS) if not count * width % pair)
    channels = next(count for count in fitting if not count * stride[-1] % boundary)
    places = (node.shape[0], *node.shape[2:])
    axes = gemm_axes(ONE, product(places), outputs, product(window[:-1]), width * channels)
    _, row, column, tap, depth = (axis.index for axis in axes)
    operands, (sample, *at) = choose_operands(context, node, axes[-1].extent), unflatten(row, places)
    left = window_rows(context, node, convolution, axes, channels, partial(padded, convolution.x), operands.left)
    right = padded(convolution.weight, column, depth % channels, (*unflatten(tap, window[:-1]), depth // channels))
    bias = _bias(convolution, column)
    lower_gemm(context, node, axes, operands, left, right, (sample, column, *at), bias)


def window_rows(
    context: Context,
    node: Node,
    convolution: Convolution,
    axes: Sequence[Axis],
    channels: int,
    element: Callable[[Axis, Axis, Sequence[Index]], Value],
    dtype: str,
) -> Value:
    """A GEMM's left operand in a padded copy, where the depth runs on into the next pixels."""
    _, row, _, tap, depth = axes
    places, boundary = (node.shape[0], *node.shape[2:]), context.rules.window_alignment
    window = (*convolution.weight.shape[2:-1], depth.extent // channels)
    reach = [
        (count - 1) * step + size for count, step, size in zip(places[1:], convolution.stride, window, strict=True)
    ]
    copied = axes_of((places[0], *reach[:-1], ceil_divide(reach[-1], boundary) * boundary, channels))
    source = [axis.index - padding for axis, padding in zip(copied[1:-1], convolution.padding, strict=True)]
    (buffer,) = context.stage(Formula(copied, element(copied[0], copied[-1], source)), dtype).buffers_read
    (sample, *at), steps = unflatten(row, places), (*unflatten(tap, window[:-1]), as_index(0))
    corner = [position * step + moved for position, step, moved in zip(at, convolution.stride, steps, strict=True)]
    return load(buffer, dtype, (sample, *corner, depth))


def _lower_as_loop(context: Context, node: Node, convolution: Convolution) -> None:
    """For depthwise and other narrow convolutions. Vectors run across the channels, or along the rows of planes."""
    outputs, inputs, *window = convolution.weight.shape
    x, weight, bias, spatial = convolution.x, convolution.weight, convolution.bias, len(window)
    is_planar = outputs.bounds[1] < _FEW_CHANNELS // 2 or (context.is_contiguous(x, -1) and convolution.stride[-1] == 1)
    is_planar = is_planar and typical(node.shape[-1]) >= _WIDE_ROW and node.name not in context.constant
    if is_planar:
        x, convolution = _padded_planes(context, node, convolution), convolution.with_field("padding", (0,) * spatial)
    elif node.name not in context.constant:
        x = context.operand(x, context.storage[node.name], 1)
        weight = context.stage(weight, node.dtype, [*range(2, 2 + spatial), 1, 0])

    def term(sample: Index, channel: Index, *rest: Index) -> Value:
        at, steps, depth = rest[:spatial], rest[spatial:-1], rest[-1]
        first, source = channel // (outputs // convolution.groups) * inputs, source_of(convolution, at, steps)
        element = x(sample, first + depth, *source) if is_planar else padded(x, sample, first + depth, source)
        return element * weight(channel, depth, *steps)

    order = range(len(node.shape)) if is_planar else channels_last(node)
    summed(context, node, (*window, inputs), term, (lambda *i: bias(i[1])) if bias else None, order)


def _padded_planes(context: Context, node: Node, convolution: Convolution) -> Formula:
    """All that the windows read, so that no tap needs a mask."""
    last = source_of(convolution, [n - 1 for n in node.shape[2:]], [k - 1 for k in convolution.weight.shape[2:]])
    reach = (at + 1 + amount for at, amount in zip(last, convolution.padding, strict=True))
    sample, channel, *places = axes = axes_of((*convolution.x.shape[:2], *reach))
    source = [axis.index - amount for axis, amount in zip(places, convolution.padding, strict=True)]
    return context.operand(Formula(axes, padded(convolution.x, sample, channel, source)), context.storage[node.name])
