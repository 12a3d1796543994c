"""The hand-written approximations and conversions, against float64."""

import numpy as np
import pytest
import torch
from operators.checking import Function
from torch.nn import functional

from compiler.harness import capture, compiled
from compiler.test_kernels import runnable

TARGETS = ["x86-64-v2", "x86-64-v3", "x86-64-v4", "sm_90"]
SPECIAL = [0.0, -0.0, float("inf"), float("-inf"), float("nan"), 1e-30, -1e-30, 88.7, 89.0, -87.0, -110.0, 3e38, -3e38]


class Functions(torch.nn.Module):
    def forward(self, x):
        return x.exp(), x.tanh(), x.erf(), x.sigmoid(), functional.gelu(x)


class Narrowing(torch.nn.Module):
    def forward(self, x, bits16, half):
        return x.bfloat16(), x.half(), x.bfloat16().float() + 0.0, x.half().float() + 0.0, bits16.float(), half.float()


@pytest.mark.parametrize("target", TARGETS)
def test_functions_are_good_to_a_few_units_in_the_last_place(target):
    small = torch.logspace(-6, 0, 500)
    x = torch.cat([torch.linspace(-12, 12, 6001), torch.linspace(-80, 80, 1001), small, -small, torch.tensor(SPECIAL)])
    with compiled(capture(Functions(), [x]), runnable(target)) as library:
        *found, gelu = library(x)
    *expected, _ = Functions()(x.double())
    # A GPU's exponential multiplies by log2(e) first, which costs about |x| / 2 units.
    units = 4 + (x.abs().nan_to_num(0, 0).clamp_max(90) if target == "sm_90" else 0)
    for mine, exact in zip(found, expected, strict=True):
        close = (mine.double() - exact).abs() <= units * 2.0**-23 * exact.abs() + 1e-37
        assert (close | (mine == exact.float()) | (mine.isnan() & exact.isnan())).all(), x[~close]
    exact = x.double() * torch.special.ndtr(x.double())
    torch.testing.assert_close(gelu.double(), exact, rtol=2.0**-22, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("target", TARGETS[:3])
def test_a_cpu_s_exponential_of_doubles(target):
    edges = torch.tensor([709.78, 709.79, -745.13, -745.14, 1e300, -1e300, *SPECIAL], dtype=torch.float64)
    x = torch.cat([torch.linspace(-760, 720, 20_001, dtype=torch.float64), torch.randn(5000).double() / 3, edges])
    with compiled(capture(Function(torch.exp), [x]), runnable(target)) as library:
        torch.testing.assert_close(library(x)[0], x.exp(), rtol=2.0**-52, atol=5e-324, equal_nan=True)


class Libm(torch.nn.Module):
    UNARY = "log log2 log10 log1p exp2 expm1 sin cos tan asin acos atan sinh cosh asinh acosh atanh erfc lgamma erfinv"
    NAMES = (*UNARY.split(), "floor", "ceil", "trunc", "pow", "atan2", "fmod", "hypot")

    def __init__(self, names):
        super().__init__()
        self.names = names

    def forward(self, x, y):
        return [getattr(torch, name)(*(x, y)[: 2 if name in self.NAMES[-4:] else 1]) for name in self.names]


@pytest.mark.parametrize("target", TARGETS)
def test_the_other_functions_are_as_good_at_every_magnitude(target):
    model = Libm(["atan", "sinh", "asinh"] if target == "sm_90" else Libm.NAMES)  # a GPU's others are libdevice's
    generator = torch.Generator().manual_seed(0)
    special = torch.tensor([*SPECIAL, 1, -1, 2, -2, 3, -3, 0.5, 1e-42, 89.3, 10, 1000, 2.0**24, 1 - 2.0**-24])
    bits = torch.randint(-(2**31), 2**31, (2, 5000), generator=generator).int().view(torch.float32)
    usual = torch.randn(2, 20_000, generator=generator) * torch.logspace(-1, 2, 20_000)
    turns = (torch.arange(0, 700_000, 347) * torch.pi / 2).float().expand(2, -1)
    x, y = torch.cat([torch.cartesian_prod(special, special).T, bits, usual, turns], 1).contiguous()
    with compiled(capture(model, [x, y]), runnable(target)) as library:
        found = library(x, y)
    for name, mine, exact in zip(model.names, found, model(x.double(), y.double()), strict=True):
        if name == "fmod":  # eager's vectors give NaN where the quotient overflows
            exact = torch.from_numpy(np.fmod(x.numpy(), y.numpy())).double()
        close = (mine - exact).abs() <= 4 * 2.0**-23 * exact.abs() + 3e-45 + 2e-7 * (name == "lgamma") * (x < 0)
        same = (mine == exact.float()) & (mine.signbit() == exact.signbit())
        right = torch.where((exact == 0) | exact.float().isinf(), same, close) | (mine.isnan() & exact.isnan())
        assert right.all(), (name, x[~right], y[~right], mine[~right], exact[~right])


@pytest.mark.parametrize("target", TARGETS)
def test_sixteen_bit_floats_convert_exactly(target):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16)
    halves = every.view(torch.float16).float()
    ties = (halves[1:] + halves[:-1]) / 2
    x = torch.cat([ties[::3], ties[::7] * (1 + 2.0**-20), torch.tensor([*SPECIAL, 65519.9, 65520.0, 3.4e38])])
    inputs = x, every.view(torch.bfloat16)[::5].clone(), every.view(torch.float16)[::5].clone()
    with compiled(capture(Narrowing(), inputs), runnable(target)) as library:
        for mine, expected in zip(library(*inputs), Narrowing()(*inputs), strict=True):
            torch.testing.assert_close(mine, expected, rtol=0, atol=0, equal_nan=True)


def test_one_plus_a_tanh_or_an_erf_keeps_its_tail_in_sixteen_bits():
    class Gates(torch.nn.Module):
        def forward(self, x):
            return (1 + x.tanh()).bfloat16(), (x.erf() + 1).bfloat16()

    x = torch.cat([torch.linspace(-3, 9, 999), torch.tensor([torch.inf, -torch.inf, torch.nan, -200, 200])])
    with compiled(capture(Gates(), [x]), "sm_90") as library:
        for mine, exact in zip(library(x), (x.double().tanh() + 1, x.double().erf() + 1), strict=True):
            torch.testing.assert_close(mine.double(), exact, rtol=2**-8, atol=2e-6, equal_nan=True)
