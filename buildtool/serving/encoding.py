"""Runs an entry on texts: what embeddings, rerankers and classifiers have in common."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from buildtool.errors import Error
from buildtool.loader import Dim, Model
from buildtool.serving.batching import Batcher, Tensors
from buildtool.serving.http import Refusal
from buildtool.text.assets import read_settings
from buildtool.text.completion import TooLongError
from buildtool.text.tokenizer import Side, Text, Tokenizer

EMBEDDING, LOGITS = "sentence_embedding", "logits"
MOST_TEXTS = 2048  # in a request

_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
Row = tuple[list[int], list[int] | None]  # a text's tokens, and which of a pair each belongs to


def takes_text(batcher: Batcher) -> bool:
    inputs = batcher.entry.inputs
    names = {info.name for info in inputs}
    return "input_ids" in names and names <= _INPUTS and {len(info.shape) for info in inputs} == {2}


class Encoder:
    def __init__(self, model: Model, batcher: Batcher, tokenizer: Tokenizer, assets: Path) -> None:
        self._name, self._batcher, self._tokenizer = model.name, batcher, tokenizer
        self._dtypes = {info.name: info.dtype for info in batcher.entry.inputs}
        self._rows, self._length = (_sizes(model, extent) for extent in batcher.entry.inputs[0].shape)
        self.widths = {info.name: info.max_shape[1] for info in batcher.entry.outputs if _is_row(info.shape)}
        self.config = read_settings(assets, "config.json")
        self._pad = next(
            each for each in (self.config.get("pad_token_id"), tokenizer.id_of("pad_token"), 0) if each is not None
        )
        sentences = read_settings(assets, "sentence_bert_config.json") if EMBEDDING in self.widths else {}
        prompts = read_settings(assets, "config_sentence_transformers.json") if EMBEDDING in self.widths else {}
        self._prompt: str = (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")) or ""
        self._lowers = bool(sentences.get("do_lower_case"))
        trained = sentences.get("max_seq_length") or tokenizer.settings.get("model_max_length")
        self._longest = int(min(self._length.max, trained or self._length.max))

    def tokenized(self, texts: Sequence[Text], cut: Side | None = None) -> list[Row]:
        if self._prompt or self._lowers:
            texts = [self._prepared(text) if isinstance(text, str) else text for text in texts]
        encodings = self._tokenizer.encode(texts, cut=cut and (self._longest, cut))
        rows: list[Row] = [(each.ids, each.type_ids) for each in encodings]
        wanted = self.config.get("type_vocab_size", 0) > 1 and self.config.get("model_type") != "distilbert"
        if wanted and "token_type_ids" not in self._dtypes and any(any(kinds or ()) for _, kinds in rows):
            raise Error(
                f"{self._name} cannot tell the texts of a pair apart; add token_type_ids to its recipe's inputs"
            )
        return rows

    async def run(self, rows: Sequence[Row], output: str) -> list[np.ndarray]:
        for number, (tokens, _) in enumerate(rows):
            if not tokens:
                raise Error(f"input {number} has no tokens")
            if len(tokens) > self._longest:
                raise TooLongError(
                    f"input {number} has {len(tokens)} tokens, and {self._name} takes at most {self._longest}; "
                    "shorten it, or set truncate"
                )
        results: dict[int, np.ndarray] = {}
        # A long request queues a part at a time, so that others get their turn.
        order, part = sorted(range(len(rows)), key=lambda at: len(rows[at][0])), 2 * self._batcher.most_rows
        for numbers in (order[start : start + part] for start in range(0, len(order), part)):
            futures = self._batcher.submit([self._tensors(rows[number]) for number in numbers], [output])
            try:
                for number, future in zip(numbers, futures, strict=True):
                    results[number] = (await future)[output][0].astype(np.float32, copy=False)
            finally:
                _abandon(futures)
        if not all(np.isfinite(result).all() for result in results.values()):
            raise Refusal(500, f"{self._name} gave NaN or infinity")
        return [results[number] for number in range(len(rows))]

    def _prepared(self, text: str) -> str:
        return (self._prompt + text).lower() if self._lowers else self._prompt + text

    def _tensors(self, row: Row) -> Tensors:
        """In the smallest shape that the package takes."""
        tokens, kinds = row
        length = max(len(tokens) + -len(tokens) % self._length.multiple_of, self._length.min)
        if (padding := length - len(tokens)) and "attention_mask" not in self._dtypes:
            raise Error(f"{self._name} takes no length of {len(tokens)} tokens, and has no attention_mask to pad with")
        values = {
            "input_ids": tokens + [self._pad] * padding,
            "attention_mask": [1] * len(tokens) + [0] * padding,
            "token_type_ids": (kinds or [0] * len(tokens)) + [0] * padding,
        }
        try:
            return {
                name: np.array([values[name]] * max(self._rows.min, 1), kind) for name, kind in self._dtypes.items()
            }
        except OverflowError:
            raise Error("a token id is out of range") from None


def _sizes(model: Model, extent: int | str) -> Dim:
    if isinstance(extent, int):
        return Dim("", extent, extent, 1)
    return model.dims.get(extent) or Dim(extent, 1, 2**31, 1)  # the library checks an expression


def _is_row(shape: tuple[int | str, ...]) -> bool:
    return len(shape) == 2 and isinstance(shape[1], int)


def _abandon(futures: Sequence[asyncio.Future[Any]]) -> None:
    for future in futures:
        if not future.cancel() and not future.cancelled():
            future.exception()  # or asyncio would log that nobody saw it
