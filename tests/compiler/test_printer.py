"""The IR as text: after each pass, and in the verifier's errors."""

import re
import textwrap
from dataclasses import replace

import pytest
import torch
from torch import nn

from buildtool.compiler import driver, passes
from buildtool.compiler.ir.index import Axis, as_index
from buildtool.compiler.ir.kernel import Loop, Store
from buildtool.compiler.ir.printer import show
from buildtool.compiler.ir.value import TRUE, load
from buildtool.compiler.options import OPTIONAL_PASSES, LowerOptions
from buildtool.errors import CompileError
from buildtool.targets import TARGETS
from compiler.harness import capture


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 32)

    def forward(self, x):
        return self.linear(x[:, :8]).relu()


@pytest.fixture(scope="module")
def graph():
    return capture(Layer(), [torch.randn(3, 12)], [{0: "n"}], {"n": (1, 64)})[0]


def test_a_graph_and_its_kernel_read_as_the_model_does(graph):
    line = Layer.forward.__code__.co_firstlineno + 1
    assert show(graph.functions[0]) == textwrap.dedent(f"""\
        function forward(input.x0):
          linear.weight: float32[32, 8] = parameter
          linear.bias: float32[32] = parameter
          input.x0: float32[n, 12] = input
          %3: float32[n, 32] = linear(x=input.x0[:n, :8], weight=linear.weight[:32, :8], bias=linear.bias[:32])\
  # linear linear test_printer.py:{line}
          %4: float32[n, 32] = [max(%3[i0, i1], 0) for i0 < n, i1 < 32]  # relu test_printer.py:{line}
          return y0: float32[n, 32] = %4[:n, :32]""")
    (kernel,) = driver.lower(graph, LowerOptions(TARGETS["sm_90"])).main.kernel_names
    assert show(kernel.body) == textwrap.dedent("""\
        gemm float32 for group < 1, row < n, column < 32:
          result = sum(in0[12*row + depth] * in1[8*column + depth] for tap < 1, depth < 8)
          out0[32*row + column] = max(result + in2[column], 0)""")


def test_a_shared_expression_is_written_once():
    axis = Axis("i", as_index(4))
    value = load("x", "float32", [axis])
    for _ in range(200):
        value = value * value + 1
    lines = show(Loop((axis,), False, (Store("y", (axis.index,), value, TRUE, "set"),))).splitlines()
    assert len(lines) < 250 and max(map(len, lines)) < 120


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.convolution = nn.Embedding(50, 16), nn.Conv1d(16, 8, 3, padding=1)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, ids):
        y = self.convolution(self.layer(self.words(ids)).transpose(1, 2)).mean(2)
        self.total += y.sum(0)
        return torch.cond(y.sum() > 0, lambda y: y * 2, lambda y: y.sin(), (y,)), y[y > 0]


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_90"])
def test_each_pass_has_a_file_in_its_order(target, tmp_path):
    graph, _ = capture(Everything().eval(), [torch.randint(50, (3, 5))], [{1: "n"}], {"n": (2, 64)})
    (tmp_path / "99-stale.ir").touch()
    (tmp_path / "notes.txt").touch()
    options = LowerOptions(TARGETS[target], disabled_passes=frozenset(["merge_rows"]))
    assert driver.lower(graph, options, tmp_path) == driver.lower(graph, options)
    texts = {path.stem[3:]: path.read_text() for path in sorted(tmp_path.glob("*.ir"))}
    ran = [name for name in OPTIONAL_PASSES if name not in ("merge_rows", "winograd", "widen_groups")]
    ran = [name for name in ran if name != "fold_layer_norm" or target == "sm_90"]
    assert [name for name in texts if name in OPTIONAL_PASSES] == ran
    assert (next(iter(texts)), *list(texts)[-2:]) == ("export", "kernels", "prepare")
    assert (tmp_path / "notes.txt").exists()
    assert "\n  if %" in texts["export"] and "attention float32 for batch < 3, head < 2, row < n" in texts["lower"]
    assert re.search(r"linear_relu_\w+\(.*\)  # linear layer.linear1 test_printer.py:\d+; relu", texts["kernels"])
    assert [name for name, text in texts.items() if re.search(r"\b(Load|Apply|Axis|Symbol)\(", text)] == []


def test_the_verifier_shows_the_node_and_the_dump_shows_the_pass(graph, monkeypatch, tmp_path):
    monkeypatch.setitem(
        passes.PASSES, "reversing", lambda functions: [replace(f, nodes=f.nodes[::-1]) for f in functions]
    )
    with pytest.raises(CompileError, match=r"before it exists\n +%4: float32\[n, 32\] = \[max\(%3.*# relu"):
        driver.lower(graph, LowerOptions(TARGETS["x86-64-v3"]), tmp_path)
    assert max(tmp_path.iterdir()).name.endswith("-reversing.ir")
