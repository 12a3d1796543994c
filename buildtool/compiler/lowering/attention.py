"""Attention as one kernel, and the kernels of its backward pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from buildtool.compiler.ir.graph import Attend, AttendBackward, MatMul, Node, SafeSoftmax, Softmax
from buildtool.compiler.ir.index import ONE, Axis, Indirect, Shape, as_index, product, unflatten
from buildtool.compiler.ir.kernel import Attention, AttentionBackward, Store, result_slot
from buildtool.compiler.ir.ranges import points
from buildtool.compiler.ir.term import Term, find
from buildtool.compiler.ir.value import (
    PAIR_SLOTS,
    STATISTICS_SLOTS,
    TRUE,
    Formula,
    Load,
    Slot,
    axes_of,
    cast,
    replace_terms,
)
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.loops import lower_softmax
from buildtool.compiler.lowering.matmul import choose_operands, lower_matmul
from buildtool.compiler.lowering.rules import FP32_OPERANDS
from buildtool.compiler.precision import DTYPES

_SHARED = 4  # reads of each element that repay a copy


def lower_attention(context: Context, node: Node, attend: Attend) -> None:
    names = ("batch", "head", "row", "column", "key", "depth")
    extents = (*node.shape, *attend.key.shape[2:])
    axes = batch, head, row, column, key_axis, depth = tuple(map(Axis, names, extents))
    operands = choose_operands(context, node, depth.extent, _storage_of(node))
    dtype = operands.right
    if attend.variant != "statistics" and not context.rules.holds_heads(dtype, depth.extent, column.extent):
        _lower_unfused(context, node, attend)
        return
    query, key, value = (context.operand(x, dtype, even=[2]) for x in (attend.query, attend.key, attend.value))
    slot = Slot("product", (batch, head, row, key_axis))
    score = replace_terms(_along_keys(context, attend.score)(*axes[:3], key_axis), {Slot("product", ()): slot})
    scores = query(batch, head, row, depth), key(batch, head, key_axis, depth), score
    # Heads go inside rows, which is how the projection that follows reads them.
    context.allocate(node, None if attend.variant == "statistics" else [0, 2, 1, 3])
    place = batch.index, head.index, row.index
    if attend.variant == "statistics" and (forward := context.attentions.pop(scores, None)):
        slots = enumerate(Slot(name, axes[:3]) for name in STATISTICS_SLOTS)
        kept = (Store(node.name, (*place, as_index(at)), slot, TRUE, "set") for at, slot in slots)
        forward.body = forward.body.with_stores((*forward.body.stores, *kept))
        return
    store = Store(node.name, (*place, column.index), cast(result_slot(*axes[:4]), node.dtype), TRUE, "set")
    loads = *scores[:2], value(batch, head, key_axis, column)
    context.anchor(
        node,
        Attention(*axes, *loads, score, key_axis.extent, attend.variant, operands.arithmetic, (store,)),  # type: ignore[call-arg, arg-type]
    )
    if context.rules.keeps_statistics and attend.variant != "statistics":
        context.attentions[scores] = context.program.nests[-1]


def _along_keys(context: Context, score: Formula) -> Formula:
    """A bias that the batch or the heads share is copied, if its keys are not neighbours, as a table's are not."""
    *_, row, key = score.axes
    copies: dict[Term, Term] = {}
    for bias in find(Load, score):
        offset, own = context.program.offset(bias), tuple(axis for axis in score.axes if axis in bias.free_axes)
        is_plain = bias.guard is TRUE and not find(Indirect, bias) and bias.free_axes == set(own) >= {row, key}
        if is_plain and offset.stride(key) not in (ONE, None) and _SHARED * points(own) <= points(score.axes):
            axes, dtype = axes_of([axis.extent for axis in own]), context.program.buffers[bias.buffer].dtype
            copy = Formula(axes, Formula(own, bias)(*axes))
            copies[bias] = context.stage(copy, dtype, range(len(own)))(*own)
    return Formula(score.axes, replace_terms(score.value, copies))


def _lower_unfused(context: Context, node: Node, attend: Attend) -> None:
    def step(name: str, shape: Shape, operation: Any, lower: Callable[..., None]) -> Formula:
        part = replace(node, name=f"{node.name} {name}", dtype="float32", shape=shape, operation=operation)
        context.storage[part.name] = "float32"
        lower(context, part, operation)
        return part.formula

    *outer, key, depth = attend.key.axes
    axes, keys = attend.score.axes, Formula((*outer, depth, key), attend.key.value)
    products = step("products", attend.score.shape, MatMul(attend.query, keys), lower_matmul)
    scores = Formula(axes, replace_terms(attend.score.value, {Slot("product", ()): products(*axes)}))
    softmax = (SafeSoftmax if attend.variant == "zeros" else Softmax)(scores)
    lower_matmul(context, node, MatMul(step("shares", scores.shape, softmax, lower_softmax), attend.value))


def _storage_of(node: Node) -> str | None:
    """A result that is kept in float32 is still worked out from operands at the layer's precision."""
    return DTYPES.get(node.precision) if node.keeps_precision else None


def lower_attention_backward(context: Context, node: Node, backward: AttendBackward) -> None:
    *outer, rows, keys = backward.weight.shape
    kept = node.shape[:2]
    folded = [ONE if part is whole else whole // part for whole, part in zip(outer, kept, strict=True)]
    group, fold = Axis("group", product(kept)), Axis("fold", product(folded))
    row, key_axis = Axis("row", rows), Axis("key", keys)
    column = Axis("column", node.shape[3]) if backward.value else key_axis
    place = unflatten(group, kept)
    head = [mine * count + step for mine, count, step in zip(place, folded, unflatten(fold, folded), strict=True)]
    operands = FP32_OPERANDS
    if context.rules.has_narrow_backward:
        operands = choose_operands(context, node, ONE, _storage_of(node))

    def operand(x: Formula, sequence: Axis, inner: Axis) -> Any:
        return context.operand(x, operands.left, even=[2])(*head, sequence, inner)

    depths = tuple(Axis(f"depth{number}", left.shape[3]) for number, (left, _) in enumerate(backward.pairs))
    pairs = tuple(
        (operand(left, row, depth), operand(right, key_axis, depth))
        for (left, right), depth in zip(backward.pairs, depths, strict=True)
    )
    slots = {Slot(name, ()): Slot(name, (group, fold, row, key_axis)) for name in PAIR_SLOTS}
    weight = replace_terms(_along_keys(context, backward.weight)(*head, row, key_axis), slots)
    value = operand(backward.value, key_axis, column) if backward.value else None
    context.allocate(node, [0, 2, 1, 3] if value else None)
    result = cast(result_slot(group, row, column), node.dtype)
    store = Store(node.name, (*place, row.index, column.index), result, TRUE, "set")
    axes = group, fold, row, column, key_axis
    context.anchor(node, AttentionBackward(*axes, depths, pairs, value, weight, operands.arithmetic, (store,)))
