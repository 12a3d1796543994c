"""Concatenations that start alike share one buffer, unless a reader could tell."""

import pytest
import torch
from torch import nn

from buildtool.compiler.backends.host import arena_bytes
from compiler.harness import assert_matches, capture, compiled, eager, perturbed


class DenseBlock(nn.Module):
    def __init__(self, normed):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(*[nn.BatchNorm2d(width), nn.ReLU()] * normed, nn.Conv2d(width, 16, 3, padding=1))
            for width in range(16, 128, 16)
        )
        self.first = nn.Conv2d(3, 16, 1)

    def forward(self, x):
        features = [self.first(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1).mean((2, 3))


@pytest.mark.parametrize(("target", "normed"), [("cpu", True), ("cpu", False), ("sm_90", False)])
def test_a_dense_block_stores_each_feature_once(target, normed):
    torch.manual_seed(0)
    model, x = perturbed(DenseBlock(normed)), torch.randn(2, 3, 5, 4)
    graph = capture(model, [x], [{0: "batch"}], {"batch": (1, 64)})
    with compiled(graph, target, disabled=["winograd"]) as library:
        assert_matches(library(x), eager(model, x))
        (entry,) = library.program.entries
        arena = arena_bytes(entry, {"batch": 64})
    features = 64 * 128 * 5 * 4 * 4
    assert features <= arena <= 2.5 * features


class Joined(nn.Module):
    def __init__(self, use, dimension):
        super().__init__()
        self.use, self.dimension, self.linear = use, dimension, nn.Linear(3 * 4 * 4, 5)

    def forward(self, x):
        return self.use(self, lambda *pieces: torch.cat(pieces, self.dimension), x.sin(), x.cos(), x.tanh(), x * 2)


def overwritten(model, cat, a, b, c, d):
    short, long = cat(a, b, c), cat(a, b, c, d)
    long[:, :2] = 7
    return long.sum(0), short.sum(0)


USES = {
    "read late": lambda _, cat, a, b, c, d: (short := cat(a, b, c), cat(a, b, c, d).exp().sum(0), short.sum(0))[1:],
    "returned": lambda _, cat, a, b, c, d: (cat(a, b, c), cat(a, b, c, d)),
    "longer first": lambda _, cat, a, b, c, d: (cat(a, b, c, d).sum(0), cat(a, b, c).sum(0)),
    "other pieces": lambda _, cat, a, b, c, d: (cat(a, b, c).sum(0), cat(a, b, d, c).sum(0)),
    "other dimension": lambda _, cat, a, b, c, d: (cat(a, b, c).sum(0), torch.cat((a, b, c, d)).sum(0)),
    "other dtype": lambda _, cat, a, b, c, d: (cat(a, b, c).sum(0), cat(a, b, c, d.double()).sum(0)),
    "flattened": lambda m, cat, a, b, c, d: (m.linear(cat(a, b, c).flatten(1)), cat(a, b, c, d).sum(0)),
    "strided": lambda _, cat, a, b, c, d: (cat(a, b, c).as_strided((9, 8), (11, 3)).sum(0), cat(a, b, c, d).sum(0)),
    "holds itself": lambda _, cat, a, b, c, d: cat(a, b, c, cat(a, b, c).flip(1, 2).exp()).sum(0),
    "overwritten": overwritten,
}


@pytest.mark.parametrize("dimension", [1, 2])
def test_every_use_sees_its_own_pieces(dimension):
    class All(nn.ModuleList):
        def forward(self, x):
            return [each(x + number) for number, each in enumerate(self)]

    torch.manual_seed(0)
    model, x = All(Joined(use, dimension) for use in USES.values()), torch.randn(3, 4, 4)
    with compiled(capture(model, [x])) as library:
        assert_matches(library(x), eager(model, x))
