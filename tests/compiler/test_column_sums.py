"""Long reductions down the columns of a tensor, which a GPU's blocks share."""

import pytest
import torch
from support.modules import compile_module
from torch import nn

from buildtool.compiler.backends.gpu.codegen.reductions import jammed, most_splits
from buildtool.compiler.backends.gpu.kinds import candidates
from buildtool.compiler.ir.kernel import Loop
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Reduce
from buildtool.targets import TARGETS
from compiler.harness import assert_matches, capture, choose_with, compiled, eager, perturbed


def split_into(monkeypatch, count, **sizes):
    """Returns the bodies that are split."""
    bodies = []

    def pick(kernel):
        settings = dict(candidates(kernel, sizes, TARGETS["sm_90"], 1, False)[0])
        if isinstance(kernel.body, Loop) and "block_rows" in settings and most_splits(jammed(kernel.body), 16) > 1:
            bodies.append(jammed(kernel.body))
            return {"block_rows": 16, "block_columns": 32, "warps": 4, "split_k": count}
        return settings

    choose_with(monkeypatch, pick, sizes)
    return bodies


class Columns(nn.Module):
    def forward(self, x, y):
        return x.sum(0), (x * y).mean(0), x.amax(0)


@pytest.mark.parametrize("count", [1, 5])
def test_siblings_share_a_loop_and_blocks_share_the_rows(monkeypatch, count):
    """At 3 rows most blocks have nothing to add. A second call needs the counters to be zero again."""
    bodies = split_into(monkeypatch, count, n=700)
    graph = capture(Columns(), [torch.randn(9, 40), torch.randn(9, 40)], [{0: "n"}] * 2, {"n": (2, 9000)})
    with compiled(graph, "sm_90") as library:
        assert max(len(find(Reduce, body)) for body in bodies) >= 3
        for rows in (3, 333):
            inputs = torch.randn(rows, 40) - 5, torch.randn(rows, 40)
            inputs[0][-1, 7] = torch.nan
            assert_matches(library(*inputs), eager(Columns(), *inputs))


class Depthwise(nn.Module):
    def __init__(self, window, stride):
        super().__init__()
        self.mix, self.layer = nn.Conv2d(4, 24, 1), nn.Conv2d(24, 24, window, stride, 1, groups=24)

    def forward(self, x):
        return self.layer(self.mix(x)).sin().sum()


@pytest.mark.parametrize(("window", "stride", "sums"), [(3, 2, 9), ((2, 5), 1, 5)])
def test_a_depthwise_weights_taps_share_one_pass(tmp_path, monkeypatch, window, stride, sums):
    torch.manual_seed(0)
    bodies, inputs = split_into(monkeypatch, 3), {"x": ("float32", [2, 4, 24 if stride > 1 else 11, 23])}
    model = perturbed(Depthwise(window, stride))
    library = compile_module(model, tmp_path, inputs, {}, ["loss"], loss="loss", train=True, target="sm_90")
    assert sums in [len(body.stores) for body in bodies]
    library.assert_matches_eager(slice(1))


@pytest.mark.parametrize("first", [0, 3000])
def test_a_variance_in_one_pass_survives_a_large_mean_and_an_outlier(first):
    """The squares are taken about a part's first element."""

    class Variance(nn.Module):
        def forward(self, x):
            return x.var(0)

    x = (torch.randn(1 << 15, 8) + 100).bfloat16().float()
    x[0] += first
    with compiled(capture(Variance(), [x]), "cpu", "bf16") as library:
        assert sum(len(find(Reduce, each.body)) == 2 for each in library.program.kernel_names) >= 1
        torch.testing.assert_close(torch.as_tensor(library(x)[0]), x.double().var(0).float(), rtol=2**-8, atol=0)
