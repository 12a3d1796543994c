"""Depthwise and grouped convolutions on a GPU, and the other layers of the networks that use them."""

import pytest
import torch
from torch import nn

from buildtool.compiler.backends.gpu.kinds import candidates
from buildtool.compiler.ir.kernel import Gemm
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


def prefer(monkeypatch, setting, **sizes):
    """Builds take the candidate in which a setting is largest."""

    def pick(kernel):
        return max(candidates(kernel, sizes, TARGETS["sm_90"], 30, False), key=lambda each: dict(each).get(setting, 0))

    return choose_with(monkeypatch, pick, sizes)


class Depthwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.Conv2d(12, 12, 7, padding=3, groups=12),
                nn.Conv2d(12, 24, (3, 5), stride=2, padding=(1, 2), groups=12),
                nn.Conv2d(12, 12, 3, padding=2, dilation=2, groups=6, bias=False),
                nn.Conv1d(12, 12, 4, padding=3, groups=12),
            ]
        )

    def forward(self, x):
        wide, strided, dilated, line = self.layers
        results = wide(x) + x, nn.functional.silu(strided(x)), line(x[:, :, 0])
        return nn.functional.hardswish(dilated(x)), *(each.movedim(1, -1).contiguous() for each in results)


@pytest.mark.parametrize(("precision", "widths"), [("bf16", [19]), ("fp32", [9, 11, 16])])
def test_depthwise_matches_eager_where_the_last_thread_overlaps(precision, widths, monkeypatch):
    sizes = {"width": 19} if len(widths) > 1 else {}
    chosen, model = prefer(monkeypatch, "outputs_per_thread", **sizes), perturbed(Depthwise())
    dynamic = ([{3: "width"}], {"width": (9, 20)}) if sizes else ()
    with compiled(capture(model, [torch.randn(2, 12, 4, 19)], *dynamic), "sm_90", precision) as library:
        strips = [settings["outputs_per_thread"] for settings in chosen if "outputs_per_thread" in settings]
        assert len(strips) == 4 and min(strips) > 1
        for x in (torch.randn(2, 12, 4, width) for width in widths):
            assert_as_good_as_eager(library(x), model, [x], precision)


@pytest.mark.parametrize(("inputs", "outputs", "groups", "left"), [(64, 64, 16, 2), (36, 60, 6, 2), (12, 12, 3, 1)])
def test_narrow_groups_are_joined(inputs, outputs, groups, left):
    model, x = perturbed(nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups)), torch.randn(2, inputs, 5, 6)
    with compiled(capture(model, [x]), "sm_90") as library:
        (body,) = (kernel.body for kernel in library.program.kernel_names if isinstance(kernel.body, Gemm))
        assert body.group.extent.constant == left
        assert_matches(library(x), eager(model, x))


def test_groups_that_are_not_joined_keep_a_nan_to_themselves():
    model, x = perturbed(nn.Conv2d(16, 16, 3, groups=4)), torch.randn(1, 16, 5, 5)
    x[0, 5, 2, 2] = torch.nan
    with compiled(capture(model, [x]), "sm_90", disabled=["widen_groups"]) as library:
        assert_matches(library(x), eager(model, x))


def test_a_mean_over_a_large_image_takes_long_stretches(monkeypatch):
    class Gated(nn.Module):
        def forward(self, x):
            return x * x.mean((1, 2), keepdim=True).sigmoid()

    chosen, x = prefer(monkeypatch, "warps"), torch.randn(2, 37, 41, 20) + torch.arange(20) / 4
    with compiled(capture(Gated(), [x]), "sm_90") as library:
        assert max(settings["warps"] for settings in chosen) == 16
        assert_matches(library(x), eager(Gated(), x))
