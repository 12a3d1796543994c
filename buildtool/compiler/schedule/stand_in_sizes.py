"""Values to tune with, for the sizes that only a run can know."""

from __future__ import annotations

from buildtool.compiler.ir.kernel import Kernel
from buildtool.compiler.ir.program import Assert, Launch, Point, Program

_LARGEST = 1 << 16


def sizes_by_kernel(program: Program, point: Point) -> dict[Kernel, Point]:
    """A kernel that never runs at the point takes sizes at which it does, since its accesses could stray there."""
    sizes = dict(point)
    graphs = [graph for entry in program.entries for graph in entry.graphs]
    found: dict[Kernel, Point] = {}
    for when, steps in sorted(graphs, key=lambda graph: graph[0].holds.at(sizes) if graph[0] else 1):
        own = sizes | dict(when.example if when and not when.holds.at(sizes) else ())
        kernels = (step.kernel for step in steps if isinstance(step, Launch))
        found |= dict.fromkeys(kernels, with_sizes_from_data(program, tuple(own.items())))
    return found


def with_sizes_from_data(program: Program, point: Point) -> Point:
    """Adds a value for each such size: a large one among those that the program's own checks accept."""
    sizes = dict(point)
    for entry in program.entries:
        margins = [step.margin for step in entry.steps if isinstance(step, Assert)]
        for symbol, limit in entry.limits.items():
            most = min(limit.at(sizes), _LARGEST)
            known = {symbol.name, *sizes}
            decided = [each for each in margins if symbol in each.symbols and {s.name for s in each.symbols} <= known]
            trials = [most >> shift for shift in range(most.bit_length() + 1)] + list(sizes.values())
            accepted = (
                size
                for size in trials
                if symbol.low <= size <= most and all(each.at(sizes | {symbol.name: size}) >= 0 for each in decided)
            )
            sizes[symbol.name] = next(accepted, symbol.low)
    return tuple(sizes.items())
