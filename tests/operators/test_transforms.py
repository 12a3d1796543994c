"""Autograd, vmap and flex_attention inside forward()."""

import pytest
import torch
from support.modules import compile_module
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from buildtool.compiler.ir.kernel import Attention
from operators.checking import check, randn


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.layer = function, nn.Linear(16, 16)

    def forward(self, x):
        return self.function(self.layer, x)


def forces(layer, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        energy = functional.layer_norm(layer(x), [16]).sin().sum()
        return energy.detach(), -torch.autograd.grad(energy, x)[0]


def jacobians(layer, x):
    return torch.vmap(torch.func.grad(lambda row: layer(row).tanh().square().sum()))(x)


@pytest.mark.parametrize("function", [forces, jacobians, lambda layer, x: torch.vmap(torch.outer)(layer(x), x)])
def test_a_transform(tmp_path, function):
    compile_module(Model(function), tmp_path, {"x": ("float32", ["n", 16])}, {"n": 9}).assert_matches_eager()


def test_flex_attention_is_one_kernel(tmp_path):
    def attend(layer, x):
        def biased(score, _, head, query, key):
            return score + layer.weight[head][key % 4] * (query - key)

        earlier = create_block_mask(lambda b, h, query, key: query > key, None, None, *[x.shape[2]] * 2, "cpu")
        return flex_attention(x, x[:, :1], x[:, 1:], biased, earlier, enable_gqa=True)

    built = compile_module(Model(attend), tmp_path, {"x": ("float32", [2, 2, "n", 16])}, {"n": (2, 150)})
    built.assert_matches_eager()
    assert any(isinstance(kernel.body, Attention) for kernel in built.program.kernel_names)


def test_heads_too_wide_for_shared_memory():
    def attend(x):
        return functional.scaled_dot_product_attention(x, x * 0.5, x + 1, torch.ones(5, 5).tril(-1).bool())

    assert "Attention" not in check(attend, [randn(1, 2, 5, 768)], target="sm_90").kinds


def test_long_chains_of_views_and_of_writes():
    def chained(x):
        for number in range(30):
            x = x.reshape(-1, 2 + number % 2, 60 // (2 + number % 2)).transpose(1, 2).reshape(-1, 60) + 1
        y, h = torch.zeros_like(x), x[:, 0]
        for column in range(60):
            y[:, column] = h = 0.9 * h + x[:, column]
        return y

    assert len(check(chained, [randn(3, 60)]).kinds) < 40, "without fusion, each column takes two"


def test_a_size_that_is_halved_and_squared(tmp_path):
    def attend(layer, x):
        tokens = layer(x[::2, ::2].flatten(0, 1))[None, None]
        return functional.scaled_dot_product_attention(tokens, tokens, tokens)

    inputs, dims = {"x": ("float32", ["h", "w", 16])}, {"h": (4, 12, 2), "w": (4, 12, 2)}
    compile_module(Model(attend), tmp_path, inputs, dims).assert_matches_eager()
