"""Builds a tensor of several writes where it is going to be copied, so that a cache is updated and not rewritten."""

from __future__ import annotations

from buildtool.compiler.ir.index import ONE, Axis
from buildtool.compiler.ir.kernel import Body, rename_buffers
from buildtool.compiler.ir.loop_program import LoopProgram
from buildtool.compiler.ir.program import Leave, Opening
from buildtool.compiler.ir.value import TRUE, Load


def write_in_place(program: LoopProgram) -> None:
    for copy in list(program.nests):
        pair = _copied(program, copy.body)
        if pair is None or pair[0] in program.whole or program.buffers[pair[0]].role != "scratch":
            continue
        if pair[0] in program.pinned:
            continue
        source, destination = pair
        chain = [source]
        # A chain of updates starts each from a copy of the one before.
        while (base := _base_of(program, chain[-1])) and base != destination and _is_spent(program, base, chain[-1]):
            chain.append(base)
        names = dict.fromkeys(chain, destination)
        touching = [n for n, nest in enumerate(program.nests) if nest.body.buffers_touched & names.keys()]
        span = program.nests[touching[0] : touching[-1] + 1]
        start = span[0] if _copied(program, span[0].body) == (destination, chain[-1]) else None
        others = [nest for nest in span if nest is not copy and nest is not start]
        if any(destination in nest.body.buffers_touched or isinstance(nest.step, Opening | Leave) for nest in others):
            continue
        for nest in span:
            nest.body = rename_buffers(nest.body, names)
        program.whole.discard(destination)
        program.nests = [nest for nest in program.nests if _copied(program, nest.body) != (destination, destination)]


def _base_of(program: LoopProgram, name: str) -> str | None:
    first = next(nest for nest in program.nests if name in nest.body.buffers_written)
    pair = _copied(program, first.body)
    return pair[0] if pair else None


def _is_spent(program: LoopProgram, base: str, successor: str) -> bool:
    """Whether `base` is an update that nothing needs once `successor` has copied it."""
    last = next(nest for nest in reversed(program.nests) if base in nest.body.buffers_touched)
    updated = program.buffers[base].role == "scratch" and base not in program.whole | program.pinned
    return updated and _copied(program, last.body) == (base, successor)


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
