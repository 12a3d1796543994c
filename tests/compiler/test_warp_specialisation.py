"""The H100's warp-specialised kernels, on a GPU that is said to be so small that each block has many tiles."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from buildtool.compiler import driver
from buildtool.compiler.backends.gpu.backend import GpuBackend
from buildtool.compiler.ir.kernel import Loop
from buildtool.compiler.options import LowerOptions, Search
from buildtool.compiler.precision import Precision
from buildtool.compiler.tuning.candidates import Proposer
from buildtool.targets import TARGETS
from compiler.harness import assert_as_good_as_eager, build_env, capture, choose_with, compiled, perturbed


@pytest.fixture
def insist(monkeypatch):
    """Gives every GEMM and attention its best warp-specialised candidate, but for the settings that are passed."""

    def on(sizes, **settings):
        def pick(kernel):
            backend = GpuBackend(TARGETS["sm_90"], build_env())
            found = backend.candidates(kernel, sizes, 1000)
            if not isinstance(kernel.body, Loop):
                found = [tuple((dict(each) | settings).items()) for each in found if dict(each)["warp_specialise"]]
            assert backend.why_illegal(kernel, found[0]) is None
            return found[0]

        monkeypatch.setitem(TARGETS, "sm_90", replace(TARGETS["sm_90"], multiprocessors=3))
        monkeypatch.setattr("buildtool.compiler.backends.gpu.backend._MULTIPROCESSORS", "3")
        choose_with(monkeypatch, pick, sizes)

    return on


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(296, width)

    def forward(self, x, other):
        return functional.gelu(self.linear(x)) + other


@pytest.mark.parametrize(
    ("precision", "width", "mode", "rows", "columns", "subtile", "tma"),
    [
        ("bf16", 264, 2, 128, 192, 1, 3),
        ("fp16", 264, 1, 256, 128, 0, 1),
        ("int8", 264, 1, 128, 192, 0, 3),
        ("bf16", 261, 2, 128, 192, 0, 2),  # rows that TMA cannot store
        ("bf16", 262, 1, 128, 128, 1, 2),
        ("bf16", 264, 1, 128, 96, 1, 3),
        ("int8", 200, 1, 128, 96, 1, 2),
    ],
)
def test_gemms(insist, precision, width, mode, rows, columns, subtile, tma):
    torch.manual_seed(0)
    model = perturbed(Layer(width))
    graph = capture(model, [torch.randn(5, 296), torch.randn(5, width)], [{0: "rows"}] * 2, {"rows": (1, 9000)})
    tile = {"block_rows": rows, "block_columns": columns, "stages": 3}
    insist({"rows": 9000}, warp_specialise=mode, epilogue_subtile=subtile, tma=tma, **tile)
    with compiled(graph, "sm_90", precision) as library:
        for count in (1, 700):
            inputs = torch.randn(count, 296), torch.randn(count, width)
            assert_as_good_as_eager(library(*inputs), model, inputs, precision)


@pytest.mark.parametrize(
    ("layer", "shape", "specialised"),
    [(nn.Linear(64, 20001), (1024, 64), {False, True}), (nn.Conv2d(256, 512, 1), (32, 256, 32, 32), {False})],
    ids=["unaligned", "transposed"],
)
def test_specialised_candidates_do_not_crowd_out_the_rest_where_stores_are_awkward(layer, shape, specialised):
    graph, _ = capture(layer, [torch.randn(shape)])
    program = driver.lower(graph, LowerOptions(TARGETS["sm_90"], Precision("bf16"))).main
    (gemm,) = (kernel for kernel in program.kernel_names if not isinstance(kernel.body, Loop))
    found = GpuBackend(TARGETS["sm_90"], build_env()).candidates(gemm, {}, 10)
    assert {bool(dict(each)["warp_specialise"]) for each in found} == specialised


def test_gemms_walk_their_tiles_in_groups(insist):
    """The last group is short at 700 rows, and the only one at 130."""
    torch.manual_seed(0)
    model = perturbed(Layer(261))
    graph = capture(model, [torch.randn(5, 296), torch.randn(5, 261)], [{0: "rows"}] * 2, {"rows": (1, 9000)})
    insist({"rows": 9000}, warp_specialise=2, block_rows=128, block_columns=128, stages=3, group_rows=4)
    with compiled(graph, "sm_90", "bf16") as library:
        for count in (130, 700):
            inputs = torch.randn(count, 296), torch.randn(count, 261)
            assert_as_good_as_eager(library(*inputs), model, inputs, "bf16")


@pytest.mark.parametrize(("width", "is_grouped"), [(3072, False), (12001, True)])
def test_tiles_are_grouped_where_the_weights_outgrow_the_cache(width, is_grouped):
    """Also at a size of one tile, since its choice serves larger ones. The user's own candidates inherit the order."""
    graph, _ = capture(nn.Linear(768, width), [torch.randn(5, 768)], [{0: "rows"}], {"rows": (2, 4096)})
    program = driver.lower(graph, LowerOptions(TARGETS["sm_90"], Precision("bf16"))).main
    (gemm,) = (kernel for kernel in program.kernel_names if not isinstance(kernel.body, Loop))
    search = Search(own=((("stages", 7),),), discard_unpredicted=True)
    proposer = Proposer(GpuBackend(TARGETS["sm_90"], build_env()), search, pytest.fail)
    for rows in (16, 4096):
        found = [dict(each) for each in proposer.candidates(gemm, {"rows": rows})]
        assert {each["group_rows"] > 1 for each in found} == {is_grouped}
        assert found[1]["stages"] == 7


class Attend(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, x):
        allowed = x[:, None, None, :, 0, 0, 0] > -1 if self.mask == "padding" else None
        parts = x.permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(*parts, allowed, is_causal=self.mask == "causal")


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning", "ignore:All-NaN slice:RuntimeWarning")
@pytest.mark.parametrize(
    ("mask", "size", "keys", "length"),
    [(None, 128, 128, None), ("causal", 64, 64, None), ("causal", 32, 128, 320), ("padding", 64, 128, 256)],
)
def test_attention(insist, mask, size, keys, length):
    torch.manual_seed(0)
    model, dims = Attend(mask), {"batch": (1, 64)} if length else {"batch": (1, 64), "seq": (1, 4096)}
    graph = capture(model, [torch.randn(2, length or 7, 3, 2, size)], [dict(enumerate(dims))], dims)
    insist({name: most for name, (_, most) in dims.items()}, block_keys=keys)
    with compiled(graph, "sm_90", "bf16") as library:
        for count in [length] if length else (1, 300):
            x = torch.randn(2, count, 3, 2, size)
            assert_as_good_as_eager(library(x), model, [x], "bf16")
        (alone,) = library(x[:1])
        x[1] = torch.nan  # which the first sample's last block of keys overhangs
        assert torch.equal(library(x)[0][:1], alone)


@pytest.mark.parametrize(
    ("precision", "given", "reason"),
    [
        ("fp32", {"warp_specialise": 1}, "specialisation needs sm_90, and 16-bit"),
        ("bf16", {"warp_specialise": 3}, "must lie in 0..2"),
        ("bf16", {"warp_specialise": 2, "stages": 1}, "2 stages or more"),
        ("bf16", {"warp_specialise": 1, "block_rows": 64, "warps": 4, "tma": 1}, "block_rows of 128 or 256"),
    ],
)
def test_specialised_candidates_that_could_not_work_are_refused(precision, given, reason):
    graph, _ = capture(nn.Linear(512, 4096), [torch.randn(4096, 512)])
    program, warnings = driver.lower(graph, LowerOptions(TARGETS["sm_90"], Precision(precision))).main, []
    proposer = Proposer(GpuBackend(TARGETS["sm_90"], build_env()), Search(own=(tuple(given.items()),)), warnings.append)
    for kernel in program.kernel_names:
        proposer.candidates(kernel, {})
    assert reason in "".join(warnings)


def test_a_depth_that_varies(insist):
    class Product(nn.Module):
        def forward(self, a, b):
            a, b = (x.repeat_interleave(8, -1).relu() for x in (a, b))
            return a @ b.T

    insist({"depth": 200})
    graph = capture(Product(), [torch.randn(300, 5), torch.randn(264, 5)], [{1: "depth"}] * 2, {"depth": (2, 200)})
    with compiled(graph, "sm_90", "bf16") as library:
        inputs = torch.randn(300, 11), torch.randn(264, 11)
        assert_as_good_as_eager(library(*inputs), Product(), inputs, "bf16")
