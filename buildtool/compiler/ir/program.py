"""A lowered model: buffers, and the launches that fill them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Count, Generation, Origin, When
from buildtool.compiler.ir.index import Index, Shape, Symbol, maximum, product
from buildtool.compiler.ir.kernel import Gemm, GroupedGemm, Kernel
from buildtool.compiler.ir.ranges import largest
from buildtool.compiler.ir.value import Const
from buildtool.formats.aliases import with_current_keys

# A `raw` weight is as export left it. Only loop programs hold one, until `prepare` has packed it as a `weight`.
Role = Literal["input", "output", "raw", "weight", "state", "scratch", "flag"]


@dataclass(frozen=True)
class Buffer:
    """A dense array, with any padding."""

    name: str
    role: Role
    dtype: str
    shape: Shape
    strides: Shape

    @property
    def elements(self) -> Index:
        return product(self.shape)

    @property
    def bytes(self) -> Index:
        return self.elements * dtypes.BYTES[self.dtype]

    @property
    def alignment(self) -> int:
        """What the runtime guarantees on a GPU. Flags are neighbouring words."""
        return 4 if self.role == "flag" else 16


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: tuple[str, ...]  # a buffer for each parameter
    origins: tuple[Origin, ...]

    @property
    def written(self) -> list[str]:
        return [
            name for parameter, name in zip(self.kernel.parameters, self.arguments, strict=True) if parameter.written
        ]


@dataclass(frozen=True)
class Bind:
    """Reads a size from a buffer. Unless it lies from `symbol.low` to `limit`, the call fails as `flag` says."""

    symbol: Symbol
    buffer: str
    limit: Index
    flag: str


@dataclass(frozen=True)
class Assert:
    """Fails the call, as `flag` says, if `margin` is negative."""

    margin: Index
    flag: str


@dataclass(frozen=True)
class Enter:
    """Skips to the matching Leave unless the buffer holds true."""

    buffer: str


@dataclass(frozen=True)
class Leave:
    """Where it `repeats`, goes back to the matching Enter or Count. It also ends a When."""

    repeats: bool


@dataclass(frozen=True)
class Invoke:
    """Calls a user's C function on buffers and numbers. Unless it returns zero, the call fails as `flag` says."""

    function: str
    source: str
    arguments: tuple[str | Index | Const, ...]
    flag: str


Opening = Enter | Count | When
HostStep = Bind | Assert | Opening | Leave | Invoke
Step = Launch | HostStep


@dataclass(frozen=True)
class Port:
    """An input or an output, under the name that callers know."""

    name: str
    buffer: str


@dataclass(frozen=True)
class EntryPoint:
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    slots: tuple[tuple[str, ...], ...]  # the arena, in order: each slot is scratch buffers that are never live together

    @cached_property
    def buffer(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in self.buffers}

    @cached_property
    def launches(self) -> tuple[Launch, ...]:
        return tuple(step for step in self.steps if isinstance(step, Launch))

    @cached_property
    def reassigned(self) -> set[str]:
        """The buffers that are written in a branch or a loop."""
        depth, names = 0, set[str]()
        for step in self.steps:
            depth += isinstance(step, Opening) - isinstance(step, Leave)
            names.update(step.written if depth and isinstance(step, Launch) else ())
        return names

    @cached_property
    def limits(self) -> dict[Symbol, Index]:
        """Each size that depends on data, and each loop's turn, in the order of the run, with the most it can be."""
        found = (step for step in self.steps if isinstance(step, Bind | Count))
        return dict((x.symbol, x.limit) if isinstance(x, Bind) else (x.turn, maximum(x.turns - 1, 0)) for x in found)

    @cached_property
    def graphs(self) -> tuple[tuple[When | None, tuple[Step, ...]], ...]:
        """The steps of each graph, where the sizes choose among several."""
        starts = [at for at, step in enumerate(self.steps) if isinstance(step, When)]
        parts = (self.steps[start:end] for start, end in itertools.pairwise([*starts, len(self.steps)]))
        return tuple((part[0], part) for part in parts) or ((None, self.steps),)  # type: ignore[misc]

    @cached_property
    def _needed(self) -> dict[str, Index]:
        """For the scratch of one graph among several: 1 at the sizes where that graph runs, and 0 elsewhere."""
        launches = ((when, step) for when, steps in self.graphs for step in steps if isinstance(step, Launch))
        return {
            name: when.holds
            for when, x in launches
            if when
            for name in x.arguments
            if self.buffer[name].role == "scratch"
        }

    def most_bytes(self, buffer: str) -> Index:
        """An upper bound on the buffer's bytes in terms of the dims alone, even if its size depends on data."""
        return largest(self.buffer[buffer].bytes, self.limits) * self._needed.get(buffer, 1)


@dataclass(frozen=True)
class Flag:
    """A word that a kernel sets when a check fails."""

    buffer: str
    message: str


@dataclass(frozen=True)
class Program:
    target: str
    precision: str
    dims: tuple[Symbol, ...]
    entries: tuple[EntryPoint, ...]
    stored: tuple[Buffer, ...]  # what the archive holds: weights, and the first values of state
    flags: tuple[Flag, ...]
    packing: str  # a hash of how `stored` is made from the raw weights
    zeroed: tuple[Buffer, ...] = ()  # state that starts as zeros, which the archive leaves out
    generation: Generation | None = None
    fold: Program | None = None  # makes `stored` inside the library, whose archive then holds the raw weights

    @cached_property
    def kernel_names(self) -> dict[Kernel, str]:
        """Each distinct kernel, named for what it computes, in the order of first use."""
        names: dict[Kernel, str] = {}
        for entry in self.entries:
            for launch in entry.launches:
                if launch.kernel not in names:
                    words = dict.fromkeys(origin.operator.strip("_") for origin in launch.origins if origin.operator)
                    names[launch.kernel] = "_".join([*(list(words)[:4] or ["copy"]), launch.kernel.digest[:8]])
        return names


Configuration = tuple[tuple[str, int], ...]
Point = tuple[tuple[str, int], ...]
RowBuckets = tuple[tuple[int, Configuration], ...]  # each serves up to that many rows, and the last serves any more


def bucketed_rows(body: Gemm) -> Index:
    """The number of rows that picks a row bucket. A grouped GEMM's are those of all its groups, roughly."""
    return body.group.extent * body.typical_rows if isinstance(body, GroupedGemm) else body.row.extent


@dataclass(frozen=True)
class Choice:
    kernel: str  # its digest
    configurations: tuple[Configuration, ...]  # one for each point
    row_buckets: RowBuckets = ()  # if there are any, a GEMM's number of rows picks from them instead

    @property
    def in_use(self) -> tuple[Configuration, ...]:
        return tuple(configuration for _, configuration in self.row_buckets) or self.configurations


@dataclass(frozen=True)
class Tuning:
    """A call uses the configurations of the point nearest to its sizes. Every one is right at every size."""

    points: tuple[Point, ...]
    choices: tuple[Choice, ...]
    timed: bool

    @cached_property
    def by_kernel(self) -> dict[str, Choice]:
        return {choice.kernel: choice for choice in self.choices}

    def with_current_keys(self) -> Tuning:
        """For one from a lock file, which an earlier release may have written."""
        choices = tuple(
            Choice(
                choice.kernel,
                tuple(map(with_current_keys, choice.configurations)),
                tuple((rows, with_current_keys(each)) for rows, each in choice.row_buckets),
            )
            for choice in self.choices
        )
        return Tuning(self.points, choices, self.timed)
