"""Builds a tensor of several writes where it is going to be copied, so that a cache is updated and not rewritten."""

from __future__ import annotations

from buildtool.compiler.ir.index import ONE, Axis
from buildtool.compiler.ir.kernel import Body, Loop, rename_buffers
from buildtool.compiler.ir.program import Enter, Leave
from buildtool.compiler.ir.value import TRUE, Load
from buildtool.compiler.lowering.draft import Draft


def write_in_place(draft: Draft) -> None:
    for copy in list(draft.nests):
        pair = _copied(draft, copy.body)
        if pair is None or pair[0] in draft.whole or draft.buffers[pair[0]].role != "scratch":
            continue
        if pair[0] in draft.pinned:
            continue
        source, destination = pair
        chain = [source]
        # A chain of updates starts each from a copy of the one before.
        while (base := _base_of(draft, chain[-1])) and base != destination and _is_spent(draft, base, chain[-1]):
            chain.append(base)
        names = dict.fromkeys(chain, destination)
        touching = [n for n, nest in enumerate(draft.nests) if nest.body.buffers_touched & names.keys()]
        span = draft.nests[touching[0] : touching[-1] + 1]
        start = span[0] if _copied(draft, span[0].body) == (destination, chain[-1]) else None
        others = [nest for nest in span if nest is not copy and nest is not start]
        if any(destination in nest.body.buffers_touched or isinstance(nest.step, Enter | Leave) for nest in others):
            continue
        for nest in span:
            nest.body = rename_buffers(nest.body, names)
        draft.whole.discard(destination)
        draft.nests = [nest for nest in draft.nests if _copied(draft, nest.body) != (destination, destination)]


def _base_of(draft: Draft, name: str) -> str | None:
    first = next(nest for nest in draft.nests if name in nest.body.buffers_written)
    pair = _copied(draft, first.body)
    return pair[0] if pair else None


def _is_spent(draft: Draft, base: str, successor: str) -> bool:
    """Whether `base` is an update that nothing needs once `successor` has copied it."""
    last = next(nest for nest in reversed(draft.nests) if base in nest.body.buffers_touched)
    updated = draft.buffers[base].role == "scratch" and base not in draft.whole | draft.pinned
    return updated and _copied(draft, last.body) == (base, successor)


def _copied(draft: Draft, body: Body) -> tuple[str, str] | None:
    """The source and the destination, if the nest copies one whole buffer into another of the same form."""
    if not isinstance(body, Loop) or body.collides or len(body.stores) != 1:
        return None
    store = body.stores[0]
    if not isinstance(element := store.value, Load):
        return None
    source, destination = draft.buffers[element.buffer], draft.buffers[store.buffer]
    whole = len(body.axes) == sum(extent is not ONE for extent in destination.shape) and all(
        index.atom.extent is extent if isinstance(index.atom, Axis) else extent is ONE
        for index, extent in zip(store.index, destination.shape, strict=True)
    )
    same = (source.dtype, source.shape, element.index) == (destination.dtype, destination.shape, store.index)
    plain = element.guard is TRUE and store.guard is TRUE and draft.offset(element) is draft.offset(store)
    return (source.name, destination.name) if whole and same and plain else None
