"""Whole builds, with the accuracy gate, of models that have state, ties, sizes from data or operators in C."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import buildtool
from buildtool.reference import Case, Expected, pooled_errors
from operators.checking import randn

MANUAL = (Path(__file__).parents[2] / "docs/operators.md").read_text()
RECIPE = """
name: net
model: {python: "net.py:Net"}
dims: {n: {max: 200}}
inputs: {x: {dtype: float32, shape: [n, 4]}}
autotune: off
"""


def build(project, source, recipe=RECIPE, *options):
    Path("net.py").write_text(f"import torch\n{source}")
    Path("net.yaml").write_text(recipe)
    return project.cli("build", "net.yaml", *options)


AWKWARD = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        before = self.total
        self.total = self.total + x.sum(0)
        tied = x.round().flatten()
        picked = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        ranks = tied.argsort(), tied.topk(3).indices, tied.kthvalue(3).indices
        return before, *ranks, x[x[:, 0] > 0], (x > 99).nonzero(), picked
"""


def test_the_gate_accepts_state_ties_and_sizes_from_data(project):
    assert build(project, AWKWARD).status == 0
    assert project.cli("verify", "dist/net-0.1.0").status == 0
    model, x = buildtool.load("dist/net-0.1.0"), randn(9, 4)
    model(x)
    results = model(x)
    torch.testing.assert_close(results["output_0"], x.sum(0))
    torch.testing.assert_close(results["output_4"], x[x[:, 0] > 0])


def test_the_gate_counts_missing_elements_as_wrong():
    case = Case("forward", {}, {}, {"y": Expected((100,), np.ones(100), sized_by_data=True)})
    assert pooled_errors([case], lambda _: {"y": np.ones(99)}) == {"forward": {"y": pytest.approx(0.1)}}


IN_C = """
@torch.library.custom_op("mine::swish", mutates_args=())
def swish(x: torch.Tensor, beta: float) -> torch.Tensor:
    return x * torch.sigmoid(beta * x)

swish.register_fake(lambda x, beta: x.new_empty(x.shape))

class Net(torch.nn.Module):
    def forward(self, x):
        return swish(swish(x.t() + 1, 1.5).contiguous(), 0.5) * 2
"""


def test_an_operator_in_c_as_the_manual_writes_it(project):
    (named,), (code,) = (re.findall(rf"```{kind}\n(.*?)```", MANUAL, re.DOTALL) for kind in ("yaml", "c"))

    def built_with(text):
        Path("swish.c").write_text(text)
        return build(project, IN_C, RECIPE + named)

    assert "name its C source under 'operators'" in build(project, IN_C).err
    assert built_with(code).status == 0
    x = randn(7, 4)
    inner = (x.t() + 1) * torch.sigmoid(1.5 * (x.t() + 1))
    torch.testing.assert_close(buildtool.load("dist/net-0.1.0")(x)["output_0"], inner * torch.sigmoid(inner / 2) * 2)
    assert "needs a CPU target" in build(project, IN_C, RECIPE + named, "--set", "target=sm_90").err
    assert "conflicting types" in built_with(code.replace("double beta", "float beta")).err
    assert "swish reported a failure" in built_with(code.replace("return 0", "return 1")).err
