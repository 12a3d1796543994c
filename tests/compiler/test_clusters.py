"""Split-K within a thread block cluster."""

import pytest
import torch
from torch import nn

from buildtool.compiler.backends.gpu.backend import GpuBackend
from buildtool.compiler.backends.gpu.compiling.clusters import in_clusters
from buildtool.compiler.ir.kernel import Gemm
from buildtool.targets import TARGETS
from compiler.harness import assert_as_good_as_eager, build_env, capture, compiled, perturbed
from compiler.test_folded_norms import Block, give_gemms


def insist(monkeypatch, sizes, settings):
    give_gemms(monkeypatch, sizes, {"block_rows": 64, "cluster": 1} | settings)


def cluster_sizes(library):
    binaries = GpuBackend(TARGETS["sm_90"], build_env()).binaries(library.program, library.tuning)
    return {binary.source.cluster for key, binary in binaries.items() if key and isinstance(key.kernel.body, Gemm)}


@pytest.mark.parametrize(
    "settings",
    [
        {"block_columns": 64, "split_k": 4, "tma": 1, "preload": 2},
        {"block_columns": 32, "split_k": 8, "tma": 1, "preload": 1},
        {"block_columns": 32, "split_k": 2, "tma": 2},
    ],
)
def test_with_folded_norms(monkeypatch, settings):
    """Some blocks get no depth, and some have no row of their own inside the matrix."""
    torch.manual_seed(0)
    model = perturbed(Block())
    insist(monkeypatch, {"n": 9}, settings)
    with compiled(capture(model, [torch.randn(2, 5, 40)], [{1: "n"}], {"n": (1, 99)}), "sm_90", "bf16") as library:
        assert cluster_sizes(library) == {settings["split_k"]}
        inputs = [torch.randn(2, 37, 40) * torch.rand(37, 1) * 4]
        assert_as_good_as_eager(library(*inputs), model, inputs, "bf16")


@pytest.mark.parametrize(("precision", "rows", "warps"), [("fp16", 64, 4), ("fp32", 128, 8)])
def test_convolutions_whose_rows_fill_whole_blocks_but_not_whole_tiles(monkeypatch, precision, rows, warps):
    torch.manual_seed(0)
    model = perturbed(nn.Sequential(nn.Conv2d(32, 40, 3, padding=1), nn.ReLU(), nn.Conv2d(40, 21, 1)))
    insist(monkeypatch, {}, {"block_rows": rows, "block_columns": 16, "split_k": 4, "warps": warps})
    inputs = [torch.randn(1, 32, 8, 12)]
    with compiled(capture(model, inputs), "sm_90", precision) as library:
        assert cluster_sizes(library) == {4}
        assert_as_good_as_eager(library(*inputs), model, inputs, precision)


@pytest.mark.parametrize(("settings", "size"), [({}, 2), ({"block_rows": 32}, 1), ({"split_k": 3}, 1)])
def test_integer_sums_and_tiles_that_ignore_the_setting(monkeypatch, settings, size):
    torch.manual_seed(0)
    model, inputs = perturbed(nn.Linear(256, 48)), [torch.randn(70, 256)]
    insist(monkeypatch, {}, {"block_columns": 32, "split_k": 2} | settings)
    with compiled(capture(model, inputs), "sm_90", "int8") as library:
        assert cluster_sizes(library) == {size}
        assert_as_good_as_eager(library(*inputs), model, inputs, "int8")


def test_a_kernel_that_would_send_sums_twice_is_refused():
    with pytest.raises(RuntimeError, match="each sum once"):
        in_clusters(".reqntid 128\nst.async\nst.async", 2, 2048 + 128)
