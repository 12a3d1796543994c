"""Builds a tensor of several writes where it is going to be copied, so that a cache is updated and not rewritten."""

from __future__ import annotations

from collections import defaultdict

from buildtool.compiler.ir.index import ONE, Axis
from buildtool.compiler.ir.kernel import Body, rename_buffers
from buildtool.compiler.ir.loop_program import LoopProgram
from buildtool.compiler.ir.program import Leave, Opening
from buildtool.compiler.ir.value import TRUE, Load


def write_in_place(program: LoopProgram) -> None:
    """Works backwards, so that a chain of updates, each from a copy of the one before, is renamed only once."""
    nests, dropped = program.nests, set[int]()
    touching: dict[str, list[int]] = defaultdict(list)
    for number, nest in enumerate(nests):
        for name in nest.body.buffers_touched:
            touching[name].append(number)

    def is_update(name: str) -> bool:
        return program.buffers[name].role == "scratch" and name not in program.whole and name not in program.pinned

    def spent_base(name: str) -> str | None:
        """The update from which this one starts as a copy, if nothing needs it after that."""
        pair = _copied(program, nests[first := touching[name][0]].body)
        return pair[0] if pair and pair[1] == name and is_update(pair[0]) and touching[pair[0]][-1] == first else None

    for at in reversed(range(len(nests))):
        if at in dropped or (pair := _copied(program, nests[at].body)) is None or not is_update(pair[0]):
            continue
        chain, destination = [pair[0]], pair[1]
        while (base := spent_base(chain[-1])) and base != destination:
            chain.append(base)
        own = sorted({number for name in chain for number in touching[name]})
        start = own[0] if _copied(program, nests[own[0]].body) == (destination, chain[-1]) else None
        others = (nests[n] for n in range(own[0], own[-1] + 1) if n not in (at, start) and n not in dropped)
        if any(destination in nest.body.buffers_touched or isinstance(nest.step, Opening | Leave) for nest in others):
            continue
        names = dict.fromkeys(chain, destination)
        for number in own:
            nests[number].body = rename_buffers(nests[number].body, names)
        dropped.update(n for n in own if _copied(program, nests[n].body) == (destination, destination))
        touching[destination] = sorted({*touching[destination], *own} - dropped)
        program.whole.discard(destination)
    program.nests = [nest for number, nest in enumerate(nests) if number not in dropped]


def _copied(program: LoopProgram, body: Body) -> tuple[str, str] | None:
    """The source and the destination, if the nest copies one whole buffer into another of the same form."""
    if not body.is_parallel_loop or len(body.stores) != 1:
        return None
    store = body.stores[0]
    if not isinstance(element := store.value, Load):
        return None
    source, destination = program.buffers[element.buffer], program.buffers[store.buffer]
    whole = len(body.axes) == sum(extent is not ONE for extent in destination.shape) and all(
        index.atom.extent is extent if isinstance(index.atom, Axis) else extent is ONE
        for index, extent in zip(store.index, destination.shape, strict=True)
    )
    same = (source.dtype, source.shape, element.index) == (destination.dtype, destination.shape, store.index)
    plain = element.guard is TRUE and store.guard is TRUE and program.offset(element) is program.offset(store)
    return (source.name, destination.name) if whole and same and plain else None
