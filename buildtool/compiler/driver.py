"""The compiler's stages after export, in the order that a build runs them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from buildtool import archive
from buildtool.compiler import passes, runtime, schedule
from buildtool.compiler.backends import backend_for, foreign
from buildtool.compiler.backends.host import arena_bytes, generation_limits, program_source, state_offsets
from buildtool.compiler.constant_folding import add_fold_to_library, fold, growth_of_archive
from buildtool.compiler.ir import serialise
from buildtool.compiler.ir.dump import Dump
from buildtool.compiler.ir.graph import Function, Graph, Result
from buildtool.compiler.ir.kernel import Kernel
from buildtool.compiler.ir.program import Buffer, Choice, EntryPoint, Launch, Port, Program, Tuning
from buildtool.compiler.ir.term import deep_recursion
from buildtool.compiler.ir.verify import verify_preparation, verify_program
from buildtool.compiler.lowering import lower_function
from buildtool.compiler.lowering.rules import rules_for
from buildtool.compiler.lowering.sampling import add_sampling
from buildtool.compiler.options import BuildEnvironment, LowerOptions, TuneOptions
from buildtool.compiler.passes.devices import for_device
from buildtool.compiler.passes.grids import calibrated_layers, fix_input_scales, keep_quantised
from buildtool.compiler.passes.precision import assign_precision, idle_quantisation
from buildtool.compiler.passes.specialise import specialised
from buildtool.compiler.passes.weight_only import planned_weights, quantise_weights
from buildtool.compiler.precision import QUANTISED, Precision
from buildtool.compiler.quantising import QuantisationPlan, write_scales
from buildtool.compiler.runtime import header
from buildtool.compiler.schedule.constants import Preparation
from buildtool.compiler.schedule.size_regions import joined, only_when
from buildtool.compiler.schedule.stand_in_sizes import sizes_by_kernel
from buildtool.compiler.toolchain.c_compiler import Toolchain, Unit, digest_of
from buildtool.compiler.tuning import tune
from buildtool.formats.aliases import released_name, with_released_keys
from buildtool.formats.generation import DECODE, DECODE_ONE, PREFILL, SEQUENCES
from buildtool.targets import TARGETS

__all__ = ["Lowered", "archive_layout", "autotune", "describe", "fold", "header", "link", "lower", "write_scales"]


@dataclass(frozen=True)
class Lowered:
    main: Program
    prepare: Program | None  # from the raw weights to the archive's, unless those are the same
    watches: dict[str, tuple[Result, ...]]  # by entry


@deep_recursion()
def lower(graph: Graph, options: LowerOptions, dump: Path | None = None) -> Lowered:
    """With `dump`, the IR after each pass is written to that folder, before it is verified."""
    preparation, programs, watches, regions = Preparation(graph.zeroed), [], {}, {}
    rules, after = rules_for(options.target), Dump(dump)
    for function in graph.functions:
        after("export", function)
    graph = replace(graph, functions=tuple(for_device(x, "cpu" if rules.calls_c else "gpu") for x in graph.functions))
    graph = _with_small_weights(graph, options.precision)
    functions = (fix_input_scales(graph) if options.precision.calibrated else graph).functions
    if graph.generation and rules.has_costly_launches:
        functions += _for_one_sequence(functions, graph)
    for function in functions:
        after("assign_precision", function)
    disabled = options.disabled_passes
    if graph.generation or not rules.folds_norms:  # a step's GEMVs take in their norms, and share their weights
        disabled |= {"fold_layer_norm"}
    for function in passes.optimise(functions, disabled, after):
        context = lower_function(function, options)
        if graph.generation and function.name in (PREFILL, DECODE, DECODE_ONE) and rules.launches_triton:
            add_sampling(context.program, graph.generation.token_limit)
        after("lower", context.program)
        watches[function.entry], regions[function.name] = context.watches(function), function.when
        preparation.take_from(context)
        programs.append(context.program)
    preparation.share_packed_weights(programs)
    for program in programs:
        after("split_constants", program)
    entries = tuple(
        only_when(schedule.schedule(x, options.disabled_passes, rules, after), regions[x.name]) for x in programs
    )
    flags = tuple(flag for program in programs for flag in program.flags)
    preparing = schedule.schedule(preparation.program, frozenset(), rules, Dump(), on_host=True)
    packing = digest_of([(launch.kernel.digest, launch.arguments) for launch in preparing.launches])
    name, precision, stored = options.target.name, options.precision.default, tuple(preparation.stored.values())
    main = Program(name, precision, graph.dims, entries, stored, flags, packing)
    main = replace(main, zeroed=tuple(preparation.zeroed.values()), generation=graph.generation)
    prepare = Program(name, precision, (), (preparing,), (), (), packing)
    after("kernels", main)
    after("prepare", prepare)
    verify_program(main, rules.packs_panels)
    verify_preparation(prepare)
    main = replace(main, entries=joined(entries))
    if options.folding == "load":
        return Lowered(replace(main, fold=prepare), None, watches)
    return Lowered(main, prepare, watches)


@deep_recursion()
def warnings(graph: Graph, lowered: Lowered, options: LowerOptions) -> list[str | None]:
    precision, small = options.precision, quantisation_plan(graph, options.precision).parameters
    idle = "precision.weights finds no linear layer or embedding whose weight is a parameter, so it changes nothing"
    is_unused = precision.calibrated and not precision.weight_kinds and not precision.used & set(QUANTISED)
    unused = "calibration is not used, since the precision has neither int8 or fp8 layers nor small weights"
    growth = growth_of_archive(lowered.prepare) if lowered.prepare else None
    notes = [idle * (bool(precision.weight_kinds) and not small), unused * is_unused]
    return [idle_quantisation(graph, precision), *notes, growth]


def _with_small_weights(graph: Graph, precision: Precision) -> Graph:
    graph = assign_precision(graph, precision)
    graph = replace(graph, functions=tuple(map(keep_quantised, graph.functions)))
    return replace(graph, functions=quantise_weights(graph, precision))


@deep_recursion()
def quantisation_plan(graph: Graph, precision: Precision) -> QuantisationPlan:
    """What `lower` will quantise with scales that come from outside."""
    if not (precision.calibrated or precision.weight_kinds):
        return QuantisationPlan()
    layers = calibrated_layers(_with_small_weights(graph, precision)) if precision.calibrated else []
    assigned = assign_precision(graph, precision)
    kept = replace(assigned, functions=tuple(map(keep_quantised, assigned.functions)))
    return QuantisationPlan(planned_weights(kept, precision), layers)


def _for_one_sequence(functions: Sequence[Function], graph: Graph) -> tuple[Function, ...]:
    """With one static row, linear layers become GEMVs, which fuse with the norms and activations around them."""
    (decode,) = (function for function in functions if function.name == DECODE)
    batches = (dim for dim in graph.dims if dim.name == SEQUENCES and dim.high > 1)
    return tuple(specialised(decode, DECODE_ONE, dim, 1) for dim in batches)


@deep_recursion()
def autotune(main: Program, options: TuneOptions, build_env: BuildEnvironment) -> Tuning:
    points = options.points or (tuple((dim.name, dim.high) for dim in main.dims),)
    backend, sizes = backend_for(TARGETS[main.target], build_env), [sizes_by_kernel(main, point) for point in points]
    return tune(main, backend, replace(options, points=tuple(points)), sizes, build_env)


def archive_layout(main: Program, alignment: int) -> archive.Layout:
    if main.fold is None:
        return _layout(main.stored, alignment, _meaning(main))
    (entry,) = main.fold.entries
    raw = (replace(entry.buffer[port.buffer], name=port.name) for port in entry.inputs)
    return _layout(sorted(raw, key=lambda buffer: buffer.name), alignment, f"raw {_meaning(main)}")


def _meaning(main: Program) -> str:
    """A hash of all that the library computes from its weights, and of how they were prepared.

    Weights that fit are not enough: with another constant or activation, the two would compute neither model.
    Where the model's code lies is left out, as are the messages that quote it.
    """
    entries = tuple(
        replace(entry, steps=tuple(replace(s, origins=()) if isinstance(s, Launch) else s for s in entry.steps))
        for entry in main.entries
    )
    return digest_of(main.packing, serialise.dumps(replace(main, target="", entries=entries, flags=(), fold=None)))


def _layout(buffers: Sequence[Buffer], alignment: int, salt: str) -> archive.Layout:
    """A tensor's shape there is in the order of its memory."""
    specs = []
    for buffer in buffers:
        by_stride = sorted(zip(buffer.strides, buffer.shape, strict=True), key=lambda pair: -pair[0].at({}))
        specs.append(archive.TensorSpec(buffer.name, buffer.dtype, tuple(extent.at({}) for _, extent in by_stride)))
    return archive.plan_layout(specs, alignment, salt)


@deep_recursion()
def link(
    main: Program,
    tuning: Tuning,
    layout: archive.Layout,
    *,
    name: str,
    version: str,
    threads: int | None,
    destination: Path,
    build_env: BuildEnvironment,
    debug: Path | None = None,
) -> None:
    """With `debug`, the library reports each launch, and its sources are kept in that folder."""
    target = TARGETS[main.target]
    code = backend_for(target, build_env).device_code(main, tuning)
    packed = _layout(main.stored, archive.TENSOR_ALIGNMENT, "") if main.fold else layout
    if main.fold:
        add_fold_to_library(code, main.fold, layout, packed, build_env)
    source = program_source(main, tuning, target, layout, packed, code, threads, bool(debug))
    units = [*code.units, *foreign.units(main), Unit("program", source, ("-O1",))]
    if debug:
        debug.mkdir(parents=True, exist_ok=True)
        for file, text in ({f"{unit.name}.c": unit.text for unit in units} | code.sources).items():
            (debug / file).write_text(text)
    units += [
        *map(Unit.of, runtime.sources(target.device, bool(main.generation))),
        Unit.of(
            runtime.EXPORTS,
            f"-DBT_PREFIX={name.replace('-', '_')}",
            f'-DBT_VERSION="{version}"',
            *["-DBT_GENERATES"] * bool(main.generation),
        ),
    ]
    Toolchain(build_env).link(units, destination, f"-Wl,-soname,lib{name}.so.{version.partition('.')[0]}")


def describe(main: Program, tuning: Tuning) -> dict[str, Any]:
    """The program as the manifest tells it."""
    return {
        "dims": [{"name": d.name, "min": d.low, "max": d.high, "multiple_of": d.multiple_of} for d in main.dims],
        "entries": [_describe_entry(main, entry) for entry in main.entries],
        "kernels": [_describe_kernel(k, name, tuning.by_kernel[k.digest]) for k, name in main.kernel_names.items()],
        "tuning": {"timed": tuning.timed, "points": [dict(point) for point in tuning.points]},
        "state_bytes": state_offsets(main)[1],
        **({"generation": _describe_generation(main)} if main.generation else {}),
    }


def _describe_generation(main: Program) -> dict[str, Any]:
    assert main.generation
    limits = generation_limits(main)
    public = ("max_length", "max_sequences", "vocabulary", "page_tokens", "page_bytes", "state_bytes")
    public += ("start_token", "max_encoder_length") if main.generation.encoder_length else ()  # type: ignore[assignment]
    return {key: limits[key] for key in public} | {"stop": list(main.generation.stop)}


def _describe_kernel(kernel: Kernel, name: str, choice: Choice) -> dict[str, Any]:
    return {
        "name": name,
        "kind": released_name(type(kernel.body).__name__).lower(),
        "hash": kernel.digest,
        "configurations": list(map(with_released_keys, choice.configurations)),
        "by_rows": [{"up_to": rows, **with_released_keys(each)} for rows, each in choice.row_buckets],
    }


def _describe_entry(main: Program, entry: EntryPoint) -> dict[str, Any]:
    def tensor(port: Port) -> dict[str, Any]:
        buffer = entry.buffer[port.buffer]
        shape = [repr(extent) if extent.constant is None else extent.constant for extent in buffer.shape]
        return {"name": port.name, "dtype": buffer.dtype, "shape": shape}

    return {
        "name": entry.name,
        "inputs": [tensor(port) for port in entry.inputs],
        "outputs": [tensor(port) for port in entry.outputs],
        "launches": [
            {
                "kernel": main.kernel_names[launch.kernel],
                "modules": list(dict.fromkeys(origin.module for origin in launch.origins if origin.module)),
                "source": next((origin.source for origin in launch.origins if origin.source), ""),
            }
            for launch in entry.launches
        ],
        "max_arena_bytes": arena_bytes(entry, {dim.name: dim.high for dim in main.dims}),
    }
