"""Layer norms that a GPU folds into the GEMMs around them."""

import numpy as np
import pytest
import torch
from torch import nn

from buildtool.compiler import driver
from buildtool.compiler.backends.gpu.backend import GpuBackend
from buildtool.compiler.ir.kernel import Gemm
from buildtool.compiler.options import LowerOptions
from buildtool.compiler.precision import Precision
from buildtool.compiler.tuning.evaluation import narrowed, widened
from buildtool.compiler.tuning.reference import Reference, make_arrays
from buildtool.targets import TARGETS
from compiler.harness import assert_as_good_as_eager, build_env, capture, choose_with, compiled, perturbed


class Block(nn.Module):
    """The first norm's result is also a residual, as in BERT. The second has no gains, and rows far from zero."""

    def __init__(self):
        super().__init__()
        self.first, self.up, self.down, self.last = (
            nn.Linear(*sides) for sides in ((40, 160), (160, 72), (72, 160), (160, 24))
        )
        self.norm, self.plain = nn.LayerNorm(160), nn.LayerNorm(160, eps=0.1, elementwise_affine=False)

    def forward(self, x):
        h = self.norm(self.first(x))
        return self.last(self.plain(h + self.down(self.up(h).relu()) + 6).flatten(0, 1))


PLAIN = {"block_depth": 32, "warps": 4, "stages": 3, "tma": 0, "persistent": 0, "epilogue_subtile": 0, "split_k": 1}
PLAIN |= {"prefetch": 0, "warp_specialise": 0, "group_rows": 1}


def give_gemms(monkeypatch, sizes, settings):
    """Other kernels get their first candidate. Returns a list that receives each GEMM with its settings."""
    backend, given = GpuBackend(TARGETS["sm_90"], build_env()), []

    def pick(kernel):
        if not isinstance(kernel.body, Gemm):
            return backend.candidates(kernel, sizes, 1)[0]
        given.append((kernel, chosen := PLAIN | settings))
        return chosen

    choose_with(monkeypatch, pick, sizes)
    return given


@pytest.mark.parametrize(
    "settings",
    [
        {"block_rows": 32, "block_columns": 32, "split_k": 2},
        {"block_rows": 128, "block_columns": 192, "warps": 8, "epilogue_subtile": 1, "tma": 2, "persistent": 1},
    ],
)
def test_no_kernel_is_left_for_the_norms(monkeypatch, settings):
    torch.manual_seed(0)
    model = perturbed(Block())
    give_gemms(monkeypatch, {"n": 9}, settings)
    with compiled(capture(model, [torch.randn(2, 5, 40)], [{1: "n"}], {"n": (1, 99)}), "sm_90", "bf16") as library:
        assert library.kinds == ["Loop", *["Gemm"] * 4]
        inputs = [torch.randn(2, 70, 40) * torch.rand(70, 1) * 4]
        assert_as_good_as_eager(library(*inputs), model, inputs, "bf16")


def test_the_sums_are_kernels_where_they_join_no_gemm():
    torch.manual_seed(0)
    model, inputs = perturbed(Block()), [torch.randn(2, 5, 40)]
    with compiled(capture(model, inputs), "sm_90", "bf16", disabled=["attach_epilogues"]) as library:
        assert_as_good_as_eager(library(*inputs), model, inputs, "bf16")


def test_a_weight_that_is_read_elsewhere_is_not_stored_twice():
    class Tied(Block):
        def forward(self, x):
            return super().forward(x), self.up(torch.cat([x] * 4, -1))

    graph, _ = capture(Tied(), [torch.randn(2, 5, 40)])
    program = driver.lower(graph, LowerOptions(TARGETS["sm_90"], Precision("bf16"))).main
    assert sum(buffer.elements.constant == 72 * 160 for buffer in program.stored) == 2, "one each of up and down"
    assert sum(bool(x.body.run_stores) for x in program.kernel_names if isinstance(x.body, Gemm)) == 1


def test_the_tuners_reference_knows_the_sums_of_runs():
    graph, _ = capture(Block(), [torch.randn(2, 5, 40)])
    program = driver.lower(graph, LowerOptions(TARGETS["sm_90"], Precision("bf16"))).main
    kernel = next(each for each in program.kernel_names if isinstance(each.body, Gemm))
    arrays, body = {name: np.asarray(x) for name, x in make_arrays(kernel, {}).items()}, kernel.body
    left, right = (widened(arrays[each.buffer], "bfloat16").reshape(-1, 40) for each in body.operands)
    (bias,) = body.tile_stores[0].value.buffers_read
    result = left @ right.T + arrays[bias]
    written = {body.tile_stores[0].buffer: narrowed(result, "bfloat16").ravel()}
    for power, store in enumerate(body.run_stores, 1):
        written[store.buffer] = (result**power).reshape(10, 5, 32).sum(2).T.ravel()
    assert Reference(kernel, {}, arrays).disagreement(written) is None
    written[store.buffer] *= 1.1
    assert store.buffer in Reference(kernel, {}, arrays).disagreement(written)
