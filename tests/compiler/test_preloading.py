"""GEMMs that load their weights before PDL's wait."""

import pytest
import torch
from torch import nn

from buildtool.compiler.backends.gpu.backend import GpuBackend
from buildtool.compiler.backends.gpu.codegen.preloading_gemm import preloads
from buildtool.compiler.ir.kernel import Gemm
from buildtool.targets import TARGETS
from compiler.harness import assert_as_good_as_eager, build_env, capture, choose_with, compiled, perturbed
from compiler.test_folded_norms import PLAIN, Block


def insist(monkeypatch, sizes, settings):
    backend, preloaded = GpuBackend(TARGETS["sm_90"], build_env()), []

    def pick(kernel):
        if not isinstance(kernel.body, Gemm):
            return backend.candidates(kernel, sizes, 1)[0]
        preloaded.append(preloads(kernel, chosen := PLAIN | {"tma": 1} | settings, TARGETS["sm_90"]))
        return chosen

    choose_with(monkeypatch, pick, sizes)
    return preloaded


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
    model, preloaded = perturbed(Block()), insist(monkeypatch, {"n": 9}, settings)
    with compiled(capture(model, [torch.randn(2, 5, 40)], [{1: "n"}], {"n": (1, 99)}), "sm_90", "bf16") as library:
        assert preloaded == [True] * 4
        inputs = [torch.randn(2, 37, 40) * torch.rand(37, 1) * 4]
        assert_as_good_as_eager(library(*inputs), model, inputs, "bf16")


def test_a_convolution_with_a_window_keeps_the_plain_kernel(monkeypatch):
    torch.manual_seed(0)
    model = perturbed(nn.Sequential(nn.Conv2d(16, 72, 3), nn.ReLU(), nn.Conv2d(72, 21, 1)))
    preloaded = insist(monkeypatch, {}, {"block_rows": 128, "block_columns": 16, "preload": 2})
    inputs = [torch.randn(1, 16, 14, 15)]
    with compiled(capture(model, inputs), "sm_90", "fp16") as library:
        assert preloaded == [False, True]
        assert_as_good_as_eager(library(*inputs), model, inputs, "fp16")
