"""Linear layers and matrix products, and the contraction that convolutions share with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Linear, MatMul, Node
from buildtool.compiler.ir.index import ONE, Axis, Index, IndexLike, Shape, as_index, ceil_divide, product, unflatten
from buildtool.compiler.ir.kernel import PANEL, Contraction, Store, result_slot
from buildtool.compiler.ir.value import (
    TRUE,
    Formula,
    Load,
    Value,
    axes_of,
    cast,
    guarded,
    inside,
    reduce,
    where,
)
from buildtool.compiler.lowering.context import Context
from buildtool.targets import CpuTarget

Element = Callable[..., Value]


@dataclass(frozen=True)
class Operands:
    """How a product's operands are stored and multiplied."""

    arithmetic: str
    left: str
    right: str


def choose_operands(context: Context, node: Node, depth: Index) -> Operands:
    stored, target = context.storage[node.name], context.options.target
    if not isinstance(target, CpuTarget):
        return Operands(
            "tf32" if stored == "float32" and context.options.precision == "tf32" else stored, stored, stored
        )
    if stored == "bfloat16" and target.bf16_products and depth.divisor % 2 == 0:
        return Operands(stored, stored, stored)
    return Operands("float32", "float32", stored)  # the tile widens 16-bit weights as it reads them


def suits_tiles(context: Context, node: Node, *extents: Index) -> bool:
    """Other products are plain reductions. So are constant ones, whose bits must not depend on the target."""
    filled = all(extent.bounds[0] > 0 for extent in extents)
    return dtypes.computed_as(node.dtype) == "float32" and node.name not in context.constant and filled


def contraction_axes(*extents: IndexLike) -> tuple[Axis, ...]:
    names = ("group", "row", "column", "tap", "depth")
    return tuple(Axis(name, as_index(extent)) for name, extent in zip(names, extents, strict=True))


def contract(
    context: Context,
    node: Node,
    axes: Sequence[Axis],
    operands: Operands,
    left: Value,
    right: Value,
    position: Shape,
    bias: Value | None,
) -> None:
    """Fills the node's buffer at `position`. `left` is an operand already; `right` is packed here."""
    group, row, column, tap, depth = axes
    packed = _packed(context, Formula((group, column, tap, depth), right), operands)
    assert isinstance(left, Load) and isinstance(packed, Load)
    result: Value = result_slot(group, row, column)
    store = Store(node.name, position, cast(result if bias is None else result + bias, node.dtype), TRUE, "set")
    context.anchor(node, Contraction(*axes, left, packed, operands.arithmetic, (store,)))  # type: ignore[call-arg, arg-type]


def _packed(context: Context, right: Formula, operands: Operands) -> Value:
    group, column, tap, depth = (axis.index for axis in right.axes)
    groups, columns, taps, depths = right.shape
    if not isinstance(context.options.target, CpuTarget):
        plain = axes_of(right.shape)
        return context.operand(Formula(plain, right(*plain)), operands.right, None)(group, column, tap, depth)
    # Panels of columns, each whole along the depth, so that a tile of any width streams them.
    pair = 2 if operands.arithmetic == "bfloat16" else 1
    axes = g, panel, t, step, lane, half = axes_of(
        (groups, ceil_divide(columns, PANEL), taps, depths // pair, PANEL, pair)
    )
    at = panel.index * PANEL + lane
    real = inside(at, columns)
    element = where(real, guarded(right(g, at, t, step.index * pair + half), real), 0)
    packed = context.stage(Formula(axes, element), operands.right)
    return packed(group, column // PANEL, tap, depth // pair, column % PANEL, depth % pair)


def summed(
    context: Context,
    node: Node,
    extents: Shape,
    term: Element,
    bias: Element | None = None,
    order: Sequence[int] | None = None,
) -> None:
    """Lowers a product as a plain reduction. `term` takes the node's indices and then the summed ones."""
    axes, along = axes_of(node.shape), axes_of(extents, "r")
    index = [axis.index for axis in axes]
    result = reduce("add", along, term(*index, *(axis.index for axis in along)))
    result = result if bias is None else result + bias(*index)
    context.compute(node, Formula(axes, cast(result, node.dtype)), order or range(len(axes)))


def lower_linear(context: Context, node: Node, linear: Linear) -> None:
    x, weight, bias = linear.x, linear.weight, linear.bias
    columns, depths = weight.shape
    if not suits_tiles(context, node, depths):
        summed(
            context, node, (depths,), lambda *i: x(*i[:-2], i[-1]) * weight(*i[-2:]), bias and (lambda *i: bias(i[-1]))
        )
        return
    axes = _, row, column, _, depth = contraction_axes(ONE, product(x.shape[:-1]), columns, ONE, depths)
    leading = unflatten(row, x.shape[:-1])
    operands = choose_operands(context, node, depths)
    left = context.operand(x, operands.left)(*leading, depth)
    context.allocate(node)
    contract(
        context, node, axes, operands, left, weight(column, depth), (*leading, column.index), bias and bias(column)
    )


def lower_matmul(context: Context, node: Node, matmul: MatMul) -> None:
    *batch_shape, rows, depths = matmul.left.shape
    if not suits_tiles(context, node, depths):
        summed(context, node, (depths,), lambda *i: matmul.left(*i[:-2], i[-1]) * matmul.right(*i[:-3], i[-1], i[-2]))
        return
    axes = group, row, column, _, depth = contraction_axes(product(batch_shape), rows, node.shape[-1], ONE, depths)
    batch = unflatten(group, batch_shape)
    operands = choose_operands(context, node, depths)
    left = context.operand(matmul.left, operands.left)(*batch, row, depth)
    context.allocate(node)
    position = (*batch, row.index, column.index)
    contract(context, node, axes, operands, left, matmul.right(*batch, depth, column), position, None)
