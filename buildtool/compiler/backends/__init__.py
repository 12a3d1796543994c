"""Code generation: C for CPUs, Triton for GPUs, and the host code that both share."""

from __future__ import annotations

from buildtool.compiler.backends.interface import Backend
from buildtool.compiler.options import Workshop
from buildtool.targets import CpuTarget, Target


def backend_for(target: Target, workshop: Workshop) -> Backend:
    if isinstance(target, CpuTarget):
        from buildtool.compiler.backends.cpu.backend import CpuBackend

        return CpuBackend(target, workshop)
    from buildtool.compiler.backends.gpu.backend import GpuBackend

    return GpuBackend(target, workshop)
