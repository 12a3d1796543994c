"""Random numbers must follow their distributions, and pass the gate."""

import pytest
import torch
from support.modules import compile_module
from torch import distributions, nn

from buildtool.errors import Error

COUNT = 20_000


def chosen(one):
    return [
        distributions.Normal(one, 2 * one),
        distributions.Uniform(one, 3 * one),
        distributions.Exponential(2 * one),
        distributions.Laplace(one, one),
        distributions.Gamma(0.3 * one, one),
        distributions.Gamma(7 * one, 2 * one),
        distributions.Beta(2 * one, 5 * one),
        distributions.Poisson(3 * one),
        distributions.Poisson(40 * one),
    ]


class Draws(nn.Module):
    def forward(self, one, chances):
        rows = chances.expand(COUNT, -1)
        picks = distributions.Categorical(rows).sample(), chances.multinomial(COUNT, True), rows.multinomial(2)
        return *picks, torch.randint(3, 9, [COUNT]), *(each.sample([COUNT]) for each in chosen(one))


def test_draws_follow_their_distributions(tmp_path):
    inputs = {"one": ("float32", [], (0.9, 1.1)), "chances": ("float32", [4], (0.1, 1))}
    built = compile_module(Draws(), tmp_path, inputs)
    built.assert_matches_eager()
    one, chances = torch.tensor(1.0), torch.tensor([5.0, 0, 2, 3])
    single, several, pairs, whole, *others = built.model(one=one, chances=chances).values()
    for picks in (single, several, pairs[:, 0]):
        torch.testing.assert_close(picks.bincount() / COUNT, chances / 10, atol=0.015, rtol=0)
    assert (pairs[:, 0] != pairs[:, 1]).all() and not (torch.cat([single, several, pairs.flatten()]) == 1).any()
    torch.testing.assert_close(whole.bincount()[3:] / COUNT, torch.full([6], 1 / 6), atol=0.015, rtol=0)
    torch.manual_seed(0)
    for found, distribution in zip(others, chosen(one), strict=True):
        theirs = distribution.sample([10 * COUNT]).sort().values
        below = torch.searchsorted(found.sort().values, theirs, right=True) / COUNT
        distance = (below - torch.searchsorted(theirs, theirs, right=True) / len(theirs)).abs().max()
        assert distance < 0.015, f"the Kolmogorov-Smirnov test fails for {distribution}"
    with pytest.raises(Error, match="probabilities must be"):
        built.model(one=one, chances=torch.tensor([1.0, -1, 1, 1]))
