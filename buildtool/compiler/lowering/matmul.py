"""Linear layers and matmuls, and the GEMM that convolutions share with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Linear, MatMul, Node, Quantisation
from buildtool.compiler.ir.index import ONE, Axis, Index, IndexLike, Shape, as_index, ceil_divide, product, unflatten
from buildtool.compiler.ir.kernel import Gemm, Store, result_slot
from buildtool.compiler.ir.loop_program import LoopNest, contents
from buildtool.compiler.ir.panels import Panels
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.term import substitute
from buildtool.compiler.ir.value import TRUE, Formula, Load, Value, axes_of, cast, guarded, inside, reduce, where
from buildtool.compiler.ir.weight_formats import BLOCK, Dequantised
from buildtool.compiler.lowering import quantised
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.rules import Operands
from buildtool.compiler.lowering.weight_only import weight_only_operands

Element = Callable[..., Value]

_SHALLOW, _MANY_ROWS = 4, 128
_DEEPEST_FOR_INTEGERS = 1 << 16  # a sum must fit in 32 bits


def choose_operands(context: Context, node: Node, depth: Index, storage: str | None = None) -> Operands:
    stored = "bfloat16" if (node.precision, node.dtype) == ("amp", "float32") else storage or context.storage[node.name]
    return context.rules.operands(stored, node.precision, depth)


def suits_gemm(context: Context, node: Node, *extents: Index) -> bool:
    """Other matmuls are plain reductions. So are constant ones, whose bits must not depend on the target."""
    filled = all(extent.bounds[0] > 0 for extent in extents)
    return dtypes.computed_as(node.dtype) == "float32" and node.name not in context.constant and filled


def quantisation_of(context: Context, node: Node, weight: Formula) -> Quantisation:
    fits = node.quantised == "fp8" or weight.shape[-1].bounds[1] <= _DEEPEST_FOR_INTEGERS
    return node.quantised if fits and context.is_constant(weight) and weight not in context.whole_rows else ""


def gemm_axes(*extents: IndexLike) -> tuple[Axis, ...]:
    names = ("group", "row", "column", "tap", "depth")
    return tuple(Axis(name, as_index(extent)) for name, extent in zip(names, extents, strict=True))


def gemm(context: Context, axes: Sequence[Axis], operands: Operands, left: Value, right: Value, store: Store) -> Gemm:
    """`left` is an operand already; `right` is packed here."""
    group, row, column, tap, depth = axes
    packed = packed_operand(context, Formula((group, column, tap, depth), right), operands)
    assert isinstance(left, Load) and isinstance(packed, Load)
    return Gemm(group, row, column, tap, depth, left, packed, operands.arithmetic, (store,))


def lower_gemm(
    context: Context,
    node: Node,
    axes: Sequence[Axis],
    operands: Operands,
    left: Value,
    right: Value,
    position: Shape,
    bias: Value | None,
    rescale: Callable[[Value], Value] = lambda result: result,
) -> None:
    """Fills the node's buffer at `position`."""
    result = rescale(result_slot(*axes[:3]))
    store = Store(node.name, position, cast(result if bias is None else result + bias, node.dtype), TRUE, "set")
    context.anchor(node, gemm(context, axes, operands, left, right, store))


def packed_operand(context: Context, right: Formula, operands: Operands) -> Value:
    packed, source = _in_layout(context, right, operands), right.value
    if (
        isinstance(source, Load)
        and source.guard is TRUE
        and (raw := context.program.buffers[source.buffer]).role == "raw"
    ):
        axes = tuple(at.atom for at in source.index if isinstance(at.atom, Axis))
        whole = Formula(axes, packed)
        if whole.shape == raw.shape and len(set(axes)) == len(axes) and not whole.free_axes:
            context.packed.append((raw.name, whole))
    return packed


def _in_layout(context: Context, right: Formula, operands: Operands) -> Value:
    index = [axis.index for axis in right.axes]
    if not context.rules.packs_panels:
        plain = axes_of(right.shape)
        contiguous = None if right.shape[2] is ONE else -1  # torch keeps a window's taps innermost
        return context.operand(Formula(plain, right(*plain)), operands.right, contiguous)(*index)
    panels, (groups, columns, taps, depths) = Panels(operands.left), right.shape
    axes = axes_of(panels.shape(groups, columns, taps, context.rules.panel_steps(operands, taps, depths)))
    _, column, _, depth = source = panels.unpacked(*(axis.index for axis in axes))
    real = inside(column, columns) & inside(depth, depths)
    packed = context.stage(Formula(axes, where(real, guarded(right(*source), real), 0)), operands.right)
    return packed(*panels.packed(*index))


def summed(
    context: Context,
    node: Node,
    extents: Shape,
    term: Element,
    bias: Element | None = None,
    order: Sequence[int] | None = None,
) -> None:
    """Lowers a matmul as a plain reduction. `term` takes the node's indices and then the summed ones."""
    axes, along = axes_of(node.shape), axes_of(extents, "r")
    index = [axis.index for axis in axes]
    result = reduce("add", along, term(*index, *(axis.index for axis in along)))
    result = result if bias is None else result + bias(*index)
    context.compute(node, Formula(axes, cast(result, node.dtype)), order or range(len(axes)))


def _sum_linear(context: Context, node: Node, linear: Linear) -> None:
    x, weight, bias = linear.x, linear.weight, linear.bias
    biased = (lambda *i: bias(i[-1])) if bias else None
    summed(context, node, weight.shape[1:], lambda *i: x(*i[:-2], i[-1]) * weight(*i[-2:]), biased)


def lower_linear(context: Context, node: Node, linear: Linear) -> None:
    x, weight, bias = linear.x, linear.weight, linear.bias
    columns, depths = weight.shape
    if not suits_gemm(context, node, depths):
        _sum_linear(context, node, linear)
        return
    if weight in context.whole_rows:
        _lower_weight_only(context, node, linear)
        return
    if not context.is_constant(weight) and _is_thin(product(x.shape[:-1]), columns, depths):
        _sum_linear(context, node, linear)
        return
    if context.rules.reads_any_layout and not context.is_constant(weight) and not bias:
        _lower_two_activations(context, node, (), x, weight)
        return
    quantisation = quantisation_of(context, node, weight)
    if not quantisation and product(x.shape[:-1]) is ONE and context.rules.prefers_gemv(columns, depths):
        # In a GEMM's own layout, so that entry points with more rows share the copy.
        group, _, column, tap, depth = gemm_axes(ONE, ONE, columns, ONE, depths)
        right = Formula((group, column, tap, depth), weight(column, depth))
        stored = packed_operand(context, right, choose_operands(context, node, depths))
        _sum_linear(context, node, Linear(x, Formula((column, depth), stored), bias))
        return
    depths = quantised.padded_depth(depths) if quantisation else depths
    axes = _, row, column, _, depth = gemm_axes(ONE, product(x.shape[:-1]), columns, ONE, depths)
    leading = unflatten(row, x.shape[:-1])
    position, added = (*leading, column.index), bias(column) if bias else None
    context.allocate(node)
    if not quantisation:
        operands = choose_operands(context, node, depths)
        left = context.operand(x, operands.left)(*leading, depth)
        lower_gemm(context, node, axes, operands, left, weight(column, depth), position, added)
        return
    operands = context.rules.quantised_operands(quantisation)
    steps, row_scales = quantised.quantise_rows(context, node, x, operands.left)
    weight, column_scales, sums = quantised.quantise_weight(context, weight, operands.right)

    def rescale(result: Value) -> Value:
        centred = result - sums(column) * quantised.UNSIGNED_ZERO if operands.left == "uint8" else result
        return centred * column_scales(column) * row_scales(*leading)

    lower_gemm(context, node, axes, operands, steps(*leading, depth), weight(column, depth), position, added, rescale)


def _lower_weight_only(context: Context, node: Node, linear: Linear) -> None:
    x, weight, (columns, depths) = linear.x, linear.weight, linear.weight.shape
    if product(x.shape[:-1]) is ONE and depths.divisor % BLOCK == 0 and context.rules.prefers_gemv(columns, depths):
        _sum_linear(context, node, linear)
        return
    group, row, column, tap, depth = gemm_axes(ONE, product(x.shape[:-1]), columns, ONE, depths)
    operands = weight_only_operands(context, node, context.whole_rows[weight], choose_operands(context, node, depths))
    leading = unflatten(row, x.shape[:-1])
    left, right = context.operand(x, operands.left)(*leading, depth), weight(column, depth)
    assert isinstance(left, Load) and isinstance(right, Dequantised)
    result: Value = result_slot(group, row, column)
    result = cast(result + linear.bias(column) if linear.bias else result, node.dtype)
    store = Store(context.allocate(node).name, (*leading, column.index), result, TRUE, "set")
    context.anchor(node, Gemm(group, row, column, tap, depth, left, right, operands.arithmetic, (store,)))


def _is_thin(rows: Index, columns: Index, depth: Index) -> bool:
    """Whether a GEMM would spend more on packing and padding its operands than on multiplying them."""
    return ONE in (rows, columns, depth) or (depth.bounds[1] <= _SHALLOW and columns.bounds[1] <= 2 * _SHALLOW)


def _lower_two_activations(context: Context, node: Node, batch: Shape, left: Formula, right: Formula) -> None:
    """`left` is [*batch, *rows, depth], and `right` [*batch, columns, depth]."""
    *rows, depth = left.shape[len(batch) :]
    operands = choose_operands(context, node, depth)
    # Tensor cores read only 16-bit operands across their depth. Many rows repay an aligned copy of a wider one.
    is_half = dtypes.BYTES[operands.left] == 2
    is_transposed = len(rows) == 1 and is_half and context.is_contiguous(left, -2)
    left = context.operand(left, operands.left, -1 - is_transposed)
    is_copied = not is_half and typical(product(rows)) >= _MANY_ROWS and depth.divisor % 2 == 0
    right = context.operand(right, operands.right, -1 if is_copied else None)

    def leading(group: Index, row: Index) -> Shape:
        return *unflatten(group, batch), *unflatten(row, rows)

    context.allocate(node)
    lower_in_any_layout(
        context,
        node,
        (product(batch), product(rows), right.shape[-2], depth),
        operands,
        lambda group, row, at: left(*leading(group, row), at),
        lambda group, column, at: right(*unflatten(group, batch), column, at),
        lambda group, row, column: (*leading(group, row), column),
    )


def lower_in_any_layout(
    context: Context,
    node: Node,
    extents: Shape,
    operands: Operands,
    left: Element,
    right: Element,
    position: Callable[[Index, Index, Index], Shape],
) -> None:
    """A GPU's GEMM of [groups, rows, columns, depth], whose operands are loads already."""
    (groups, rows, columns, depths), splits = extents, context.rules.depth_splits(*extents)
    stretch = depths if splits == 1 else ceil_divide(depths, 32 * splits) * 32
    axes = part, row, column, _, depth = gemm_axes(groups * splits, rows, columns, ONE, stretch)
    split, group = unflatten(part, [as_index(splits), groups])
    real, whole = inside(at := split * stretch + depth, depths), Axis("whole", depths)
    pair = [left(group, row.index, whole.index), right(group, column.index, whole.index)]
    pair = [guarded(substitute(_flat(context, x) if splits > 1 else x, {whole: at}), real) for x in pair]

    def multiply(buffer: str, index: Shape, result: Value) -> None:
        assert isinstance(pair[0], Load) and isinstance(pair[1], Load)
        body = Gemm(*axes, pair[0], pair[1], operands.arithmetic, (Store(buffer, index, result, TRUE, "set"),))  # type: ignore[call-arg, arg-type]
        context.program.nests.append(LoopNest(body, (node.origin,)))

    result = result_slot(part, row, column)
    if splits == 1:
        multiply(node.name, position(group, row.index, column.index), cast(result, node.dtype))
    else:
        parts = context.program.allocate(f"{node.name} parts", "float32", (groups * splits, rows, columns))
        multiply(parts.name, (part.index, row.index, column.index), result)
        places, (along,) = axes_of(extents[:3]), axes_of([splits], "r")
        total = reduce("add", [along], contents(parts)(along.index * groups + places[0], *places[1:]))
        store = Store(node.name, position(*(axis.index for axis in places)), cast(total, node.dtype), TRUE, "set")
        context.program.loop(places, store, node.origin)
    context.program.whole.add(node.name)


def _flat(context: Context, element: Value) -> Load:
    """With its whole offset in one index, where divisions and remainders have cancelled."""
    assert isinstance(element, Load)
    inner = context.program.buffers[element.buffer].strides.index(ONE)
    offset = context.program.offset(element)
    return element.with_field("index", tuple(offset * int(at == inner) for at in range(len(element.index))))


def lower_matmul(context: Context, node: Node, matmul: MatMul) -> None:
    *batch_shape, rows, depths = matmul.left.shape
    is_packed_ahead = context.is_constant(matmul.right)
    if not suits_gemm(context, node, depths) or (not is_packed_ahead and _is_thin(rows, node.shape[-1], depths)):
        summed(context, node, (depths,), lambda *i: matmul.left(*i[:-2], i[-1]) * matmul.right(*i[:-3], i[-1], i[-2]))
        return
    if context.rules.reads_any_layout and not is_packed_ahead:
        *outer, depth, column = matmul.right.axes
        right = Formula((*outer, column, depth), matmul.right.value)
        _lower_two_activations(context, node, tuple(batch_shape), matmul.left, right)
        return
    axes = group, row, column, _, depth = gemm_axes(product(batch_shape), rows, node.shape[-1], ONE, depths)
    batch = unflatten(group, batch_shape)
    operands = choose_operands(context, node, depths)
    left = context.operand(matmul.left, operands.left)(*batch, row, depth)
    context.allocate(node)
    position = (*batch, row.index, column.index)
    lower_gemm(context, node, axes, operands, left, matmul.right(*batch, depth, column), position, None)
