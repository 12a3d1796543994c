"""Where kernels are short, a GPU launches fewer of them, and starts each before the last has ended."""

import copy
import functools
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from buildtool.compiler import driver
from buildtool.compiler.backends.gpu.kernels import kernel_source
from buildtool.compiler.backends.gpu.kinds import candidates
from buildtool.compiler.backends.gpu.search import gemm_cost_model
from buildtool.compiler.backends.interface import Variant
from buildtool.compiler.ir.kernel import Attention
from buildtool.compiler.options import LowerOptions
from buildtool.compiler.precision import Precision
from buildtool.compiler.tuning.reference import Reference, make_arrays
from buildtool.errors import Error
from buildtool.targets import TARGETS
from compiler.harness import (
    assert_as_good_as_eager,
    assert_matches,
    capture,
    choose_with,
    compiled,
    eager,
    perturbed,
)


class DecodingLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(48), nn.LayerNorm(48)
        self.query, self.key, self.value, self.out, self.gate, self.up = (
            nn.Linear(48, outputs) for outputs in (48, 16, 16, 48, 70, 70)
        )
        self.down = nn.Linear(70, 48, bias=False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(1, 1, 20, 16))

    def forward(self, x, position):
        normed = self.first_norm(x)
        query, key, value = (part(normed).view(1, -1, 1, 16) for part in (self.query, self.key, self.value))
        self.keys.index_copy_(2, position, key + key.flip(-1))
        self.values.index_copy_(2, position, value)
        query = query + query.flip(-1)
        attended = functional.scaled_dot_product_attention(query, self.keys, self.values, enable_gqa=True)
        x = x + self.out(attended.reshape(1, 48))
        normed = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


@functools.cache
def decoding():
    torch.manual_seed(0)
    model = perturbed(DecodingLayer())
    return model, capture(copy.deepcopy(model), [torch.randn(1, 48), torch.tensor([3])])


def lowered(graph, precision):
    return driver.lower(graph[0], LowerOptions(TARGETS["sm_90"], Precision(precision))).main


def test_decoding_a_layer_is_six_kernels():
    model, graph = copy.deepcopy(decoding()[0]), decoding()[1]
    with compiled(graph, "sm_90") as library:
        assert library.kinds == ["Loop", "Loop", "Attention", "Loop", "Loop", "Loop"]
        for position in (0, 19, 7):
            inputs = torch.randn(1, 48), torch.tensor([position])
            assert_matches(library(*inputs), eager(model, *inputs))


@pytest.mark.parametrize(("precision", "depth"), [("bf16", 100), ("amp", 3), ("fp32", 9000)])
def test_one_row_reads_weights_of_the_chosen_precision(precision, depth):
    model, x = perturbed(nn.Sequential(nn.LayerNorm(depth), nn.Linear(depth, 140), nn.GELU())), torch.randn(1, 1, depth)
    with compiled(capture(model, [x]), "sm_90", precision) as library:
        assert "Gemm" not in library.kinds
        matrices = {buffer.dtype for buffer in library.program.stored if len(buffer.shape) > 1}
        assert matrices == {"float32" if precision == "fp32" else "bfloat16"}
        assert_as_good_as_eager(library(x), model, [x], precision)


def test_the_tuners_weights_keep_a_long_sum_in_range():
    class Gated(nn.Linear):
        def forward(self, x):
            return super().forward(x).exp()

    (kernel,) = lowered(capture(Gated(8192, 64).half(), [torch.randn(1, 8192).half()]), "fp16").kernel_names
    arrays = make_arrays(kernel, {})
    x, weight, bias, _ = (np.asarray(arrays[each.name]).astype(np.float32) for each in kernel.parameters)
    written = np.exp(weight.reshape(64, -1) @ x + bias).astype(np.float16)
    assert Reference(kernel, {}, arrays).disagreement({"out0": written}) is None


def test_quantisation_joins_the_norm_before_it():
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = nn.LayerNorm(48), nn.Linear(48, 48)

        def forward(self, x):
            return (normed := self.norm(x)) + self.linear(normed)

    model, x = perturbed(Normed()), torch.randn(3, 7, 48)
    with compiled(capture(model, [x], [{1: "seq"}], {"seq": (1, 64)}), "sm_90", "int8") as library:
        assert library.kinds == ["Loop", "Gemm"]
        assert_as_good_as_eager(library(x), model, [x], "int8")


@pytest.mark.parametrize(("view", "kernels"), [(torch.relu, 1), (torch.t, 2), (torch.flipud, 2), (torch.fliplr, 2)])
def test_row_kernels_join_only_where_they_read_the_same_elements(view, kernels):
    class Twice(nn.Module):
        def forward(self, x):
            return functional.layer_norm(view(x.softmax(-1)), (24,))

    x = torch.randn(24, 24)
    with compiled(capture(Twice(), [x]), "sm_90") as library:
        assert len(library.kinds) == kernels
        assert_matches(library(x), eager(Twice(), x))


@pytest.mark.parametrize(("precision", "rows"), [("bf16", 1), ("bf16", 128), ("int8", 128), ("bf16", 8192)])
def test_only_weights_are_touched_before_the_previous_kernel_ends(precision, rows):
    """No run could be relied on to show such a race."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.norm, self.linear = nn.Embedding(50, 256), nn.LayerNorm(256), nn.Linear(256, 256)

        def forward(self, ids):
            x = self.norm(self.words(ids))
            return x + self.linear(x) + self.words(ids.flip(0))

    for kernel in lowered(capture(Block(), [torch.randint(0, 50, (rows,))]), precision).kernel_names:
        weights = {parameter.name for parameter in kernel.parameters if parameter.constant}
        for configuration in candidates(kernel, {}, TARGETS["sm_90"], 30, False):
            source = kernel_source(Variant(kernel, "subject", configuration), TARGETS["sm_90"])
            early, _ = source.text.partition(f"def {source.name}")[2].split("bt.pdl_wait()")
            accesses = [line for line in early.splitlines() if re.search("load|store|atomic|fill|prefetch", line)]
            touched = set(re.findall(r"\b(?:in\d+|out\d+|scratch)", " ".join(accesses)))
            assert touched <= weights
            assert touched or not weights or rows > 128


def test_a_gemv_applies_its_norms_scale_after_the_sum():
    model = nn.Sequential(nn.RMSNorm(200), nn.Linear(200, 70))
    model[0].weight.data.normal_()
    with compiled(capture(model, [torch.randn(1, 200)]), "sm_90") as library:
        assert library.kinds == ["Loop"]
        for x in (torch.randn(1, 200), 1e15 * torch.randn(1, 200), torch.zeros(1, 200)):
            assert_matches(library(x), eager(model, x))


def test_weights_too_large_to_prefetch_whole_have_their_start_prefetched(monkeypatch):
    monkeypatch.setattr(gemm_cost_model, "MOST_CACHED_BYTES", 1024)
    model, x = nn.Linear(264, 72), torch.randn(5, 264)
    with compiled(capture(model, [x]), "sm_90", "bf16") as library:
        assert_as_good_as_eager(library(x), model, [x], "bf16")
        assert any(("prefetch", 2) in each for choice in library.tuning.choices for each in choice.in_use)


def test_checks_of_stored_indices_share_one_launch_and_still_fail():
    class Biased(nn.Linear):
        def __init__(self):
            super().__init__(16, 16)
            self.table = nn.Parameter(torch.randn(5))
            self.register_buffer("places", torch.randint(0, 5, (16,)))

        def forward(self, x):
            for _ in range(9):
                x = super().forward(x)
            return x + self.table[self.places]

    model, x = perturbed(nn.Sequential(Biased(), Biased())), torch.randn(3, 16)
    with compiled(capture(model, [x]), "sm_90") as library:
        assert library.kinds.count("Loop") == 1
        assert_matches(library(x), eager(model, x))
    model[1].places[3] = 5
    with compiled(capture(model, [x]), "sm_90") as library, pytest.raises(Error, match="out of"):
        library(x)


class Attend(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.mask = mask

    def forward(self, query, key, value, hidden):
        masks = {"hidden": ~hidden, "lowest": hidden * torch.finfo(torch.float32).min}
        attend = functional.scaled_dot_product_attention
        return attend(query, key, value, masks.get(self.mask), is_causal=self.mask == "causal")


def operands(rows, keys):
    hidden = torch.rand(rows, keys) < 0.5
    hidden[0], hidden[1, 20:] = True, True  # so that some blocks, or all, see no key
    return *(torch.randn(1, 2, count, 24) for count in (rows, keys, keys)), hidden


@pytest.mark.parametrize(("mask", "two_loops"), [("causal", 1), ("hidden", 0), ("lowest", 1)])
def test_blocks_that_share_the_keys_join_their_softmax(mask, two_loops, monkeypatch):
    def pick(kernel):
        settings = dict(candidates(kernel, {"keys": 4096}, TARGETS["sm_90"], 1, False)[0])
        if isinstance(kernel.body, Attention):
            assert settings["split_kv"] > 1
            settings |= {"block_keys": 16, "split_kv": 3, "two_loops": two_loops}
        return settings

    choose_with(monkeypatch, pick, {"keys": 4096})
    graph = capture(Attend(mask), operands(37, 9), [{}, {2: "keys"}, {2: "keys"}, {1: "keys"}], {"keys": (1, 4096)})
    with compiled(graph, "sm_90") as library:
        for keys in (5, 150):
            inputs = operands(37, keys)
            assert_matches(library(*inputs), eager(Attend(mask), *inputs))
