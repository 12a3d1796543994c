"""Moves a pointwise nest up into an earlier one: as its epilogue, or beside it."""

from __future__ import annotations

from collections.abc import Sequence

from buildtool.compiler.ir.index import ONE, Axis, Index, unflatten
from buildtool.compiler.ir.kernel import Body, Loop, Store
from buildtool.compiler.ir.ranges import points
from buildtool.compiler.ir.term import find, substitute, walk
from buildtool.compiler.ir.value import TRUE, Load, Reduce, replace_terms
from buildtool.compiler.lowering.draft import Draft, Nest

_LARGEST_BODY = 900  # terms
_SMALL = 1 << 14  # points: so little work that starting it is most of its cost
_SIBLING_REACH = 8  # nests


def attach_epilogues(draft: Draft) -> None:
    kept: list[Nest] = []
    last_writer: dict[str, int] = {}
    for nest in draft.nests:
        at = max((last_writer.get(name, -1) for name in nest.body.buffers_read), default=-1)
        stores = _as_epilogue(draft, kept[at].body, nest.body) if at >= 0 and _may_pass(nest, kept[at:]) else None
        if stores is None or not _absorb(kept[at], nest, stores):
            at = len(kept)
            kept.append(nest)
        last_writer.update(dict.fromkeys(nest.body.buffers_written, at))
    draft.nests = kept
    drop_dead_stores(draft)


def merge_siblings(draft: Draft) -> None:
    """Small independent nests over the same axes, such as index checks, share a launch."""
    kept: list[Nest] = []
    for nest in draft.nests:
        if not (_is_pointwise(nest.body) and points(nest.body.axes) <= _SMALL and _join_sibling(nest, kept)):
            kept.append(nest)
    draft.nests = kept


def _join_sibling(nest: Nest, earlier: list[Nest]) -> bool:
    shape = [axis.extent for axis in nest.body.axes]
    for other in reversed(earlier[-_SIBLING_REACH:]):
        if not _may_pass(nest, [other]) or nest.body.buffers_read & other.body.buffers_written:
            return False
        if _is_pointwise(other.body) and [axis.extent for axis in other.body.axes] == shape:
            bindings = {mine: theirs.index for mine, theirs in zip(nest.body.axes, other.body.axes, strict=True)}
            return _absorb(other, nest, [substitute(store, bindings) for store in nest.body.stores])
    return False


def drop_dead_stores(draft: Draft) -> None:
    needed = set(draft.pinned)
    kept = []
    for nest in reversed(draft.nests):
        stores = tuple(s for s in nest.body.stores if s.buffer in needed or draft.buffers[s.buffer].role != "scratch")
        if stores or nest.step:
            nest.body = nest.body.with_stores(stores)
            needed |= nest.body.buffers_read
            kept.append(nest)
    draft.nests = kept[::-1]


def _is_pointwise(body: Body) -> bool:
    return isinstance(body, Loop) and not body.collides and not find(Reduce, body)


def _may_pass(nest: Nest, others: Sequence[Nest]) -> bool:
    """Whether none of the others touches what the nest writes."""
    if nest.step or any(other.step for other in others):
        return False
    written = nest.body.buffers_written
    return all(written.isdisjoint(other.body.buffers_read | other.body.buffers_written) for other in others)


def _absorb(host: Nest, guest: Nest, stores: Sequence[Store]) -> bool:
    body = host.body.with_stores((*host.body.stores, *stores))
    if sum(1 for _ in walk(body)) > _LARGEST_BODY:
        return False
    host.body, host.origins = body, tuple(dict.fromkeys(host.origins + guest.origins))
    return True


def _as_epilogue(draft: Draft, producer: Body, consumer: Body) -> list[Store] | None:
    """The consumer's stores over the producer's axes, if it reads each element that the producer makes just once."""
    made = {store.buffer: store for store in producer.stores}
    loads = [part for part in find(Load, consumer) if part.buffer in made]
    if not _is_pointwise(consumer) or not all(part.buffer in draft.whole and part.guard is TRUE for part in loads):
        return None
    order = _dense_order(consumer.axes, draft.offset(loads[0]), draft.buffers[loads[0].buffer].elements)
    if order is None:
        return None
    position = unflatten(draft.offset(made[loads[0].buffer]), [axis.extent for axis in order])
    bindings = dict(zip(order, position, strict=True))
    results = {}
    for part in loads:
        moved = substitute(part, bindings)
        same_place = draft.offset(part) is draft.offset(loads[0]) and part.buffer == loads[0].buffer
        if not same_place and draft.offset(moved) is not draft.offset(made[part.buffer]):
            return None
        results[moved] = made[part.buffer].value
    return [replace_terms(substitute(store, bindings), results) for store in consumer.stores]


def _dense_order(axes: Sequence[Axis], offset: Index, elements: Index) -> list[Axis] | None:
    """The axes from outermost to innermost, if `offset` counts through exactly `elements` with them."""
    order: list[Axis] = []
    step = ONE
    while len(order) < len(axes):
        inner = next((axis for axis in axes if axis not in order and offset.stride(axis) is step), None)
        if inner is None:
            return None
        order.insert(0, inner)
        offset, step = offset - step * inner, step * inner.extent
    return order if step is elements and offset.constant == 0 else None
