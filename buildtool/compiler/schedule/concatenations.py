"""Reads a concatenation from a longer one that starts with the same pieces.

A dense block concatenates all its features so far for each layer, and would otherwise store each feature in every one.
"""

from __future__ import annotations

from collections import defaultdict

from buildtool.compiler.ir.index import never_negative
from buildtool.compiler.ir.kernel import Body, Contraction, Loop, Store, rename_buffers
from buildtool.compiler.ir.program import Buffer
from buildtool.compiler.ir.term import walk
from buildtool.compiler.ir.value import Load
from buildtool.compiler.lowering.draft import Draft, Nest
from buildtool.compiler.schedule.padding import is_no_harder


def share_concatenations(draft: Draft) -> None:
    pieces = _pieces(draft)
    longest: dict[Body, str] = {}  # by its first piece
    for name in reversed(list(pieces)):
        host = longest.setdefault(_anonymous(pieces[name][0]), name)
        if host != name and _starts_with(draft, pieces, host, name):
            count = len(pieces[name])
            repeated, pieces[host][:count] = pieces[host][:count], pieces[name]
            draft.nests = [nest for nest in draft.nests if nest not in repeated]
            for nest in draft.nests:
                if name in nest.body.buffers_touched:
                    nest.body = rename_buffers(nest.body, {name: host})


def _pieces(draft: Draft) -> dict[str, list[Nest]]:
    """The nests that fill each scratch buffer, where they are several plain ones."""
    writers: dict[str, list[Nest]] = defaultdict(list)
    for nest in draft.nests:
        for name in nest.body.buffers_written - draft.pinned:
            writers[name].append(nest)
    return {
        name: nests
        for name, nests in writers.items()
        if draft.buffers[name].role == "scratch"
        and len(nests) > 1
        and all(isinstance(nest.body, Loop) and not nest.body.collides and len(nest.body.stores) == 1 for nest in nests)
    }


def _anonymous(piece: Nest) -> Body:
    """Without the name of the buffer that it fills, so that the pieces of two buffers can be compared."""
    return rename_buffers(piece.body, {piece.body.stores[0].buffer: ""})


def _starts_with(draft: Draft, pieces: dict[str, list[Nest]], host: str, guest: str) -> bool:
    long, short, count = draft.buffers[host], draft.buffers[guest], len(pieces[guest])
    if long.dtype != short.dtype or [*map(_anonymous, pieces[host][:count])] != [*map(_anonymous, pieces[guest])]:
        return False
    between = draft.nests[draft.nests.index(pieces[guest][0]) : draft.nests.index(pieces[host][-1])]
    sources = {name for nest in pieces[guest] for name in nest.body.buffers_read}
    return (
        draft.nests.index(pieces[guest][-1]) < draft.nests.index(pieces[host][0])
        and not any(nest.step or nest.body.buffers_written & sources for nest in between)
        and all(never_negative(more - less) for more, less in zip(long.shape, short.shape, strict=True))
        and all(_lies_beyond(nest, short) for nest in pieces[host][count:])
        and all(_may_move(nest, short, long) for nest in draft.nests)
    )


def _lies_beyond(piece: Nest, buffer: Buffer) -> bool:
    return any(never_negative(at - extent) for at, extent in zip(piece.body.stores[0].index, buffer.shape, strict=True))


def _may_move(nest: Nest, before: Buffer, after: Buffer) -> bool:
    """Whether the nest can do with the other buffer's strides."""
    body = nest.body
    if before.name not in body.buffers_touched:
        return True
    accesses = [each for each in walk(body) if isinstance(each, Load | Store) and each.buffer == before.name]
    return isinstance(body, Loop | Contraction) and all(is_no_harder(each, before, after) for each in accesses)
