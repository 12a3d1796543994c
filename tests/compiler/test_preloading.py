"""GEMMs that load their weights before PDL's wait."""

import pytest
import torch
from torch import nn

from buildtool.compiler.backends.gpu.codegen.preloading_gemm import preloads
from buildtool.targets import TARGETS
from compiler.harness import assert_as_good_as_eager, capture, compiled, perturbed
from compiler.test_folded_norms import Block, give_gemms


def preloaded(given):
    return [preloads(kernel, settings, TARGETS["sm_90"]) for kernel, settings in given]


@pytest.mark.parametrize(
    "settings",
    [
        {"block_rows": 64, "block_columns": 32, "preload": 3, "stages": 2},
        {"block_rows": 64, "block_columns": 64, "preload": 1, "stages": 4, "split_k": 3},
    ],
)
def test_with_folded_norms(monkeypatch, settings):
    """With a split, the first layer has fewer steps than blocks, and the last tile of 160 columns lacks a run."""
    torch.manual_seed(0)
    model, given = perturbed(Block()), give_gemms(monkeypatch, {"n": 9}, {"tma": 1} | settings)
    with compiled(capture(model, [torch.randn(2, 5, 40)], [{1: "n"}], {"n": (1, 99)}), "sm_90", "bf16") as library:
        assert preloaded(given) == [True] * 4
        inputs = [torch.randn(2, 37, 40) * torch.rand(37, 1) * 4]
        assert_as_good_as_eager(library(*inputs), model, inputs, "bf16")


def test_a_convolution_with_a_window_keeps_the_plain_kernel(monkeypatch):
    torch.manual_seed(0)
    model = perturbed(nn.Sequential(nn.Conv2d(16, 72, 3), nn.ReLU(), nn.Conv2d(72, 21, 1)))
    given = give_gemms(monkeypatch, {}, {"tma": 1, "block_rows": 128, "block_columns": 16, "preload": 2})
    inputs = [torch.randn(1, 16, 14, 15)]
    with compiled(capture(model, inputs), "sm_90", "fp16") as library:
        assert preloaded(given) == [False, True]
        assert_as_good_as_eager(library(*inputs), model, inputs, "fp16")
