"""A Llama-style model from transformers, with its KV cache in buffers."""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


class CachedLlama(torch.nn.Module):
    def __init__(self, source, positions):
        super().__init__()
        self.llama = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        config = self.llama.config
        shape = config.num_hidden_layers, 1, config.num_key_value_heads, positions, config.head_dim
        self.register_buffer("keys", torch.zeros(shape))
        self.register_buffer("values", torch.zeros(shape))
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))

    def prefill(self, ids):
        """Starts a new sequence, and gives the logits of the token after it."""
        self.length.fill_(ids.shape[1])
        return self._logits(ids, torch.arange(ids.shape[1]), None)

    def decode(self, token):
        """Adds one token. The call fails once the cache is full."""
        position = self.length.clone()
        self.length += 1
        return self._logits(token, position, torch.arange(self.keys.shape[3])[None] <= position)

    def _logits(self, ids, positions, visible):
        body = self.llama.model
        x = body.embed_tokens(ids)
        rotation = body.rotary_emb(x, positions[None])
        for layer, keys, values in zip(body.layers, self.keys, self.values, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            query, key, value = (
                project(normed).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            query, key = apply_rotary_pos_emb(query, key, *rotation)
            keys.index_copy_(2, positions, key)
            values.index_copy_(2, positions, value)
            if visible is None:
                heads = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            else:
                heads = F.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
            x = x + attention.o_proj(heads.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.llama.lm_head(body.norm(x[:, -1]))
