"""Times a package that generates text."""

from __future__ import annotations

import statistics
import time
from dataclasses import dataclass

import numpy as np

from buildtool import loader
from buildtool.errors import UsageError
from buildtool.formats.generation import CACHE_PAGES, DECODE, DECODE_ONE, SEQUENCES, TABLE_PAGES
from buildtool.formats.tensor_files import StoredTensor, storage_dtype
from buildtool.messages import suggestion
from buildtool.package.running import Benchmark, as_inputs

_DEFAULTS = {"prompt": 128, "new_tokens": 64, "sequences": 1}
_FEWEST_RUNS = 3  # after one that warms up


@dataclass(frozen=True)
class GenerationBenchmark:
    """Greedy generation from Python, with no stop tokens."""

    model: loader.Model
    sizes: dict[str, int]

    @classmethod
    def of(cls, model: loader.Model, chosen: dict[str, int]) -> GenerationBenchmark:
        assert model.generation
        most = model.generation.max_length
        for name in chosen.keys() - _DEFAULTS.keys():
            raise UsageError(f"generation has no size '{name}'; {suggestion(name, _DEFAULTS, 'sizes')}")
        sizes = {
            name: min(size, max(most // 2, 1 + (name == "new_tokens"))) for name, size in _DEFAULTS.items()
        } | chosen
        if not (sizes["prompt"] > 0 and 2 <= sizes["new_tokens"] <= most - sizes["prompt"] + 1):
            raise UsageError(f"give a prompt and at least 2 new tokens, within this package's max_length of {most}")
        if not 1 <= sizes["sequences"] <= model.generation.max_sequences:
            raise UsageError(f"sequences must lie in 1..{model.generation.max_sequences}")
        return cls(model, sizes)

    def figures(self, seconds: float) -> dict[str, float]:
        """Medians. The time to the first token ends when every sequence has one."""
        runs, deadline = list[tuple[float, float]](), time.monotonic() + seconds
        while len(runs) <= _FEWEST_RUNS or time.monotonic() < deadline:
            runs.append(self._run())
        first, rate = map(statistics.median, zip(*runs[1:], strict=True))
        return {"seconds_to_first_token": first, "tokens_per_second": rate}

    def _run(self) -> tuple[float, float]:
        assert self.model.generation
        count, length, new = (self.sizes[name] for name in ("sequences", "prompt", "new_tokens"))
        prompts = np.random.default_rng(0).integers(self.model.generation.vocabulary // 2, size=(count, length))
        start = time.perf_counter()
        streams = [self.model.stream(prompt, new, stop=[]) for prompt in prompts]
        for stream in streams:
            next(stream)
        middle = time.perf_counter()
        later = sum(1 for stream in streams for _ in stream)
        return middle - start, later / (time.perf_counter() - middle)

    def decoding_step(self) -> Benchmark:
        """The first step after the prompts, to profile."""
        assert self.model.generation
        steps, count = self.model.steps, self.sizes["sequences"]
        entry = steps[DECODE_ONE if count == 1 and DECODE_ONE in steps else DECODE]
        inputs = {spec.name: spec for spec in entry.inputs}
        width, cache = self.sizes["prompt"] // self.model.generation.page_tokens + 1, inputs["cache"]
        tensors = {
            "tokens": StoredTensor("int64", np.zeros((count, 1), np.int64)),
            "starts": StoredTensor("int64", np.full(count, self.sizes["prompt"], np.int64)),
            "table": StoredTensor("int64", np.arange(count * width, dtype=np.int64).reshape(count, width)),
            "cache": StoredTensor(
                cache.dtype, np.zeros((count * width, cache.max_shape[1]), storage_dtype(cache.dtype))
            ),
        }
        if draws := inputs.get("draws"):
            tensors["draws"] = StoredTensor("int32", np.zeros((count, draws.max_shape[1]), np.int32))
        sizes = {SEQUENCES: count, TABLE_PAGES: width, CACHE_PAGES: count * width}
        return Benchmark(self.model, entry, sizes, tensors, as_inputs(tensors))
