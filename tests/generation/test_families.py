"""Models of several kinds match eager through the gate's chunked prefill and decoding, and others are refused."""

import pytest
import torch

from buildtool.compiler.frontend.generation.fitting import Fitting
from buildtool.compiler.frontend.generation.stand_in_cache import cache_argument
from buildtool.compiler.frontend.request import GenerateRequest
from buildtool.compiler.ir.kernel import PagedAttention
from buildtool.errors import CompileError
from generation.models import generating, small

SLIDING = {"sliding_window": 37, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 30}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
FAMILIES = {
    "gpt2": {"num_key_value_heads": None, "head_dim": None, "intermediate_size": None},
    "gemma2": SLIDING | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gpt_oss": SLIDING | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT | {"num_key_value_heads": 6, "head_dim": None},
}


def test_the_gate_passes_beyond_a_chunk(llama):
    assert llama.assert_matches_eager()["verified"]
    assert max(case.sizes["context"] for case in llama.completed(None).references.cases) > 512


@pytest.mark.parametrize(
    ("family", "precision"), [("gpt2", "int8"), ("gemma2", "fp32"), ("gpt_oss", "fp32"), ("deepseek_v3", "bf16")]
)
def test_a_family_matches_eager(tmp_path, family, precision):
    options = {"precision": precision, "target": "sm_90" if torch.cuda.is_available() else "cpu"}
    library = generating(small(family, **FAMILIES[family]), tmp_path, max_length=350, **options)
    assert library.assert_matches_eager()["verified"]


def test_windows_and_split_keys_on_a_gpu(tmp_path):
    """Triton's interpreter has time only for the shortest and the longest case."""
    model = small("mistral", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, sliding_window=200)
    library = generating(model, tmp_path, max_length=1024, max_sequences=2, target="sm_90")
    paged = [kernel for kernel in library.program.kernel_names if isinstance(kernel.body, PagedAttention)]
    assert any(dict(each)["split_kv"] > 1 for k in paged for each in library.tuning.by_kernel[k.digest].configurations)
    library.assert_matches_eager(slice(None) if torch.cuda.is_available() else slice(0, 3, 2))


def test_positions_from_the_caches_length_are_found_where_they_hardly_matter():
    def count_from_cache(_, arguments, keywords):
        start = cache.get_seq_length() if (cache := keywords.get(cache_argument(model))) is not None else 0
        return arguments, keywords | {"position_ids": start + torch.arange(keywords["input_ids"].shape[1])[None]}

    model, request = small("llama", num_hidden_layers=1), GenerateRequest(max_length=40)
    model.model.layers[0].self_attn.q_proj.weight.mul_(2e-5)
    assert not Fitting(model, request).decoder.cache
    model.model.register_forward_pre_hook(count_from_cache, with_kwargs=True)
    assert Fitting(model, request).decoder.cache


def leaking(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y + x[0].cumsum(1))
    return model


def counting(model):
    model.register_buffer("calls", torch.zeros(()))
    model.lm_head.register_forward_hook(lambda _, x, y: y + 1e-9 * model.calls.add_(1))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small("llama").model, "LlamaModel is not supported, because it is not a generating class"),
        (lambda: small("rwkv"), "RwkvForCausalLM is not supported"),
        (lambda: small("bert"), "BertLMHeadModel is not supported"),
        (lambda: leaking(small("llama")), "its logits differ when it gets a sequence in pieces"),
        (lambda: counting(small("llama")), "all its sequences would share the state calls"),
        (lambda: small("gpt2", **FAMILIES["gpt2"], n_positions=20), "max_length: set it to 20 or less"),
        (lambda: small("llama", rope_parameters=LONGROPE), "max_length: set it to 30 or less"),
    ],
)
def test_what_cannot_generate_is_refused_by_name(tmp_path, make, message):
    with pytest.raises(CompileError, match=message):
        generating(make(), tmp_path, max_length=40)
