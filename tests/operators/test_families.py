"""What PyTorch's small, fixed-size samples do not reach: long and dynamic axes, whole layers, and refusals."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiler.harness import capture, perturbed

from buildtool.errors import CompileError
from operators.checking import Function, check, randint, randn


def test_scans_and_sorts_of_any_length(target):
    def ordered(x):
        whole = (x * 20).long()
        scans = whole.cumsum(1), (x / 50 + 1).cumprod(1), whole.cummin(1), x.logcumsumexp(1), (x > 0).cumsum(0)
        found = torch.searchsorted(x.sort().values, x.flip(0))
        both = scans[0], whole.sort(stable=True), x.topk(1)
        return (both, scans, x.argsort(descending=True), found) if target == "cpu" else both

    most = 1100 if target == "cpu" else 130
    calls = [[randn(2, length)] for length in (100, 1, 16, 17, 64, 65, most)]
    check(ordered, *calls, target=target, dynamic=[{1: "n"}], dims={"n": (1, most)})


def test_scatters_with_repeated_positions(target):
    def scattered(x, at, source):
        kinds = [(how, own) for how in ("sum", "prod", "mean", "amax", "amin") for own in (True, False)]
        floats = [x.scatter_reduce(0, at, source, how, include_self=own) for how, own in kinds]
        whole, added = (x * 9).to(torch.int8), (source.nan_to_num() * 9).to(torch.int8)
        return floats, [whole.scatter_reduce(0, at, added, how) for how in ("sum", "amin")]

    source = randn(20, 3)
    source[3, 1] = torch.nan
    check(scattered, [randn(9, 4), randint(0, 7, 20, 3), source], target=target)


def test_the_last_of_repeated_positions_wins_on_a_cpu():
    def written(x, at, source):
        return x.scatter(0, at, source), x.index_put((at[:, 0],), source), x.index_copy(0, at[:, 0], source)

    check(written, [randn(5, 3), randint(0, 5, 30, 3), randn(30, 3)])


def test_resizing_and_padding_at_sizes_that_were_not_traced():
    def resized(x):
        modes = ("nearest", "nearest-exact", "bilinear", "bicubic")
        scaled = [F.interpolate(x, scale_factor=factor, mode=mode) for mode in modes for factor in (2, 1.5)]
        fixed = [
            F.interpolate(x, (5, 4), mode="bilinear", **{option: True}) for option in ("align_corners", "antialias")
        ]
        padded = [F.pad(x, (2, 1, 1, 2), mode) for mode in ("reflect", "replicate", "circular")]
        return scaled, fixed, padded, F.adaptive_avg_pool2d(x, 3), F.unfold(x, 2)

    calls = [[randn(1, 2, *size)] for size in ((6, 7), (5, 4), (13, 20))]
    check(resized, *calls, dynamic=[{2: "h", 3: "w"}], dims={"h": (4, 20), "w": (4, 20)})


@pytest.mark.parametrize("kind", [torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM])
def test_recurrent_layers(kind):
    layer = perturbed(kind(6, 6, num_layers=1 + (kind is torch.nn.RNN), bidirectional=True, batch_first=True))
    calls = [[randn(batch, 3, 6)] for batch in (3, 1, 7)]
    check(layer, *calls, dynamic=[{0: "n"}], dims={"n": (1, 8)})


def test_embedding_bags():
    def bags(table, ids, offsets):
        return [F.embedding_bag(ids, table, offsets, mode=mode) for mode in ("sum", "mean", "max")]

    calls = [
        [randn(9, 4), randint(0, 9, 6), torch.tensor([0, 2, 2])],
        [randn(9, 4), randint(0, 9, 1), torch.tensor([0, 1])],
    ]
    check(bags, *calls, dynamic=[{}, {0: "ids"}, {0: "bags"}], dims={"ids": (1, 50), "bags": (1, 9)})


def test_autocast_is_kept():
    def mixed(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, weight)

    check(mixed, [randn(4, 8), randn(3, 8)])


@torch.library.custom_op("buildtool_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


@torch.library.custom_op("buildtool_tests::explained", mutates_args=())
def explained(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy().cumsum(0) * scale)


opaque.register_fake(torch.empty_like)
explained.register_fake(lambda x, scale: torch.empty_like(x))
torch._decomp.register_decomposition(torch.ops.buildtool_tests.explained.default)(lambda x, scale: x.cumsum(0) * scale)


def test_an_operator_of_the_user_with_a_decomposition():
    check(lambda x: explained(x, 3.0) + 1, [randn(5)])


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda x: opaque(x), "buildtool_tests.opaque.default is not supported; give it a decomposition"),
        (lambda x: torch.special.airy_ai(x), "aten.special_airy_ai.default is not supported; give it a decomposition"),
        (lambda x: torch.binomial(x.abs(), x.sigmoid()), "aten.binomial.default is not supported with random results"),
        (lambda x: torch.fft.fft(x).acos().real, "aten.acos.default is not supported with complex numbers; work on"),
    ],
)
def test_a_refusal_names_the_operator_and_the_line(function, complaint):
    with pytest.raises(CompileError, match=rf"checking.py:\d+: the operator {complaint}.*\n +return self.function"):
        capture(Function(function), [randn(3, 3)])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_one_length_are_a_plain_reduction(mode):
    calls = [[randint(0, 10, batch, 6)] for batch in (3, 1, 17)]
    library = check(torch.nn.EmbeddingBag(10, 20, mode=mode), *calls, dynamic=[{0: "batch"}], dims={"batch": (1, 20)})
    assert len(library.kinds) <= 2  # with the check of the ids


@pytest.mark.parametrize(
    ("window", "stride", "padding", "extra"), [(3, 2, (1, 3), 1), ((3, 6), (3, 3), (0, 4), (1, 2))]
)
def test_a_transposed_convolution_multiplies_no_inserted_zeros(target, window, stride, padding, extra):
    layer = torch.nn.ConvTranspose2d(16, 5, window, stride, padding, extra)
    calls = [[randn(2, 16, height, 4)] for height in (5, 2, 9)]
    library = check(layer, *calls, target=target, dynamic=[{2: "height"}], dims={"height": (2, 9)})
    bodies = [each.kernel.body for each in library.program.entries[0].launches if hasattr(each.kernel.body, "tap")]
    taps = math.prod(math.ceil(size / step) * step for size, step in zip(layer.kernel_size, layer.stride, strict=True))
    assert sum((body.tap.extent * body.column.extent * body.depth.extent).constant for body in bodies) == 16 * 5 * taps


def test_a_transposed_convolution_that_crops_its_input():
    check(torch.nn.ConvTranspose2d(32, 32, 3, padding=(3, 1)), [randn(1, 32, 30, 27)])
