"""The C that runs a program: the memory plan, the launches in order, and the tables that the runtime reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from buildtool.archive import Layout
from buildtool.compiler.backends import foreign
from buildtool.compiler.backends.c_text import c_index, c_string, size_name
from buildtool.compiler.backends.emitter import indented
from buildtool.compiler.backends.interface import DeviceCode
from buildtool.compiler.backends.steps import step_lines
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import GENERATOR, PAGE
from buildtool.compiler.ir.index import Index, Symbol
from buildtool.compiler.ir.program import Bind, Buffer, Enter, EntryPoint, Launch, Port, Program, Tuning
from buildtool.compiler.ir.ranges import largest
from buildtool.formats.generation import (
    CACHE_PAGES,
    DECODE,
    DECODE_ONE,
    ENCODE,
    ENCODER_PAGES,
    LOGITS,
    PREFILL,
    SEQUENCES,
    STATE_SLOTS,
    STEPS,
    TABLE_PAGES,
    TOKENS,
)
from buildtool.targets import CpuTarget, Target

BLOCK_ALIGNMENT = 256
_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_FEWEST_REPLAYED = 3  # launches, which cost about as much as a graph's


def program_source(
    program: Program,
    tuning: Tuning,
    target: Target,
    layout: Layout,
    packed: Layout,
    code: DeviceCode,
    threads: int | None,
    debug: bool,
) -> str:
    """`layout` is the archive's, and `packed` that of the weights which the kernels read."""
    lines = ['#include "program.h"', '#include "scalar.h"', "", *foreign.declarations(program), *code.declarations, ""]
    lines += ['__attribute__((visibility("default"))) bt_debugger bt_the_debugger;', ""] * debug
    state, state_bytes = state_offsets(program)
    places = {name: f"(void *)(frame->weights + {entry.offset})" for name, entry in packed.entries.items()}
    places |= {name: f"(void *)(frame->state + {offset})" for name, offset in state.items()}
    places |= {flag.buffer: f"frame->flags + {number}" for number, flag in enumerate(program.flags)}
    entries = []
    for number, entry in enumerate(program.entries):
        lines += entry_functions(program, entry, number, tuning, places, isinstance(target, CpuTarget), debug)
        entries.append(_entry_record(program, entry, number, debug))

    features = target.features if isinstance(target, CpuTarget) else ()
    archived = layout.entries
    fields = {
        "target": c_string(target.name),
        "precision": c_string(program.precision),
        "cpu_features": _array("char *const", [*map(c_string, features), "NULL"]),
        "gpu_capability": 0 if isinstance(target, CpuTarget) else target.capability,
        "default_threads": threads or 0,
        "size_count": len(program.dims) + max(len(_found_extents(entry)) for entry in program.entries),
        **_table("dim", "dims", [_record(c_string(d.name), d.low, d.high, d.multiple_of) for d in program.dims]),
        **_table("entry", "entries", entries),
        "check_count": len(program.flags),
        "check_messages": _array("char *const", [c_string(flag.message) for flag in program.flags]),
        "archive_fingerprint": c_string(layout.fingerprint),
        "archive_bytes": layout.file_bytes,
        "archive_data_offset": layout.data_offset,
        **_table("weight", "weights", [_record(c_string(n), e.offset, e.nbytes) for n, e in archived.items()]),
        "state_bytes": state_bytes,
        **_table(
            "state_tensor",
            "state_tensors",
            [_record(each.offset, state[name], each.nbytes) for name, each in packed.entries.items() if name in state],
        ),
        "seed_end": state[GENERATOR] + 8 if GENERATOR in state else 0,
        **code.program_fields,
    }
    lines += _definition("program", fields)
    if program.generation:
        stop = program.generation.stop
        tokens = {"stop_count": len(stop), "stop": _array("int32_t", [*map(str, stop)])}
        lines += _definition("generation", {**generation_limits(program), **tokens})
    return "\n".join(lines)


def _definition(name: str, fields: Mapping[str, object]) -> list[str]:
    assignments = (f".{field} = {value}," for field, value in fields.items())
    return [f"const bt_{name} bt_the_{name} = {{", *indented(assignments), "};", ""]


def generation_limits(program: Program) -> dict[str, int]:
    """The numbers in `bt_generation`."""
    assert program.generation
    names, most = [entry.name for entry in program.entries], {dim.name: dim.high for dim in program.dims}
    fewest = next(dim.low for dim in program.dims if dim.name == TOKENS)
    decode = program.entries[names.index(DECODE)]
    inputs = {port.name: decode.buffer[port.buffer] for port in decode.inputs}
    return {
        "first_entry": next(number for number, name in enumerate(names) if name in STEPS),
        "prefill_entry": names.index(PREFILL) if PREFILL in names else -1,
        "encode_entry": names.index(ENCODE) if ENCODE in names else -1,
        "decode_entry": names.index(DECODE),
        "decode_one_entry": names.index(DECODE_ONE if DECODE_ONE in names else DECODE),
        "first_dim": list(most).index(TOKENS),
        "max_length": program.generation.max_length,
        "max_sequences": most[SEQUENCES],
        "chunk": most[TOKENS],
        "fewest_tokens": fewest if PREFILL in names else program.generation.max_length + 1,
        "most_logits": most[LOGITS],
        "vocabulary": decode.buffer[decode.outputs[0].buffer].shape[1].at({}),
        "token_limit": program.generation.token_limit,
        "page_tokens": PAGE,
        "table_pages": most[TABLE_PAGES],
        "most_pages": most[CACHE_PAGES],
        "page_bytes": inputs["cache"].bytes.at({CACHE_PAGES: 1}),
        "most_slots": most.get(STATE_SLOTS, 0),
        "state_bytes": inputs["state"].bytes.at({STATE_SLOTS: 1}) if "state" in inputs else 0,
        "encoder_pages": most.get(ENCODER_PAGES, 0),
        "max_encoder_length": program.generation.encoder_length,
        "start_token": -1 if program.generation.start is None else program.generation.start,
        "refused_token": -1 if program.generation.refused is None else program.generation.refused,
    }


def state_offsets(program: Program) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for buffer in (*program.stored, *program.zeroed):
        if buffer.role == "state":
            offsets[buffer.name] = end
            end += _aligned(buffer.bytes.at({}))
    return offsets, end


def slot_bytes(entry: EntryPoint, sizes: Mapping[str, int]) -> list[int]:
    """Each slot of the arena is as large as the largest buffer that uses it."""
    return [max(entry.most_bytes(name).at(sizes) for name in slot) for slot in entry.slots]


def slot_offsets(entry: EntryPoint, sizes: Mapping[str, int]) -> list[int]:
    """Where each slot begins, and then where the last ends."""
    return [0, *itertools.accumulate(map(_aligned, slot_bytes(entry, sizes)))]


def describe_arena(entry: EntryPoint, sizes: Mapping[str, int]) -> list[dict[str, object]]:
    """For the manifest: each slot's size, and the first and last launch that uses each of its buffers."""
    lives: dict[str, list[int]] = {}
    for position, launch in enumerate(entry.launches):
        for name in launch.arguments:
            lives.setdefault(name, [position, position])[1] = position
    return [
        {"max_bytes": size, "lives": sorted(lives[name] for name in slot if name in lives)}
        for slot, size in zip(entry.slots, slot_bytes(entry, sizes), strict=True)
    ]


def arena_bytes(entry: EntryPoint, sizes: Mapping[str, int]) -> int:
    return slot_offsets(entry, sizes)[-1]


def _found_extents(entry: EntryPoint) -> list[Index]:
    """The outputs' extents that depend on data. They follow the dims in the frame's sizes."""
    extents = (extent for port in entry.outputs for extent in entry.buffer[port.buffer].shape)
    return list(dict.fromkeys(extent for extent in extents if not extent.symbols.isdisjoint(entry.limits)))


def _aligned(size: int) -> int:
    return -(-size // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT


def entry_functions(
    program: Program,
    entry: EntryPoint,
    number: int,
    tuning: Tuning,
    places: Mapping[str, str],
    on_cpu: bool,
    debug: bool,
) -> list[str]:
    sizes = [f"const int64_t {size_name(dim)} = sizes[{at}];" for at, dim in enumerate(program.dims)]
    plan = ["slots[0] = 0;"]
    for at, slot in enumerate(entry.slots):
        most, *others = dict.fromkeys(c_index(entry.most_bytes(name)) for name in slot)
        for other in others:
            most = f"bt_max({most}, {other})"
        plan.append(f"slots[{at + 1}] = slots[{at}] + bt_round_up({most}, BT_BLOCK_ALIGNMENT);")
    found = {extent: f"sizes[{at}]" for at, extent in enumerate(_found_extents(entry), len(program.dims))}
    extents = [extent for port in entry.outputs for extent in entry.buffer[port.buffer].shape]
    planned = [f"int64_t slots[{len(entry.slots) + 1}];", f"plan_{number}(sizes, slots);"]

    local = {name: f"(void *)(frame->arena + slots[{at}])" for at, slot in enumerate(entry.slots) for name in slot}
    local |= {port.buffer: f"frame->inputs[{at}]" for at, port in enumerate(entry.inputs)}
    local |= {port.buffer: f"frame->outputs[{at}]" for at, port in enumerate(entry.outputs)}
    run = ["int64_t *sizes = frame->sizes;", *sizes, *planned, *_nearest_point(entry, tuning), "int status = 0;"]
    run += step_lines(program, entry, {**places, **local}, on_cpu, debug)
    run += [f"{place} = {c_index(extent)};" for extent, place in found.items()]
    return [
        *_function(f"void plan_{number}(const int64_t *sizes, int64_t *slots)", [*sizes, *plan]),
        *_function(
            f"int64_t arena_bytes_{number}(const int64_t *sizes)", [*planned, f"return slots[{len(entry.slots)}];"]
        ),
        *_function(
            f"void bound_sizes_{number}(int64_t *sizes)",
            [*sizes, *(f"{place} = {c_index(largest(extent, entry.limits))};" for extent, place in found.items())],
        ),
        *_function(
            f"void output_extents_{number}(const int64_t *sizes, int64_t *extents)",
            [*sizes, *(f"extents[{at}] = {found.get(each) or c_index(each)};" for at, each in enumerate(extents))],
        ),
        *_function(f"int run_{number}(bt_frame *frame)", [*run, "return status;"]),
    ]


def _nearest_point(entry: EntryPoint, tuning: Tuning) -> list[str]:
    """C that picks the tuning point nearest to the call's sizes, by ratio over the entry's dims."""
    dims = sorted(_dims_of(entry), key=lambda dim: dim.name)
    if len(tuning.points) < 2 or not dims:
        return ["const int point = 0;"]
    distances = (
        " * ".join(f"bt_ratio({size_name(dim)}, {dict(point)[dim.name]})" for dim in dims) for point in tuning.points
    )
    return [
        f"const double distances[] = {{{', '.join(distances)}}};",
        "int point = 0;",
        f"for (int other = 1; other < {len(tuning.points)}; other++)",
        "    point = distances[other] < distances[point] ? other : point;",
    ]


def _dims_of(entry: EntryPoint) -> set[Symbol]:
    return {symbol for port in entry.inputs for extent in entry.buffer[port.buffer].shape for symbol in extent.symbols}


def _entry_record(program: Program, entry: EntryPoint, number: int, debug: bool) -> str:
    written = {buffer for launch in entry.launches for buffer in launch.written}

    def specs(ports: Sequence[Port]) -> str:
        records = [_tensor_record(program, port, entry.buffer[port.buffer], port.buffer in written) for port in ports]
        return _array("bt_tensor_spec", records)

    names = _array("char *const", [c_string(program.kernel_names[launch.kernel]) for launch in entry.launches])
    functions = (f"{function}_{number}" for function in ("bound_sizes", "output_extents", "arena_bytes", "run"))
    counts = len(entry.inputs), len(entry.outputs)
    reads = [at for at, step in enumerate(entry.steps) if isinstance(step, Bind | Enter)]
    start = sum(isinstance(step, Launch) for step in entry.steps[: min(reads, default=0)])
    return _record(
        c_string(entry.name),
        *counts,
        specs(entry.inputs),
        specs(entry.outputs),
        len(entry.launches),
        names,
        int(debug or bool(reads)),
        *functions,
        int(start >= _FEWEST_REPLAYED and not debug),
    )


def _tensor_record(program: Program, port: Port, buffer: Buffer, written: bool) -> str:
    is_input = buffer.role == "input"
    return _record(
        c_string(port.name),
        _DLPACK_CODES[buffer.dtype.rstrip("0123456789")],
        8 * dtypes.BYTES[buffer.dtype],
        int(written and is_input),
        len(buffer.shape),
        _array("char *const", [c_string(repr(extent)) for extent in buffer.shape]),
        _array("int64_t", [str(extent.bounds[1]) for extent in buffer.shape]),
        _array("bt_extent", [_linear(program, extent) for extent in buffer.shape if is_input]),
    )


def _linear(program: Program, extent: Index) -> str:
    if extent.constant is not None:
        return _record(-1, 1, extent.constant)
    (factors, scale), *offset = extent.terms
    first, *others = (program.dims.index(dim) for dim in factors)
    return _record(
        first, scale, sum(number for _, number in offset), *([len(others), _record(*others)] if others else [])
    )


def _function(signature: str, body: Iterable[str]) -> list[str]:
    return [f"static {signature} {{", *indented(body), "}", ""]


def _record(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _array(kind: str, items: Sequence[str]) -> str:
    separator = ",\n        " if sum(map(len, items)) > 100 else ", "
    return f"(const {kind}[]){{{separator.join(items)}}}" if items else "NULL"


def _table(kind: str, field: str, records: Sequence[str]) -> dict[str, object]:
    return {f"{kind}_count": len(records), field: _array(f"bt_{kind}", records)}
