"""Runs the user's model in eager PyTorch, each time from the state in which it was loaded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from buildtool.compiler.frontend.calling import FlatEntry
from buildtool.compiler.frontend.request import EntryRequest
from buildtool.tensor_files import Tensor


def to_torch(tensor: Tensor) -> torch.Tensor:
    """A copy, since a model may write to its inputs."""
    copied = torch.from_numpy(tensor.array.copy())
    return copied.view(torch.bfloat16) if tensor.dtype == "bfloat16" else copied


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


class EagerModel:
    def __init__(self, model: torch.nn.Module, entries: Sequence[EntryRequest]) -> None:
        self.entries = {entry.name: FlatEntry(model, entry) for entry in entries}
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]

    @torch.no_grad()
    def reset(self) -> bool:
        """Restores the buffers, and says whether any had changed."""
        changed = False
        for module, name, buffer, original in self._buffers:
            if getattr(module, name) is not buffer or not torch.equal(buffer, original):
                changed = True
                setattr(module, name, buffer.copy_(original))
        return changed

    @torch.no_grad()
    def run(self, entry: str, inputs: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
        """The results may share memory with the model's state, so they last only until the next call or reset."""
        flat = self.entries[entry]
        outputs = flat.named_outputs([inputs[tensor.name] for tensor in flat.entry.tensors])
        return {name: to_numpy(value) for name, value in outputs.items()}
