"""The CPU back end."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from buildtool.compiler import runtime
from buildtool.compiler.backends.cpu import configurations
from buildtool.compiler.backends.cpu.kernels import (
    KernelWriter,
    declaration,
    microkernel_set,
)
from buildtool.compiler.backends.cpu.kinds import KINDS
from buildtool.compiler.backends.interface import DeviceCode, Variant
from buildtool.compiler.backends.launcher import launcher
from buildtool.compiler.backends.ranking import Problem
from buildtool.compiler.ir.kernel import Kernel
from buildtool.compiler.ir.program import Configuration, Program, RowBuckets, Tuning
from buildtool.compiler.options import BuildEnvironment
from buildtool.compiler.toolchain.c_compiler import SUPPORT, Toolchain, Unit, identify, support_digest
from buildtool.targets import CpuTarget

# FMA contraction is off so that a value has the same bits wherever it is recomputed; the support code fuses by hand.
_KERNEL_FLAGS = (
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-Wno-psabi",
)
_THREAD_SCRATCH = 1 << 21


class CpuBackend:
    bench = "buildtool.compiler.backends.cpu.bench:CpuBench"
    compiles_each_candidate = False

    def __init__(self, target: CpuTarget, build_env: BuildEnvironment) -> None:
        self._target, self._build_env = target, build_env
        self._flags = (
            *target.flags,
            *_KERNEL_FLAGS,
            f"-DBT_LANES={target.lanes}",
            f"-DBT_THREAD_SCRATCH={_THREAD_SCRATCH}",
        )

    def candidates(
        self, kernel: Kernel, sizes: Mapping[str, int], most: int, wide: bool = False
    ) -> list[Configuration]:
        found = KINDS[type(kernel.body)].propose(Problem(kernel, kernel.body, sizes, self._target, most, wide))
        return [tuple(settings.items()) for settings in found]

    def variations(self, configuration: Configuration) -> list[Configuration]:
        return [tuple((name, 1 - value if name == "down_first" else value) for name, value in configuration)]

    def can_score(self, kernel: Kernel, proposed: Configuration, changes: Configuration) -> bool:
        return "block_depth" in dict(proposed)

    def row_buckets(self, kernel: Kernel, timed: Sequence[tuple[Mapping[str, int], Configuration]]) -> RowBuckets:
        """None is needed, because the driver cuts its blocks to fit each call."""
        return ()

    def why_illegal(self, kernel: Kernel, configuration: Configuration) -> str | None:
        return next(configurations.faults(dict(configuration), self._target), None)

    def refusals(self, variants: Sequence[Variant]) -> list[str | None]:
        return [None] * len(variants)

    def identity(self) -> str:
        described = re.findall(
            r"^(?:model name|cpu family|model|cache size|CPU part)\s*:.*", Path("/proc/cpuinfo").read_text(), re.M
        )
        cores = len(os.sched_getaffinity(0))
        return repr((self._target.name, sorted(set(described)), cores, identify(self._build_env.cc), support_digest()))

    def runnables(self, variants: Sequence[Variant]) -> list[Any]:
        """A configuration is only data here, so one library serves all the candidates."""
        names = {variant.kernel: variant.name for variant in variants}
        lines = ['#include "pool.h"', *(line for kernel, name in names.items() for line in declaration(kernel, name))]
        lines.append(
            f'__attribute__((visibility("default"))) void *const bt_bench_kernels[] = {{{", ".join(names.values())}}};'
        )
        units = [*self.units(names), Unit("table", "\n".join(["typedef unsigned short bfloat16, float16;", *lines]))]
        units += [
            Unit.of(SUPPORT / "bench.c", *self._flags),
            *map(Unit.of, runtime.POOL_SOURCES),
        ]
        library, numbers = Toolchain(self._build_env).cached_library(units), {k: n for n, k in enumerate(names)}
        return [[str(library), numbers[each.kernel], [value for _, value in each.configuration]] for each in variants]

    def units(self, names: Mapping[Kernel, str]) -> list[Unit]:
        """The kernels, after the parts of the support code that they need."""
        needs: dict[tuple[str, str | None], None] = {}
        kernels = []
        for kernel, name in names.items():
            kind, writer = KINDS[type(kernel.body)], KernelWriter(kernel, name, self._target)
            needs |= dict.fromkeys(kind.support(kernel, kernel.body, self._target))
            kernels.append(Unit(name, writer.source(kind.write(writer, kernel.body)), self._flags, "kernel.h"))
        support = [
            Unit.of(SUPPORT / file, *self._flags, f"-DBT_TILES={tiles}", f"-DBT_TILES_{tiles}") for file, tiles in needs
        ]
        return support + kernels

    def device_code(self, program: Program, tuning: Tuning) -> DeviceCode:
        code = DeviceCode(self.units(program.kernel_names))
        code.program_fields["thread_scratch_bytes"] = _THREAD_SCRATCH * any(map(microkernel_set, program.kernel_names))
        for kernel, name in program.kernel_names.items():
            choice = tuning.by_kernel.get(kernel.digest)
            chosen = [[value for _, value in each] for each in (choice.configurations if choice else [()])]
            rows = ", ".join("{" + ", ".join(map(str, values)) + "}" for values in chosen)
            body = [f"static const int32_t configurations[][{len(chosen[0])}] = {{{rows}}};"] if chosen[0] else []
            body.append(f"{name}(frame, arguments, {'configurations[point]' if chosen[0] else 'NULL'});")
            body += ["if (frame->profiling) bt_launch_finished(frame, launch);", "return 0;"]
            code.declarations += declaration(kernel, name) + launcher(name, body)
        return code
