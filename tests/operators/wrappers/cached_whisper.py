"""Whisper from transformers, with its cross-attention and self-attention KV caches in buffers."""

import torch
import torch.nn.functional as F
from transformers import WhisperForConditionalGeneration


def _heads(attention, x):
    return x.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)


def _keys_and_values(attention, x):
    return torch.stack([_heads(attention, attention.k_proj(x)), _heads(attention, attention.v_proj(x))])


def _attend(attention, x, cache, visible=None):
    heads = F.scaled_dot_product_attention(_heads(attention, attention.q_proj(x)), cache[0], cache[1], visible)
    return attention.out_proj(heads.transpose(1, 2).flatten(2))


class CachedWhisper(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.whisper = WhisperForConditionalGeneration.from_pretrained(source, dtype=torch.float32)
        config = self.whisper.config
        layers, heads = config.decoder_layers, config.decoder_attention_heads
        for name, positions in (("audio", config.max_source_positions), ("text", config.max_target_positions)):
            self.register_buffer(name, torch.zeros(layers, 2, 1, heads, positions, config.d_model // heads))
        self.register_buffer("length", torch.zeros(1, dtype=torch.int64))

    def encode(self, features):
        """Starts a new transcript of 30 seconds of log-mel features."""
        encoded = self.whisper.model.encoder(features).last_hidden_state
        for layer, audio in zip(self.whisper.model.decoder.layers, self.audio, strict=True):
            audio.copy_(_keys_and_values(layer.encoder_attn, encoded))
        self.length.zero_()
        return encoded

    def decode(self, token):
        """Adds one token, and gives the logits of the next."""
        decoder, position = self.whisper.model.decoder, self.length.clone()
        self.length += 1
        visible = torch.arange(self.text.shape[4])[None] <= position
        x = decoder.embed_tokens(token) + decoder.embed_positions.weight[position]
        for layer, audio, text in zip(decoder.layers, self.audio, self.text, strict=True):
            normed = layer.self_attn_layer_norm(x)
            text.index_copy_(3, position, _keys_and_values(layer.self_attn, normed))
            x = x + _attend(layer.self_attn, normed, text, visible)
            x = x + _attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), audio)
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return self.whisper.proj_out(decoder.layer_norm(x[:, -1]))
