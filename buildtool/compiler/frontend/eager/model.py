"""Runs the user's model in eager PyTorch, each time from the state in which it was loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from buildtool.compiler.frontend.capture.calling import FlatEntry
from buildtool.compiler.frontend.capture.snapshots import Snapshot
from buildtool.compiler.frontend.capture.triton_kernels import intercepted_launches
from buildtool.compiler.frontend.eager.graph_running import GraphRunner, Observer
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest
from buildtool.compiler.frontend.tensors import to_numpy
from buildtool.compiler.frontend.torch_internals import is_view, uncompiled_flex_attention
from buildtool.compiler.frontend.translation.operators.randomness import SeededDraws
from buildtool.compiler.frontend.translation.translate import ExportedEntry
from buildtool.errors import CompileError


class EagerModel:
    """Where a pass has rewritten one of `exported`, that graph runs in place of the model's Python."""

    def __init__(
        self,
        model: torch.nn.Module,
        entries: Sequence[EntryRequest],
        exported: Sequence[ExportedEntry] = (),
        draws_as_compiled: bool = False,
        around: Callable[[EagerModel], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._around = around
        self.model, self.entries = model, {entry.name: FlatEntry(model, entry) for entry in entries}
        self.runner: GraphRunner | None = None  # of the last call, if that was a graph's
        self._rewritten = {entry.name: entry for entry in exported if entry.is_rewritten}
        self._draws_as_compiled, self._calls_that_drew = draws_as_compiled, 0
        self.start = Snapshot(model)

    def reset(self) -> bool:
        """Undoes all that calls have changed, and says whether that included a tensor or the generator."""
        drew, self._calls_that_drew = self._calls_that_drew > 0, 0
        return self.start.restore() or drew

    def run(
        self, entry: str, inputs: Mapping[str, torch.Tensor], gradients: bool = True, observe: Observer | None = None
    ) -> dict[str, np.ndarray]:
        """The results may share memory with the model's state, so they last only until the next call or reset."""
        flat, draws = self.entries[entry], SeededDraws(self._calls_that_drew)
        loss = flat.entry.loss if gradients else None
        inputs = {
            name: x.detach().requires_grad_() if loss and name in flat.entry.wrt else x for name, x in inputs.items()
        }
        with (
            torch.set_grad_enabled(bool(loss)),
            intercepted_launches(),
            without_fast_path(),
            uncompiled_flex_attention(),
        ):
            with draws if self._draws_as_compiled else contextlib.nullcontext(), self._around(self):
                outputs = self._outputs(flat, [inputs[tensor.name] for tensor in flat.entry.tensors], observe)
            self._calls_that_drew += bool(draws.draws)
            if loss and loss in outputs:
                outputs |= self._gradients(loss, outputs[loss], differentiated(self.model, flat.entry, inputs))
                self._detach_state()
        return {name: to_numpy(value) for name, value in outputs.items()}

    def _outputs(
        self, flat: FlatEntry, tensors: Sequence[torch.Tensor], observe: Observer | None
    ) -> dict[str, torch.Tensor]:
        if (exported := self._rewritten.get(flat.entry.name)) is None:
            return flat.named_outputs(tensors)
        self.runner = GraphRunner(exported.program, observe, exported.attributes)
        return dict(zip(exported.outputs, (value for value, _ in self.runner.outputs(flat, tensors)), strict=True))

    def _detach_state(self) -> None:
        """The next call's gradients must not reach back into this one."""
        for change in self.start.changes():
            if isinstance(change.new, torch.Tensor) and change.new.grad_fn:
                change.place.put(self.model, change.new.detach()) if is_view(change.new) else change.new.detach_()

    def _gradients(self, name: str, loss: torch.Tensor, parameters: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if loss.numel() != 1:
            raise CompileError(f"gradients.loss: '{name}' has shape {list(loss.shape)}, and a loss is one number")
        if not loss.requires_grad or not parameters:
            raise CompileError(f"gradients.loss: '{name}' depends on no parameter or input that requires a gradient")
        return dict(
            zip(parameters, torch.autograd.grad(loss, [*parameters.values()], materialize_grads=True), strict=True)
        )


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    """Export never takes the fast path of torch's transformer layers, which treats padded positions differently."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def checked_entries(request: ExportRequest) -> tuple[EntryRequest, ...]:
    """The entries that reference cases may name."""
    if not request.generate:
        return request.entries
    from buildtool.compiler.frontend.generation.references import WHOLE_SEQUENCES  # needs transformers

    return *request.entries, WHOLE_SEQUENCES


def differentiated(model: torch.nn.Module, entry: EntryRequest, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs and the parameters that `gradients.wrt` names, by the names of their gradients."""
    parameters = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    groups = (parameters if x == "parameters" else [(x, inputs[x])] if x in inputs else [] for x in entry.wrt)
    found = [(f"grad.{name}", value) for group in groups for name, value in group]
    if len(dict(found)) < len(found):
        raise CompileError(
            "gradients.wrt: an input has the name of a parameter, so their gradients would too; rename it"
        )
    return dict(found)
