"""What the tuner and the linker need from a back end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from buildtool.compiler.backends.repeated import Elements, Repeated
from buildtool.compiler.ir.kernel import Kernel
from buildtool.compiler.ir.program import Configuration, Program, RowBuckets, Tuning
from buildtool.compiler.toolchain.c_compiler import Unit


@dataclass(frozen=True)
class Variant:
    kernel: Kernel
    name: str
    configuration: Configuration


@dataclass
class DeviceCode:
    """A program's kernels, and what the host's C needs to launch them.

    For each kernel NAME, `declarations` define the structure NAME_arguments, with a field for each parameter and size,
    and `static int launch_NAME(bt_frame *, int32_t launch, int point, const NAME_arguments *)`.
    """

    units: list[Unit] = field(default_factory=list)
    declarations: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # the kernels that `units` hold only compiled, by file name
    program_fields: dict[str, object] = field(default_factory=dict)


class Bench(Protocol):
    """Runs candidates on this machine, in a process that can be thrown away."""

    def load(self, kernel: Kernel, sizes: Mapping[str, int], made_up: Mapping[str, Repeated]) -> None: ...

    def run(self, runnable: Any) -> Mapping[str, Elements]:
        """What the candidate writes, starting from the loaded arrays. The next run may overwrite it."""

    def time(self, runnable: Any) -> float:
        """Seconds for one launch."""

    def is_busy(self) -> bool:
        """Whether another process is using the device, as far as that shows."""


class Backend(Protocol):
    bench: str  # `module:class` of a Bench, which is given `threads`
    compiles_each_candidate: bool

    def candidates(
        self, kernel: Kernel, sizes: Mapping[str, int], most: int, wide: bool = False
    ) -> list[Configuration]:
        """The configurations that are worth timing, the most promising first. `wide` ranks a larger space."""

    def variations(self, configuration: Configuration) -> list[Configuration]:
        """Others that differ only in what the cost model knows nothing about."""

    def can_score(self, kernel: Kernel, proposed: Configuration, changes: Configuration) -> bool:
        """Whether a cost model sees all that the user has changed in one of its configurations."""

    def row_buckets(self, kernel: Kernel, timed: Sequence[tuple[Mapping[str, int], Configuration]]) -> RowBuckets:
        """Configurations for every size, given those that won at some. Empty where the nearest point will do."""

    def why_illegal(self, kernel: Kernel, configuration: Configuration) -> str | None: ...

    def refusals(self, variants: Sequence[Variant]) -> list[str | None]:
        """Why each cannot be built, where only compiling it can tell."""

    def identity(self) -> str:
        """The device and the tools that timings hold for."""

    def runnables(self, variants: Sequence[Variant]) -> list[Any]:
        """Compiles candidates. Each result is JSON for the Bench, or an Error if it did not compile."""

    def device_code(self, program: Program, tuning: Tuning) -> DeviceCode: ...
