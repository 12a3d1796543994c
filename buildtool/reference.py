"""Reference cases: inputs with eager's results, small enough to ship in a package.

Generated inputs are stored as seeds and large outputs as a sample. Both rest on NumPy's `RandomState`,
whose streams never change between releases.
"""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from buildtool.errors import Error
from buildtool.tensor_files import Tensor, read_tensors, storage_dtype, write_tensors

FORMAT = 1
SMALLEST_SAMPLE = 256

Errors = dict[str, dict[str, float]]  # by entry, then by output


@dataclass(frozen=True)
class Generated:
    """An input that is made again from its seed."""

    dtype: str
    shape: tuple[int, ...]
    bounds: tuple[float, float] | None
    seed: int

    def tensor(self) -> Tensor:
        random = np.random.RandomState(self.seed)
        if "float" not in self.dtype:
            low, high = self.bounds or (0, 1)
            values: np.ndarray = random.randint(int(low), int(high) + 1, self.shape, np.int64)
        else:
            values = random.uniform(*self.bounds, self.shape) if self.bounds else random.standard_normal(self.shape)
        if self.dtype == "bfloat16":
            values = np.asarray(values, np.float32).view(np.uint32) >> 16
        return Tensor(self.dtype, np.asarray(values).astype(storage_dtype(self.dtype)))


@dataclass(frozen=True)
class Expected:
    shape: tuple[int, ...]
    sample: np.ndarray
    sized_by_data: bool = False


@dataclass(frozen=True)
class Case:
    entry: str
    sizes: dict[str, int]
    inputs: dict[str, Generated | Tensor]
    outputs: dict[str, Expected]
    continues: bool = False  # keeps the state that the case before it left

    def tensors(self) -> dict[str, Tensor]:
        return {name: item.tensor() if isinstance(item, Generated) else item for name, item in self.inputs.items()}

    def __str__(self) -> str:
        return f"{self.entry}({', '.join(f'{name}={size}' for name, size in self.sizes.items())})"


def sample_of(array: np.ndarray, count: int) -> np.ndarray:
    """`count` of the elements, always including those at either end, where the faults of loop tails show."""
    flat = array.reshape(-1)
    if flat.size <= count:
        return flat.copy()
    edge = np.arange(SMALLEST_SAMPLE // 8)
    scattered = np.random.RandomState(0).randint(0, flat.size, count - 2 * edge.size, np.int64)
    return flat[np.concatenate([edge, flat.size - 1 - edge, scattered])]


def write_cases(path: Path, cases: Sequence[Case]) -> None:
    arrays: dict[str, np.ndarray] = {}
    index = []
    for number, case in enumerate(cases):
        inputs = {}
        for name, item in case.inputs.items():
            inputs[name] = asdict(item) if isinstance(item, Generated) else {"dtype": item.dtype}
            if isinstance(item, Tensor):
                arrays[f"{number}.input.{name}"] = item.array
        arrays |= {f"{number}.output.{name}": expected.sample for name, expected in case.outputs.items()}
        shapes = {name: expected.shape for name, expected in case.outputs.items()}
        sized = [name for name, expected in case.outputs.items() if expected.sized_by_data]
        index.append(vars(case) | {"inputs": inputs, "outputs": shapes, "sized_by_data": sized})
    # A tensor, because the safetensors writer does not keep metadata in a stable order.
    arrays["index"] = np.frombuffer(json.dumps({"format": FORMAT, "cases": index}).encode(), np.uint8)
    write_tensors(path, arrays)


def read_cases(path: Path) -> list[Case]:
    stored = read_tensors(path)
    index = json.loads(stored["index"].array.tobytes())
    if index["format"] > FORMAT:
        raise Error(f"{path} has format {index['format']}, newer than {FORMAT}; upgrade buildtool")
    cases = []
    for number, fields in enumerate(index["cases"]):
        inputs = {
            name: Generated(**item) if "seed" in item else Tensor(item["dtype"], stored[f"{number}.input.{name}"].array)
            for name, item in fields["inputs"].items()
        }
        sized = fields.pop("sized_by_data", ())
        outputs = {
            name: Expected(tuple(shape), stored[f"{number}.output.{name}"].array, name in sized)
            for name, shape in fields["outputs"].items()
        }
        cases.append(Case(**fields | {"inputs": inputs, "outputs": outputs}))
    return cases


def pooled_errors(cases: Sequence[Case], run: Callable[[Case], Mapping[str, np.ndarray]]) -> Errors:
    """Each output's relative L2 error over all the cases, which `run` is given in order."""
    pools: dict[tuple[str, str], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    miscounted: dict[tuple[str, str], float] = defaultdict(float)
    for case in cases:
        results = run(case)
        for name, expected in case.outputs.items():
            if expected.sized_by_data and results[name].shape != expected.shape:
                # Rounding has moved an element across a threshold. The rest no longer line up, so only it counts.
                fewer, more = sorted((results[name].size, math.prod(expected.shape)))
                miscounted[case.entry, name] = max(miscounted[case.entry, name], math.sqrt(1 - fewer / max(more, 1)))
                pools[case.entry, name].append((expected.sample, expected.sample))
                continue
            if results[name].shape != expected.shape:
                raise Error(
                    f"{case}: output '{name}' has shape {list(results[name].shape)}, "
                    f"and eager's has {list(expected.shape)}"
                )
            pools[case.entry, name].append((sample_of(results[name], expected.sample.size), expected.sample))
    errors: Errors = {}
    for (entry, name), pairs in pools.items():
        actual, wanted = (np.concatenate(side) for side in zip(*pairs, strict=True))
        errors.setdefault(entry, {})[name] = max(relative_error(actual, wanted), miscounted[entry, name])
    return errors


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Infinite unless NaNs and infinities agree; absolute where `expected` is all zeros."""
    actual, expected = actual.astype(np.float64).reshape(-1), expected.astype(np.float64).reshape(-1)
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True) or not np.isfinite(actual[finite]).all():
        return math.inf
    actual, expected = actual[finite], expected[finite]
    scale = np.abs(expected).max(initial=0) or 1  # keeps the squares within range
    with np.errstate(over="ignore"):
        difference, size = np.square(actual / scale - expected / scale).sum(), np.square(expected / scale).sum()
    return math.sqrt(difference / (size or 1))
