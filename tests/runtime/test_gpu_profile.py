"""`bench --profile` sets a GPU's kernels beside the limits that its driver reports."""

import json
from pathlib import Path

import pytest
import torch
from compiler.harness import on_some_device

import buildtool
from buildtool import cli
from buildtool.package import roofline
from buildtool.tasks.lower import read_ir

RECIPE = Path(__file__).parents[2] / "examples/c/recipe.yaml"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    settings = ("target=cuda" if torch.cuda.is_available() else "target=sm_90", "autotune=off", "verify.skip=true")
    built = buildtool.build(RECIPE, settings=settings, output=folder, build_dir=folder / "build")
    (main,), (tuning,) = (map(read_ir, (folder / "build").rglob(name)) for name in ("main.json", "tuning.json"))
    with on_some_device(main, tuning):
        yield str(built.packages[0].path)


def test_each_kernel_has_a_share_of_a_limit(package, capsys):
    command = ["bench", package, "--seconds", "0.01", "--profile"]
    assert not cli.main([*command, "--json"])
    kernels = json.loads(capsys.readouterr().out)["kernels"]
    assert kernels and all(0 < kernel["share_of_limit"] < 1 for kernel in kernels)
    assert not cli.main(command)
    assert f"% of {kernels[0]['limit']}" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="the figures are the stand-in's, which are an H100's")
@pytest.mark.parametrize(
    ("operations", "arithmetic", "limit", "share"),
    [
        (10**9, "bfloat16", "bandwidth", 0.5),
        (856 * 10**9, "bfloat16", "arithmetic", 0.8),
        (1713 * 10**9, "fp8", "arithmetic", 0.8),
    ],
)
def test_the_nearer_limit_is_named(package, operations, arithmetic, limit, share):
    work = {"operations": str(operations), "bytes": "1676000 * batch", "arithmetic": arithmetic}
    found = roofline.rates(work, {"batch": 1000}, 1e-3, "sm_90")
    assert (found["limit"], found["share_of_limit"]) == (limit, pytest.approx(share, rel=1e-3))
