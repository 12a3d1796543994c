"""Sorts, selections and scans of rows that are long enough for their routines."""

import math

import pytest
import torch
from compiler.harness import assert_matches
from support.modules import compile_module
from torch import nn

from operators.checking import built, check, randint, randn

LENGTH = {"dynamic": [{1: "n"}], "dims": {"n": (120, 9000)}}


def hard_rows(length):
    """Plain, tied, rising, falling and constant rows, and one with every special number."""
    x = randn(6, length)
    x[1], x[2], x[3], x[4] = (x[1] * 2).round(), x[2].sort()[0], x[3].sort(descending=True)[0], -math.inf
    x[5, randint(0, length, 60)] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]).repeat(10)
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sorts_and_selections_rank_as_a_stable_sort_does(target, dtype):
    def ranked(x):
        return x.argsort(stable=True), x.topk(70)[1], x.topk(3, largest=False)[1], x.kthvalue(99)[1], x.median(1)[0]

    with built(ranked, [hard_rows(200).to(dtype)], target, **LENGTH) as library:
        for length in (120, 2049, 9000) if target == "cpu" else (4500,):
            x = hard_rows(length).to(dtype)
            up, down = x.argsort(stable=True), x.argsort(stable=True, descending=True)
            assert_matches(library(x), [up, down[:, :70], up[:, :3], up[:, 98], x.median(1)[0]])


def test_integers_of_every_width_sort(target):
    def ranked(x):
        return [each.sort(stable=True, descending=True) for each in (x, x >> 50, x.int(), x.byte(), x > 0)]

    x = randint(-(2**63), 2**63 - 1, 2, 300)
    x[0, :4] = torch.tensor([2**63 - 1, -(2**63), 2**31 - 1, -(2**31)])
    check(ranked, [x], target=target, exact=True)


@pytest.mark.parametrize("shape", [(3, 9000), (700, 37), (2, 300, 260)])
def test_scans_run_along_any_dimension(target, shape):
    def scanned(x):
        dims = range(x.dim()) if target == "cpu" else [max(range(x.dim()), key=x.size)]
        rare = [
            (x.cummax(d), (1 + x / 999).cumprod(d), x.logcumsumexp(d))
            for d in dims
            if target == "cpu" or torch.cuda.is_available()
        ]
        return [((x * 8).round().cumsum(d), (x > 0).cumsum(d)) for d in dims], rare

    check(scanned, [randn(*shape)], target=target)


def test_what_follows_from_weights_alone_is_sorted_during_the_build(tmp_path, target):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(2, 700))

        def forward(self, x):
            return x * self.weight.sort()[0].cumsum(1)

    library = compile_module(Model(), tmp_path, {"x": ("float32", [2, 700])}, target=target)
    library.assert_matches_eager()
    assert len(library.program.entries[0].launches) == 1


def test_many_additions_to_few_places(target):
    def counted(x, at):
        return x.histc(10, -2, 2), torch.zeros(7).index_add(0, at, x.round()), at.bincount(minlength=9)

    x = randn(70_001)
    check(counted, [x, randint(0, 7, 70_001)], target=target, exact=True)
    check(lambda at, x: at.bincount(x), [randint(0, 90_000, 70_001), x.round()], target=target)


def test_long_sums_with_few_results_are_split(target):
    def products(x, y):
        return x @ y, torch.stack([x, -x]) @ torch.stack([y, y.flip(0)]), x[0] @ y, x @ y[:, 0]

    check(products, [randint(-3, 4, 3, 16_500).float(), randint(-3, 4, 16_500, 2).float()], target=target)


def test_a_few_queries_split_their_keys_between_threads():
    def attend(query, key, allowed):
        fused = torch.nn.functional.scaled_dot_product_attention
        return fused(query, key, key, allowed), fused(query, key, key, is_causal=True)

    keys = torch.arange(1500)
    check(attend, [randn(1, 2, 3, 8), randn(1, 2, 1500, 8), torch.stack([keys > 1400, keys < 3, keys < 0])])


def test_counts_do_not_take_the_dtype_of_their_input():
    def counted(at, x):
        return at.bincount(), at.bincount(x) / 2, at.bincount(x.double()), at.bincount(at, minlength=12)

    check(counted, [randint(0, 9, 700).to(torch.uint8), randn(700)])
    check(lambda x: (*x.unique(True, True, True), *x.unique_consecutive(True, True)), [randn(700).round().half()])
