"""Traces a Python loop over a dynamic size as two turns between marks, which `rerolling.py` makes a loop again."""

from __future__ import annotations

import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from buildtool.compiler.frontend.blame import is_models_file
from buildtool.compiler.frontend.torch_internals import bounds_of, check, pytree

# How a trace treats a loop over a dynamic size. "rolled" also keeps sizes dynamic through Python's numbers.
LoopTracing = Literal["plain", "rolled", "unrolled"]
_RANGE = range


@torch.library.custom_op("buildtool::mark", mutates_args=())
def mark(anchor: Tensor, count: int) -> Tensor:
    """It stands before each turn, whose number it holds, and after the last. One loop's marks share their anchor."""
    raise NotImplementedError


@torch.library.custom_op("buildtool::collected", mutates_args=())
def collected(first: Tensor, second: Tensor, count: int) -> Tensor:
    """What every turn appended to a list, stacked."""
    raise NotImplementedError


mark.register_fake(lambda anchor, _: anchor.new_empty((), dtype=torch.int64))
collected.register_fake(lambda first, _, count: first.new_empty(count, *first.shape))


@contextlib.contextmanager
def marked_loops() -> Iterator[None]:
    with _dynamic_ranges(partial(_Range, loops := _Loops())), loops:
        yield


def unrolled_loops() -> Any:
    """Python's `range(0, n, 64)` would fix `n`. This fixes only the number of turns."""
    return _dynamic_ranges(lambda start, step, count: [start + step * turn for turn in _RANGE(count)])


def _dynamic_ranges(make: Callable[[Any, Any, Any], Any]) -> Any:
    class LikeRange(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, _RANGE)

        def __call__(cls, *limits: Any) -> Any:
            ranges = (bounds_of(each) for each in limits if isinstance(each, torch.SymInt))
            is_dynamic = any(each.lower != each.upper for each in ranges)
            if not is_dynamic or not is_models_file(sys._getframe(1).f_code.co_filename):
                return _RANGE(*limits)
            start, stop, step = (*limits, 1)[:3] if len(limits) > 1 else (0, *limits, 1)
            span = stop - start if step > 0 else start - stop
            return make(start, step, torch.sym_max((span + abs(step) - 1) // abs(step), 0))

    return patch.object(builtins, "range", LikeRange("range", (), {}))


@dataclass(eq=False)
class _Range:
    loops: _Loops
    start: Any
    step: Any
    count: Any

    def __iter__(self) -> Iterator[Any]:
        anchor, outer, loop = torch.empty(0), self.loops.turn, _Range(**vars(self))
        for turn in _RANGE(2):
            number = mark(anchor, self.count).item()
            check(number >= 0)
            check(number < self.count)
            self.loops.turn = loop, turn
            yield self.start + self.step * number
        self.loops.turn = outer
        mark(anchor, self.count)

    def __reversed__(self) -> Iterator[Any]:
        return iter(_Range(self.loops, self.start + self.step * (self.count - 1), -self.step, self.count))


class _Loops(TorchFunctionMode):  # type: ignore[misc]
    """Notes which turn made each tensor, so that a list of two can be given the loop's length."""

    def __init__(self) -> None:
        super().__init__()
        self.turn: tuple[_Range, int] | None = None
        self._made: dict[int, tuple[Tensor, _Range, int]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.stack, torch.cat, torch.concat) and args and (pieces := self._pieces(args[0])):
            dimension = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
            return _joined(pieces, dimension, function is torch.stack)
        result = function(*args, **kwargs)
        for each in pytree.tree_leaves(result) if self.turn else ():
            if isinstance(each, Tensor) and not any(each is given for given in args):
                self._made[id(each)] = each, *self.turn  # type: ignore[misc]
        return result

    def _pieces(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Each with a first dimension of turns. None unless a loop that has ended made some."""
        pieces, rest = [], list(tensors)
        while rest:
            turns = [self._made.get(id(each), ())[1:] for each in rest[:2]]
            loop = turns[0][0] if turns[0] else None
            if loop and turns == [(loop, 0), (loop, 1)] and self.turn != (loop, 1):
                pieces.append(collected(rest.pop(0), rest.pop(0), loop.count))
            else:
                pieces.append(rest.pop(0))
        if len(pieces) == len(tensors):
            return None
        return [each[None] if any(each is given for given in tensors) else each for each in pieces]


def _joined(pieces: list[Tensor], dimension: int, stacks: bool) -> Tensor:
    along = dimension % (pieces[0].dim() - (not stacks))
    moved = [each.movedim(0, along) for each in pieces]
    return torch.cat(moved if stacks else [each.flatten(along, along + 1) for each in moved], along)
