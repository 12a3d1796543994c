"""Cuts down the default config of a transformers family."""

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
    "vocab_size": 300,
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
        elif name in ("depths", "num_block_repeats") and isinstance(value, list | tuple):
            value = [min(each, 2) if isinstance(each, int) else each for each in value]
        elif isinstance(value, list) and len(value) == layers:  # one of each kind, as far as two layers go
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        small[name] = value
    if isinstance(settings.get("num_heads"), list | tuple):  # each stage's width must divide among its heads
        small |= {name: settings[name] for name in ("embed_dim", "hidden_size") if name in settings}
    if (
        layers
        and "depths" not in settings
        and (tapped := settings.get("out_features") or settings.get("backbone_out_indices"))
    ):
        count = max(len(tapped), 2)
        small = {name: value for name, value in small.items() if name not in ("out_features", "stage_names")}
        small |= {"num_hidden_layers": count, "out_indices": list(range(1, count + 1))[-len(tapped) :]}
        small |= {"backbone_out_indices": list(range(count))} if settings.get("backbone_out_indices") else {}
    if heads := settings.get("num_key_value_heads"):
        small["num_key_value_heads"] = 4 if heads == settings.get("num_attention_heads") else 2
    if "qk_rope_head_dim" in small:
        small = {name: value for name, value in small.items() if name not in ("head_dim", "qk_head_dim")}
    small |= {"is_decoder": True} if is_decoder and "is_decoder" in settings else {}
    return small | REPAIRS.get(settings.get("model_type"), {})
