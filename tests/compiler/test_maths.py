"""The hand-written approximations and conversions, against float64."""

import pytest
import torch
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
