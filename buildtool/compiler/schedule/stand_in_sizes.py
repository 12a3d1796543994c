"""Values to tune with, for the sizes that only a run can know."""

from __future__ import annotations

from buildtool.compiler.ir.program import Assert, Point, Program

_LARGEST = 1 << 16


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
