"""Compiles an nn.Module in this process, through the same front end and compiler as a build but with no recipe.

compiled = compile_module(net, tmp_path, {"x": ("float32", ["batch", 16])}, dims={"batch": 8})
compiled.assert_matches_eager()
compiled.model(x=torch.ones(2, 16))
"""

import contextlib
import copy
from dataclasses import dataclass
from pathlib import Path

from compiler.harness import as_precision, on_some_device

from buildtool import archive, host, loader
from buildtool.compiler import driver
from buildtool.compiler.frontend.eager_error import eager_errors
from buildtool.compiler.frontend.export import export_model
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest, ModelSource, Rewrite
from buildtool.compiler.options import Dim, LowerOptions, TensorInput, TuneOptions, Workshop
from buildtool.compiler.precision import Precision
from buildtool.package import accuracy
from buildtool.package.running import errors_of
from buildtool.recipe.shapes import parse_extent
from buildtool.reference import read_cases
from buildtool.tasks.autotune import tuning_points
from buildtool.tasks.folders import usable_cache
from buildtool.tasks.lower import read_ir


def _quiet(*_):
    pass


def request_for(inputs, dims=None, outputs=None, loss=None, rewrites=()):
    """`inputs` maps a name to (dtype, shape) or (dtype, shape, range); `dims`, a name to max or (min, max[, step])."""
    tensors = tuple(TensorInput(name, spec[0], tuple(map(parse_extent, spec[1]))) for name, spec in inputs.items())
    ranges = {name: tuple(spec[2]) for name, spec in inputs.items() if len(spec) > 2}
    return ExportRequest(
        ModelSource("python", "test", Path()),
        tuple(Dim(name, *((1, size) if isinstance(size, int) else size)) for name, size in (dims or {}).items()),
        (EntryRequest("forward", "forward", tensors, {}, ranges, outputs and tuple(outputs), loss),),
        rewrites=tuple(map(Rewrite, rewrites)),
    )


def export_module(module, folder, inputs, dims=None, outputs=None, train=False, loss=None, rewrites=()):
    """Writes the export stage's files into `folder`, and returns the request that they answer."""
    request = request_for(inputs, dims, outputs, loss, rewrites)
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

    @property
    def model(self):
        return loader.open_model(self.folder / "library.so", self.folder / "archive.safetensors", "test")

    @contextlib.contextmanager
    def running(self):
        with on_some_device(self.program, self.tuning):
            yield self.model

    def assert_matches_eager(self, chosen=slice(None)):
        """Applies the accuracy gate."""
        cases = read_cases(self.folder / "reference.safetensors")[chosen]
        with self.running() as model:
            errors = errors_of(model, cases, _quiet)
        eager = {}
        if self.precision != Precision() or accuracy.exceeds_floor(errors):
            eager = eager_errors(copy.deepcopy(self.module), self.request, cases, self.precision, _quiet)
        limits = accuracy.limits(driver.describe(self.program, self.tuning)["entries"], eager, None)
        verdict = accuracy.judge(limits, errors)
        assert verdict["verified"], accuracy.explain_failure(verdict, self.precision.default)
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
    **exporting,
):
    request = export_module(module, folder, inputs, dims, outputs, **exporting)
    workshop = Workshop(usable_cache(folder, print))
    options = LowerOptions(host.resolve_target(target), as_precision(precision), frozenset(disabled_passes))
    lowered = driver.lower(read_ir(folder / "graph.json"), options)
    tuning = driver.autotune(lowered.main, TuneOptions(tuning_points(request.dims, {}), timed), workshop)
    layout = driver.archive_layout(lowered.main, 16384)
    with archive.create(folder / "archive.safetensors", layout) as packed:
        driver.fold(lowered.prepare, archive.read(folder / "weights.safetensors"), packed, workshop)
    identity = {"name": "test", "version": "1.0.0", "threads": None}
    driver.link(lowered.main, tuning, layout, **identity, destination=folder / "library.so", workshop=workshop)
    return Compiled(module, request, folder, lowered.main, tuning, options.precision)
