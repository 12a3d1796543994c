"""The kinds of fault that tensor compilers are known for, each against eager and on both back ends."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from compiler.harness import assert_matches, eager, error, perturbed

from buildtool.errors import Error
from operators.checking import Function, built, check, randint, randn

INF, NAN = math.inf, math.nan
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def pairs(values, dtype, divisors=None):
    return [
        torch.tensor(side, dtype=dtype) for side in zip(*itertools.product(values, divisors or values), strict=True)
    ]


def test_inputs_in_any_layout_and_outputs_that_alias(target):
    def aliased(x, y):
        total = x + y
        return total, total, total.t(), x, x[1:], x @ y.t(), y.expand(2, -1, -1)

    layouts = [randn(6, 4).t(), randn(8, 13)[::2, 1::2], randn(1, 6).expand(4, 6), randn(25)[1:].view(4, 6)]
    with built(aliased, [randn(4, 6), randn(4, 6)], target) as library:
        for x, y in [*itertools.pairwise(layouts), (layouts[0], layouts[0])]:
            found = library(x, y)
            assert_matches(found, eager(Function(aliased), x, y))
            assert len({each.data_ptr() for each in [*found, x, y]}) == len(found) + len({x.data_ptr(), y.data_ptr()})


def test_tied_weights(target):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20)
            self.head.weight = self.table.weight
            self.turned = torch.nn.Parameter(self.table.weight.data.t())

        def forward(self, ids):
            return self.head(self.table(ids)) + self.table(ids) @ self.turned

    check(perturbed(Tied()), [randint(0, 20, 2, 3)], target=target)


def divisions(x, y):
    return x // y, x % y, torch.fmod(x, y), torch.div(x, y, rounding_mode="trunc"), x / y, x // 3, x % 3, 7 // y


def test_division_of_integers(target):
    inputs = []
    for dtype in INTEGERS:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        values = [low, low + 1, high, 0, 1, 2, 7, *([-7, -2] if low else [])]
        inputs += pairs(values, dtype, [value for value in values if value])
    check(lambda *xs: [divisions(x, y) for x, y in zip(xs[::2], xs[1::2], strict=True)], inputs, target=target)


def test_the_one_quotient_that_overflows_wraps(target):
    """Eager is no reference here: on x86 it can end the process."""
    x, y = torch.tensor([-(2**63), 5]), torch.tensor([-1, -1])
    with built(lambda x, y: (x // y, x % y), [x, y], target) as library:
        assert_matches(library(x, y), [torch.tensor([-(2**63), -5]), torch.tensor([0, 0])])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_division_of_floats(target, dtype):
    values = [-INF, -1e18, -7.5, -1, -0.1, -0.0, 0.0, 1e-18, 0.1, 0.3, 1, 6, 1e18, INF, NAN]
    check(lambda x, y: divisions(x, y)[:5], pairs(values, dtype), target=target, exact=True)


def test_integers_overflow_and_promote(target):
    def arithmetic(*xs):
        tiny, byte, short, word, long = xs
        wrapped = [(x * x + x, -x, x.abs(), x - 100 > 0, x**3, x << 3, x >> 9, ~x, x.sum(), x.cumsum(0)) for x in xs]
        mixed = tiny + byte, byte * short, word + long, word * 0.5, tiny + torch.tensor(1000), byte < tiny, byte == 300
        casts = [(long.to(dtype), (tiny > 0).to(dtype)) for dtype in (*INTEGERS, torch.float32, torch.bool)]
        return wrapped, mixed, casts, (tiny > 0) + (byte > 0), (tiny > 0) < (byte > 0), word.prod(), tiny.amax()

    limits = [torch.iinfo(dtype) for dtype in INTEGERS]
    inputs = [
        torch.tensor([i.min, i.max, i.max - 1, 0, 1, 44, i.min // 3], dtype=d)
        for i, d in zip(limits, INTEGERS, strict=True)
    ]
    check(arithmetic, inputs, target=target)


def test_negative_values_inside_index_arithmetic(target):
    def shifted(x):
        n = x.shape[0]
        at = torch.arange(n) - 5
        truncated = torch.div(at, 3, rounding_mode="trunc")
        huge = (at * 2**40) * 2**30
        narrow = (at * 100).to(torch.int8) // 7
        return at // 3, at % 3, at // -2, at % -4, truncated, x[at % n], x[-at.abs() % n - n], x.roll(-7), huge, narrow

    check(shifted, [randn(9)], [randn(1)], [randn(40)], target=target, dynamic=[{0: "n"}], dims={"n": (1, 40)})


def awkward(columns):
    x = randint(-2, 3, 8, columns).float()
    x[0, 1], x[1, -1], x[1, 2], x[2], x[3], x[4, 0], x[4, -2], x[5] = NAN, NAN, NAN, -INF, NAN, INF, INF, 1
    return x


def test_nan_infinity_and_ties(target):
    def extremes(x):
        along = [
            (x.max(d), x.min(d), x.argmax(d), x.amin(d), x.cummax(d), x.softmax(d), x.logsumexp(d)) for d in (0, 1)
        ]
        ordered = [x.sort(stable=True, descending=down) for down in (False, True)]
        best = [x.topk(3, largest=largest).values for largest in (False, True)]
        clamped = x.clamp(-1, 1), x.clamp(x.flip(1), x.flip(0)), x.relu(), x.maximum(x.flip(1)), x.sign(), F.hardtanh(x)
        return along, ordered, best, clamped, x.argmin(), x.median(1), F.max_pool1d(x, 3, 2, 1, return_indices=True)

    most = 130 if target == "cpu" else 32
    dynamic = {"dynamic": [{1: "n"}], "dims": {"n": (5, most)}}
    check(extremes, [awkward(19)], [awkward(5)], [awkward(most)], target=target, **dynamic)


def test_signed_zeros(target):
    def signs(x):
        moved = -x, x.abs(), x * 0, x + 0, x - 0, 0 - x, x * 1, x.sqrt().clamp_max(0), x.round(), x.ceil(), x.trunc()
        return (
            moved,
            x.relu(),
            x.clamp(0, 1),
            x.clamp(-1, -0.0),
            (1 / x).sign(),
            torch.full_like(x, -0.0),
            x.sort(stable=True),
        )

    check(signs, [torch.tensor([0.0, -0.0, 0.25, -0.25, -0.0, 0.0, 1, -1] * 8)], target=target, exact=True)


def test_cancellation_long_sums_and_large_angles(target):
    def delicate(x, long, angles):
        moments = x.var(1), x.std(0), F.layer_norm(x, x.shape[1:]), F.group_norm(x[None], 2)
        return (
            *moments,
            long.sum(),
            long.view(-1, 2).mean(0),
            long[:5000].cumsum(0),
            angles.sin(),
            angles.cos(),
            angles.tan(),
        )

    inputs = [
        randn(4, 300) + 1e4,
        torch.full((1 << (22 if target == "cpu" else 19),), 0.1),
        10 ** torch.linspace(0, 30, 50),
    ]
    exact, theirs = (
        eager(Function(delicate), *(x.to(dtype) for x in inputs)) for dtype in (torch.float64, torch.float32)
    )
    with built(delicate, inputs, target) as library:
        for number, mine in enumerate(library(*inputs)):
            assert error(mine, exact[number]) <= max(1e-6, 3 * error(theirs[number], exact[number])), number


def test_casts_that_the_user_wrote_are_kept(target):
    def casts(x):
        rounded = [(x.to(dtype).float() - x, x.to(dtype) * 3 + 1) for dtype in (torch.bfloat16, torch.float16)]
        small = x.clamp(-100, 100)
        bits = x.view(torch.int32), x.view(torch.uint8), x.bfloat16().view(torch.int16), x.view(torch.float64)
        return (
            rounded,
            small.int().float(),
            small.to(torch.int8),
            x.bool().float(),
            (x.double() + 1e-9 - x).float(),
            bits,
        )

    check(casts, [torch.cat([randn(30) * 50, torch.tensor([7e4, 1e-7, 0, 257])])], target=target, exact=True)


def test_patterns_that_only_resemble_attention(target):
    def lookalikes(q, k, v):
        def scores(scale):
            return q @ k.mT * scale

        shared, square = scores(0.1).softmax(-1), scores(0.2)
        return (
            (shared @ v, shared),
            scores(0.3).softmax(-2) @ v,
            scores(0.4).softmax(-1).mT @ v,
            (square + square.mT).softmax(-1) @ v,
            ((q * 2) @ k.mT).mT.softmax(-1) @ v,
            ((q * 3) @ k.mT).softmax(-1).flip(-1) @ v,
            ((q * 4) @ k.mT).flip(0).softmax(-1) @ v,
            ((q * 0.5) @ k.mT).tanh().softmax(-1) @ v,
            ((q * 0.6) @ k.mT).softmax(-1).bfloat16().float() @ v.round(),
        )

    check(lookalikes, [randn(2, 2, 6, 6, seed=seed) for seed in range(3)], target=target)


def test_masked_rows_shared_heads_and_odd_sizes(target):
    def attend(q, k, v, allowed):
        wide_k, wide_v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        lowest = torch.finfo(torch.float32).min
        return (
            F.scaled_dot_product_attention(q, k, v, allowed, enable_gqa=True),
            F.scaled_dot_product_attention(q, wide_k, wide_v, is_causal=True),
            (q @ wide_k.mT).masked_fill(~allowed, -INF).softmax(-1) @ wide_v,
            (q * 0.5 @ wide_k.mT).masked_fill(~allowed, lowest).softmax(-1) @ wide_v,
        )

    allowed = randn(5, 70) > 0
    allowed[1], allowed[2, :66] = False, False
    check(attend, [randn(2, 4, 5, 7), randn(2, 2, 70, 7), randn(2, 2, 70, 3), allowed], target=target)


BAD_CALLS = {
    "embedding": lambda x, at: F.embedding(at, x),
    "index": lambda x, at: x[at],
    "gather": lambda x, at: x.gather(0, at[:, None]),
    "scatter": lambda x, at: x.scatter(0, at[:, None], 1.0),
    "index_add": lambda x, at: x.index_add(0, at, x[:1].expand(at.shape[0], -1)),
    "one_hot": lambda x, at: F.one_hot(at, 10),
    "cross_entropy": lambda x, at: F.cross_entropy(x[:, 0].expand(at.shape[0], -1), at),
    "unused": lambda x, at: (x[at], x + 1)[1],
}


@pytest.mark.parametrize(
    ("target", "name"), [*(("cpu", name) for name in BAD_CALLS), ("sm_90", "index"), ("sm_90", "index_add")]
)
def test_a_bad_index_is_an_error_and_the_model_stays_usable(target, name):
    x, good = randn(10, 4), randint(0, 10, 50_000 if target == "cpu" else 300)
    with built(BAD_CALLS[name], [x, good], target, threads=3) as library:
        for value in (10, -11, 2**32 + 1, -(2**63)):
            bad = good.clone()
            bad[-2] = value
            with pytest.raises((IndexError, RuntimeError)):
                BAD_CALLS[name](x, bad)
            with pytest.raises(Error, match="out of range"):
                library(x, bad)
        assert_matches(library(x, good), eager(Function(BAD_CALLS[name]), x, good))


def test_integer_division_by_zero_is_an_error(target):
    x = torch.tensor([4, 5])
    with built(lambda x, y: x % y, [x, x + 1], target) as library, pytest.raises(Error, match="division by zero"):
        library(x, torch.tensor([1, 0]))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_round_trip_through_float8(target, dtype):
    every = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    ties, rare = (every[1:] + every[:-1]) / 2, torch.tensor([464, 465, 61440, 1e38, torch.inf, -torch.inf, -1e-40])
    x = torch.cat([every, ties, ties.nextafter(every[1:]), ties.nextafter(every[:-1]), rare])
    check(lambda x: (x.to(dtype).float(), x.bfloat16().to(dtype).to(torch.float16)), [x], target=target, exact=True)


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x.view(torch.uint8), lambda x: x.T.float()])
def test_other_uses_of_float8_are_refused(use):
    with pytest.raises(Error, match="float8_e4m3fn"):
        check(lambda x: use(x.to(torch.float8_e4m3fn)), [randn(3, 4)])
