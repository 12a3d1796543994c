"""Times a package that generates text."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from buildtool import loader
from buildtool.errors import UsageError
from buildtool.formats.generation import (
    CACHE_PAGES,
    DECODE,
    DECODE_ONE,
    ENCODE,
    ENCODER_PAGES,
    SEQUENCES,
    STATE_SLOTS,
    TABLE_PAGES,
)
from buildtool.formats.tensor_files import StoredTensor, storage_dtype
from buildtool.loader.library import Generation, TensorInfo
from buildtool.messages import suggestion
from buildtool.package.running import Benchmark, as_inputs

_PROMPT, _NEW_TOKENS = 128, 64
_FEWEST_RUNS = 3  # after one that warms up


@dataclass(frozen=True)
class GenerationBenchmark:
    """Greedy generation from Python, with no stop tokens. An encoder gets the prompt, if it takes tokens."""

    model: loader.Model
    limits: Generation
    encoder_input: TensorInfo | None
    sizes: dict[str, int]

    @classmethod
    def of(cls, model: loader.Model, chosen: dict[str, int]) -> GenerationBenchmark:
        limits = model.generation
        assert limits
        source, most = model.steps[ENCODE].inputs[0] if limits.encoder_input else None, limits.max_length
        defaults = {"prompt": min(_PROMPT, limits.max_encoder_length or most // 2)}
        defaults = {} if source and source.dtype != "int64" else defaults
        defaults |= {"new_tokens": min(_NEW_TOKENS, max(most // 2, 2)), "sequences": 1}
        for name in chosen.keys() - defaults.keys():
            raise UsageError(f"generation has no size '{name}'; {suggestion(name, defaults, 'sizes')}")
        sizes = defaults | chosen
        if source and not 1 <= sizes.get("prompt", 1) <= limits.max_encoder_length:
            raise UsageError(f"prompt must lie in 1..{limits.max_encoder_length}, this package's max_encoder_length")
        before = 1 if source else sizes["prompt"]
        if not (before > 0 and 2 <= sizes["new_tokens"] <= most - before + 1):
            raise UsageError(f"give a prompt and at least 2 new tokens, within this package's max_length of {most}")
        if not 1 <= sizes["sequences"] <= limits.max_sequences:
            raise UsageError(f"sequences must lie in 1..{limits.max_sequences}")
        return cls(model, limits, source, sizes)

    def figures(self, seconds: float) -> dict[str, float]:
        """Medians. The time to the first token ends when every sequence has one."""
        requests = [self._request(np.random.default_rng(number)) for number in range(self.sizes["sequences"])]
        runs, deadline = list[tuple[float, float]](), time.monotonic() + seconds
        while len(runs) <= _FEWEST_RUNS or time.monotonic() < deadline:
            runs.append(self._run(requests))
        first, rate = map(statistics.median, zip(*runs[1:], strict=True))
        return {"seconds_to_first_token": first, "tokens_per_second": rate}

    def _request(self, random: np.random.Generator) -> dict[str, Any]:
        source, vocabulary = self.encoder_input, self.limits.vocabulary
        if source and "prompt" not in self.sizes:
            return {source.name: random.uniform(-1, 1, source.max_shape).astype(np.float32)}
        # Special tokens, which a model may refuse, lie at the ends of a vocabulary.
        tokens = random.integers(vocabulary // 4, vocabulary // 2, self.sizes["prompt"], endpoint=True)
        return {source.name if source else "prompt": tokens}

    def _run(self, requests: list[dict[str, Any]]) -> tuple[float, float]:
        start = time.perf_counter()
        streams = [self.model.stream(max_new_tokens=self.sizes["new_tokens"], stop=[], **each) for each in requests]
        for stream in streams:
            next(stream)
        middle = time.perf_counter()
        later = sum(1 for stream in streams for _ in stream)
        return middle - start, later / (time.perf_counter() - middle)

    def decoding_step(self) -> Benchmark:
        """The first step after the prompts, to profile."""
        steps, count, page = self.model.steps, self.sizes["sequences"], self.limits.page_tokens
        entry = steps[DECODE_ONE if count == 1 and DECODE_ONE in steps else DECODE]
        prompt = self.sizes.get("prompt", self.limits.max_encoder_length)
        length, keys = (1, prompt) if self.encoder_input else (prompt, 0)
        width, encoder_width = length // page + 1, -(-keys // page)
        pages = np.arange(count * (width + encoder_width)).reshape(count, -1)
        given = {"starts": np.full(count, length), "table": pages[:, :width]}
        given |= {"encoder_lengths": np.full(count, keys), "encoder_table": pages[:, width:]}
        given["slots"] = np.arange(2 * count).reshape(count, 2)
        rows, tensors = {"cache": pages.size, "state": 2 * count}, {}
        for spec in entry.inputs:
            values = given.get(spec.name)
            if values is None:
                values = np.zeros((rows.get(spec.name, count), *spec.max_shape[1:]), storage_dtype(spec.dtype))
            tensors[spec.name] = StoredTensor(spec.dtype, np.ascontiguousarray(values))
        sizes = {SEQUENCES: count, TABLE_PAGES: width, CACHE_PAGES: pages.size}
        sizes |= {ENCODER_PAGES: encoder_width, STATE_SLOTS: 2 * count}
        return Benchmark(self.model, entry, sizes, tensors, as_inputs(tensors))
