"""Runs the `prepare` program, which packs raw weights: on the building machine, or inside the library."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from buildtool.archive import Layout
from buildtool.compiler.backends.cpu.backend import CpuBackend
from buildtool.compiler.backends.cpu.bench import KernelLibrary, aligned_bytes
from buildtool.compiler.backends.cpu.kernels import declaration
from buildtool.compiler.backends.emitter import indented
from buildtool.compiler.backends.host import slot_offsets
from buildtool.compiler.backends.interface import DeviceCode, Variant
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.program import Launch, Program
from buildtool.compiler.options import BuildEnvironment
from buildtool.compiler.raw_weights import half_dtype, widened
from buildtool.errors import CompileError
from buildtool.messages import byte_count
from buildtool.targets import CpuTarget

# Four lanes and no fused multiply-add on any builder, so that the archive does not depend on who built it.
_BUILDER = CpuTarget("builder", platform.machine(), (), (), 4, 16)
_NOTICEABLE = 1 << 14  # bytes
_MOST_UNPACKING = 32  # from bits to float32


def fold(
    prepare: Program | None,
    raw: Mapping[str, np.ndarray],
    packed: Mapping[str, np.ndarray],
    build_env: BuildEnvironment,
) -> None:
    if prepare is None:  # the library folds them
        for name, place in packed.items():
            place[:] = (raw[name] if raw[name].nbytes == place.nbytes else widened(raw[name])).view(np.uint8)
        return
    (entry,) = prepare.entries
    if not entry.launches:
        return
    memory, narrow = {}, dict[str, str]()
    for ports, tensors in ((entry.inputs, raw), (entry.outputs, packed)):
        for port in ports:
            buffer, tensor = entry.buffer[port.buffer], tensors.get(port.name)
            if tensor is not None and buffer.dtype == "float32" and (dtype := half_dtype(tensor)):
                buffer = replace(buffer, dtype=narrow.setdefault(buffer.name, dtype))
            if tensor is None or tensor.nbytes != buffer.bytes.at({}):
                raise CompileError(f"the weight {port.name} is missing, or is not of the size that the graph has")
            memory[port.buffer] = tensor
    for slot in entry.slots:
        memory |= dict.fromkeys(slot, aligned_bytes(max(entry.buffer[name].bytes.at({}) for name in slot)))

    backend = CpuBackend(_BUILDER, build_env)
    runnables = backend.runnables([_reading(each, prepare, narrow) for each in entry.launches])
    with contextlib.closing(KernelLibrary(runnables[0][0], 0)) as library:
        for done, (launch, (_, number, _)) in enumerate(zip(entry.launches, runnables, strict=True), 1):
            library.run(number, [[memory[name].ctypes.data for name in launch.arguments]], ())
            build_env.progress("packing weights", done, len(entry.launches))


def _reading(launch: Launch, prepare: Program, narrow: Mapping[str, str]) -> Variant:
    """The launch's kernel, for raw weights that are still in the checkpoint's 16 bits. Its loads widen them."""
    pairs = zip(launch.kernel.parameters, launch.arguments, strict=True)
    parameters = tuple(each.with_field("dtype", narrow.get(name, each.dtype)) for each, name in pairs)
    kernel = launch.kernel.with_field("parameters", parameters)
    return Variant(
        kernel, prepare.kernel_names[launch.kernel].removesuffix(launch.kernel.digest[:8]) + kernel.digest[:8], ()
    )


def growth_of_archive(prepare: Program) -> str | None:
    """A warning, where folding makes far more of the weights than there was."""
    (entry,) = prepare.entries
    raw, stored = ({port.name: entry.buffer[port.buffer] for port in ports} for ports in (entry.inputs, entry.outputs))
    before, after = (sum(buffer.bytes.at({}) for buffer in buffers.values()) for buffers in (raw, stored))
    integers = sum(buffer.bytes.at({}) for buffer in raw.values() if dtypes.is_integer(buffer.dtype))
    growth = after - before
    is_unpacked = max(before, 3 * integers) / 4 < growth <= _MOST_UNPACKING * integers
    if growth < _NOTICEABLE or not (is_unpacked or growth > 2 * before):
        return None
    largest = max(stored, key=lambda name: stored[name].bytes.at({})).rpartition(":")[0]
    advice = "; precision.weights keeps float weights small, and" if is_unpacked else ";"
    return (
        f"constant folding grows the weights from {byte_count(before)} to {byte_count(after)}"
        f"{f', most of all from {largest}' * (largest in raw)}{advice} 'constant_folding: load' ships them as they came"
    )


def add_fold_to_library(
    code: DeviceCode, prepare: Program, raw: Layout, packed: Layout, build_env: BuildEnvironment
) -> None:
    (entry,), names = prepare.entries, {kernel: f"fold_{name}" for kernel, name in prepare.kernel_names.items()}
    *starts, arena_bytes = slot_offsets(entry, {})
    places = {name: f"frame->arena + {at}" for slot, at in zip(entry.slots, starts, strict=True) for name in slot}
    places |= {port.buffer: f"frame->weights + {raw.entries[port.name].offset}" for port in entry.inputs}
    places |= {port.buffer: f"folded + {packed.entries[port.name].offset}" for port in entry.outputs}
    calls = []
    for launch in entry.launches:
        name, pointers = names[launch.kernel], ", ".join(f"(void *)({places[each]})" for each in launch.arguments)
        calls.append(f"{name}(frame, &({name}_arguments){{{pointers}}}, NULL);")
    code.units += CpuBackend(_BUILDER, build_env).units(names)
    code.declarations += [line for kernel, name in names.items() for line in declaration(kernel, name)]
    code.declarations += ["static void fold(bt_frame *frame, char *folded) {", *indented(calls), "}"]
    code.program_fields |= {"fold": "fold", "fold_arena_bytes": arena_bytes}
    code.program_fields |= {"folded_bytes": packed.file_bytes, "folded_data_offset": packed.data_offset}
