"""Each pass does its work, leaves look-alikes alone, and can be switched off."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

from buildtool import Error, host
from buildtool.compiler import driver
from buildtool.compiler.backends.host import arena_bytes
from buildtool.compiler.ir.kernel import Attention
from buildtool.compiler.options import OPTIONAL_PASSES, LowerOptions
from buildtool.compiler.precision import Precision
from compiler.harness import assert_as_good_as_eager, assert_matches, capture, compiled, eager, perturbed


class Layer(nn.Module):
    """A transformer's layer, with its attention written out."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32, bias=n != 1) for n in range(4))
        self.up, self.down, self.norm = nn.Linear(32, 64), nn.Linear(64, 32), nn.LayerNorm(32)

    def forward(self, x, bias):
        q, k, v = (part(x).unflatten(-1, (2, 16)).transpose(1, 2) for part in (self.query, self.key, self.value))
        shares = (q @ k.transpose(-1, -2) / 4 + bias).softmax(-1)
        x = self.norm(x + self.out((shares @ v).transpose(1, 2).flatten(2)))
        return x + self.down(functional.gelu(self.up(x)))


class Network(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.words = nn.Embedding(50, 32)
        self.local = nn.Sequential(nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32), nn.ReLU())
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, ids, mask):
        x = self.local(self.words(ids).transpose(1, 2)).transpose(1, 2)
        bias = (1 - mask[:, None, None, :].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in self.layers:
            x = layer(x, bias)
        return x


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length // 2 :] = 0
    mask[1:2] = 0  # a row that is all padding attends to everything evenly
    return torch.randint(0, 50, (batch, length)), mask


@functools.cache
def captured(layers=2):
    torch.manual_seed(0)
    model = perturbed(Network(layers))
    return model, capture(model, tokens(3, 7), [{0: "batch", 1: "seq"}] * 2, {"batch": (1, 8), "seq": (1, 64)})


def lowered(graph, precision="fp32"):
    return driver.lower(graph[0], LowerOptions(host.resolve_target("cpu"), Precision(precision))).main


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_a_layer_is_six_kernels(target):
    model, graph = captured()
    with compiled(graph, target, points=[{"batch": 1, "seq": 16}]) as library:
        assert library.kinds[-6:] == ["Gemm", "Attention", "Gemm", "Loop", "Gemm", "Gemm"]
        assert library.kinds[:-12].count("Gemm") == 1
        inputs = tokens(3, 21)
        assert_matches(library(*inputs), eager(model, *inputs))


def test_batch_norm_leaves_no_trace_and_weights_are_stored_once():
    program = lowered(captured()[1])
    convolution = next(launch for launch in program.entries[0].launches if launch.origins[0].operator == "conv1d")
    assert sum(parameter.constant for parameter in convolution.kernel.parameters) == 2  # the weight and the bias
    parameters = sum(parameter.numel() for parameter in captured()[0].parameters())
    assert sum(buffer.elements.constant for buffer in program.stored) <= parameters + 2 * 32  # the keys' zero biases


def test_more_layers_need_no_more_kernels_or_arena():
    few, many = lowered(captured(3)[1]), lowered(captured(5)[1])
    assert few.kernel_names.keys() == many.kernel_names.keys()
    sizes = {"batch": 8, "seq": 64}
    assert arena_bytes(few.entries[0], sizes) == arena_bytes(many.entries[0], sizes)
    assert arena_bytes(few.entries[0], {"batch": 1, "seq": 8}) < arena_bytes(few.entries[0], sizes) / 16


@pytest.mark.parametrize("disabled", [*((name,) for name in OPTIONAL_PASSES), OPTIONAL_PASSES], ids="+".join)
def test_any_pass_can_be_switched_off(disabled):
    model, graph = captured()
    with compiled(graph, disabled=disabled) as library:
        inputs = tokens(3, 21)
        assert_matches(library(*inputs), eager(model, *inputs))


@pytest.mark.parametrize("disabled", [(), OPTIONAL_PASSES], ids=["fused", "unfused"])
def test_a_mask_at_the_float32_limit_survives_sixteen_bits(disabled):
    model, graph = captured()
    with compiled(graph, precision="bf16", disabled=disabled) as library:
        inputs = tokens(3, 21)
        assert_as_good_as_eager(library(*inputs), model, inputs, "bf16")
        assert {buffer.dtype for buffer in library.program.stored if len(buffer.shape) > 1} == {"bfloat16"}


def test_what_only_resembles_attention_is_left_alone():
    class LookAlikes(nn.Module):
        def forward(self, q, k, v):
            shares = (q @ k.mT * 0.5).softmax(-1)
            return (q @ k.mT).softmax(-2) @ v, (k @ q.mT).softmax(-1).mT @ v, shares @ v, shares

    inputs = list(torch.randn(3, 2, 9, 9))
    with compiled(capture(LookAlikes(), inputs)) as library:
        assert "Attention" not in library.kinds
        assert_matches(library(*inputs), eager(LookAlikes(), *inputs))


def test_a_causal_mask_built_from_positions_skips_keys():
    class Causal(nn.Module):
        def forward(self, x, padding):
            positions = torch.arange(x.shape[2])
            allowed = (positions[None, :] <= positions[:, None]) & padding[:, None, None, :]
            return functional.scaled_dot_product_attention(x, x, x, allowed)

    inputs = torch.randn(2, 2, 300, 16), torch.rand(2, 300) > 0.3
    with compiled(capture(Causal(), inputs)) as library:
        (body,) = (kernel.body for kernel in library.program.kernel_names if isinstance(kernel.body, Attention))
        assert body.row in body.keys_end.free_axes
        assert_matches(library(*inputs), eager(Causal(), *inputs))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("bad", [50, -1, 2**40])
def test_a_bad_index_names_its_input_and_the_next_call_works(target, bad):
    model, graph = captured()
    with compiled(graph, target, points=[{"batch": 1, "seq": 16}]) as library:
        ids, mask = tokens(2, 5)
        with pytest.raises(Error, match=r"input 'x0'.*out of range.*50.*words"):
            library(ids.index_put((torch.tensor(1), torch.tensor(4)), torch.tensor(bad)), mask)
        assert_matches(library(ids, mask), eager(model, ids, mask))


@pytest.mark.parametrize(("target", "folding"), [("cpu", "build"), ("cpu", "load"), ("sm_90", "build")])
def test_learned_queries_may_attend_to_each_other(target, folding):
    class Latents(nn.Module):
        def __init__(self):
            super().__init__()
            self.latents, self.layer = nn.Parameter(torch.randn(1, 5, 32)), Layer()

        def forward(self, x):
            return x + self.layer(self.latents, 0)

    model, x = perturbed(Latents()), torch.randn(2, 5, 32)
    with compiled(capture(model, [x]), target, folding=folding) as library:
        assert_matches(library(x), eager(model, x))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_an_epilogue_takes_its_gemms_result_at_sizes_that_simplify_in_steps(target):
    class Outer(nn.Module):
        def forward(self, x):
            rows = functional.pad(torch.cat([x, -x]), (1, 1))
            products = rows.mT @ rows.tanh()
            return products + 1, products.flip(0).sum(0)

    with compiled(
        capture(Outer(), [torch.randn(3, 2, 5)], [{0: "b", 2: "a"}], {"a": (1, 40), "b": (1, 70)}), target
    ) as library:
        x = torch.randn(4, 2, 9)
        assert_matches(library(x), eager(Outer(), x))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_attention_takes_over_the_scales_of_its_queries_and_keys(target):
    class Scaled(nn.Module):
        def forward(self, query, key, value):
            return ((query * 0.3) @ (key / 1.7).mT).softmax(-1) @ value

    inputs = [torch.randn(2, 3, 21, 16) for _ in range(3)]
    with compiled(capture(Scaled(), inputs), target) as library:
        assert library.kinds == ["Attention"]
        assert_matches(library(*inputs), eager(Scaled(), *inputs))


def test_an_output_is_filled_before_the_work_that_it_does_not_need():
    class Early(nn.Module):
        def forward(self, x):
            return (x @ x).T.sum(1), (x.sin() @ x).cos() @ x

    def place(disabled):
        with compiled(graph, disabled=disabled) as library:
            assert_matches(library(x), eager(Early(), x))
            return library.kinds[-1]

    x = torch.randn(300, 300) / 17
    graph = capture(Early(), [x])
    assert (place([]), place(["hoist_outputs"])) == ("Gemm", "Loop")
