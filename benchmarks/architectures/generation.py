"""Builds every causal family of transformers with `generate:`, cut down and randomly weighted, and applies the gate.

python benchmarks/architectures/generation.py [--target cpu] [--precision fp32] [--jobs N] [--survey] [FAMILY ...]

`--encoder-decoders` takes those families instead.
A family counts if eager's `generate()` runs on its cut-down config. `--survey` stops before tracing.
The exit status is 1 if one fails the gate or crashes the compiler.
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import torch
import transformers
from support.modules import compile_module, request_for
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

from buildtool.compiler.frontend.generation.steps import Steps
from buildtool.compiler.frontend.loading.weights import perturb
from buildtool.compiler.frontend.request import GenerateRequest
from buildtool.errors import Error
from buildtool.formats.generation import TOKENS
from buildtool.package import accuracy

REQUEST, MOST_PARAMETERS = GenerateRequest(max_length=100, max_sequences=3), 30e6
# The largest value for each setting, under the names that configs give it.
LIMITS = {
    "vocab_size vocab_size_per_layer_input": 300,
    "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size lru_width": 64,
    "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp": 32,
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 4,
    "head_dim v_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input global_head_dim": 16,
    "qk_rope_head_dim rotary_dim": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok moe_k moe_topk": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "sliding_window attention_chunk_size": 37,
    "num_kv_shared_layers": 0,
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "linear_key_head_dim linear_value_head_dim linear_head_dim d_kv d_head mamba_d_state ssm_state_size state_size": 16,
    "linear_num_value_heads linear_num_heads": 4,
    "linear_num_key_heads num_decoder_layers num_blocks num_experts_per_token": 2,
    "attention_hidden_size embedding_dim adapter_in_dim": 64,
    "num_expert_group num_dense_layers": 1,
    "window_size attention_window_size max_source_positions": 37,
    "encoder_hash_byte_group_vocab src_vocab_size tgt_vocab_size decoder_vocab_size": 300,
}
HYBRID = ["linear_attention", "full_attention"]
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
# What a family needs besides, where its settings depend on each other or its defaults do not run.
REPAIRS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}, "num_key_value_heads": 2},
    "dory": {"num_hidden_layers": 6, "n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2}
    | {"layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"]},
    "dots3_note_text": {"per_layer_config": None, "head_dim": 24},
    "falcon_h1": {"mamba_d_ssm": 32},
    "gemma3n_text": {"intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "index_num_heads": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 32, "n_groups": 2},
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 48], "attn_layers": ["local", "local"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16, "hybrid_layer_ids": [1]},
}
NEEDED = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}


def cut_down(settings, is_decoder=True):
    limits = {name: most for names, most in LIMITS.items() for name in names.split()}
    layers, small = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            value = {1: cut_down(next(iter(value.values())))}
        elif isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = cut_down(value, name != "encoder" and is_decoder)
        elif value is None and name in NEEDED:
            value = NEEDED[name]
        elif type(value) is int and name in limits:
            value = min(value, limits[name])
        elif name.endswith(("token_id", "token_index")) and value is not None:
            value = 0 if name.startswith("pad") else 1
        elif isinstance(value, list) and len(value) == layers:  # one of each kind, as far as two layers go
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        small[name] = value
    if heads := settings.get("num_key_value_heads"):
        small["num_key_value_heads"] = 4 if heads == settings.get("num_attention_heads") else 2
    if "qk_rope_head_dim" in small:
        small = {name: value for name, value in small.items() if name not in ("head_dim", "qk_head_dim")}
    small |= {"is_decoder": True} if is_decoder and "is_decoder" in settings else {}
    return small | REPAIRS.get(settings.get("model_type"), {})


def small_model(family, has_encoder):
    kind, auto = transformers.CONFIG_MAPPING[family], transformers.AutoModelForCausalLM
    settings, inputs = cut_down(kind().to_dict(), not has_encoder), torch.tensor([[5, 6, 7]])
    if has_encoder:
        assert settings["is_encoder_decoder"], "it has no encoder"
        settings["decoder_start_token_id"], auto = 2, transformers.AutoModelForSeq2SeqLM
    if has_encoder and "num_mel_bins" in settings:
        auto = transformers.AutoModelForSpeechSeq2Seq
        inputs = torch.zeros(1, settings["num_mel_bins"], 2 * settings["max_source_positions"])
    config = kind.from_dict(settings)
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < MOST_PARAMETERS, "too large"
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    perturb(model)
    model.eval().requires_grad_(False).generate(inputs, max_new_tokens=2, do_sample=False)
    return model


def outcome(options, family):
    torch.set_num_threads(1)
    try:
        model = small_model(family, options.encoder_decoders)
    except Exception as error:
        return family, "skipped", f"{type(error).__name__}: {error}"
    try:
        if options.survey:
            return family, "accepted", f"{len(Steps(model, request_for({}, generate=REQUEST)).decoder.layers)} layers"
        with tempfile.TemporaryDirectory() as folder:
            settings = {"generate": REQUEST, "target": options.target, "precision": options.precision}
            compiled = compile_module(model, Path(folder), {}, **settings)
            verdict, chunk = compiled.verdict(), next(dim.high for dim in compiled.program.dims if dim.name == TOKENS)
    except Error as error:
        if options.traceback:
            raise
        return family, "refused", str(error).partition("because ")[2] or str(error)
    except Exception as error:
        if options.traceback:
            raise
        return family, "CRASHED", f"{type(error).__name__}: {error}"
    detail = f"{verdict['outputs'][0]['error']:.1e}, with chunks of {chunk}"
    return family, "matches" if accuracy.passes(verdict) else "WRONG", detail


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", metavar="FAMILY")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--survey", action="store_true")
    parser.add_argument("--traceback", action="store_true", help="stop at the first refusal or crash")
    parser.add_argument("--encoder-decoders", action="store_true")
    options = parser.parse_args()
    every = [*MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, "whisper"]
    families = options.families or (every if options.encoder_decoders else list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = Counter()
    with contextlib.closing(multiprocessing.Pool(options.jobs)) as pool:
        for family, result, detail in pool.imap_unordered(partial(outcome, options), families):
            counts[result] += 1
            print(f"{family:28} {result:9} {' '.join(detail.split())[:300]}", flush=True)
    print(dict(counts))
    return int(counts["WRONG"] + counts["CRASHED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
