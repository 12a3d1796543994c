"""The commands that run a package: verify, run and bench."""

from __future__ import annotations

import json
import statistics
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from buildtool import archive, host, loader
from buildtool.cli.tables import print_table
from buildtool.errors import Error, UsageError
from buildtool.formats.generation import GENERATE
from buildtool.formats.tensor_files import SUFFIXES, read_tensors, write_tensors
from buildtool.messages import duration, shown
from buildtool.package import accuracy, contents, manifest, roofline
from buildtool.package.generating import GenerationBenchmark
from buildtool.package.running import Benchmark, as_inputs, choose_entry, measure_errors
from buildtool.targets import TARGETS, GpuTarget


def verify(options: Namespace) -> None:
    folder = loader.find_package(options.package, options.precision)
    fields = manifest.read(folder)
    print(f"checksums: {contents.check_files(folder, manifest.identity_in(fields))} files match")
    archive.check(folder / fields["files"]["weights"], fields["alignment"])
    print("weights: whole and aligned")
    target = host.resolve_target(fields["target"])
    if why_not := host.why_not_runnable(target) or host.unmet_requirement(fields["requires"]):
        print(f"reference cases: not run, because {why_not}")
        return
    found = measure_errors(folder, lambda *_: None)
    verdict = accuracy.judge(fields["accuracy"], found.errors, found.details)
    if not accuracy.passes(verdict):
        raise Error(f"the reference cases fail:\n{accuracy.explain_failure(verdict, fields['precision'])}")
    for record in verdict["outputs"]:
        limit = "no limit was recorded" if record["limit"] is None else f"within {record['limit']:.2e}"
        print(f"reference cases: the error of {accuracy.output_name(record)} is {record['error']:.2e}, {limit}")
    for what in verdict.get("unchecked", ()):
        print(f"not checked: {what}")


def run(options: Namespace) -> None:
    for path in (options.input, options.output):
        if path.suffix not in SUFFIXES:
            raise UsageError(f"{shown(path)}: expected a {' or '.join(SUFFIXES)} file")
    model = loader.load(options.package, threads=options.threads, precision=options.precision)
    outputs = choose_entry(model, options.entry)(**as_inputs(read_tensors(options.input)))
    write_tensors(options.output, outputs)
    print_table((name, f"{array.dtype}{list(array.shape)}") for name, array in outputs.items())


def bench(options: Namespace) -> None:
    folder = loader.find_package(options.package, options.precision)
    fields = manifest.read(folder)
    if "generation" in fields and options.entry in (None, GENERATE):
        return _bench_generation(folder, fields, options)
    benchmark = Benchmark.of(folder, fields, options.entry, dict(options.dim), options.threads)
    inputs_on = "host"
    if not options.host_inputs and isinstance(target := TARGETS[fields["target"]], GpuTarget):
        from buildtool.compiler.frontend.tensors import on_gpu  # importing torch takes seconds

        if inputs := on_gpu(benchmark.tensors, target):
            benchmark, inputs_on = replace(benchmark, inputs=inputs), "gpu"
    latencies = benchmark.latencies(options.seconds)
    percentiles = {f"p{rank}": float(np.percentile(latencies, rank)) for rank in (50, 90, 99)}
    rate = 1 / statistics.fmean(latencies)
    kernels = _profile(benchmark, fields, options) if options.profile else []
    if options.json:
        result: dict[str, Any] = {"entry": benchmark.entry.name, "dims": benchmark.sizes, "calls": len(latencies)}
        result |= {"seconds": {"min": min(latencies), **percentiles}, "calls_per_second": rate}
        result["inputs_on"] = inputs_on
        if options.profile:
            result["kernels"] = kernels
        print(json.dumps(result))
        return
    items = f", {rate * benchmark.sizes['batch']:,.1f} items/s" if "batch" in benchmark.sizes else ""
    place = "on the GPU" if inputs_on == "gpu" else "in host memory, so each call includes their copies"
    print_table(
        [
            ("package", shown(folder)),
            ("call", f"{benchmark.entry.name}({manifest.settings_text(benchmark.sizes)}), {len(latencies):,} times"),
            *([("tensors", place)] if benchmark.model.device != "cpu" else []),
            ("latency", ", ".join(f"{name} {duration(value)}" for name, value in percentiles.items())),
            ("throughput", f"{rate:,.1f} calls/s{items}"),
        ]
    )
    if kernels:
        _print_profile(kernels)


def _bench_generation(folder: Path, fields: dict[str, Any], options: Namespace) -> None:
    benchmark = GenerationBenchmark.of(loader.load(folder, threads=options.threads), dict(options.dim))
    figures = benchmark.figures(options.seconds)
    kernels = _profile(benchmark.decoding_step(), fields, options) if options.profile else []
    if options.json:
        print(
            json.dumps(
                {"entry": GENERATE, "dims": benchmark.sizes, **figures} | ({"kernels": kernels} if kernels else {})
            )
        )
        return
    print_table(
        [
            ("package", shown(folder)),
            ("call", f"{GENERATE}({manifest.settings_text(benchmark.sizes)})"),
            ("first token", duration(figures["seconds_to_first_token"])),
            ("then", f"{figures['tokens_per_second']:,.1f} tokens/s"),
        ]
    )
    if kernels:
        _print_profile(kernels)


def _profile(benchmark: Benchmark, fields: dict[str, Any], options: Namespace) -> list[dict[str, Any]]:
    work = {kernel["name"]: kernel["work"] for kernel in fields["kernels"]}
    return [
        {"name": name, "launches": launches, "seconds": seconds}
        | roofline.rates(work[name], benchmark.sizes, seconds / launches, fields["target"])
        for name, launches, seconds in benchmark.profile(options.seconds / 2)
    ]


def _print_profile(kernels: list[dict[str, Any]]) -> None:
    total, on_gpu = sum(kernel["seconds"] for kernel in kernels) or 1, any(kernel["limit"] for kernel in kernels)
    rows = [("kernel", "launches", "time", "share", "GFLOP/s", "GB/s", "of the limit" * on_gpu)]
    for kernel in kernels:
        speeds = (
            f"{rate / 1e9:,.1f}" if rate else "-"
            for rate in (kernel["operations_per_second"], kernel["bytes_per_second"])
        )
        limit = f"{kernel['share_of_limit']:.0%} of {kernel['limit']}" if kernel["limit"] else ""
        share = f"{kernel['seconds'] / total:.1%}"
        rows.append((kernel["name"], kernel["launches"], duration(kernel["seconds"]), share, *speeds, limit))  # type: ignore[arg-type]
    print_table(rows, "Time per kernel")
