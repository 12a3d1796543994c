"""`precision.weights`, on each kind of kernel."""

import numpy as np
import pytest
import torch
from generation.models import generating, small
from support.modules import compile_module
from torch import nn

from buildtool import host
from buildtool.compiler.ir.kernel import Gemm
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.weight_formats import Dequantised
from buildtool.compiler.precision import Override, Precision
from buildtool.targets import TARGETS

CPUS = [name for name, each in TARGETS.items() if each.device == "cpu" and not host.why_not_runnable(each)]


class Layers(nn.Module):
    """Merged projections, a transposed weight, and widths that fill neither a block nor a panel."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 96), nn.RMSNorm(96)
        self.query, self.key, self.value = nn.Linear(96, 40), nn.Linear(96, 40, bias=False), nn.Linear(96, 40)
        self.transposed, self.last = nn.Parameter(torch.randn(40, 288) / 6), nn.Linear(288, 96)
        self.head = nn.Linear(96, 50, bias=False)
        self.head.weight = self.table.weight
        self.norm.weight.data[::7] *= 9

    def forward(self, ids):
        x = self.table(ids)
        h = self.norm(x)
        mixed = self.query(h).tanh() * self.key(h) + self.value(h)
        return self.head(x + self.last((mixed @ self.transposed).relu()))


def compiled(folder, precision, rows="rows", **options):
    torch.manual_seed(0)
    dims = {"rows": 70} if rows == "rows" else {}
    return compile_module(Layers(), folder, {"ids": ("int64", [rows], (0, 49))}, dims, precision=precision, **options)


def kinds(program):
    return sorted(x.format.kind for kernel in program.kernel_names for x in find(Dequantised, kernel))


def stored_bytes(program):
    return sum(buffer.bytes.at({}) for buffer in program.stored)


@pytest.mark.parametrize("weights", ["int4", "int8"])
@pytest.mark.parametrize("target", CPUS)
def test_every_cpu_matches_eager_on_the_shipped_weights(tmp_path, target, weights):
    built = compiled(tmp_path, Precision(weights=weights), target=target)
    (record,) = built.assert_matches_eager()["outputs"]
    (cost,) = built.completed(built.precision).quantisation["outputs"]
    assert record["limit"] < 0.05 and cost["error"] > (record["limit"] if weights == "int4" else 1e-3)
    assert kinds(built.program) == [weights] * 3 + ["int8"] * 2, "the tied head and its table stay in 8 bits"
    assert stored_bytes(built.program) < {"int4": 0.9, "int8": 1.4}[weights] * 55_000


@pytest.mark.parametrize(
    ("default", "weights", "rows"),
    [("fp32", "int4", "rows"), ("bf16", "int4", "rows"), ("fp16", "int8", 5), ("fp32", "int4", 1), ("bf16", "int8", 1)],
)
def test_sm_90_matches_eager_on_the_shipped_weights(tmp_path, default, weights, rows):
    built = compiled(tmp_path, Precision(default, weights=weights), rows, target="sm_90")
    (record,) = built.assert_matches_eager()["outputs"]
    assert record["limit"] < (2e-4 if default == "fp32" else 0.03)
    gemms = [kernel for kernel in built.program.kernel_names if isinstance(kernel.body, Gemm)]
    assert len(gemms) == (1 if rows == 1 else 4), "one row takes GEMVs, where its depth is whole blocks"


def test_overrides_choose_for_each_module(tmp_path):
    overrides = Override(module="head", weights="int4"), Override(module="last", weights="keep")
    built = compiled(tmp_path, Precision("bf16", overrides=overrides, weights="int4"))
    built.assert_matches_eager()
    assert kinds(built.program) == ["int4"] * 4


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_a_row_depends_on_no_other_and_keeps_its_nan(tmp_path, weights):
    torch.manual_seed(0)
    inputs = {"input": ("float32", ["rows", 198])}
    model = compile_module(
        nn.Linear(198, 37), tmp_path, inputs, {"rows": 64}, precision=Precision(weights=weights)
    ).model
    x = np.random.default_rng(0).standard_normal((53, 198), np.float32)
    x[3, 197], x[4], x[5] = np.nan, 0, 1e20 * x[5]
    (whole,) = model(input=x).values()
    np.testing.assert_array_equal(whole, [next(iter(model(input=row[None]).values()))[0] for row in x])
    assert np.isnan(whole[3]).all() and np.isfinite(np.delete(whole, 3, 0)).all()


@pytest.mark.parametrize("depth", [1 << 15, 300_000])
def test_rows_of_any_depth(tmp_path, depth):
    torch.manual_seed(0)
    inputs, precision = {"input": ("float32", [17, depth])}, Precision(weights="int4")
    compile_module(nn.Linear(depth, 3), tmp_path, inputs, precision=precision).assert_matches_eager(slice(1))


@pytest.mark.parametrize("target", ["cpu", *["sm_90"] * torch.cuda.is_available()])
def test_a_mixture_of_experts_generates(tmp_path, target):
    model = small("qwen3_moe", hidden_size=64, num_experts=5, num_experts_per_tok=2, moe_intermediate_size=48)
    built = generating(model, tmp_path, 64, precision=Precision("bf16", weights="int4"), target=target)
    built.assert_matches_eager()
    planned = {each.name.rpartition("layers.0.")[2]: each.kind for each in built.shipped.plan.parameters}
    assert (planned["mlp.experts.down_proj"], planned["lm_head.weight"]) == ("int4", "int8")
    assert "mlp.gate.weight" not in planned
    cost = built.completed(built.precision).quantisation
    assert 0 < cost["kl_divergence"] < 1 and 0.3 < cost["top1_agreement"] < 1
