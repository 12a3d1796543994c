"""Attention, as one kernel."""

from __future__ import annotations

from buildtool.compiler.ir.graph import Attend, Node
from buildtool.compiler.ir.index import Axis
from buildtool.compiler.ir.kernel import Attention, Store, result_slot
from buildtool.compiler.ir.value import TRUE, Slot, cast, replace_terms
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.products import choose_operands


def lower_attention(context: Context, node: Node, attend: Attend) -> None:
    names = ("batch", "head", "row", "column", "key", "depth")
    extents = (*node.shape, *attend.key.shape[2:])
    axes = batch, head, row, column, key_axis, depth = tuple(map(Axis, names, extents))
    operands = choose_operands(context, node, depth.extent)
    dtype = operands.right
    query, key, value = (context.operand(x, dtype, even=[2]) for x in (attend.query, attend.key, attend.value))
    product = Slot("product", (batch, head, row, key_axis))
    score = replace_terms(attend.score(batch, head, row, key_axis), {Slot("product", ()): product})
    # Heads go inside rows, which is how the projection that follows reads them.
    context.allocate(node, [0, 2, 1, 3])
    result = result_slot(batch, head, row, column)
    store = Store(node.name, tuple(axis.index for axis in axes[:4]), cast(result, node.dtype), TRUE, "set")
    loads = query(batch, head, row, depth), key(batch, head, key_axis, depth), value(batch, head, key_axis, column)
    context.anchor(
        node,
        Attention(*axes, *loads, score, key_axis.extent, attend.zero_masked_rows, operands.arithmetic, (store,)),  # type: ignore[call-arg, arg-type]
    )
