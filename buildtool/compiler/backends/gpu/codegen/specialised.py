"""Warp specialisation on sm_90: a producer warp loads tiles with TMA, and two consumer warpgroups run wgmma on them.

Triton waits for the tensor cores before other arithmetic, so these kernels are written in Gluon, its lower-level
dialect. The design and its terms are CUTLASS's (media/docs/cpp/efficient_gemm.md).
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from buildtool.compiler.backends.emitter import Scope
from buildtool.compiler.backends.gpu.codegen.gluon import GluonWriter
from buildtool.compiler.backends.gpu.codegen.writer import B
from buildtool.compiler.ir.kernel import Kernel
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Reduce
from buildtool.targets import GpuTarget

CONSUMERS = 2
COOPERATIVE, PING_PONG = 1, 2  # the values of `warp_specialise`
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40  # for each thread


def can_specialise(kernel: Kernel, target: GpuTarget) -> bool:
    plain = all(store.combine == "set" for store in kernel.body.stores) and not any(find(Reduce, kernel.body))
    return plain and target.capability == 90


class SpecialisedWriter(GluonWriter[B]):
    heights: ClassVar[dict[int, tuple[int, ...]]]  # the tiles that it can write, for each value of `warp_specialise`
    width_setting: ClassVar[str]
    shared: dict[str, str]  # what the partitions have in common, in shared memory

    @staticmethod
    def suits(kernel: Kernel, body: B, target: GpuTarget) -> bool:
        raise NotImplementedError

    def specialise_warps(self) -> None:
        # Triton gives an unused barrier's memory to a buffer as well, and the barrier then spoils its contents.
        used = set(re.findall(r"\w+", " ".join(line for lines in self.partitions.values() for line in lines)))
        assert used >= set(self.shared)
        self.values.early_lines.insert(0, f"shared = [{', '.join(self.shared.values())}]")
        for lines in self.partitions.values():
            lines.insert(0, f"{', '.join(self.shared)}, = shared")
        roles = (*(("consume", consumer) for consumer in range(CONSUMERS)), ("produce", 0))
        partitions = ", ".join(f"({job}, (arguments, shared, block, {consumer}))" for job, consumer in roles)
        self.values.line(f"tl.warp_specialize([{partitions}], [4, 1], [{_CONSUMER_REGISTERS}, {_PRODUCER_REGISTERS}])")

    @contextmanager
    def partition(self, name: str) -> Iterator[None]:
        outer, self.values.scopes = self.values.scopes, [Scope(frozenset())]
        yield
        self.partitions[name], self.values.scopes = self.values.scopes[0].lines, outer

    def room_for(self, matrix: str) -> str:
        self.shared[f"room_{matrix}"] = f"ws.buffers({matrix}, {CONSUMERS})"
        return f"room_{matrix}.index(consumer)"
