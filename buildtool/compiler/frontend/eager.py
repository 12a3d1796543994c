"""Runs the user's model in eager PyTorch, each time from the state in which it was loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from buildtool.compiler.frontend.calling import FlatEntry
from buildtool.compiler.frontend.graph_running import GraphRunner, Observer
from buildtool.compiler.frontend.operators.randomness import SeededDraws
from buildtool.compiler.frontend.request import EntryRequest
from buildtool.compiler.frontend.tensors import to_numpy
from buildtool.compiler.frontend.translate import ExportedEntry
from buildtool.compiler.frontend.triton_kernels import intercepted_launches
from buildtool.errors import CompileError


class EagerModel:
    """Where a pass has rewritten one of `exported`, that graph runs in place of the model's Python."""

    def __init__(
        self,
        model: torch.nn.Module,
        entries: Sequence[EntryRequest],
        exported: Sequence[ExportedEntry] = (),
        draws_as_compiled: bool = False,
    ) -> None:
        self.model, self.entries = model, {entry.name: FlatEntry(model, entry) for entry in entries}
        self.runner: GraphRunner | None = None  # of the last call, if that was a graph's
        self._rewritten = {entry.name: entry for entry in exported if entry.is_rewritten}
        self._draws_as_compiled, self._calls_that_drew = draws_as_compiled, 0
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]

    @torch.no_grad()
    def reset(self) -> bool:
        """Restores the buffers and the generator, and says whether any had changed."""
        changed, self._calls_that_drew = self._calls_that_drew > 0, 0
        for module, name, buffer, original in self._buffers:
            if getattr(module, name) is not buffer or not torch.equal(buffer, original):
                changed = True
                setattr(module, name, buffer.detach_().copy_(original))
        return changed

    def run(
        self, entry: str, inputs: Mapping[str, torch.Tensor], gradients: bool = True, observe: Observer | None = None
    ) -> dict[str, np.ndarray]:
        """The results may share memory with the model's state, so they last only until the next call or reset."""
        flat, draws = self.entries[entry], SeededDraws(self._calls_that_drew)
        loss = flat.entry.loss if gradients else None
        with torch.set_grad_enabled(bool(loss)), intercepted_launches():
            with draws if self._draws_as_compiled else contextlib.nullcontext():
                outputs = self._outputs(flat, [inputs[tensor.name] for tensor in flat.entry.tensors], observe)
            self._calls_that_drew += bool(draws.draws)
            if loss and loss in outputs:
                outputs |= self._gradients(loss, outputs[loss])
                for _, _, buffer, _ in self._buffers:  # the next call's gradients must not reach back into this one
                    buffer.detach_()
        return {name: to_numpy(value) for name, value in outputs.items()}

    def _outputs(
        self, flat: FlatEntry, tensors: Sequence[torch.Tensor], observe: Observer | None
    ) -> dict[str, torch.Tensor]:
        if (exported := self._rewritten.get(flat.entry.name)) is None:
            return flat.named_outputs(tensors)
        self.runner = GraphRunner(exported.program, observe)
        return dict(zip(exported.outputs, (value for value, _ in self.runner.outputs(flat, tensors)), strict=True))

    def _gradients(self, name: str, loss: torch.Tensor) -> dict[str, torch.Tensor]:
        if loss.numel() != 1:
            raise CompileError(f"gradients.loss: '{name}' has shape {list(loss.shape)}, and a loss is one number")
        if not loss.requires_grad:
            raise CompileError(f"gradients.loss: '{name}' depends on no parameter that requires a gradient")
        parameters = trained_parameters(self.model)
        return dict(
            zip(parameters, torch.autograd.grad(loss, [*parameters.values()], materialize_grads=True), strict=True)
        )


def trained_parameters(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """By the names of their gradients."""
    return {f"grad.{name}": parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
