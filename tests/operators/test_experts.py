"""Mixtures of experts: grouped matmuls, and the routing around them."""

import pytest
import torch
import transformers
from compiler.harness import assert_as_good_as_eager, assert_matches, capture, compiled, eager, in_eight_bits, perturbed

from buildtool.compiler.tuning import _can_be_timed
from buildtool.compiler.tuning.trials import Trial
from buildtool.errors import Error
from operators.checking import built, check, randint, randn

pytest.importorskip("transformers.integrations.moe")


class Grouped(torch.nn.Module):
    def __init__(self, experts=4, depth=64, columns=40, dtype=torch.float32):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(experts, columns, depth).to(dtype))

    def forward(self, x, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, self.weight.mT, ends) + x[:, :1]


def call(rows, *ends, depth=64):
    return [randn(rows, depth), torch.tensor(ends, dtype=torch.int32)]


ROWS = {"dynamic": [{0: "n"}, {}], "dims": {"n": (1, 700)}}


def test_runs_of_any_length_share_one_gemm_and_bad_ends_fail_the_call(target):
    model = Grouped()
    calls = [call(7, 2, 2, 5, 7), call(1, 0, 0, 0, 1), call(4, 0, 3, 3, 3), call(9, 0, 0, 0, 0)]
    calls += [call(600, 300, 301, 301, 557), call(512, 128, 256, 512, 512)]
    with built(model, calls[0], target, **ROWS) as library:
        for ends in ((3, 2, 5, 7), (-1, 2, 5, 7), (2, 2, 5, 8), (2**31 - 1, -(2**31), 0, 7)):
            with pytest.raises(Error, match="must not fall"):
                library(*call(7, *ends))
        for inputs in calls:
            assert_matches(library(*inputs), eager(model, *inputs))
    assert library.kinds == ["Loop", "GroupedGemm"]
    assert target == "cpu" or any(len(choice.row_buckets) > 1 for choice in library.tuning.choices)


def test_matrices_may_be_inputs():
    def grouped(x, ends, matrices):
        return torch.ops.transformers.grouped_mm_fallback(x, matrices, ends).relu()

    check(grouped, [*call(41, 20, 21, 41, depth=7), randn(3, 7, 5)])


def test_float64_is_summed_by_rows():
    x, ends = call(9, 2, 2, 5, 7)
    check(Grouped(dtype=torch.float64), [x.double(), ends])


@pytest.mark.parametrize(("target", "precision"), [("cpu", "bf16"), ("sm_90", "fp16")])
def test_sixteen_bits(target, precision):
    model, inputs = Grouped(), call(300, 70, 70, 210, 290)
    with built(model, inputs, target, precision=precision) as library:
        assert_as_good_as_eager(library(*inputs), model, inputs, precision)


def test_int8_has_a_scale_for_each_channel_of_each_expert():
    model, (x, ends) = Grouped(depth=40), call(30, 7, 7, 21, 29, depth=40)
    model.weight.data *= randn(4, 40, 1).exp()
    with built(model, [x, ends], precision="int8") as library:
        found = library(x, ends)
        assert "int8" in {buffer.dtype for buffer in library.program.stored}
    model.weight.data = in_eight_bits(model.weight.data)
    assert_matches(found, [eager(model, in_eight_bits(x), ends)[0] - in_eight_bits(x)[:, :1] + x[:, :1]], atol=1e-4)


def routed(scores, rows):
    """What routers do with the experts that they choose."""
    weights, chosen = scores.topk(3)
    ids, order = chosen.flatten().sort(stable=True)
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(order.shape[0])
    gathered = rows[order // 3]
    restored = torch.empty_like(gathered).index_copy(0, order, gathered * ids[:, None])
    ends = torch.histc(ids.float(), 70, 0, 69).cumsum(0, dtype=torch.int32)
    return (
        weights,
        ids,
        inverse,
        order.argsort(),
        restored,
        ends,
        chosen.flatten().argsort(descending=True, stable=True),
    )


@pytest.mark.parametrize(("target", "most"), [("cpu", 100), ("sm_90", 400)])
def test_routing_is_exact_and_checks_no_index(target, most):
    calls = [[randn(tokens, 70), randn(tokens, 5)] for tokens in (9, 1, 100)]
    library = check(routed, *calls, target=target, dynamic=[{0: "n"}] * 2, dims={"n": (1, most)}, exact=True)
    assert not library.program.flags
    trials = [Trial(kernel, name, {"n": 9}, [], pytest.fail) for kernel, name in library.program.kernel_names.items()]
    untimed = [trial.name for trial in trials if not _can_be_timed(trial)]
    assert any("sort" in name for name in untimed) and len(untimed) < len(trials)


def test_a_short_top_k_ranks_as_a_stable_sort_does(target):
    x = torch.tensor([[0.0, -0.0, torch.nan, 2, -torch.inf, 2, torch.inf, -torch.nan, -1e-40, -3, 0]]).repeat(2, 1)
    x[1] = x[0].flip(0)
    with built(lambda x: (x.topk(11)[1], x.topk(10, largest=False)[1]), [x], target) as library:
        assert_matches(library(x), [x.argsort(descending=True, stable=True), x.argsort(stable=True)[:, :10]])


def test_part_of_a_sorting_order_is_not_taken_for_a_permutation():
    def scattered(x, y):
        order = x.argsort()
        return y.index_copy(0, order[:4], x[:4]), y.index_copy(0, order.flip(0), x), order[:4].argsort()

    check(scattered, [randn(9), randn(9, seed=1)], exact=True)


def test_a_model_routes_without_the_host():
    """gpt-oss has biases, and matrices that are stored the other way round."""
    sizes = {"hidden_size": 32, "intermediate_size": 16, "head_dim": 16, "num_attention_heads": 2, "vocab_size": 50}
    sizes |= {"num_key_value_heads": 2, "num_hidden_layers": 1, "num_local_experts": 5, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = transformers.GptOssConfig(initializer_range=0.3, use_cache=False, **sizes)
    model = perturbed(transformers.AutoModel.from_config(config, experts_implementation="grouped_mm"))
    for bias in (model.layers[0].mlp.experts.gate_up_proj_bias, model.layers[0].mlp.experts.down_proj_bias):
        bias.data.normal_()
    calls = [[randint(0, 50, 1, tokens)] for tokens in (21, 2)]
    with compiled(capture(model, calls[0], [{1: "n"}], {"n": (2, 300)})) as library:
        for inputs in calls:
            assert_matches(library(*inputs), eager(model, *inputs), atol=1e-4)
        (entry,) = library.program.entries
        assert library.kinds.count("GroupedGemm") == 2 and len(entry.steps) == len(entry.launches)
