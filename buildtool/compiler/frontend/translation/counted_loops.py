"""Loops whose count follows from the sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from buildtool.compiler.frontend.translation.builder import (
    Assignments,
    Builder,
    Tensor,
    Type,
    Unsupported,
    view,
)
from buildtool.compiler.ir.graph import Overwrite, Update, Write
from buildtool.compiler.ir.index import ZERO, Index, as_index
from buildtool.compiler.ir.value import TRUE

# From the turn and the carried tensors, to their new values and then any results to stack.
Step = Callable[..., Sequence[Tensor]]


def scan(
    b: Builder, turns: Index, carried: Sequence[Tensor], step: Step, reverse: bool = False, most_unrolled: int = 1
) -> list[Tensor]:
    """The carried tensors after the last turn, and then each other result of `step`, stacked by turn."""
    if turns.constant and turns.constant <= most_unrolled:
        carried = list(map(b.variable, carried)) if most_unrolled > 1 else carried  # in the layout that a loop has
        return _unrolled(b, range(turns.constant)[:: -1 if reverse else 1], carried, step)
    count, results = b.count(turns), [b.variable(each) for each in carried]
    turn = turns - 1 - count.turn if reverse else count.turn.index

    def body() -> Assignments:
        found = step(turn, *results)
        pairs = list(zip(results, found, strict=False))
        if any((old.shape, old.dtype) != (new.shape, new.dtype) for old, new in pairs):
            raise Unsupported("a carried tensor whose shape or dtype changes; start it with those that it has later")
        for each in found[len(carried) :]:
            if count.turn in frozenset().union(*(extent.symbols for extent in each.shape)):
                raise Unsupported("results whose shapes change from turn to turn; pad them to one shape")
            results.append(b.variable_before_region(Type((turns, *each.shape), each.dtype)))
            if ZERO not in results[-1].shape:
                b.add(Overwrite(results[-1].formula, _write_at(turn, each)), (0,), "bool")
        return [pair for pair in pairs if ZERO not in pair[0].shape]

    b.region(count, body, repeats=True)
    return results


def _unrolled(b: Builder, turns: range, carried: Sequence[Tensor], step: Step) -> list[Tensor]:
    stacked = []
    for turn in turns:
        found = step(as_index(turn), *carried)
        carried = found[: len(carried)]
        stacked.append(found[len(carried) :])

    def stack(*parts: Tensor) -> Tensor:
        shape = (as_index(len(turns)), *parts[0].shape)
        if len(parts) == 1:
            return view(parts[0], shape, lambda _, *i: parts[0](*i))
        writes = tuple(_write_at(as_index(turn), part) for turn, part in zip(turns, parts, strict=True))
        return b.add(Update(None, writes), shape, parts[0].dtype, keeps_precision=True)

    return [*carried, *map(stack, *stacked)]


def _write_at(turn: Index, x: Tensor) -> Write:
    axes = x.formula.axes
    return Write(axes, (turn, *(axis.index for axis in axes)), x.formula.value, TRUE, "set")


def at_turn(x: Tensor, turn: Index) -> Tensor:
    return view(x, x.shape[1:], lambda *i: x(turn, *i))
