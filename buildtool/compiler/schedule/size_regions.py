"""Joins the graphs of an entry point, each of which serves a region of the sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from buildtool.compiler.ir.graph import When
from buildtool.compiler.ir.index import Index, Symbol, as_index, dense_strides, total
from buildtool.compiler.ir.program import Buffer, EntryPoint, Leave
from buildtool.compiler.ir.term import rewrite


def only_when(entry: EntryPoint, when: When | None) -> EntryPoint:
    return replace(entry, name=when.entry, steps=(when, *entry.steps, Leave(False))) if when else entry


def joined(entries: Sequence[EntryPoint]) -> tuple[EntryPoint, ...]:
    names = dict.fromkeys(entry.name for entry in entries)
    return tuple(_joined([entry for entry in entries if entry.name == name]) for name in names)


def _joined(graphs: Sequence[EntryPoint]) -> EntryPoint:
    if len(graphs) == 1:
        return graphs[0]
    buffers = {buffer.name: buffer for graph in graphs for buffer in graph.buffers}
    buffers |= {port.buffer: _output(port.buffer, graphs) for port in graphs[0].outputs}
    steps, slots = (tuple(each for graph in graphs for each in getattr(graph, field)) for field in ("steps", "slots"))
    return replace(graphs[0], buffers=tuple(buffers.values()), steps=steps, slots=slots)


def _output(name: str, graphs: Sequence[EntryPoint]) -> Buffer:
    regions = [when for graph in graphs for when, _ in graph.graphs if when]

    def extent(*choices: Index) -> Index:
        pairs = list(zip(regions, choices, strict=True))
        general = (one for one in choices if all(_in_region(one, when) is own for when, own in pairs))
        return next(general, None) or total(when.holds * own for when, own in pairs)

    shape = tuple(map(extent, *(graph.buffer[name].shape for graph in graphs)))
    return replace(graphs[0].buffer[name], shape=shape, strides=dense_strides(shape))


def _in_region(size: Index, when: When) -> Index:
    fixed = dict(when.fixed)
    return rewrite(size, lambda x: as_index(fixed[x.name]) if isinstance(x, Symbol) and x.name in fixed else x)
