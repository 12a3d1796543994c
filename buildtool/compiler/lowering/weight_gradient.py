"""The gradient of a convolution's weight, as a GEMM over all the places of the output, without im2col."""

from __future__ import annotations

from buildtool.compiler.ir.graph import Node, WeightGradient
from buildtool.compiler.ir.index import ZERO, Index, as_index, dense_strides, flatten, product, unflatten
from buildtool.compiler.ir.value import Formula, Value, axes_of, load
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.convolution import padded, source_of
from buildtool.compiler.lowering.matmul import choose_operands, gemm_axes, lower_gemm, lower_in_any_layout


def lower_weight_gradient(context: Context, node: Node, operation: WeightGradient) -> None:
    (_in_place if context.rules.reads_any_layout else _from_planes)(context, node, operation)


def _in_place(context: Context, node: Node, operation: WeightGradient) -> None:
    """Both operands are read channels-last, where the two passes have left them."""
    (outputs, inputs, *window), groups = node.shape, operation.groups
    places, rows = (operation.gradient.shape[0], *operation.gradient.shape[2:]), outputs // groups
    operands = choose_operands(context, node, product(places))
    gradient, x = (context.operand(each, operands.left, 1) for each in (operation.gradient, operation.x))

    def left(group: Index, row: Index, place: Index) -> Value:
        sample, *at = unflatten(place, places)
        return gradient(sample, group * rows + row, *at)

    def right(group: Index, column: Index, place: Index) -> Value:
        (sample, *at), (*steps, channel) = unflatten(place, places), unflatten(column, (*window, inputs))
        return padded(x, sample, group * inputs + channel, source_of(operation, at, steps))

    def position(group: Index, row: Index, column: Index) -> tuple[Index, ...]:
        *steps, channel = unflatten(column, (*window, inputs))
        return group * rows + row, channel, *steps

    context.allocate(node, [0, *range(2, len(node.shape)), 1])
    extents = as_index(groups), rows, product((*window, inputs)), product(places)
    lower_in_any_layout(context, node, extents, operands, left, right, position)


def _from_planes(context: Context, node: Node, operation: WeightGradient) -> None:
    """In a padded plane for each phase of the stride, what one weight meets in a sample is one contiguous run.

    The run also passes over the plane's margins, where the gradient is taken as zero.
    """
    (outputs, inputs, *window), (samples, _, *sizes) = node.shape, operation.gradient.shape
    phases = tuple(map(as_index, operation.stride))
    plane = [n + (k - 1) * d // s for n, k, d, s in zip(sizes, window, operation.dilation, phases, strict=True)]
    run, columns = flatten([n - 1 for n in sizes], dense_strides(plane)) + 1, outputs // operation.groups
    operands = choose_operands(context, node, run)

    channel, *copied = axes = axes_of((operation.x.shape[1], *phases, samples, *plane))
    starts, sample, within = copied[: len(plane)], copied[len(plane)], copied[len(plane) + 1 :]
    source = [
        at.index * s + start - p for at, s, start, p in zip(within, phases, starts, operation.padding, strict=True)
    ]
    (buffer,) = context.stage(Formula(axes, padded(operation.x, sample, channel, source)), operands.left).buffers_read

    gemm = gemm_axes(operation.groups, product((inputs, *window)), columns, samples, run)
    group, row, column, tap, depth = (axis.index for axis in gemm)
    own, *steps = unflatten(row, (inputs, *window))
    reach = [(step * d, s) for step, d, s in zip(steps, operation.dilation, phases, strict=True)]
    corner = flatten([at // s for at, s in reach], dense_strides(plane))
    index = group * inputs + own, *(at % s for at, s in reach), tap, *[ZERO] * (len(plane) - 1), corner + depth
    gradient = context.operand(operation.gradient, operands.right, 1)
    right = padded(gradient, tap, group * columns + column, unflatten(depth, plane))
    context.allocate(node, [*range(1, len(node.shape)), 0])
    position = group * columns + column, own, *steps
    lower_gemm(context, node, gemm, operands, load(buffer, operands.left, index), right, position, None)
