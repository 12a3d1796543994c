"""Buffers and inputs that the model changes in place."""

import pytest
import torch
from compiler.harness import assert_matches, capture, eager

from buildtool.compiler.ir.index import product
from buildtool.compiler.options import OPTIONAL_PASSES
from buildtool.errors import CompileError
from operators.checking import Function, built, check, randn


class Counters(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, value in {
            "total": randn(4),
            "first": randn(3),
            "second": randn(3, seed=1),
            "line": randn(40),
        }.items():
            self.register_buffer(name, value)
        self.register_buffer("calls", torch.tensor(5))
        self.register_buffer("square", randn(20, 20))

    def forward(self, x):
        before = self.total.clone()
        self.total += x.sum(0)
        self.calls = self.calls + 1
        saved = self.first.clone()
        self.first.copy_(self.second)
        self.second.copy_(saved)
        self.line[1:] = self.line[:-1].clone()
        self.line[0] = x.mean()
        self.square.copy_(self.square.t() + self.square.flip(0))
        return before, self.total, self.calls * x, self.first, self.line, self.square


@pytest.mark.parametrize(("target", "disabled"), [("cpu", ()), ("cpu", OPTIONAL_PASSES), ("sm_90", ())])
def test_buffers_are_read_and_written_at_overlapping_places(target, disabled):
    calls = [[randn(size, 4)] for size in (3, 1, 5, 2)]
    check(Counters(), *calls, target=target, dynamic=[{0: "n"}], dims={"n": (1, 8)}, disabled=disabled)


def test_each_context_has_its_own_state_and_can_reset_it():
    x = randn(3, 4)
    fresh = [tensor.clone() for tensor in eager(Counters(), x)]
    with built(Counters(), [x]) as library:
        first, second = library.model.context(), library.model.context()
        first(x)
        assert first(x)["y0"].ne(fresh[0]).all()
        assert_matches(list(second(x).values()), fresh)
        first.reset()
        assert_matches(list(first(x).values()), fresh)


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(3, 2, 64, 8))

    def forward(self, new, at):
        for layer in range(3):
            self.keys[layer].index_copy_(1, at, new)
            new = new + self.keys[layer].sum(1, keepdim=True)
        return new


def test_a_cache_is_updated_where_it_lies(target):
    calls = [[randn(2, len(at), 8), torch.tensor(at)] for at in ([0, 1, 2], [3], [63, 1])]
    library = check(Cache(), *calls, target=target, dynamic=[{1: "n"}, {0: "n"}], dims={"n": (1, 4)})
    sizes = [product(axis.extent for axis in each.kernel.body.axes) for each in library.program.entries[0].launches]
    assert max(size.at({"n": 1}) for size in sizes) < 2 * 64 * 8, "no kernel copies a layer"


def changes_through_views(x, y):
    fresh = x * 2
    row, turned, copied = fresh[1], fresh.t(), fresh.t().reshape(-1)
    row.add_(10)
    turned[::2].neg_()
    fresh.view(-1)[3:7].clamp_(min=0)
    left, right = fresh.chunk(2, 1)
    left.mul_(right)
    fresh.diagonal().zero_()
    fresh[fresh > 3] = 3
    copied.fill_(7)
    grown = (x + 1).unsqueeze_(0).transpose_(1, 2)
    grown[0, 0].lerp_(x[:, 1], 0.5)
    y[:, 0] = x[:, 1]
    y.float().contiguous().addcmul_(x, x)
    torch.add(x, y, out=x)
    return fresh, row, turned, copied, grown, y, fresh.as_strided((3, 3), (2, 1), 1)


def test_a_change_shows_through_every_alias_and_in_the_inputs(target):
    check(changes_through_views, [randn(4, 6), randn(4, 6, seed=1)], target=target)


def test_batch_norm_tracks_its_statistics_in_training_mode():
    class Tracked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(3).requires_grad_(False)

        def forward(self, x):
            return self.norm(x), self.norm.running_mean, self.norm.running_var, self.norm.num_batches_tracked

    check(Tracked(), [randn(4, 3, 5)], [randn(4, 3, 5, seed=1) + 2])


def test_buffers_that_overlap_are_refused():
    model = Function(None)
    model.register_buffer("whole", torch.zeros(8))
    model.register_buffer("part", model.whole[:4])
    model.function = lambda x: model.whole.add_(x)[:4] + model.part
    with pytest.raises(CompileError, match="changes whole, which shares memory with part"):
        capture(model, [randn(8)])
