"""Runs a package, to check it against its reference cases or to time it."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from buildtool import loader
from buildtool.errors import Error, UsageError
from buildtool.formats.generation import GENERATE
from buildtool.formats.tensor_files import StoredTensor
from buildtool.loader.tensors import widen_bfloat16
from buildtool.messages import suggestion
from buildtool.package.manifest import dim_text
from buildtool.recipe.shapes import parse_extent
from buildtool.reference import Case, Generated, References, pooled_errors, read_cases, read_references
from buildtool.reference.cases import WRITTEN
from buildtool.reference.generation import INPUTS, context_lengths, encoder_inputs
from buildtool.reference.measures import Measures, measured, sketched

_REFERENCE = "reference.safetensors"
_WARM_UP_CALLS = 3
_FEWEST_CALLS = 5
_MOST_CALLS = 1_000_000


def as_inputs(tensors: Mapping[str, StoredTensor]) -> dict[str, np.ndarray]:
    """Copies, since a model may write to its inputs."""
    return {name: _as_input(StoredTensor(dtype, array.copy())) for name, (dtype, array) in tensors.items()}


def _as_input(tensor: StoredTensor) -> np.ndarray:
    return loader.bfloat16(tensor.array) if tensor.dtype == "bfloat16" else tensor.array


def measure_errors(folder: Path, progress: Callable[[str, int, int], None]) -> Measures:
    """The library's errors against eager's results in the package."""
    return errors_of(loader.load(folder), read_references(folder / _REFERENCE), progress)


def errors_of(model: loader.Model, references: References, progress: Callable[[str, int, int], None]) -> Measures:
    context, cases = model.context(), references.cases
    done = iter(range(len(cases)))

    def run(case: Case) -> Mapping[str, np.ndarray]:
        progress("checking against eager", next(done), len(cases))
        if not case.continues:
            context.reset()
        tensors = case.tensors()
        given = {name: StoredTensor(dtype, array.copy()) for name, (dtype, array) in tensors.items()}
        try:
            if case.entry == GENERATE and model.generation:
                return {"logits": _generated_logits(model, *(given[name].array for name in INPUTS))}
            results = context.entries[case.entry](**{name: _as_input(tensor) for name, tensor in given.items()})
        except Error as error:
            raise Error(f"{case} runs in eager, and fails in the library: {error}") from None
        for name, (dtype, array) in given.items():
            if WRITTEN + name in case.outputs:
                results[WRITTEN + name] = widen_bfloat16(array) if dtype == "bfloat16" else array
            elif references.format > 1 and array.tobytes() != tensors[name].array.tobytes():
                raise Error(f"{case}: the library changes its input '{name}', and eager does not")
        return results

    return Measures(pooled_errors(cases, run)) if references.format == 1 else measured(cases, sketched(cases, run))


def _generated_logits(
    model: loader.Model, context: np.ndarray, scored: np.ndarray, decoded: np.ndarray, encoded: np.ndarray
) -> np.ndarray:
    assert model.generation
    with contextlib.ExitStack() as stack:
        inputs = [{model.generation.encoder_input: row} for row in encoder_inputs(encoded)] or [{}]
        sequences = [stack.enter_context(model.sequence(**each)) for each in inputs]
        sequences += [stack.enter_context(sequences[n % len(inputs)].fork()) for n in range(len(inputs), len(context))]
        for sequence, tokens, length in zip(sequences, context, context_lengths(*context.shape), strict=True):
            if length:
                sequence.append(tokens[:length])
        first = np.stack([each.append(row, all_logits=True) for each, row in zip(sequences, scored, strict=True)])
        later = np.stack([model.step(sequences, tokens) for tokens in decoded.T], 1)
    return np.concatenate([first, later], 1)


def choose_entry(model: loader.Model, name: str | None) -> loader.Entry:
    if not model.entries:
        raise UsageError("this package only generates text, and has no entry to call")
    name = name or ("forward" if len(model.entries) > 1 else next(iter(model.entries)))
    if name not in model.entries:
        raise UsageError(f"there is no entry '{name}'; choose one with --entry: {', '.join(model.entries)}")
    return model.entries[name]


@dataclass(frozen=True)
class Benchmark:
    """One entry of a package, with generated inputs of chosen sizes."""

    model: loader.Model
    entry: loader.Entry
    sizes: dict[str, int]
    tensors: dict[str, StoredTensor]
    inputs: Mapping[str, Any]  # the tensors, as calls are given them

    @classmethod
    def of(
        cls, folder: Path, manifest: dict[str, Any], entry_name: str | None, chosen: dict[str, int], threads: int | None
    ) -> Benchmark:
        """A size that is not `chosen` comes from the first tuning point."""
        dims = {dim["name"]: dim for dim in manifest["dims"]}
        for name, size in chosen.items():
            if name not in dims:
                raise UsageError(f"there is no dim '{name}'; {suggestion(name, dims, 'dims')}")
            if size not in range(dims[name]["min"], dims[name]["max"] + 1, dims[name]["multiple_of"]):
                raise UsageError(f"{name}={size} is outside this package's {dim_text(dims[name])}")
        model = loader.load(folder, threads=threads)
        entry = choose_entry(model, entry_name)
        cases = [case for case in read_cases(folder / _REFERENCE) if case.entry == entry.name]
        defaults = {**cases[0].sizes, **next(iter(manifest["tuning"]["points"]), {}), **chosen}
        sizes = {name: defaults[name] for name in cases[0].sizes}
        tensors = {}
        for info in entry.inputs:
            if not isinstance(recipe := cases[0].inputs[info.name], Generated):
                tensors = _example_at(cases, sizes)
                break
            shape = tuple(extent.at(sizes) for extent in map(parse_extent, info.shape) if extent)
            tensors[info.name] = replace(recipe, shape=shape).tensor()
        return cls(model, entry, sizes, tensors, as_inputs(tensors))

    def latencies(self, seconds: float) -> list[float]:
        def timed() -> float:
            start = time.perf_counter()
            self.entry(**self.inputs)
            return time.perf_counter() - start

        return self._repeat(timed, seconds)

    def profile(self, seconds: float) -> list[tuple[str, int, float]]:
        """Each kernel's name, its launches in one call and their median time together, slowest first."""
        runs = self._repeat(lambda: self.entry.profile(**self.inputs), seconds)
        times: dict[str, list[float]] = defaultdict(list)
        for launch in zip(*runs, strict=True):
            times[launch[0][0]].append(statistics.median(taken for _, taken in launch))
        return sorted(((name, len(each), sum(each)) for name, each in times.items()), key=lambda row: -row[2])

    def _repeat(self, call: Callable[[], Any], seconds: float) -> list[Any]:
        results: list[Any] = []
        deadline = time.monotonic() + seconds
        while len(results) < _WARM_UP_CALLS + _FEWEST_CALLS or (
            time.monotonic() < deadline and len(results) < _MOST_CALLS
        ):
            self.model.reset()
            results.append(call())
        return results[_WARM_UP_CALLS:]


def _example_at(cases: list[Case], sizes: dict[str, int]) -> dict[str, StoredTensor]:
    """A package cannot call its recipe's `examples`, but it holds what they gave."""
    if found := next((case for case in cases if case.sizes == sizes), None):
        return found.tensors()
    held = dict.fromkeys(" ".join(f"{name}={size}" for name, size in case.sizes.items()) for case in cases)
    raise UsageError(f"this package's inputs come from 'examples', and it holds them only for {'; '.join(held)}")
