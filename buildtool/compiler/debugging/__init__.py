"""Steps through one call of a library, and compares what each kernel writes with eager's intermediate values."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from buildtool.compiler.debugging.memory import GpuMemory, Guarded, HostMemory, is_intact
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Result
from buildtool.compiler.ir.index import Indirect, flatten
from buildtool.compiler.ir.program import EntryPoint, Program
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import TRUE, Load
from buildtool.compiler.tuning.evaluation import Evaluator, widened
from buildtool.formats.tensor_files import storage_dtype
from buildtool.loader import open_model
from buildtool.reference import relative_error
from buildtool.targets import TARGETS, CpuTarget


@dataclass(frozen=True)
class Expectation:
    value: np.ndarray
    limit: float


@dataclass
class Observation:
    """What one launch did."""

    number: int
    kernel: str
    values: dict[str, np.ndarray] = field(default_factory=dict)  # by eager's name for each, where it has one
    errors: dict[str, tuple[float, float]] = field(default_factory=dict)  # each with its limit
    overrun: list[str] = field(default_factory=list)  # the buffers whose redzones it wrote to


class _Hooks(ctypes.Structure):
    """program.h's bt_debugger."""

    _fields_ = (
        ("place", CFUNCTYPE(c_void_p, c_int32, c_void_p)),
        ("bound", CFUNCTYPE(None, c_int32, c_int64)),
        ("launching", CFUNCTYPE(None, c_int32)),
        ("launched", CFUNCTYPE(None, c_int32)),
    )


class Stepper:
    def __init__(
        self,
        program: Program,
        entry: EntryPoint,
        watches: Sequence[Result],
        expected: Mapping[str, Expectation],
        sizes: Mapping[str, int],
        sanitize: bool,
    ) -> None:
        self._program, self._entry, self._expected, self._sanitize = program, entry, expected, sanitize
        self._sizes = dict(sizes)
        self._memory = HostMemory() if isinstance(TARGETS[program.target], CpuTarget) else GpuMemory()
        self._addresses: dict[str, int] = {}
        self._guarded: dict[str, Guarded] = {}
        self._failures: list[BaseException] = []
        # A buffer has its value once the last launch that writes it has run.
        self._last_writer = {name: at for at, launch in enumerate(entry.launches) for name in launch.written}
        self._watches: dict[str, list[Result]] = defaultdict(list)
        for watch in watches:
            element = watch.formula.value
            is_view = isinstance(element, Load) and element.guard is TRUE and not find(Indirect, element)
            if is_view and watch.name in expected and element.buffer not in entry.reassigned:  # type: ignore[attr-defined]
                self._watches[element.buffer].append(watch)  # type: ignore[attr-defined]

    def run(
        self,
        library: Path,
        weights: Path,
        inputs: Mapping[str, Any],
        launching: Callable[[int], None],
        observe: Callable[[Observation], None],
    ) -> None:
        model = open_model(library, weights, "debugged")
        functions: Any = self._place, self._bound, launching, lambda number: observe(self._observation(number))
        hooks = _Hooks(*(kind(self._caught(each)) for (_, kind), each in zip(_Hooks._fields_, functions, strict=True)))
        ctypes.memmove(model._handle.library.address_of("bt_the_debugger"), ctypes.byref(hooks), ctypes.sizeof(hooks))
        try:
            model.entries[self._entry.name](**inputs)
        finally:
            if self._failures:
                raise self._failures[0]

    def _caught(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """An exception cannot pass through C."""

        def hook(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except BaseException as error:
                self._failures.append(error)
                return arguments[-1] if function == self._place else None

        return hook

    def _bound(self, number: int, size: int) -> None:
        self._sizes[list(self._entry.limits)[number].name] = size

    def _place(self, number: int, planned: int | None) -> int:
        buffer = self._entry.buffers[number]
        if not self._sanitize or buffer.role == "flag":
            return self._addresses.setdefault(buffer.name, planned or 0)
        if buffer.name not in self._addresses:
            count = self._entry.most_bytes(buffer.name).at(self._sizes)
            guarded = self._guarded[buffer.name] = self._memory.guarded(count)
            if buffer.role in ("input", "weight", "state"):
                self._memory.write(guarded.address, self._memory.read(planned or 0, count))
            self._addresses[buffer.name] = guarded.address
        return self._addresses[buffer.name]

    def _observation(self, number: int) -> Observation:
        launch = self._entry.launches[number]
        seen = Observation(number, self._program.kernel_names[launch.kernel])
        near = (name for name in launch.arguments if name in self._guarded)
        seen.overrun = [name for name in near if not is_intact(self._memory, self._guarded[name])]
        for name in launch.written:
            buffer = self._entry.buffer[name]
            if buffer.role == "flag" or self._last_writer[name] != number:
                continue
            raw = self._memory.read(self._addresses[name], buffer.bytes.at(self._sizes))
            stored = raw.view(np.uint8 if buffer.dtype in dtypes.FP8 else storage_dtype(buffer.dtype))
            for watch in self._watches[name]:
                found, expected = self._viewed(watch, stored), self._expected[watch.name]
                error = relative_error(found, expected.value) if found.shape == expected.value.shape else np.inf
                seen.values[watch.name], seen.errors[watch.name] = found, (error, expected.limit)
            if not self._watches[name]:
                shape, strides = ([part.at(self._sizes) for part in each] for each in (buffer.shape, buffer.strides))
                flat = widened(stored, buffer.dtype)
                seen.values[name] = np.lib.stride_tricks.as_strided(flat, shape, [n * flat.itemsize for n in strides])
        return seen

    def _viewed(self, watch: Result, stored: np.ndarray) -> np.ndarray:
        element = watch.formula.value
        assert isinstance(element, Load)
        buffer = self._entry.buffer[element.buffer]
        flat = Load(buffer.name, element.dtype, (flatten(element.index, buffer.strides),), TRUE)
        evaluator = Evaluator(self._sizes, {buffer.name: stored}, {buffer.name: buffer.dtype})
        return np.asarray(evaluator.over(watch.formula.axes, {}, 0, flat)[0])
