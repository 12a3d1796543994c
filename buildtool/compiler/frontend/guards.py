"""What tracing assumed about the sizes, and the sizes within `dims` for which that is false."""

from __future__ import annotations

import itertools
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from traceback import FrameSummary
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from buildtool.compiler.frontend.blame import model_line
from buildtool.compiler.frontend.examples import Sizes, size_of
from buildtool.compiler.frontend.request import spell_extent
from buildtool.compiler.options import Dim, Extent, TensorInput

_MOST_POINTS = 100_000  # for one guard; a larger space is sampled
_EDGE = 16


@dataclass(frozen=True)
class Guard:
    condition: Any  # a sympy relation
    extents: dict[str, Extent]  # what each of its symbols stands for
    line: str

    @property
    def excludes_single_sizes(self) -> bool:
        return getattr(self.condition, "rel_op", None) == "!="

    def failures(self, dims: Sequence[Dim]) -> Iterator[Sizes]:
        """Sizes of the dims involved at which it is false, from small to large, but for those with an axis of 1."""
        involved = [dim for dim in dims if any(extent.dim == dim.name for extent in self.extents.values())]
        code = compile(PythonPrinter().doprint(self.condition), "<guard>", "eval")
        functions = {**SYMPY_INTERP, "math": math}
        for point in _points(involved):
            sizes = {dim.name: size for dim, size in zip(involved, point, strict=True)}
            values = {symbol: size_of(extent, sizes) for symbol, extent in self.extents.items()}
            if min(values.values()) > 1 and not eval(code, functions, values):
                yield sizes

    def __str__(self) -> str:
        def in_dims(symbol: re.Match[str]) -> str:
            text = str(spell_extent(self.extents[symbol[0]]))
            return text if text.isidentifier() else f"({text})"

        return re.sub(rf"\b({'|'.join(self.extents)})\b", in_dims, PythonPrinter().doprint(self.condition))


def _points(dims: Sequence[Dim]) -> Iterator[tuple[int, ...]]:
    ranges = [range(dim.min, dim.max + 1, dim.multiple_of) for dim in dims]
    if math.prod(map(len, ranges)) <= _MOST_POINTS:
        return itertools.product(*ranges)
    share = max(4, int(_MOST_POINTS ** (1 / len(ranges))))
    edge, chooser = min(_EDGE, share // 2), random.Random(0)
    samples = [{*sizes[:edge], *sizes[-edge:], *chooser.choices(sizes, k=share - 2 * edge)} for sizes in ranges]
    return itertools.product(*map(sorted, samples))


class GuardRecorder:
    """Collects the guards of one trace from inside it, where their Python stacks are still alive."""

    def __init__(self, inputs: Sequence[TensorInput]) -> None:
        self.inputs = inputs
        self.guards: list[Guard] = []
        self._extents: dict[str, Extent] = {}
        self._first_ranges: dict[Any, Any] = {}
        self._shape_env: Any = None

    def begin(self, tensors: Sequence[torch.Tensor]) -> None:
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            for extent, size in zip(spec.shape, tensor.shape, strict=True):
                if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol:
                    self._shape_env = size.node.shape_env
                    self._extents[symbol.name] = extent
                    self._first_ranges[symbol] = self._shape_env.var_to_range[symbol]

    def end(self) -> None:
        for condition, frames in self._conditions() if self._shape_env else ():
            symbols = {symbol.name for symbol in condition.free_symbols}
            # A condition on a size that depends on data stays in the graph, as a check.
            if symbols and symbols <= self._extents.keys():
                self.guards.append(
                    Guard(condition, {name: self._extents[name] for name in symbols}, model_line(frames))
                )

    def _conditions(self) -> Iterator[tuple[Any, Sequence[FrameSummary]]]:
        """Torch keeps what it assumed in four places: substitutions, narrowed ranges, guards and run-time asserts."""
        shape_env = self._shape_env
        for symbol, first in self._first_ranges.items():
            bounds, places = shape_env.var_to_range[symbol], shape_env.var_to_range_sloc[symbol]
            if symbol in shape_env.replacements:
                equality = sympy.Eq(symbol, shape_env.replacements[symbol], evaluate=False)
                yield equality, _frames_of(shape_env.replacements_slocs.get(symbol))
            if bounds.lower != first.lower:
                yield symbol >= bounds.lower, _frames_of(places.lower)
            if bounds.upper != first.upper:
                yield symbol <= bounds.upper, _frames_of(places.upper)
        for guard in shape_env.guards:
            yield guard.expr, _frames_of(guard.sloc)
        for asserts in shape_env.deferred_runtime_asserts.values():
            yield from ((item.expr, item.stack.summary()) for item in asserts)


def _frames_of(place: Any) -> list[FrameSummary]:
    frame = getattr(place, "framework_loc", None)
    return [frame] if isinstance(frame, FrameSummary) else []
