"""Moves the nests that fill outputs, which lowering leaves at the end, up to where their inputs are made."""

from __future__ import annotations

from buildtool.compiler.ir.loop_program import LoopNest, LoopProgram
from buildtool.compiler.ir.ranges import typical

_LARGE = 1 << 16  # elements; smaller nests gain more from sharing a launch at the end


def hoist_outputs(program: LoopProgram) -> None:
    """What such a nest reads is then still in the cache, and its memory is free for the rest of the call."""
    kept: list[LoopNest] = []
    for nest in program.nests:
        body, at = nest.body, len(kept)
        read = [program.buffers[name] for name in body.buffers_read]
        frees_memory = any(buffer.role == "scratch" and typical(buffer.elements) >= _LARGE for buffer in read)
        if frees_memory and not nest.step and all(program.buffers[x].role == "output" for x in body.buffers_written):
            while at and _may_precede(nest, kept[at - 1]):
                at -= 1
        kept.insert(at, nest)
    program.nests = kept


def _may_precede(nest: LoopNest, other: LoopNest) -> bool:
    mine, theirs = nest.body, other.body
    is_independent = mine.buffers_touched.isdisjoint(theirs.buffers_written)
    return not other.step and is_independent and mine.buffers_written.isdisjoint(theirs.buffers_read)
