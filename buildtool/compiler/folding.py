"""Runs the `prepare` program on the building machine, which turns raw weights into the archive's."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Mapping

import numpy as np

from buildtool.compiler.backends.cpu.backend import CpuBackend
from buildtool.compiler.backends.cpu.bench import KernelLibrary, aligned_bytes
from buildtool.compiler.backends.interface import Variant
from buildtool.compiler.ir.program import Program
from buildtool.compiler.options import Workshop
from buildtool.errors import CompileError
from buildtool.targets import CpuTarget

# Four lanes and no fused multiply-add on any builder, so that the archive does not depend on who built it.
_BUILDER = CpuTarget("builder", platform.machine(), (), (), 4, 16)


def fold(prepare: Program, raw: Mapping[str, np.ndarray], packed: Mapping[str, np.ndarray], workshop: Workshop) -> None:
    (entry,) = prepare.entries
    if not entry.launches:
        return
    memory = {}
    for ports, tensors in ((entry.inputs, raw), (entry.outputs, packed)):
        for port in ports:
            if port.name not in tensors or tensors[port.name].nbytes != entry.buffer[port.buffer].bytes.at({}):
                raise CompileError(f"the weight {port.name} is missing, or is not of the size that the graph has")
            memory[port.buffer] = tensors[port.name]
    for slot in entry.slots:
        memory |= dict.fromkeys(slot, aligned_bytes(max(entry.buffer[name].bytes.at({}) for name in slot)))

    backend = CpuBackend(_BUILDER, Workshop(workshop.cache, jobs=workshop.jobs, progress=workshop.progress))
    runnables = backend.runnables(
        [Variant(each.kernel, prepare.kernel_names[each.kernel], ()) for each in entry.launches]
    )
    with contextlib.closing(KernelLibrary(runnables[0][0], 0)) as library:
        for done, (launch, (_, number, _)) in enumerate(zip(entry.launches, runnables, strict=True), 1):
            library.run(number, [[memory[name].ctypes.data for name in launch.arguments]], ())
            workshop.progress("packing weights", done, len(entry.launches))
