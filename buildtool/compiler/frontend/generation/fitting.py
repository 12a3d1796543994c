"""Finds a way to call a model in steps that gives the logits of one plain call, or refuses the model."""

from __future__ import annotations

import bisect
import contextlib
import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.blame import summary
from buildtool.compiler.frontend.generation.decoder import Decoder, call, logits_at
from buildtool.compiler.frontend.generation.encoder import Encoder, embedded_tokens, encoded
from buildtool.compiler.frontend.generation.interface import CannotGenerate
from buildtool.compiler.frontend.generation.stand_in_cache import StandInCache, cache_argument
from buildtool.compiler.frontend.generation.survey import AttentionLayer, Survey
from buildtool.compiler.frontend.request import GenerateRequest
from buildtool.compiler.ir.graph import PAGE
from buildtool.errors import CompileError, Error

_DEFAULT_LENGTH = 8192
_DEFAULT_MEASURED_LENGTH = 2048  # where the survey has to run the longest sequence
_LIMITS = "max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len"
_SAME = 1e-3  # the relative difference that rounding may explain
_TRIED_TOKENS = 12


class Fitting:
    def __init__(self, model: Any, request: GenerateRequest) -> None:
        if not hasattr(model, "can_generate") or not model.can_generate():
            raise CannotGenerate(model, "it is not a generating class of transformers, such as AutoModelForCausalLM's")
        has_encoder = model.config.is_encoder_decoder
        if request.max_encoder_length and not has_encoder:
            raise CompileError(
                f"generate.max_encoder_length: leave it out, since {type(model).__name__} has no encoder"
            )
        config = getattr(model.get_decoder(), "config", model.config) if has_encoder else model.config.get_text_config()
        limits = (getattr(config, name, None) or 0 for name in _LIMITS)
        own_limit = next((limit for limit in limits if limit > 0), _DEFAULT_LENGTH)
        self._model, self._is_default = model, not request.max_length
        self.max_length: int = request.max_length or min(own_limit, _DEFAULT_LENGTH)
        self._padding: int | None = getattr(config, "pad_token_id", None)
        try:
            with torch.no_grad():
                self.token_limit = embedded_tokens(model, model.get_decoder() if has_encoder else model)
                self._encoder = Encoder(model, request.max_encoder_length) if has_encoder else None
                self._fit()
        except Error:
            raise
        except Exception as error:
            raise CannotGenerate(model, f"it fails when it is called in steps: {summary(error)}") from None

    def _fit(self) -> None:
        self._source = self._encoder.example(7) if self._encoder else None
        self._beside = {} if self._source is None else {"encoder_outputs": encoded(self._model, self._source)}
        tokens = self._tokens(min(_TRIED_TOKENS, self.max_length))
        count, expected = tokens.shape[1], self._whole(tokens)
        pieces = sorted({0, count // 3, 2 * count // 3, count - 1, count})
        self.decoder = self._chosen(self._survey(count), tokens, expected, pieces)
        # Some recurrent layers forget their state when they get several tokens.
        self.takes_chunks = not self.decoder.state_elements or self._agrees(self.decoder, tokens, expected, pieces)
        self.refused_token = self._uncounted_padding(tokens)
        self._require_every_position()
        if any(layer.is_measured for layer in self.decoder.layers):
            self._survey_longest()

    def _tokens(self, count: int, sequences: int = 1) -> Tensor:
        tokens = torch.randint(self.token_limit, (sequences, count), generator=torch.Generator().manual_seed(0))
        return (
            tokens if self._padding is None else tokens.where(tokens != self._padding, (tokens + 1) % self.token_limit)
        )

    def _whole(self, tokens: Tensor) -> Tensor:
        return logits_at(self._model, tokens, None, **self._beside)[0].float()

    def _blank(self, sequences: int, length: int) -> dict[str, Any]:
        return {"encoder_outputs": self._encoder.blank(sequences, length)} if self._encoder else {}

    def _survey(self, count: int) -> list[AttentionLayer]:
        keys = 0 if not self._encoder else 2 if count == 3 else 3  # by their number, cross-attention is told apart

        def run() -> None:
            logits_at(self._model, self._tokens(count), torch.tensor([0]), **self._blank(1, keys))

        survey = Survey(self._model, run, self.max_length, keys)
        return survey.through_interface() or survey.in_own_code()

    # ---- how to call it ----

    def _chosen(self, layers: list[AttentionLayer], tokens: Tensor, expected: Tensor, pieces: Sequence[int]) -> Decoder:
        plain, cache = Decoder(layers, self._encoder), self._stand_in_cache()
        cached = replace(plain, cache=cache)
        if cached.state_elements:
            choices, pieces = [cached], range(tokens.shape[1] + 1)
        elif not layers:
            raise CannotGenerate(self._model, "it has neither attention nor a state in one of transformers' caches")
        else:
            # Where position 0 is that of padding, the first token comes after it.
            shifted = [] if self._padding is None else [replace(plain, first_position=self._padding + 1)]
            choices = [plain, *shifted, *[cached] * bool(cache)]
        failures = []
        for choice in choices:
            try:
                if self._agrees(choice, tokens, expected, pieces):
                    return cached if choice is plain and cache and self._reads_length(plain, cached) else choice
            except Exception as error:
                failures.append(error)
        if len(failures) == len(choices):
            raise failures[0]
        raise CannotGenerate(
            self._model,
            "its logits differ when it gets a sequence in pieces. It may attend to later tokens, or keep a state or "
            "count positions in a way of its own",
        )

    def _stand_in_cache(self) -> StandInCache | None:
        if not (name := cache_argument(self._model)):
            return None
        with contextlib.suppress(Exception):  # then it has to do without
            shapes = (1, min(3, self.max_length - 1)), (2, min(5, self.max_length))
            calls = (call(self._model, self._tokens(n, b), use_cache=True, **self._blank(b, b)) for b, n in shapes)
            return StandInCache(*(output[name] for output in calls))
        return None

    def _reads_length(self, plain: Decoder, cached: Decoder) -> bool:
        """Whether the cache's length matters at all: late in a sequence, or too little to be told from rounding."""
        positions = 0, 1, self.max_length - 1
        with contextlib.suppress(Exception):
            logits = []
            for decoder in (plain, cached):
                pools = _Pools(self._model, decoder, self._source)
                logits.append([pools.step(self._tokens(n + 1)[:, -1:], [at]) for n, at in enumerate(positions)])
            return not torch.allclose(*map(torch.cat, logits), rtol=1e-6, atol=1e-7)  # type: ignore[call-arg]
        return False

    def _agrees(self, decoder: Decoder, tokens: Tensor, expected: Tensor, cuts: Sequence[int]) -> bool:
        pools, spans = _Pools(self._model, decoder, self._source), itertools.pairwise(cuts)
        return all(_are_close(pools.step(tokens[:, start:end], [start]), expected[start:end]) for start, end in spans)

    def _uncounted_padding(self, tokens: Tensor) -> int | None:
        """The padding token, if the model gives it no position of its own."""
        if self._padding is None or not 0 <= self._padding < self.token_limit:
            return None
        padded = tokens[:, :3].index_fill(1, torch.tensor([1]), self._padding)
        return (
            None
            if self._agrees(self.decoder, padded, self._whole(padded), range(len(padded[0]) + 1))
            else self._padding
        )

    # ---- how long a sequence may be ----

    def _require_every_position(self) -> None:
        """The last position must exist, and a sequence that is there must not change the others in its step."""
        count = min(8, self.max_length - 1)
        tokens, pools = self._tokens(count + 1), _Pools(self._model, self.decoder, self._source)
        for start, end in itertools.pairwise((0, count) if self.takes_chunks else range(count + 1)):
            pools.step(tokens[:, start:end], [start])

        def beside(position: int) -> Tensor:
            if self.decoder.cache:  # in eager, a step has only the first sequence's length
                pools.copy().step(tokens[:, count:], [position])
            return pools.copy().step(tokens[:, count:].repeat(2, 1), [count, position])[0]

        def fails(position: int) -> bool:
            try:
                return not _are_close(beside(position), expected)
            except (IndexError, RuntimeError):
                return True

        expected = beside(0)
        if fails(self.max_length - 1):
            most = bisect.bisect_left(range(self.max_length), True, key=fails)
            self._limit(most, "has no positions, or changes how it encodes all of them")

    def _survey_longest(self) -> None:
        if self._is_default:
            self.max_length = min(self.max_length, _DEFAULT_MEASURED_LENGTH)
        try:
            layers = self._survey(self.max_length)
        except (IndexError, RuntimeError) as error:
            raise CompileError(
                f"generate.max_length: lower it, since {type(self._model).__name__} fails on {self.max_length} "
                f"tokens: {summary(error)}"
            ) from None
        dense = min((layer.dense_until for layer in layers if layer.dense_until is not None), default=self.max_length)
        if dense < self.max_length:
            self._limit(dense, "attends only to keys that it chooses")
        self.decoder = replace(self.decoder, layers=layers)

    def _limit(self, most: int, reason: str) -> None:
        if not self._is_default or most < 2:
            name = type(self._model).__name__
            raise CompileError(f"generate.max_length: set it to {most} or less. Beyond that, {name} {reason}")
        self.max_length = most


class _Pools:
    """What the runtime's generator holds, for two sequences of a page each."""

    def __init__(self, model: Any, decoder: Decoder, source: Tensor | None) -> None:
        self._model, self._decoder = model, decoder
        pages = math.ceil(decoder.encoder.max_length / PAGE) if decoder.encoder else 0
        pages = min(pages, 1) if decoder.encoder and decoder.encoder.token_limit else pages
        self._pools = {"cache": torch.zeros(2 + pages, decoder.page_elements)}
        self._pools["state"] = torch.zeros(2, decoder.state_elements)
        self._rows = {"table": torch.tensor([[0], [1]]), "slots": torch.tensor([[0, 0], [1, 1]])}
        if source is not None:
            table = torch.arange(2, 2 + pages)
            keys = decoder.encode(model, source, table, self._pools["cache"])
            self._rows |= {"encoder_table": table.repeat(2, 1), "encoder_lengths": keys.repeat(2)}

    def copy(self) -> _Pools:
        twin = copy.copy(self)
        twin._pools = {name: pool.clone() for name, pool in self._pools.items()}
        return twin

    def step(self, tokens: Tensor, starts: list[int]) -> Tensor:
        given = {name: rows[: len(starts)] for name, rows in self._rows.items()} | self._pools
        return self._decoder.step(self._model, given | {"tokens": tokens, "starts": torch.tensor(starts)}).float()


def _are_close(found: Tensor, expected: Tensor) -> bool:
    spread = float((expected - expected.median()).abs().median())  # leaves out the logits that a model masks
    return found.shape == expected.shape and torch.allclose(found, expected, 0, _SAME * spread)
