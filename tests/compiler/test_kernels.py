"""Matmuls, convolutions and attention, on every code path, at sizes that fill no tile."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

from buildtool import host
from buildtool.compiler import driver
from buildtool.compiler.backends import backend_for
from buildtool.compiler.backends.gpu.search.gemm_cost_model import GemmCostModel
from buildtool.compiler.ir.kernel import Gemm
from buildtool.compiler.ir.program import Choice, Tuning
from buildtool.compiler.options import LowerOptions, TuneOptions
from buildtool.compiler.precision import Precision
from buildtool.targets import TARGETS, GpuTarget
from compiler.harness import (
    assert_as_good_as_eager,
    build_env,
    capture,
    choose_with,
    compiled,
    eager,
    error,
    in_eight_bits,
    perturbed,
)


class Matmuls(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.deep, self.odd = nn.Linear(40, 576), nn.Linear(576, 40), nn.Linear(37, 5, bias=False)

    def forward(self, x):
        y = x + self.deep(functional.gelu(self.wide(x)))
        return y, self.odd(y[..., 3:]), (y @ x.transpose(1, 2)).tanh() @ y


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.patches = nn.Conv2d(3, 24, 5, 2, 2), nn.Conv2d(3, 20, 4, 4)
        self.padded = nn.Conv2d(24, 32, 3, padding=1)
        self.grouped = nn.Conv2d(32, 16, (3, 2), (2, 1), (2, 0), dilation=2, groups=2)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)

    def forward(self, x):
        y = self.padded(self.stem(x).relu())
        return self.grouped(y), functional.max_pool2d(self.depthwise(y), 3, 2, 1), self.patches(x)


class Attentions(nn.Module):
    def forward(self, x):
        query, key, value = x.unflatten(-1, (5, 8)).transpose(1, 2).split((2, 1, 2), 1)
        allowed = (x[:, None, None, :, 0] > -0.5) & (x[:, None, :, None, 1] > -1)  # hides some rows whole
        attend = functional.scaled_dot_product_attention
        return attend(query, key, value, is_causal=True, enable_gqa=True), attend(value, query, value[..., :5], allowed)


def sequences(batch, length):
    return torch.randn(batch, length, 40, generator=torch.Generator().manual_seed(length))


def images(batch, length):
    return torch.randn(batch, 3, 13, 18, generator=torch.Generator().manual_seed(length))


CASES = {Matmuls: sequences, Convolutions: images, Attentions: sequences}


@functools.cache
def captured(kind):
    torch.manual_seed(0)
    model, dims = perturbed(kind()), {"batch": (1, 4), "seq": (1, 600)}
    dynamic = {0: "batch", 1: "seq"} if CASES[kind] is sequences else {0: "batch"}
    return model, capture(model, [CASES[kind](2, 7)], [dynamic], {name: dims[name] for name in dynamic.values()})


def runnable(target):
    if not isinstance(TARGETS[target], GpuTarget) and (reason := host.why_not_runnable(TARGETS[target])):
        pytest.skip(reason)
    return target


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("x86-64-v2", "fp32"),
        ("x86-64-v2", "fp16"),
        ("x86-64-v3", "fp32"),
        ("x86-64-v3", "bf16"),
        ("x86-64-v4", "fp16"),
        ("x86-64-v4-bf16", "fp32"),
        ("x86-64-v4-bf16", "bf16"),
        ("x86-64-v4-bf16", "amp"),
        ("x86-64-v4-amx", "bf16"),
        ("sm_90", "fp32"),
        ("sm_90", "bf16"),
    ],
)
def test_one_library_matches_eager_at_every_size(kind, target, precision):
    model, graph = captured(kind)
    longest = 70 if target == "sm_90" and not torch.cuda.is_available() else 531
    with compiled(graph, runnable(target), precision, points=[{"batch": 2, "seq": 64}]) as library:
        for batch, length in ((1, 1), (3, 19), (1, longest)):
            x = CASES[kind](batch, length)
            assert_as_good_as_eager(library(x), model, [x], precision)


@pytest.mark.parametrize("kind", CASES)
def test_every_cpu_candidate_is_right_far_from_its_size_with_any_threads(kind, monkeypatch):
    """Each tuning point gets another candidate, so one library holds them all."""
    model, graph = captured(kind)
    lengths = [3, 9, 20, 41, 83, 167, 301, 600]

    def one_candidate_each(main, options, tools):
        backend, choices = backend_for(TARGETS[main.target], tools), []
        for kernel in main.kernel_names:
            offered = backend.candidates(kernel, {"batch": 4, "seq": 600}, 8)
            choices.append(Choice(kernel.digest, tuple(offered[at % len(offered)] for at in range(len(lengths)))))
        return Tuning(options.points, tuple(choices), False)

    monkeypatch.setattr(driver, "autotune", one_candidate_each)
    points = [{"batch": 1 + at % 4, "seq": length} for at, length in enumerate(lengths)]
    with compiled(graph, points=points, threads=1) as alone, compiled(graph, points=points, threads=5) as shared:
        for point in points:
            x = CASES[kind](point["batch"], point["seq"])
            assert_as_good_as_eager(alone(x), model, [x], "fp32")
            assert all(map(torch.equal, alone(x), shared(x)))


@pytest.mark.parametrize(
    ("kind", "precision", "sizes", "features"),
    [
        (Matmuls, "bf16", {"batch": 4000, "seq": 600}, ("persistent", "epilogue_subtile", "tma")),
        (Matmuls, "fp16", {"batch": 4000, "seq": 600}, ("uneven", "epilogue_subtile")),
        (Matmuls, "int8", {"batch": 4000, "seq": 600}, ("tma",)),
        (Matmuls, "bf16", {"batch": 1, "seq": 20}, ("split_k",)),
        (Convolutions, "bf16", {"batch": 4000}, ("tma",)),
        (Convolutions, "fp32", {"batch": 1}, ("split_k",)),
    ],
)
def test_every_kind_of_gpu_gemm_is_right_far_from_its_size(kind, precision, sizes, features, monkeypatch):
    model, graph = captured(kind)

    def feature(settings, name):
        return settings.get("block_columns") == 192 if name == "uneven" else settings.get(name, 0)

    def pick(kernel):
        if not isinstance(kernel.body, Gemm):
            return backend_for(TARGETS["sm_90"], build_env()).candidates(kernel, sizes, 1)[0]
        costs = GemmCostModel(kernel, kernel.body, sizes, TARGETS["sm_90"])
        space = sorted(costs.space(), key=costs.cost)
        return max(space, key=lambda each: [feature(each, name) for name in features]) | {"group_rows": 3}

    chosen = choose_with(monkeypatch, pick, sizes)
    with compiled(graph, "sm_90", precision) as library:
        for batch, length in ((1, 9), (3, 50)) if not torch.cuda.is_available() else ((1, 9), (4, 600), (3, 50)):
            x = CASES[kind](batch, length)
            assert_as_good_as_eager(library(x), model, [x], precision)
    for name in features:
        assert max(feature(settings, name) for settings in chosen) > (name == "split_k")


@pytest.mark.parametrize(("causal", "length"), [(False, None), (True, None), (True, 384)])
def test_gpu_attention_over_many_blocks_of_keys(causal, length):
    """Whole blocks come through TMA, and only the last ones are masked."""

    class Long(nn.Module):
        def forward(self, x):
            return functional.scaled_dot_product_attention(*x.permute(2, 0, 3, 1, 4), is_causal=causal)

    dims = {"batch": (1, 64)} if length else {"batch": (1, 64), "seq": (1, 4096)}
    x = torch.randn(2, length or 203, 3, 2, 32)
    graph = capture(Long(), [x], [dict(enumerate(dims))], dims)
    with compiled(graph, "sm_90", "bf16") as library:
        assert dict(library.tuning.choices[-1].configurations[0])["tma"]
        assert_as_good_as_eager(library(x), Long(), [x], "bf16")


@pytest.mark.parametrize("target", [*(name for name in TARGETS if name.startswith("x86")), "sm_90"])
def test_int8_is_exactly_the_quantised_matmul_even_at_the_extremes(target):
    layer = perturbed(nn.Linear(1203, 70))
    layer.weight.data[:2] = torch.tensor([[1.0], [-1.0]])  # these would saturate a 16-bit sum of pairs
    x = torch.randint(-127, 128, (37, 1203)).float()
    x[:, 0], x[1], x[2], x[3] = 127, 127, -127, 0
    with compiled(capture(layer, [x]), runnable(target), "int8") as library:
        expected = functional.linear(x.double(), in_eight_bits(layer.weight.data).double(), layer.bias.data.double())
        assert error(library(x)[0][:, 2:], expected[:, 2:]) < 1e-4
        assert error(library(x)[0][:, :2], expected[:, :2]) < 1e-6
        assert "int8" in {buffer.dtype for buffer in library.program.stored}


@pytest.mark.parametrize(
    ("side", "target", "precision"),
    [
        ((27, 30), "x86-64-v4", "fp32"),
        ((13, 14), "x86-64-v4", "fp32"),
        ((27, 30), "x86-64-v3", "fp32"),
        ((13, 14), "x86-64-v3", "fp32"),
        ((27, 30), "x86-64-v3", "bf16"),
        ((13, 14), "x86-64-v3", "amp"),
        ((27, 30), "x86-64-v3", "fp16"),
    ],
)
def test_winograd_matches_eager_where_squares_overhang(side, target, precision):
    model = perturbed(nn.Sequential(nn.Conv2d(40, 36, 3, padding=1), nn.ReLU(), nn.Conv2d(36, 32, 3, padding=(2, 0))))
    graph = capture(model, [torch.randn(2, 40, *side)], [{0: "batch"}], {"batch": (1, 4)})
    with compiled(graph, runnable(target), precision) as library:
        assert sum("winograd_input" in library.program.kernel_names[k] for k in library.program.kernel_names) == 2
        for batch in (1, 3):
            x = torch.randn(batch, 40, *side)
            assert_as_good_as_eager(library(x), model, [x], precision)


@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if isinstance(target, GpuTarget)])
def test_every_gpu_target_links_without_a_gpu(target, tmp_path):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(64, 64)

        def forward(self, x):
            return functional.scaled_dot_product_attention(self.project(x), x, x)

    graph, _ = capture(Block(), [torch.randn(8, 2, 1024, 64, dtype=torch.float32)])
    main = driver.lower(graph, LowerOptions(TARGETS[target], Precision("bf16"))).main
    tuning = driver.autotune(main, TuneOptions((), False), build_env())
    identity = {"name": "block", "version": "1.0.0", "threads": None, "destination": tmp_path / "block.so"}
    driver.link(main, tuning, driver.archive_layout(main, 4096), **identity, build_env=build_env())
    assert (tmp_path / "block.so").read_bytes().count(b"\x7fELF") == 2 + len(main.kernel_names)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gemms_and_sums_of_one_vectors_width(precision):
    """An odd depth leaves a step without a partner, which must not turn an infinity into a NaN."""

    class Narrow(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.convolution = nn.Linear(1401, 13), nn.Conv2d(17, 16, 3, padding=1)

        def forward(self, x, images, long):
            return self.linear(x), self.convolution(images), long[:6] @ long[6:].T.contiguous()

    torch.manual_seed(0)
    model, inputs = perturbed(Narrow()), [torch.randn(21, 1401), torch.randn(1, 17, 5, 7), torch.randn(13, 20_000)]
    with compiled(capture(model, inputs), precision=precision) as library:
        assert_as_good_as_eager(library(*inputs), model, inputs, precision)
        inputs[0][3, -1] = torch.inf
        assert torch.as_tensor(library(*inputs)[0])[3].isinf().all()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_weights_that_are_widened_once_give_a_row_the_same_bits(precision):
    """A few rows are multiplied without that. The depth outgrows the room for it, and the last tiles are not full."""
    torch.manual_seed(0)
    model, x = perturbed(nn.Linear(2100, 90)), torch.randn(83, 2100)
    with compiled(capture(model, [x], [{0: "n"}], {"n": (1, 99)}), runnable("x86-64-v4"), precision) as library:
        assert_as_good_as_eager(found := library(x), model, [x], precision)
        assert torch.equal(found[0], torch.cat([library(rows)[0] for rows in x.split(10)]))


@pytest.mark.parametrize("taps", [3 << 16, 300_000])
def test_a_window_with_as_many_taps_as_a_thread_can_point_at_or_more(taps):
    torch.manual_seed(0)
    model, x = perturbed(nn.Conv1d(3, 6, taps, dilation=2)), torch.randn(1, 3, 2 * taps + 2)
    with compiled(capture(model, [x])) as library:
        assert ("Gemm" in library.kinds) == (taps < 300_000)
        assert error(library(x)[0], *eager(model.double(), x.double())) < 1e-4
