"""Guards: what tracing assumed about the sizes, in terms of the recipe's dims."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from traceback import FrameSummary
from types import FrameType
from typing import Any

import sympy
import torch

from buildtool.compiler.frontend.blame import is_models_file, line_of, model_line
from buildtool.compiler.frontend.capture.size_search import symbol_of
from buildtool.compiler.frontend.torch_internals import (
    PythonPrinter,
    bounds_of,
    drop_asserts_on_dims,
    expression_of,
    guards_of,
    narrowings_of,
    recording_bool_calls,
    shape_env_of,
)
from buildtool.compiler.options import Extent, TensorInput


@dataclass(frozen=True)
class Guard:
    condition: Any  # a sympy relation among dims
    line: str
    axes: tuple[Any, ...] = ()  # the sizes of the inputs' axes that it mentions

    @property
    def excludes_single_sizes(self) -> bool:
        return isinstance(self.condition, sympy.Ne)

    @property
    def failure(self) -> Any:
        """Where it is false, leaving out axes of size 1, which tracing never considers."""
        return sympy.And(sympy.Not(self.condition), *(axis > 1 for axis in self.axes))

    def __str__(self) -> str:
        return str(PythonPrinter().doprint(self.condition))


def size_of_extent(extent: Extent) -> Any:
    return sympy.sympify(extent.at({name: symbol_of(name) for name in extent.dims}))


class GuardRecorder:
    """Collects the guards of one trace from inside it, where their Python stacks are still alive."""

    def __init__(self, inputs: Sequence[TensorInput]) -> None:
        self.inputs = inputs
        self.guards: list[Guard] = []  # all that torch assumed
        self.branches: list[Guard] = []  # the conditions of the model's own `if`s, as they evaluated
        self._sizes: dict[Any, Any] = {}
        self._first_ranges: dict[Any, Any] = {}
        self._shape_env: Any = None

    @property
    def all(self) -> list[Guard]:
        """The model's own come first, since they make the better message."""
        return [*self.branches, *self.guards]

    @contextlib.contextmanager
    def recording(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            for extent, size in zip(spec.shape, tensor.shape, strict=True):
                if isinstance(size, torch.SymInt) and (symbol := expression_of(size)).is_Symbol:
                    self._shape_env = shape_env_of(size)
                    self._sizes[symbol], self._first_ranges[symbol] = size_of_extent(extent), bounds_of(size)
        asked: dict[Any, list[FrameSummary]] = {}

        def note(condition: Any, frame: FrameType) -> None:
            if is_models_file(frame.f_code.co_filename):
                asked.setdefault(condition, [line_of(frame)])

        with recording_bool_calls(note):
            yield
        self.branches = self._in_dims(asked.items())
        if self._shape_env:
            self.guards = self._in_dims(self._conditions())
            drop_asserts_on_dims(self._shape_env)

    def _conditions(self) -> Iterator[tuple[Any, Sequence[FrameSummary]]]:
        for symbol, first in self._first_ranges.items():
            yield from narrowings_of(self._shape_env, symbol, first)
        yield from guards_of(self._shape_env)

    def _in_dims(self, conditions: Any) -> list[Guard]:
        found: dict[Any, Guard] = {}
        for condition, frames in conditions:
            symbols = getattr(condition, "free_symbols", None)
            # A condition on an unbacked size stays in the graph, as a run-time assert.
            if symbols and symbols <= self._sizes.keys():
                in_dims, axes = (
                    condition.xreplace(self._sizes),
                    sorted({self._sizes[each] for each in symbols}, key=str),
                )
                if in_dims != sympy.true and not (in_dims in found and found[in_dims].line):
                    found[in_dims] = Guard(in_dims, model_line(frames), tuple(axes))
        return list(found.values())
