"""The settings of a model's `generation_config` that rule out tokens. The steps apply them before sampling."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.generation.interface import CannotGenerate

# The bits of a row's `rules`, as runtime/generator.h has them. With none, its logits are the model's own.
_SAMPLED, _FIRST_NEW, _SECOND, _LAST = 1, 2, 4, 8
# Settings that would change greedy tokens, each with the value at which it does nothing.
_NOT_APPLIED = {
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "forced_decoder_ids": [],
}


class TokenRules:
    """`refused` is a token that cannot be fed back."""

    def __init__(self, model: Any, refused: int | None) -> None:
        def tokens(name: str) -> list[int]:
            return listed(getattr(model.generation_config, name, None))

        # In transformers' order.
        forced = {_SECOND: tokens("forced_bos_token_id"), _LAST: tokens("forced_eos_token_id")}
        suppressed = {
            _SAMPLED: tokens("suppress_tokens") + listed(refused),
            _FIRST_NEW: tokens("begin_suppress_tokens"),
        }
        self._forced = {bit: ids for bit, ids in forced.items() if ids}
        self._suppressed = {bit: ids for bit, ids in suppressed.items() if ids}

    def __bool__(self) -> bool:
        return bool(self._forced or self._suppressed)

    def applied(self, logits: Tensor, rules: Tensor) -> Tensor:
        for bit, ids in self._forced.items():
            only = torch.where(_among(ids, logits.shape[1]), 0, -math.inf).to(logits.dtype)
            logits = torch.where(rules[:, None] & bit != 0, only, logits)
        for bit, ids in self._suppressed.items():
            logits = logits.masked_fill((rules[:, None] & bit != 0) & _among(ids, logits.shape[1]), -math.inf)
        return logits


def _among(ids: list[int], vocabulary: int) -> Tensor:
    return (torch.arange(vocabulary)[:, None] == torch.tensor(ids)).any(1)


def listed(tokens: Any) -> list[int]:
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else list(tokens)


def start_token(model: Any) -> int:
    """What an encoder-decoder's sequences begin with."""
    configs, names = (model.generation_config, model.config), ("decoder_start_token_id", "bos_token_id")
    for token in (getattr(config, name, None) for name in names for config in configs):
        if isinstance(token, int):
            return token
    raise CannotGenerate(model, "its config has no decoder_start_token_id; set one in model.args")


def settings_left_out(model: Any) -> list[str]:
    config = model.generation_config
    return [name for name, idle in _NOT_APPLIED.items() if getattr(config, name, None) not in (None, idle)]
