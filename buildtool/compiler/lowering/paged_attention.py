"""Attention over a paged KV cache: a loop that stores the new keys and values, and a kernel that reads them all."""

from __future__ import annotations

import math

from buildtool.compiler.ir.graph import PAGE, Node, PagedAttend
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, IndexLike, Shape, as_index, maximum, minimum
from buildtool.compiler.ir.kernel import Loop, PagedAttention, PagedDecode, Store, result_slot
from buildtool.compiler.ir.loop_program import LoopNest
from buildtool.compiler.ir.value import (
    TRUE,
    Formula,
    Slot,
    axes_of,
    cast,
    const,
    indirect,
    load,
    non_negative,
    replace_terms,
    where,
)
from buildtool.compiler.lowering.context import Context


class _Pages:
    """Where one layer's keys and values lie. Every index is clamped, so no table can lead outside the cache."""

    def __init__(self, context: Context, node: Node, attend: PagedAttend) -> None:
        self._attend, self._sizes = attend, (attend.query.shape[3], node.shape[3])
        (self.buffer,) = attend.cache.buffers_read
        self.keys = attend.table.shape[1] * PAGE  # the most that the table has room for
        # The offset is read from the weights, so that equal layers share their kernels.
        offset = context.stage(Formula(axes_of([1]), const(attend.offset // PAGE, "int64")), "int64")(0)
        own = attend.key_heads * (self._sizes[0] + self._sizes[1])
        self._offset = indirect(offset, attend.cache.shape[1] // PAGE - own + 1) * PAGE

    def position(self, batch: IndexLike, token: IndexLike) -> Index:
        """That of the last key which the token sees."""
        start = self._attend.starts(batch)
        if not self._attend.key:
            return indirect(start - 1, self.keys)
        return minimum(indirect(start, self.keys) + token, self.keys - 1)

    def index(self, is_value: bool, batch: IndexLike, head: IndexLike, position: Index, element: IndexLike) -> Shape:
        attend = self._attend
        start, size = self._sizes[0] * (attend.key_heads * PAGE * is_value), self._sizes[is_value]
        page = indirect(attend.table(batch, position // PAGE), attend.cache.shape[0])
        return page, self._offset + start + (as_index(head) * PAGE + position % PAGE) * size + element


def lower_paged_attention(context: Context, node: Node, attend: PagedAttend) -> None:
    pages = _Pages(context, node, attend)
    is_fused = _suits_one_launch(context, attend)
    if attend.key and attend.value and not is_fused:
        _store_new_tokens(context, node, (attend.key, attend.value), pages)

    batches, heads, tokens, depths = attend.query.shape
    sharing = heads // attend.key_heads
    # For one token, the heads that share their keys become the rows, so that the keys are read once.
    is_folded = tokens is ONE
    extents = batches, *((as_index(attend.key_heads), sharing) if is_folded else (heads, tokens)), node.shape[3]
    names = ("batch", "head", "row", "column", "key", "depth")
    axes = batch, head, row, column, key, depth = tuple(map(Axis, names, (*extents, pages.keys, depths)))
    own_head, token = (head.index * sharing + row, ZERO) if is_folded else (head.index, row.index)
    shared_head = head.index if is_folded else head.index // sharing

    dtype = context.storage[pages.buffer]
    rows = Formula((batch, head, row, depth), attend.query(batch, own_head, token, depth))
    plain = axes_of(rows.shape)
    operand = rows if is_fused else context.operand(Formula(plain, rows(*plain)), dtype, even=[2])
    query = operand(batch, head, row, depth)
    # The rest of a page holds what another sequence left there, which may be NaN.
    is_written = non_negative(pages.position(batch, tokens - 1) - key)
    keys, values = (
        load(pages.buffer, dtype, pages.index(is_value, batch, shared_head, key.index, element), is_written)
        for is_value, element in ((False, depth), (True, column))
    )

    position = pages.position(batch, token)
    start = maximum(position - attend.window + 1, 0) if attend.window else ZERO
    start = position // attend.chunk * attend.chunk if attend.chunk else start
    score = attend.score(batch, own_head, token, key)
    score = replace_terms(score, {Slot("product", ()): Slot("product", (batch, head, row, key))})
    score = where(non_negative(position - key) & non_negative(key - start), score, -math.inf)

    context.allocate(node, [0, 2, 1, 3])
    result = cast(result_slot(batch, head, row, column), node.dtype)
    store = Store(node.name, (batch.index, own_head, token, column.index), result, TRUE, "set")
    arithmetic = context.rules.operands(dtype, node.precision, depths).arithmetic
    sink = attend.sinks(own_head) if attend.sinks else None
    fields = *axes, query, keys, values, score, position + 1, "plain", arithmetic, (store,), start, sink
    appended = tuple(
        Store(pages.buffer, pages.index(is_value, batch, head, position, at), new(batch, head, 0, at), TRUE, "set")
        for is_value, new, at in ((False, attend.key, depth), (True, attend.value, column))
        if new and is_fused
    )
    context.anchor(node, PagedDecode(*fields, appended) if is_fused else PagedAttention(*fields))  # type: ignore[arg-type, call-arg]


def _suits_one_launch(context: Context, attend: PagedAttend) -> bool:
    """That kernel finds its pages before the one ahead of it ends, so no kernel may compute where they are."""
    places = attend.table.buffers_read | attend.starts.buffers_read
    are_given = context.options.folding != "off" and all(context.program.buffers[x].role == "input" for x in places)
    return context.rules.has_costly_launches and attend.query.shape[2] is ONE and are_given


def _store_new_tokens(context: Context, node: Node, keys_and_values: tuple[Formula, Formula], pages: _Pages) -> None:
    """Keys and values of one shape share a loop."""
    stores: dict[tuple[Axis, ...], list[Store]] = {}
    for is_value, new in zip((False, True), keys_and_values, strict=True):
        batch, head, token, element = axes_of(new.shape)
        index = pages.index(is_value, batch, head, pages.position(batch, token), element)
        store = Store(pages.buffer, index, new(batch, head, token, element), TRUE, "set")
        stores.setdefault(tuple(axis for axis in (batch, token, head, element) if axis.extent is not ONE), []).append(
            store
        )
    context.program.nests += [LoopNest(Loop(axes, True, tuple(each)), (node.origin,)) for axes, each in stores.items()]
