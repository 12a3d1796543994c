"""Mixtures of experts: grouped matmuls, and the routing around them."""

import pytest
import torch
from compiler.harness import assert_as_good_as_eager, assert_matches, eager, in_eight_bits

from buildtool.errors import Error
from operators.checking import built, check, randn

pytest.importorskip("transformers.integrations.moe")


class Grouped(torch.nn.Module):
    def __init__(self, experts=4, depth=32, columns=40, dtype=torch.float32):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(experts, columns, depth).to(dtype))

    def forward(self, x, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, self.weight.mT, ends) + x[:, :1]


def call(rows, *ends, depth=32):
    return [randn(rows, depth), torch.tensor(ends, dtype=torch.int32)]


ROWS = {"dynamic": [{0: "n"}, {}], "dims": {"n": (1, 700)}}


def test_runs_of_any_length_share_one_gemm(target):
    calls = [call(7, 2, 2, 5, 7), call(1, 0, 0, 0, 1), call(4, 0, 3, 3, 3), call(9, 0, 0, 0, 0)]
    calls += [call(600, 300, 301, 301, 557), call(512, 128, 256, 512, 512)]
    library = check(Grouped(), *calls, target=target, **ROWS)
    assert library.kinds == ["Loop", "GroupedGemm"]


def test_matrices_may_be_inputs(target):
    def grouped(x, ends, matrices):
        return torch.ops.transformers.grouped_mm_fallback(x, matrices, ends).relu()

    check(grouped, [*call(41, 20, 21, 41, depth=7), randn(3, 7, 5)], target=target)


def test_float64_is_summed_by_rows():
    x, ends = call(9, 2, 2, 5, 7)
    check(Grouped(dtype=torch.float64), [x.double(), ends])


def test_bad_ends_fail_the_call(target):
    model, good = Grouped(), call(7, 2, 2, 5, 7)
    with built(model, good, target, **ROWS) as library:
        for ends in ((3, 2, 5, 7), (-1, 2, 5, 7), (2, 2, 5, 8), (2**31 - 1, -(2**31), 0, 7)):
            with pytest.raises(Error, match="must not fall"):
                library(*call(7, *ends))
        assert_matches(library(*good), eager(model, *good))


@pytest.mark.parametrize(("target", "precision"), [("cpu", "bf16"), ("sm_90", "fp16")])
def test_sixteen_bits(target, precision):
    model, inputs = Grouped(depth=64), call(300, 70, 70, 210, 290, depth=64)
    with built(model, inputs, target, precision=precision) as library:
        assert_as_good_as_eager(library(*inputs), model, inputs, precision)


def test_int8_has_a_scale_for_each_channel_of_each_expert(target):
    model, (x, ends) = Grouped(depth=40), call(30, 7, 7, 21, 29, depth=40)
    model.weight.data *= randn(4, 40, 1).exp()
    with built(model, [x, ends], target, precision="int8") as library:
        found = library(x, ends)
        assert "int8" in {buffer.dtype for buffer in library.program.stored}
    model.weight.data = in_eight_bits(model.weight.data)
    assert_matches(found, [eager(model, in_eight_bits(x), ends)[0] - in_eight_bits(x)[:, :1] + x[:, :1]], atol=1e-4)
