"""int8 and fp8 with scales from calibration, and the tasks around quantisation."""

import json

import numpy as np
import pytest
import torch
from support.modules import compile_module
from support.project import Project, statuses, tasks_that_ran
from torch import nn

import buildtool
from buildtool.compiler.frontend.request import CalibrationData
from buildtool.compiler.ir.kernel import Gemm
from buildtool.compiler.precision import Override, Precision
from buildtool.errors import Error
from buildtool.package import manifest


class Convolutions(nn.Module):
    """Inputs of both signs meet padding, so a zero point that was taken for 0 would show at every border."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 24, 3, padding=1), nn.BatchNorm2d(32)
        self.strided = nn.Conv2d(24, 32, 3, 2, 1, bias=False)
        self.dilated = nn.Conv2d(32, 32, (3, 2), padding=(2, 1), dilation=2)
        self.depthwise, self.pointwise = nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(32, 16, 1)
        self.head = nn.Linear(16, 20)
        self.norm.weight.data.uniform_(-2, 2)

    def forward(self, x):
        x = self.norm(self.strided(self.stem(x) - 1)).relu()
        x = self.pointwise(self.depthwise(x + self.dilated(x - 0.5)))
        return self.head(x.permute(0, 2, 3, 1))


def arithmetic(program):
    return [x.kernel.body.arithmetic for x in program.entries[0].launches if isinstance(x.kernel.body, Gemm)]


@pytest.mark.parametrize(
    ("target", "kind", "floats"), [("cpu", "int8", "fp32"), ("sm_90", "int8", "bf16"), ("sm_90", "fp8", "fp32")]
)
def test_convolutions_take_fixed_scales(tmp_path, target, kind, floats):
    torch.manual_seed(0)
    np.savez(tmp_path / "real.npz", x=1.5 * torch.randn(8, 3, 12, 12).numpy())
    built = compile_module(
        Convolutions(),
        tmp_path,
        {"x": ("float32", [2, 3, "height", 9])},
        {"height": (3, 12)},
        precision=Precision(floats, overrides=(Override(kind, module="*"),), calibrated=True),
        calibration=CalibrationData((tmp_path / "real.npz",)),
        target=target,
    )
    (record,) = built.assert_matches_eager()["outputs"]
    (cost,) = built.completed(built.precision).quantisation["outputs"]
    assert cost["error"] < (0.02 if kind == "int8" else 0.06) and record["limit"] < 4 * cost["error"]
    assert arithmetic(built.program) == ["int8" if kind == "int8" else "float32", *[kind] * 4]
    assert len(built.program.entries[0].launches) == 8, "rounding joins the kernel before, unless it pads channels"


class Residuals(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 1)
        self.layers = nn.ModuleList(nn.Conv2d(32, 32, size, padding=size // 2) for size in (3, 1, 1, 1))

    def forward(self, x):
        x = self.stem(x).relu()
        for first, second in self.layers[:2], self.layers[2:]:
            x = (0.1 * second(first(x).relu()) + x).relu_()
        return x


@pytest.mark.parametrize(("target", "kind"), [("cpu", "int8"), ("sm_90", "int8"), ("sm_90", "fp8")])
def test_a_skip_connection_reads_the_rounded_inputs(tmp_path, target, kind):
    torch.manual_seed(0)
    np.savez(tmp_path / "real.npz", x=torch.randn(8, 3, 8, 8).numpy())
    model, x = Residuals(), torch.randn(2, 3, 5, 7)
    options = {"precision": Precision(kind, calibrated=True), "calibration": CalibrationData((tmp_path / "real.npz",))}
    built = compile_module(model, tmp_path, {"x": ("float32", list(x.shape))}, target=target, **options)
    (record,) = built.assert_matches_eager()["outputs"]
    (cost,) = built.completed(built.precision).quantisation["outputs"]
    assert record["error"] < 0.25 * cost["error"], "eager rounds the same tensors"
    (entry,) = built.program.entries
    written = [each.dtype for launch in entry.launches[1:-1] for each in launch.kernel.parameters if each.written]
    assert "float32" not in written


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_an_activation_between_two_layers_on_a_gpu(tmp_path, kind):
    """The calibration's range is too narrow, so that some values saturate."""
    torch.manual_seed(0)
    np.savez(tmp_path / "real.npz", input=0.3 * torch.randn(64, 32).numpy())
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    options = {"precision": Precision(kind, calibrated=True), "calibration": CalibrationData((tmp_path / "real.npz",))}
    model[0].weight.data.abs_()
    built = compile_module(model, tmp_path, {"input": ("float32", [64, 32], (0, 1))}, target="sm_90", **options)
    (record,) = built.assert_matches_eager()["outputs"]
    assert record["error"] < 0.01


DATA = """
import torch

def batches():
    for scale in (1, 2):
        yield {"x": scale * torch.randn(32, 4), "label": torch.zeros(32)}
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("data.py", DATA)
    project.set(precision="int8", calibration="data.py:batches")
    return project


def test_calibration_has_its_own_stamp_and_its_scales_go_into_the_lock(project):
    first = project.build(write_lock=True)
    assert statuses(first)["calibrate"] == "ran"
    fields = manifest.read(package := first.packages[0].path)
    assert fields["accuracy"]["verified"] and 1e-4 < fields["accuracy"]["quantisation"]["outputs"][0]["error"] < 0.05
    assert "quantisation" in project.cli("inspect", package).out
    (locked,) = json.loads(project.recipe.with_suffix(".lock").read_text())["packages"]
    assert len(json.loads(locked["calibration"])["grids"]) == 2
    released = (package / "tiny.weights.safetensors").read_bytes()

    project.edit("data.py", "(1, 2)", "(1, 3)")
    assert tasks_that_ran(project.build()) == {"calibrate", "quantise", "constant-fold", "eager-error", "publish"}
    assert (package / "tiny.weights.safetensors").read_bytes() != released
    project.build(locked=True)
    assert (package / "tiny.weights.safetensors").read_bytes() == released


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"x"', '"pixels"', "item 1 of .*data.py:batches holds label, pixels; it should hold x"),
        ("32, 4", "4", "'x' in item 1 .* is float32 of rank 1, not float32 of rank 2"),
        ("(1, 2)", "()", "it gives no inputs"),
        ("(1, 2)", "(float('nan'),)", "NaN or infinity reaches first.weight"),
    ],
)
def test_bad_calibration_data_is_named(project, old, new, message):
    project.edit("data.py", old, new)
    with pytest.raises(Error, match=message):
        project.build()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"calibration": ["dta.npz"]}, "calibration.*there is no file"),
        ({"calibration": "data.py"}, "file.py:function"),
        ({"precision": {"overrides": [{"type": "Linear"}]}}, "with use or weights"),
        ({"precision": {"weights": "int4"}, "gradients": {"loss": "y"}}, "have no gradients"),
    ],
)
def test_mistakes_in_the_recipe(project, fields, message):
    project.set(**fields)
    with pytest.raises(Error, match=message):
        project.build()


def test_small_weights_through_a_build(project):
    project.set(
        precision={"weights": "int4"}, calibration=None, model={"python": "model.py:Net", "args": {"width": 64}}
    )
    package = project.package()
    assert project.cli("verify", package).status == 0
    x = torch.randn(8, 4)
    found, expected = buildtool.load(package)(x=x)["y"], project.eager(width=64)(x)
    assert 1e-3 < (found - expected).norm() / expected.norm() < 0.2
    folded_later = project.package("constant_folding=load", output=project.folder / "other")
    assert torch.equal(buildtool.load(folded_later)(x=x)["y"], found)
