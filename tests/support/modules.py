"""Compiles an nn.Module in this process, through the same front end and compiler as a build but with no recipe.

compiled = compile_module(net, tmp_path, {"x": ("float32", ["batch", 16])}, dims={"batch": 8})
compiled.assert_matches_eager()
compiled.model(x=torch.ones(2, 16))
"""

import contextlib
import copy
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from compiler.harness import as_precision, on_some_device

from buildtool import archive, host, loader
from buildtool.compiler import driver
from buildtool.compiler.frontend.eager.calibration import calibrate
from buildtool.compiler.frontend.eager.completion import completed
from buildtool.compiler.frontend.eager.coverage import Plan, planned_cases
from buildtool.compiler.frontend.eager.shipped import Shipped, rounds_blocks
from buildtool.compiler.frontend.export import export_model
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest, ModelSource, Rewrite
from buildtool.compiler.options import BuildEnvironment, Dim, LowerOptions, TensorInput, TuneOptions
from buildtool.compiler.precision import QUANTISED, Precision
from buildtool.compiler.quantising.statistics import Statistics
from buildtool.compiler.raw_weights import RawWeights
from buildtool.package import accuracy
from buildtool.package.running import errors_of
from buildtool.recipe.shapes import parse_extent
from buildtool.reference import read_references
from buildtool.targets import TARGETS
from buildtool.tasks.engine.folders import usable_cache
from buildtool.tasks.stages.autotune import generation_sizes, tuning_points
from buildtool.tasks.stages.lower import read_ir


def _quiet(*_):
    pass


def request_for(inputs, dims=None, outputs=None, loss=None, rewrites=(), generate=None, wrt=("parameters",)):
    """`inputs` maps a name to (dtype, shape) or (dtype, shape, range); `dims`, a name to max or (min, max[, step])."""
    tensors = tuple(TensorInput(name, spec[0], tuple(map(parse_extent, spec[1]))) for name, spec in inputs.items())
    ranges = {name: tuple(spec[2]) for name, spec in inputs.items() if len(spec) > 2}
    return ExportRequest(
        ModelSource("python", "test", Path()),
        tuple(Dim(name, *((1, size) if isinstance(size, int) else size)) for name, size in (dims or {}).items()),
        (EntryRequest("forward", "forward", tensors, {}, ranges, outputs and tuple(outputs), loss, wrt=tuple(wrt)),)
        * bool(inputs or not generate),
        rewrites=tuple(map(Rewrite, rewrites)),
        generate=generate,
    )


def export_module(module, folder, inputs, dims=None, outputs=None, train=False, loss=None, **options):
    """Writes the export stage's files into `folder`, and returns the request that they answer."""
    request = request_for(inputs, dims, outputs, loss, **options)
    folder.mkdir(parents=True, exist_ok=True)
    export_model(module.train(train) if loss else module.train(train).requires_grad_(False), request, folder, _quiet)
    return request


@dataclass
class Compiled:
    module: object
    request: ExportRequest
    folder: Path
    program: object
    tuning: object
    precision: Precision
    shipped: Shipped
    _completed: dict = field(default_factory=dict)

    @property
    def model(self):
        return loader.open_model(self.folder / "library.so", self.folder / "archive.safetensors", "test")

    @contextlib.contextmanager
    def running(self):
        with on_some_device(self.program, self.tuning):
            yield self.model

    def completed(self, precision, chosen=slice(None), effort="default"):
        """What a build's eager-error task makes. Triton's interpreter has time only for export's cases."""
        if (key := (precision, repr(chosen), effort)) not in self._completed:
            references = read_references(self.folder / "reference.safetensors")
            references = replace(references, cases=references.cases[chosen])
            is_native = TARGETS[self.program.target].device == "cpu" or torch.cuda.is_available()
            plan = planned_cases(self.request, references.cases, self.program, self.tuning, effort)
            model = copy.deepcopy(self.module)
            self._completed[key] = completed(
                model, self.request, references, plan if is_native else Plan(), precision, _quiet, self.shipped
            )
        return self._completed[key]

    def verdict(self, chosen=slice(None), effort="default", around=lambda model: model):
        """Applies the accuracy gate as a build does, to the library or to what `around` makes of it."""
        entries = accuracy.gated_entries(driver.describe(self.program, self.tuning))
        for precision in (None, self.precision) if self.precision == Precision() else (self.precision,):
            done = self.completed(precision, chosen, effort)
            with self.running() as model:
                found = errors_of(around(model), done.references, _quiet)
            limits = accuracy.limits(entries, done.own.errors, None, done.own.details, done.unchecked)
            if accuracy.passes(verdict := accuracy.judge(limits, found.errors, found.details)):
                break
        return verdict

    def assert_matches_eager(self, chosen=slice(None), effort="default"):
        verdict = self.verdict(chosen, effort)
        assert accuracy.passes(verdict), accuracy.explain_failure(verdict, self.precision.default)
        # Only a gradient may be so near to zero that no limit means anything.
        assert all(each.startswith("grad.") for each in verdict.get("unchecked", ())), verdict["note"]
        return verdict


def compile_module(
    module,
    folder,
    inputs,
    dims=None,
    outputs=None,
    *,
    precision="fp32",
    target="cpu",
    disabled_passes=(),
    timed=False,
    tune=None,
    calibration=None,
    **exporting,
):
    request = export_module(module, folder, inputs, dims, outputs, **exporting)
    build_env = BuildEnvironment(usable_cache(folder, print))
    options = LowerOptions(host.resolve_target(target), as_precision(precision), frozenset(disabled_passes))
    graph = read_ir(folder / "graph.json")
    lowered, plan = driver.lower(graph, options), driver.quantisation_plan(graph, options.precision)
    seen, files = Statistics(), (folder / "weights.safetensors", folder / "scales.safetensors")
    if plan.parameters or plan.layers:
        seen = calibrate(module, request, plan, calibration, graph.generation, _quiet)
    driver.write_scales(files[1], plan, RawWeights(files[0]), seen, build_env)
    rounds_layers = bool(options.precision.used & set(QUANTISED))
    shipped = Shipped(plan, RawWeights(files[1]), rounds_layers, rounds_blocks(lowered.main), graph.generation)
    dims = [Dim(**fields) for fields in json.loads((folder / "dims.json").read_text())]
    points = tuning_points(dims, (tune or {}) | (generation_sizes(dims) if request.generate else {}))
    tuning = driver.autotune(lowered.main, TuneOptions(points, timed), build_env)
    layout = driver.archive_layout(lowered.main, 16384)
    with archive.create(folder / "archive.safetensors", layout) as packed:
        driver.fold(lowered.prepare, RawWeights(*files), packed, build_env)
    identity = {"name": "test", "version": "1.0.0", "threads": None}
    driver.link(lowered.main, tuning, layout, **identity, destination=folder / "library.so", build_env=build_env)
    return Compiled(module, request, folder, lowered.main, tuning, options.precision, shipped)
