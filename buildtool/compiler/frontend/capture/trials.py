"""Single calls of the eager model, and comparison of their outcomes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.capture.state import State
from buildtool.compiler.frontend.eager.examples import Sizes, example_inputs, spelled
from buildtool.compiler.frontend.eager.model import EagerModel
from buildtool.compiler.frontend.request import EntryRequest
from buildtool.compiler.frontend.tensors import to_numpy

_POOLED, _ELEMENTWISE = 1e-4, 1e-2  # what rounding may explain, relative to the values' magnitude
_SENTINEL = 9e3  # masks use numbers from -1e4 down, which must not set the scale for the rest


@dataclass(frozen=True)
class Trial:
    entry: EntryRequest
    sizes: Sizes
    seed: int = 0

    def inputs(self) -> dict[str, torch.Tensor]:
        return example_inputs(self.entry, self.sizes, self.seed)


@dataclass(frozen=True)
class Outcome:
    """A call's outputs and side effects."""

    outputs: dict[str, np.ndarray]
    inputs: dict[str, np.ndarray]
    state: dict[str, np.ndarray]
    generator: int  # a hash of the state in which it left torch's generator

    def difference(self, other: Outcome) -> str | None:
        if list(self.outputs) != list(other.outputs):
            return "it returns other outputs"
        pairs = [(f"output '{name}'", value, other.outputs[name]) for name, value in self.outputs.items()]
        pairs += [
            (f"input '{name}', which it writes,", value, other.inputs[name]) for name, value in self.inputs.items()
        ]
        shared = [name for name in self.state if name in other.state]
        pairs += [(f"its state {name}", self.state[name], other.state[name]) for name in shared]
        for what, mine, theirs in pairs:
            if (mine.shape, mine.dtype) != (theirs.shape, theirs.dtype):
                return f"{what} has another {'dtype' if mine.shape == theirs.shape else 'shape'}"
            if not _close(mine, theirs):
                return f"{what} differs"
        return None


def _close(first: np.ndarray, second: np.ndarray) -> bool:
    if np.array_equal(first, second):
        return True
    finite = np.isfinite(second)
    if first.dtype.kind not in "fc" or not np.array_equal(first[~finite], second[~finite], equal_nan=True):
        return False
    wide = np.result_type(first, np.float64)
    size, error = np.abs(second[finite].astype(wide)), np.abs(first[finite].astype(wide) - second[finite])
    ordinary = size < _SENTINEL
    typical = np.sqrt(np.square(size[ordinary]).sum() / max(ordinary.sum(), 1))
    with np.errstate(all="ignore"):
        shares = np.where(error == 0, 0, error / np.maximum(size, typical))
        return bool(shares.max(initial=0) <= _ELEMENTWISE and np.square(shares).sum() <= _POOLED**2 * shares.size)


Run = Callable[[Mapping[str, torch.Tensor]], Mapping[str, np.ndarray]]


def observe(eager: EagerModel, state: State, trial: Trial, run: Run | None = None) -> Outcome:
    """Makes the call in the model's current state. Every call draws the same random numbers from torch."""
    inputs = trial.inputs()
    blame = (
        f"the model fails in eager at {spelled(trial.sizes)} (check 'dims' and the inputs' 'range', or give 'examples')"
    )
    with torch.random.fork_rng(devices=()):
        if run:
            outputs = run(inputs)
        else:
            with blamed_on_model(blame):
                outputs = eager.run(trial.entry.name, inputs, gradients=False)
        generator = hash(torch.get_rng_state().numpy().tobytes())
    copies = {name: value.copy() for name, value in outputs.items()}
    return Outcome(copies, _arrays(inputs), _arrays(state.values()), generator)


def _arrays(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: to_numpy(tensor).copy() for name, tensor in tensors.items()}
