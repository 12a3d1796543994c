"""Finds out what each attention layer computes, from one call of the model. Layers are known by their order."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from buildtool.compiler.frontend.generation.interface import CannotGenerate, Products, through_interface
from buildtool.compiler.frontend.generation.operators import is_visible
from buildtool.compiler.ir.graph import PAGE

_SURVEY = "buildtool_survey"
_KNOWN_TENSORS = {"position_ids", "cache_position", "logits_to_keep", "s_aux", "position_bias", "indices"}
_MASKED = -9000.0  # the mildest mask is -10,000, and ALiBi may add to it
_PROBE = 2.0**30  # its square, as a product, leaves no trace of a bias


@dataclass(frozen=True)
class AttentionLayer:
    key_heads: int
    key_size: int
    value_size: int
    scale: float
    softcap: float = 0
    is_cross: bool = False
    window: int = 0
    chunk: int = 0
    bias: Tensor | None = None  # [heads, distances]
    dense_until: int | None = None  # where the layer chooses its keys: up to this length, it chooses all
    products: tuple[int, int] | None = None  # where the model has its own code: the numbers of the two matmuls

    @property
    def key_elements(self) -> int:
        return self.key_heads * PAGE * self.key_size

    @property
    def page_elements(self) -> int:
        return self.key_heads * PAGE * (self.key_size + self.value_size)

    @property
    def is_measured(self) -> bool:
        """Whether this holds only up to the length of the survey's own sequence."""
        return self.bias is not None or self.dense_until is not None or self.products is not None


class Survey:
    """`call` runs the model on one sequence, beside an encoder's output of `encoder_length` where that is not 0."""

    def __init__(self, model: Any, call: Callable[[], object], max_length: int, encoder_length: int) -> None:
        self._model, self._call, self._max_length, self._encoder_length = model, call, max_length, encoder_length
        self._layers: list[AttentionLayer] = []
        self._masks: list[tuple[Tensor, Callable[[], tuple[int, int]]]] = []  # some may never be used

    def through_interface(self) -> list[AttentionLayer]:
        # transformers' own SDPA function leaves out the cap, and the package computes what the loaded model does.
        loaded = AttentionInterface().get(self._model.config.get_text_config()._attn_implementation)
        caps_scores = loaded is None or "softcap" in inspect.signature(loaded).parameters
        AttentionMaskInterface.register(_SURVEY, self._make_mask)
        with through_interface(self._model, _SURVEY, functools.partial(self._attend, caps_scores)):
            self._call()
        return self._layers

    def in_own_code(self) -> list[AttentionLayer]:
        with _Probe(self._note_scores):
            self._call()
        return self._layers

    def _make_mask(
        self, mask_function: Callable[..., Tensor], kv_length: int, local_size: int | None = None, **options: Any
    ) -> Tensor:
        queries = options.get("q_length") or len(options["cache_position"])
        reach = functools.cache(lambda: self._reach(mask_function, local_size))
        self._masks.append((torch.zeros(1, 1, queries, kv_length), reach))
        return self._masks[-1][0]

    def _attend(
        self, caps_scores: bool, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
    ) -> Tensor:
        tensors = {name for name, option in options.items() if isinstance(option, Tensor)}
        if unknown := sorted(tensors - _KNOWN_TENSORS):
            raise CannotGenerate(self._model, f"its attention also takes {', '.join(unknown)}")
        fields: dict[str, Any] = {"softcap": float((caps_scores and options.get("softcap")) or 0)}
        reach = next((reach for mask, reach in self._masks if mask is attention_mask), None)
        if "indices" in tensors and attention_mask is not None:
            hidden = (attention_mask[0] != 0).any(0).tril().any(1)
            fields["dense_until"] = int(hidden.int().argmax()) if hidden.any() else len(hidden)
        elif reach is None and attention_mask is not None:
            raise CannotGenerate(self._model, "it changes its attention mask, or makes its own")
        elif key.shape[2] != self._encoder_length:
            fields["window"], fields["chunk"] = reach() if reach else (options.get("sliding_window") or 0, 0)
        scale = query.shape[-1] ** -0.5 if options.get("scaling") is None else float(options["scaling"])
        self._add(query, key, value, scale, options["position_bias"][0] if "position_bias" in tensors else None, fields)
        return query.new_zeros(*query.shape[:-1], value.shape[-1])

    def _note_scores(self, query: Tensor, key: Tensor, value: Tensor, scores: Tensor, pair: tuple[int, int]) -> None:
        scale, bias = float(scores[0, 0, 0]) / _PROBE**2, scores.clone()
        bias[:, 0, 0] = 0
        self._add(query, key, value, scale, bias, {"products": pair})

    def _add(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None, fields: dict[str, Any]
    ) -> None:
        is_cross = key.shape[2] == self._encoder_length
        has_keys = (is_cross or key.shape[2] == query.shape[2]) and key.shape[:3] == value.shape[:3]
        if not has_keys or query.shape[1] % key.shape[1]:
            raise CannotGenerate(self._model, "its attention does not have one key and one value for each token")
        if bias is not None and is_cross and bias.any():
            raise CannotGenerate(self._model, "its cross-attention has a bias")
        if bias is not None and not is_cross:
            fields = fields | self._by_distance(bias.expand(query.shape[1], -1, -1))
        self._layers.append(
            AttentionLayer(key.shape[1], key.shape[3], value.shape[3], scale, is_cross=is_cross, **fields)
        )

    def _by_distance(self, bias: Tensor) -> dict[str, Any]:
        """A bias [heads, queries, keys] as a table of distances and a window. Softmax ignores what a whole row adds."""
        own, first, last = bias.diagonal(0, 1, 2), bias[:, :, 0], bias[:, -1].flip(1)
        # Of the two places that show each distance, that with the smaller numbers has been rounded less.
        is_finer = own.abs() + first.abs() <= last.abs() + last[:, :1].abs()
        table = torch.where(is_finer, first - own, last - last[:, :1]).clamp(min=_MASKED)
        queries, keys = _edges(bias.shape[1])[:, None], torch.arange(bias.shape[1])
        found = (bias[:, queries[:, 0]] - own[:, queries]).clamp(min=_MASKED)
        if not (torch.isclose(found, table[:, (queries - keys).clamp(min=0)], 1e-5, 2e-3) | (keys > queries)).all():
            raise CannotGenerate(self._model, "its attention's bias depends on more than the distance to a key")
        reach = int((table > _MASKED).any(0).nonzero().max()) + 1
        table, window = table[:, :reach].contiguous(), {"window": reach} if reach < len(keys) else {}
        earlier = (layer.bias for layer in self._layers if layer.bias is not None and torch.equal(layer.bias, table))
        return window | {"bias": next(earlier, table) if table.any() else None}

    def _reach(self, mask_function: Callable[..., Tensor], size: int | None) -> tuple[int, int]:
        """The window and the chunk of a mask, as its own function shows them over the longest sequence."""
        queries, keys = _edges(self._max_length, size or 0)[:, None], torch.arange(self._max_length)[None]
        zero = torch.zeros(1, 1, dtype=torch.int64)
        with contextlib.suppress(IndexError):  # a mask that looks at the tokens knows only those of the survey
            allowed = mask_function(zero, zero, queries, keys)
            for reach in ((0, 0), (size or 0, 0), (0, size or 0)):
                if (allowed == is_visible(queries, keys, *reach)).all():
                    return reach
        raise CannotGenerate(self._model, "its attention mask is not causal, with at most a sliding window or chunks")


def _edges(length: int, size: int = 0) -> Tensor:
    """The positions around which a pattern is likely to change."""
    edges = [0, length - 1, *(1 << bit for bit in range(length.bit_length())), size, 2 * size]
    return (torch.tensor(edges)[:, None] + torch.arange(-2, 3)).clamp(0, length - 1).unique()  # type: ignore[no-any-return]


class _Probe(Products):
    """Makes each product of a query and a key zero, but for the first. The softmax then gets the bias and the scale."""

    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__(1)
        self._note = note
        self._factors: list[Tensor] = []
        self._scores: Tensor | None = None

    def multiply(self, left: Tensor, right: Tensor, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        if self._scores is not None:
            query, key, value = map(self.by_heads, (*self._factors, right))
            self._note(query, key, value, self._scores, (self.count - 1, self.count))
            self._factors, self._scores = [], None
            return left.new_zeros(*left.shape[:-1], right.shape[-1])
        self._factors = [left, right.mT]
        left, right = torch.zeros_like(left), torch.zeros_like(right)
        left[..., 0, 0] = right[..., 0, 0] = _PROBE
        return run(left, right)

    def softmax(self, scores: Tensor) -> None:
        if self._factors:
            query, key = self._factors
            if scores.shape[-1] == key.shape[-2] and scores.shape[:-1].numel() == query.shape[:-1].numel():
                self._scores = scores.reshape(-1, query.shape[-2], key.shape[-2])
