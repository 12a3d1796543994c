"""A layer norm that is folded into the GEMMs around it. `passes/layer_norm.py` has the algebra."""

from __future__ import annotations

from buildtool.compiler.ir.graph import Node, NormalisedLinear, RowMoments
from buildtool.compiler.ir.index import ONE, Axis, as_index, product, unflatten
from buildtool.compiler.ir.kernel import RUN, Store
from buildtool.compiler.ir.value import TRUE, Formula, Value, apply, axes_of, cast, reduce
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.matmul import choose_operands, gemm_axes, lower_gemm


def lower_moments(context: Context, node: Node, moments: RowMoments) -> None:
    """Only their partial sums are stored here. A GEMM that needs the moments adds those up for itself."""
    *leading, width = moments.x.shape
    (run, row), within = axes_of((width // RUN, product(leading))), Axis("r", as_index(RUN))
    element, along = moments.x(*unflatten(row, leading), run.index * RUN + within), Axis("run", run.extent)

    def average(term: Value) -> Value:
        sums = context.stage(Formula((run, row), reduce("add", [within], term)), "float32", None, node.origin)
        return reduce("add", [along], sums(along, row)) * (1 / width.at({}))

    mean = average(element)
    scale = apply("rsqrt", apply("max", average(element * element) - mean * mean, 0) + moments.epsilon)
    context.moments[context.allocate(node).name] = Formula((row,), mean), Formula((row,), scale)


def lower_normalised_linear(context: Context, node: Node, linear: NormalisedLinear) -> None:
    (columns, depths), (moments,) = linear.weight.shape, linear.moments.buffers_read
    axes = _, row, column, _, depth = gemm_axes(ONE, product(linear.x.shape[:-1]), columns, ONE, depths)
    operands, leading = choose_operands(context, node, depths), unflatten(row, linear.x.shape[:-1])
    mean, scale = (each(row) for each in context.moments[moments])
    # Summed as they are stored, so that a large mean cancels exactly.
    along, (output, _) = Axis("r", depths), linear.weight.axes
    rounded = cast(linear.weight(output, along), operands.right)
    sums = context.stage(Formula((output,), reduce("add", [along], rounded)), "float32")

    def normalised(result: Value) -> Value:
        return (result + -mean * sums(column)) * scale

    left, bias = context.operand(linear.x, operands.left)(*leading, depth), context.stage(linear.bias, "float32")
    context.allocate(node)
    right, position = linear.weight(column, depth), (*leading, column.index)
    lower_gemm(context, node, axes, operands, left, right, position, bias(column), normalised)
    nest, place = context.program.nests[-1], unflatten(row, linear.moments.shape[:-1])
    if not any(moments in each.body.buffers_written for each in context.program.nests):
        stores = (Store(moments, (*place, as_index(at)), each, TRUE, "set") for at, each in enumerate((mean, scale)))
        nest.body = nest.body.with_stores((*nest.body.stores, *stores))
