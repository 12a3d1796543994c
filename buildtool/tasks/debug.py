"""`buildtool debug`: builds a library that reports each launch, and runs one call of it beside eager."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from buildtool import host
from buildtool.compiler.frontend.request import ExportRequest
from buildtool.compiler.options import LowerOptions, TuneOptions
from buildtool.compiler.precision import Precision
from buildtool.cores import usable_cores
from buildtool.errors import Error, UsageError
from buildtool.messages import suggestion
from buildtool.recipe import Recipe
from buildtool.targets import GpuTarget, why_not_quantised
from buildtool.tasks.engine import folders
from buildtool.tasks.engine.task import Job, WorkerCall
from buildtool.tasks.engine.workers import workers_for_build
from buildtool.tasks.stages.autotune import tuning_points
from buildtool.tasks.stages.export import model_call, with_model
from buildtool.tasks.stages.lower import read_ir

_LAUNCHING = "launching "


@dataclass(frozen=True)
class DebugOptions:
    entry: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    inputs: Path | None = None
    kernels: Sequence[str] = ()  # patterns; the values of the kernels that match are described and saved
    describe: bool = False
    save: Path | None = None
    sanitize: bool = False
    tolerance: float | None = None


@dataclass
class Findings:
    code: Path
    launches: int = 0
    compared: int = 0
    values: list[str] = field(default_factory=list)
    fault: str | None = None


def debug(recipe: Recipe, options: DebugOptions, build_dir: Path, say: Callable[[str], None]) -> Findings:
    target = host.resolve_target(recipe.target)
    obstacles = [host.why_not_runnable(target), *(why_not_quantised(each, target) for each in recipe.precision.used)]
    if isinstance(target, GpuTarget) and target.is_amd:
        obstacles.insert(0, "the debugger drives only CPUs and NVIDIA GPUs")
    if obstacle := next(filter(None, obstacles), None):
        raise Error(f"cannot debug {target.name} here: {obstacle}")
    if recipe.precision.weight_kinds or recipe.calibration:
        say("warning: debug leaves out precision.weights and calibration")
        recipe = replace(recipe, precision=recipe.precision.without_outside_scales())
    folder = folders.recipe_folder(build_dir, recipe.name, recipe.file) / "debug"
    running: list[str] = []

    def progress(activity: str, done: int, total: int) -> None:
        running[:] = [activity.removeprefix(_LAUNCHING)] * activity.startswith(_LAUNCHING)

    with folders.exclusive_use(build_dir, say), workers_for_build() as workers:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        cache, cores = folders.usable_cache(folder / "cache", say), usable_cores()
        job = Job({"revision:commit": folder / "commit"}, folder, cache, cores, progress, say)
        say("running eager")
        prepared = workers.call(model_call(recipe, _run_eager, recipe.precision, options), job, folder / "eager.log")
        say("building and running the library")
        lowering = LowerOptions(target, recipe.precision, recipe.disabled_passes, recipe.folding)
        try:
            return workers.call(WorkerCall(_step, (recipe, lowering, options, *prepared)), job, folder / "library.log")  # type: ignore[no-any-return]
        except Error as error:
            if not running:
                raise
            cause = re.split(r"[;\n]", str(error))[0].removeprefix("the worker process ")
            advice = "" if options.sanitize else "; --sanitize shows whether an earlier kernel is to blame"
            what = "went out of bounds and failed" if options.sanitize else "failed"
            return Findings(folder / "code", fault=f"{running[0]}\n  It {what}: {cause}{advice}")


def _run_eager(job: Job, request: ExportRequest, root: Path | None, precision: Precision, options: DebugOptions) -> Any:
    from buildtool.compiler.frontend.eager.cases import chosen_case
    from buildtool.compiler.frontend.eager.intermediates import export_intermediates
    from buildtool.compiler.frontend.loading.hub import resolve_commit

    prepared = []

    def export(model: Any, whole: ExportRequest) -> None:
        entries = {entry.name: entry for entry in whole.entries}
        if not entries:
            raise UsageError(
                "debug steps through an entry with 'inputs'; give the recipe those of the model's forward()"
            )
        name = options.entry or ("forward" if "forward" in entries else next(iter(entries)))
        if name not in entries:
            raise UsageError(f"there is no entry '{name}'; {suggestion(name, entries, 'entries')}")
        case = chosen_case(replace(whole, entries=(entries[name],)), options.sizes, options.inputs)
        limits = export_intermediates(model, whole, entries[name], case, precision, job.out, job.progress)
        prepared.extend([whole.dims, case, limits])

    if request.source.uses_hub:
        job.inputs["revision:commit"].write_text(resolve_commit(request.source))
    with_model(job, request, root, export)
    return prepared


def _step(job: Job, recipe: Recipe, lowering: LowerOptions, options: DebugOptions, *prepared: Any) -> Findings:
    from buildtool import archive
    from buildtool.compiler import driver
    from buildtool.compiler.debugging import Expectation, Stepper
    from buildtool.compiler.raw_weights import RawWeights
    from buildtool.formats.tensor_files import read_tensors
    from buildtool.package.running import as_inputs

    (dims, case, limits), folder, build_env = prepared, job.out, job.build_env(recipe.cc)
    lowered = driver.lower(read_ir(folder / "graph.json"), lowering)
    main, layout = lowered.main, driver.archive_layout(lowered.main, recipe.alignment)
    tune = TuneOptions(tuning_points(dims, recipe.tune), recipe.autotune != "off", recipe.threads, recipe.search)
    library, weights = folder / "library.so", folder / "archive.safetensors"
    with archive.create(weights, layout) as packed:
        driver.fold(lowered.prepare, RawWeights(folder / "weights.safetensors"), packed, build_env)
    identity = {"name": "debugged", "version": recipe.version, "threads": recipe.threads}
    tuning = driver.autotune(main, tune, build_env)
    driver.link(main, tuning, layout, **identity, destination=library, build_env=build_env, debug=folder / "code")  # type: ignore[arg-type]

    entry = next(entry for entry in main.entries if entry.name == case.entry)
    eager = read_tensors(folder / "eager.npz")
    expected = {name: Expectation(eager[name].array, options.tolerance or limit) for name, limit in limits.items()}
    report = _Report(main, entry, options, Findings(folder / "code"))
    stepper = Stepper(main, entry, lowered.watches[entry.name], expected, case.sizes, options.sanitize)

    def observe(seen: Any) -> None:
        job.progress("comparing", 0, 0)
        report.add(seen)

    try:
        stepper.run(
            library,
            weights,
            as_inputs(case.tensors()),
            lambda n: job.progress(_LAUNCHING + report.title(n), 0, 0),
            observe,
        )
    except Error:
        if report.findings.fault is None:  # after a fault, the failure may only be its consequence
            raise
    return report.findings


class _Report:
    def __init__(self, program: Any, entry: Any, options: DebugOptions, findings: Findings) -> None:
        self._program, self._entry, self._options, self.findings = program, entry, options, findings
        self._unchecked: list[str] = []  # since the last launch that agreed

    def title(self, number: int) -> str:
        launch = self._entry.launches[number]
        places = dict.fromkeys(
            " at ".join(filter(None, (each.module or "the model", each.source)))
            for each in launch.origins
            if each.operator
        )
        return (
            f"launch {number}, kernel {self._program.kernel_names[launch.kernel]}, from {'; '.join(places) or 'a copy'}"
        )

    def add(self, seen: Any) -> None:
        findings, options = self.findings, self._options
        findings.launches, findings.compared = findings.launches + 1, findings.compared + bool(seen.errors)
        faults = [f"It went out of bounds: it wrote outside '{name}'" for name in seen.overrun]
        faults += [
            f"'{name}' disagrees with eager: its error is {error:.2e}, over {limit:.2e}"
            for name, (error, limit) in seen.errors.items()
            if not error <= limit
        ]
        if faults and findings.fault is None:
            if self._unchecked and not seen.overrun:
                faults.append(
                    f"Eager has nothing to compare with the launches just before it: {', '.join(self._unchecked)}"
                )
            findings.fault = "\n  ".join([self.title(seen.number), *faults])
        self._unchecked = [] if seen.errors else [*self._unchecked, seen.kernel]
        if options.kernels and not any(fnmatchcase(seen.kernel, f"*{pattern}*") for pattern in options.kernels):
            return
        if options.describe:
            findings.values += [self.title(seen.number), *(_described(name, seen) for name in seen.values)]
        if options.save and seen.values:
            from buildtool.formats.tensor_files import write_tensors

            options.save.mkdir(parents=True, exist_ok=True)
            write_tensors(options.save / f"{seen.number:04}-{seen.kernel}.npz", seen.values)


def _described(name: str, seen: Any) -> str:
    value = seen.values[name]
    first = ", ".join(f"{float(each):.5g}" for each in value.flat[:4]) + ", ..." * (value.size > 4)
    spread = f" from {float(value.min()):.5g} to {float(value.max()):.5g}" if value.size else ""
    error = f", error {seen.errors[name][0]:.1e}" if name in seen.errors else ""
    return f"  {name} {list(value.shape)}: [{first}]{spread}{error}"
