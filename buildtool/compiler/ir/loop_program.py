"""The IR between the graph and kernels: buffers, and the loop nests that fill them, in order. Fusion works on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from buildtool.compiler.ir.graph import Origin
from buildtool.compiler.ir.index import ONE, Axis, Index, Indirect, Shape, dense_strides, flatten
from buildtool.compiler.ir.kernel import Body, Loop, Store
from buildtool.compiler.ir.program import Buffer, Flag, HostStep, Port, Role
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import TRUE, Formula, Load, Value, axes_of, load


@dataclass(eq=False)
class LoopNest:
    """Unlike a kernel's, its loads and stores name the program's buffers, and have one index for each dimension."""

    body: Body
    origins: tuple[Origin, ...]
    step: HostStep | None = None  # in place of a kernel. No nest may move up past it


@dataclass
class LoopProgram:
    name: str
    buffers: dict[str, Buffer] = field(default_factory=dict)
    nests: list[LoopNest] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    # The buffers that one store fills, each element once. Only these can be fused away.
    whole: set[str] = field(default_factory=set)
    pinned: set[str] = field(default_factory=set)  # scratch that the host reads, or an earlier nest of a loop

    def host_step(self, step: HostStep) -> None:
        self.nests.append(LoopNest(Loop((), False, ()), (), step))

    def allocate(
        self, name: str, dtype: str, shape: Shape, order: Sequence[int] | None = None, role: Role = "scratch"
    ) -> Buffer:
        assert order is None or len(order) == len(shape), f"{name} has a layout of another rank"
        buffer = self.buffers[name] = Buffer(name, role, dtype, shape, dense_strides(shape, order))
        return buffer

    def offset(self, access: Load | Store) -> Index:
        return flatten(access.index, self.buffers[access.buffer].strides)

    def fill(self, buffer: Buffer, formula: Formula, origin: Origin) -> Formula:
        """Stores a formula in a buffer, and returns the formula that reads it back."""
        store = Store(buffer.name, tuple(axis.index for axis in formula.axes), formula.value, TRUE, "set")
        self.loop(formula.axes, store, origin)
        if buffer.role == "scratch":
            self.whole.add(buffer.name)
        return contents(buffer)

    def loop(self, axes: Sequence[Axis], store: Store, origin: Origin, collides: bool = False) -> None:
        """Adds a nest whose loops follow the layout of what it stores."""
        ordered = by_stride([axis for axis in axes if axis.extent is not ONE], self.offset(store))
        self.nests.append(LoopNest(Loop(tuple(ordered), collides, (store,)), (origin,)))

    def order_like_inputs(self, axes: Sequence[Axis], value: Value) -> list[int] | None:
        """The layout for `value` that matches the largest thing it loads, so that channels-last stays so."""
        varying = {axis for axis in axes if axis.extent is not ONE}
        loads = [part for part in find(Load, value) if varying <= self.offset(part).free_axes]
        if not loads:
            return None
        largest = max(loads, key=lambda part: typical(self.buffers[part.buffer].elements))
        return [axes.index(axis) for axis in by_stride(axes, self.offset(largest))]


def by_stride(axes: Sequence[Axis], offset: Index) -> list[Axis]:
    """From the largest stride to the smallest. An axis without an even stride keeps its place."""
    strides = {axis: step for axis in axes if (step := offset.stride(axis))}
    steps = {axis: abs(typical(step)) for axis, step in strides.items() if not (step.free_axes or find(Indirect, step))}
    movable = iter(sorted((axis for axis in axes if steps.get(axis)), key=lambda axis: -steps[axis]))
    return [next(movable) if steps.get(axis) else axis for axis in axes]


def contents(buffer: Buffer) -> Formula:
    axes = axes_of(buffer.shape)
    return Formula(axes, load(buffer.name, buffer.dtype, axes))
