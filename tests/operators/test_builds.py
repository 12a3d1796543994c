"""Whole builds, with the accuracy gate, of models that have state, ties, sizes from data or operators in C."""

import re
import zipfile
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


SIZED_IN_C = """
@torch.library.custom_op("mine::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x[:, 0] > 0]

positive.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size(), 4))

class Net(torch.nn.Module):
    def forward(self, x):
        return positive(x * 2).cumsum(0)
"""
POSITIVE = """
int positive(buildtool_array y, buildtool_array count, buildtool_array x) {
    int64_t *kept = count.data;
    for (const float *row = x.data; row < (float *)x.data + 4 * x.shape[0]; row += 4) {
        for (int i = 0; i < 4 && row[0] > 0; i++) ((float *)y.data)[4 * *kept + i] = row[i];
        *kept += row[0] > 0;
    }
    return 0;
}
"""


def test_an_operator_in_c_may_give_a_size(project):
    Path("positive.c").write_text(POSITIVE)
    recipe = RECIPE + "operators: {mine::positive: {source: positive.c, function: positive}}"
    assert build(project, SIZED_IN_C, recipe).status == 0
    x = randn(9, 4)
    torch.testing.assert_close(buildtool.load("dist/net-0.1.0")(x)["output_0"], (x * 2)[x[:, 0] > 0].cumsum(0))


STRUCTURED = """
import dataclasses, typing

class Edges(typing.NamedTuple):
    ends: torch.Tensor
    offsets: torch.Tensor

@dataclasses.dataclass
class Graph:
    x: torch.Tensor
    edges: Edges | None = None

class Net(torch.nn.Module):
    def forward(self, graph: Graph):
        sums = torch.nn.functional.embedding_bag(graph.edges.ends, graph.x, graph.edges.offsets)
        return sums, graph.edges.ends.shape[0]

def graphs(sizes):
    offsets = torch.randint(sizes["e"] + 1, [sizes["n"]]).sort().values * (torch.arange(sizes["n"]) > 0)
    ends = torch.randint(sizes["n"], [sizes["e"]])
    return {"graph.x": torch.randn(sizes["n"], 4), "graph.edges.ends": ends, "graph.edges.offsets": offsets}

def ragged(sizes):
    return graphs(sizes | {"e": 2})
"""
GRAPHS = """
name: net
model: {python: "net.py:Net"}
dims: {n: {max: 30}, e: {min: 0, max: 100}}
inputs:
  graph.x: {dtype: float32, shape: [n, 4]}
  graph.edges.ends: {dtype: int64, shape: [e]}
  graph.edges.offsets: {dtype: int64, shape: [n]}
autotune: off
"""


def test_structured_inputs_need_examples(project):
    assert "or give 'examples'" in build(project, STRUCTURED, GRAPHS).err
    assert "gives 'graph.edges.ends' as int64[2]" in build(project, STRUCTURED, GRAPHS + "examples: net.py:ragged").err
    assert build(project, STRUCTURED, GRAPHS + "examples: net.py:graphs").status == 0
    model, x = buildtool.load("dist/net-0.1.0"), randn(2, 4)
    sums, count = model(x, torch.tensor([1, 0, 1]), torch.tensor([0, 1])).values()
    torch.testing.assert_close([sums, count], [torch.stack([x[1], x.mean(0)]), torch.tensor(3)])
    assert not model(x, torch.zeros(0).long(), torch.tensor([0, 0]))["output_0"].any()
    assert project.cli("bench", "dist/net-0.1.0", "--seconds", "0.01").status == 0


def test_gradients_of_inputs(project):
    project.forward("x", "return (x @ self.w).sin().sum()", "self.w = nn.Parameter(torch.randn(4, 3))")
    project.set(outputs=["loss"], gradients={"loss": "loss", "wrt": ["x", "parameters"]})
    eager, x = project.eager().requires_grad_(), randn(5, 4).requires_grad_()
    found = project.load()(x.detach())
    assert list(found) == ["loss", "grad.x", "grad.w"]
    torch.testing.assert_close([found["grad.x"], found["grad.w"]], list(torch.autograd.grad(eager(x), [x, eager.w])))


OWN = """
import torch

@torch.library.custom_op("saved::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

twice.register_fake(lambda x: torch.empty_like(x))
torch._decomp.register_decomposition(torch.ops.saved.twice.default)(lambda x: x * 2)
"""


def test_a_saved_program_from_a_gpu_that_needs_an_import(project):
    class Saved(torch.nn.Linear):
        def forward(self, x):
            return torch.ops.saved.twice(super().forward(x)) + torch.arange(3, device=x.device) * torch.tensor([2.0])

    Path("own.py").write_text(OWN)
    exec(OWN, {"__name__": "own"})
    torch.export.save(torch.export.export(model := Saved(4, 3), (x := randn(2, 4),)), "cpu.pt2")
    with zipfile.ZipFile("cpu.pt2") as old, zipfile.ZipFile("net.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0'))
    assert b'"cuda"' in Path("net.pt2").read_bytes()
    recipe = "name: net\nmodel: {exported: net.pt2}\nautotune: off"
    assert re.search(r"saved\.twice.*model\.imports", build(project, "", recipe).err)
    assert build(project, "", recipe, "--set", "model.imports=[own.py]").status == 0
    torch.testing.assert_close(buildtool.load("dist/net-0.1.0")(x)["output_0"], model(x))
