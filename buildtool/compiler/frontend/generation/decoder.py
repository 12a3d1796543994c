"""Calls a model for one step, with its keys, values and state in the generator's pools."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.generation import operators
from buildtool.compiler.frontend.generation.encoder import Encoder, encoded
from buildtool.compiler.frontend.generation.interface import CannotGenerate, OwnAttention, through_interface
from buildtool.compiler.frontend.generation.stand_in_cache import RangesFromLength, StandInCache, cache_argument
from buildtool.compiler.frontend.generation.survey import AttentionLayer
from buildtool.compiler.ir.graph import PAGE

_PAGED = "buildtool_paged"  # it has no mask function, so its models make no mask


@dataclass(frozen=True)
class Decoder:
    layers: Sequence[AttentionLayer]
    encoder: Encoder | None
    cache: StandInCache | None = None
    first_position: int = 0

    @property
    def page_elements(self) -> int:
        """A page holds a sequence's own keys and values, or its encoder's."""
        kinds = ([layer for layer in self.layers if layer.is_cross == is_cross] for is_cross in (False, True))
        return max(PAGE, *(sum(layer.page_elements for layer in layers) for layers in kinds))

    @property
    def state_elements(self) -> int:
        return self.cache.state_elements if self.cache else 0

    def step(self, model: Any, given: Mapping[str, Tensor]) -> Tensor:
        """A row of logits for each token, or for those that are `wanted`. `steps.py` declares what is `given`."""
        tokens, starts, pool = given["tokens"], given["starts"], given["cache"]

        def attend(layer: AttentionLayer, offset: int, query: Tensor, key: Tensor, value: Tensor, sinks: Any) -> Tensor:
            settings = offset, layer.scale, layer.softcap
            if layer.is_cross:
                pages = pool, given["encoder_table"], given["encoder_lengths"]
                return operators.cross_attention(query, *pages, layer.key_heads, layer.value_size, *settings)  # type: ignore[no-any-return]
            operands = query, key, value, pool, given["table"], starts, sinks, layer.bias
            return operators.paged_attention(*operands, *settings, layer.window, layer.chunk)  # type: ignore[no-any-return]

        sequences, count = tokens.shape
        positions = starts[:, None] + torch.arange(self.first_position, self.first_position + count)
        inputs: dict[str, Any] = {} if self.encoder else {"position_ids": positions}
        if self.encoder:
            inputs["encoder_outputs"] = self.encoder.blank(sequences, 1)
            inputs |= {"decoder_position_ids": positions} if _takes(model, "decoder_position_ids") else {}
        with contextlib.ExitStack() as stack:
            if self.cache:
                length = operators.own_length(starts)
                cache = self.cache.opened(length, starts, given.get("state"), given.get("slots"))
                inputs |= {cache_argument(model) or "": cache, "use_cache": True}
                stack.enter_context(RangesFromLength(length, count))
            stack.enter_context(self._attending(model, sequences, attend))
            logits = logits_at(model, tokens, given.get("wanted"), **inputs)
        if self.cache and self.state_elements:
            self.cache.store(cache, given["state"], given["slots"])
        return logits.flatten(0, 1)

    def encode(self, model: Any, source: Tensor, pages: Tensor, pool: Tensor) -> Tensor:
        """Stores the keys and values of cross-attention, and returns their number. Nothing else here is used."""

        def attend(layer: AttentionLayer, offset: int, query: Tensor, key: Tensor, value: Tensor, _: Any) -> Tensor:
            if layer.is_cross:
                operators.store_pages(key[0], pool, pages, offset)
                operators.store_pages(value[0], pool, pages, offset + layer.key_elements)
            return query.new_zeros(*query.shape[:-1], layer.value_size)

        output = encoded(model, source)
        with self._attending(model, 1, attend):
            call(model, torch.zeros(1, 1, dtype=torch.int64), encoder_outputs=output)
        return torch.full((1,), output[0].shape[1])

    def _attending(self, model: Any, sequences: int, attend: Callable[..., Tensor]) -> Any:
        """For one call of the model."""
        pending, offsets = iter(self.layers), {False: 0, True: 0}

        def next_layer(query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any) -> Tensor:
            layer = next(pending, None)
            if layer is None or (attention_mask is not None and layer.dense_until is None):
                raise CannotGenerate(
                    model, "its attention gets a mask of its own making, or runs a varying number of times"
                )
            offset = offsets[layer.is_cross]
            offsets[layer.is_cross] += layer.page_elements
            return attend(layer, offset, query, key, value, options.get("s_aux"))

        if pairs := [layer.products for layer in self.layers if layer.products]:
            return OwnAttention(sequences, pairs, next_layer)
        return through_interface(model, _PAGED, next_layer)


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def call(model: Any, tokens: Tensor, **inputs: Any) -> Any:
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    return model(**{name: tokens, "use_cache": False, **inputs})


def logits_at(model: Any, tokens: Tensor, wanted: Tensor | None, **inputs: Any) -> Tensor:
    """Runs the head only on the `wanted` positions, where the model can."""
    if wanted is not None and _takes(model, "logits_to_keep"):
        inputs, wanted = inputs | {"logits_to_keep": wanted}, None
    logits: Tensor = call(model, tokens, **inputs).logits
    return logits if wanted is None else logits[:, wanted]
