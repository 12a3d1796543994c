"""Takes a module through the compiler's stages, without a recipe, and compares the real library with eager."""

import contextlib
import copy
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils import _pytree

from buildtool import archive, host
from buildtool.compiler import driver
from buildtool.compiler.frontend.torch_internals import portable_lstm
from buildtool.compiler.frontend.translation.translate import ExportedEntry, translate
from buildtool.compiler.ir import serialise
from buildtool.compiler.ir.program import Choice, Tuning
from buildtool.compiler.options import BuildEnvironment, Dim, Extent, LowerOptions, Search, TensorInput, TuneOptions
from buildtool.compiler.precision import Precision
from buildtool.loader import open_model
from buildtool.targets import TARGETS


def as_precision(precision):
    return Precision(precision) if isinstance(precision, str) else precision


def build_env():
    cache = os.environ.get("BUILDTOOL_CACHE_DIR") or Path(tempfile.gettempdir(), "buildtool-test-cache")
    jobs = max(os.cpu_count() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)), 1)
    return BuildEnvironment(Path(cache), jobs=jobs, warn=logging.getLogger("buildtool").warning)


class Flat(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return tuple(leaf for leaf in _pytree.tree_leaves(self.model(*inputs)) if leaf is not None)


def perturbed(module):
    """Fresh modules have zero biases and unit scales, which would hide a lost one."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() == 1:
            noise = torch.rand(tensor.shape, generator=generator)
            tensor += noise * 0.5 if name.endswith("running_var") else (noise - 0.5) * 0.4
    return module.eval()


def capture(model, examples, dynamic=None, dims=()):
    """`dynamic` gives, for each input, a dim's name by dimension. `dims` gives each name its range."""
    dynamic = dynamic or [{}] * len(examples)
    dims = [Dim(name, *limits) for name, limits in dict(dims).items()]
    traced = {dim.name: torch.export.Dim(dim.name, min=dim.min, max=dim.max) for dim in dims}
    shapes = tuple({at: traced[name] for at, name in each.items()} for each in dynamic)
    with portable_lstm():
        program = torch.export.export(
            Flat(model), tuple(examples), dynamic_shapes=(shapes,), prefer_deferred_runtime_asserts_over_guards=True
        )
    inputs = tuple(
        TensorInput(
            f"x{number}",
            str(example.dtype).removeprefix("torch."),
            tuple(
                Extent(each[at], 1, 0) if at in each else Extent(None, 1, size) for at, size in enumerate(example.shape)
            ),
        )
        for number, (example, each) in enumerate(zip(examples, dynamic, strict=True))
    )
    outputs = tuple(f"y{number}" for number in range(len(program.graph_signature.user_outputs)))
    graph, weights = translate([ExportedEntry("forward", program, inputs, outputs)], dims)
    return serialise.loads(serialise.dumps(graph)), weights


@dataclass
class Compiled:
    program: object
    tuning: object
    model: object
    driver: object  # the stand-in, if there is one

    def __call__(self, *inputs):
        return list(self.model(*inputs).values())

    @property
    def kinds(self):
        return [type(launch.kernel.body).__name__ for launch in self.program.entries[0].launches]


def choose_with(monkeypatch, pick, sizes):
    """Builds give each kernel the settings that `pick` returns for it. Returns a list that receives them."""
    picked = []

    def autotune(main, options, tools):
        chosen = {kernel.digest: dict(pick(kernel)) for kernel in main.kernel_names}
        picked.extend(chosen.values())
        choices = tuple(Choice(digest, (tuple(settings.items()),)) for digest, settings in chosen.items())
        return Tuning((tuple(sizes.items()),), choices, False)

    monkeypatch.setattr(driver, "autotune", autotune)
    return picked


def on_some_device(program, tuning):
    """A stand-in driver, where the program's GPU is not at hand."""
    target = TARGETS[program.target]
    if target.device == "cpu" or (target.device == "cuda" and torch.cuda.is_available()):
        return contextlib.nullcontext()
    from compiler.interpreter import interpreting

    return interpreting(program, tuning, build_env())


@contextlib.contextmanager
def compiled(
    captured,
    target="cpu",
    precision="fp32",
    disabled=(),
    points=(),
    measure=False,
    threads=None,
    folding="build",
    **search,
):
    graph, weights = captured
    target, tools = host.resolve_target(target), build_env()
    lowered = driver.lower(graph, LowerOptions(target, as_precision(precision), frozenset(disabled), folding))
    main = serialise.loads(serialise.dumps(lowered.main))
    points = tuple(tuple(point.items()) for point in points)
    tuning = driver.autotune(main, TuneOptions(points, measure, search=Search(**search)), tools)
    layout = driver.archive_layout(main, 16384)
    weights = {name: torch.view_as_real(each) if each.is_complex() else each for name, each in weights.items()}
    raw = {
        name: each.contiguous().reshape(-1).view(torch.uint8).numpy() for name, each in weights.items() if each.numel()
    }
    raw |= {name: torch.empty(0, dtype=torch.uint8).numpy() for name in weights.keys() - raw.keys()}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        library, packed = Path(folder, "libcase.so"), Path(folder, "case.safetensors")
        with archive.create(packed, layout) as tensors:
            driver.fold(lowered.prepare, raw, tensors, tools)
        driver.link(
            main, tuning, layout, name="case", version="1.0.0", threads=None, destination=library, build_env=tools
        )
        stand_in = stack.enter_context(on_some_device(main, tuning))
        yield Compiled(main, tuning, open_model(library, packed, "case", threads), stand_in)


def eager(model, *inputs):
    with torch.no_grad():
        return list(Flat(model)(*inputs))


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30))


def assert_matches(found, expected, rtol=1e-4, atol=1e-5):
    assert len(found) == len(expected)
    for number, (mine, theirs) in enumerate(zip(found, expected, strict=True)):
        limits = {"rtol": rtol, "atol": atol} if theirs.dtype in (torch.float32, torch.float64) else {}
        torch.testing.assert_close(
            mine, theirs, equal_nan=True, **limits, msg=lambda text, n=number: f"output {n}: {text}"
        )


def assert_as_good_as_eager(found, model, inputs, precision):
    """The accuracy gate's rule: no worse than 1e-4, or than three times eager's own error at a precision."""
    exact = eager(model, *inputs)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)
    narrow = copy.deepcopy(model).to(dtype)
    for layer in narrow.modules() if precision == "int8" else ():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = in_eight_bits(layer.weight.data)
            layer.register_forward_pre_hook(lambda _, given: in_eight_bits(given[0]))
    with torch.autocast("cpu", enabled=precision == "amp"):
        rough = eager(narrow, *(x.to(dtype) if x.is_floating_point() else x for x in inputs))
    for mine, truth, theirs in zip(found, exact, rough, strict=True):
        assert (mine.shape, mine.dtype) == (truth.shape, truth.dtype)
        assert error(mine, truth) <= max(1e-4, 3 * error(theirs, truth))


def in_eight_bits(rows):
    scale = rows.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (rows / scale).round() * scale
