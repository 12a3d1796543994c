"""One run of torch.export over an entry point."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram

from buildtool.compiler.frontend.blame import blamed_on_model, is_models_file
from buildtool.compiler.frontend.capture.assertions import assertions_as_checks
from buildtool.compiler.frontend.capture.calling import FlatEntry
from buildtool.compiler.frontend.capture.guards import GuardRecorder
from buildtool.compiler.frontend.capture.padded_sizes import multiples_as_products
from buildtool.compiler.frontend.capture.python_loops import LoopTracing
from buildtool.compiler.frontend.capture.rerolling import reroll
from buildtool.compiler.frontend.capture.snapshots import same_type
from buildtool.compiler.frontend.capture.stand_ins import stand_ins
from buildtool.compiler.frontend.capture.state import State
from buildtool.compiler.frontend.capture.trials import Trial
from buildtool.compiler.frontend.capture.triton_kernels import intercepted_launches
from buildtool.compiler.frontend.loading.lazy_weights import plain_parameters
from buildtool.compiler.frontend.request import EntryRequest
from buildtool.compiler.frontend.torch_internals import (
    Differentiates,
    export_below_autograd,
    portable_lstm,
    raising_on_autograd,
)
from buildtool.compiler.frontend.translation.translate import ATTRIBUTES
from buildtool.compiler.options import Dim, Extent
from buildtool.errors import CompileError

DynamicShapes = tuple[dict[int, Any], ...]


def trace(
    state: State,
    trial: Trial,
    shapes: DynamicShapes,
    recorder: GuardRecorder,
    gradients: bool,
    after_call: Callable[[], object] = lambda: None,
    loops: LoopTracing = "plain",
) -> Any:
    """Leaves fake tensors in the model, so restore it afterwards. `after_call` sees it as the call left it."""

    def exported(export: Callable[..., ExportedProgram], differentiates: bool) -> ExportedProgram:
        return export(
            _TracedEntry(
                state,
                trial.entry,
                recorder,
                after_call,
                partial(stand_ins, state.model, differentiates, loops),
            ),
            tuple(trial.inputs().values()),
            dynamic_shapes=(shapes,),
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )

    with torch.set_grad_enabled(gradients), intercepted_launches(), portable_lstm(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The tensor attribute")  # assigned in the trace, and known to be harmless
        with plain_parameters(state.model) as originals, multiples_as_products():
            try:
                with raising_on_autograd():
                    program = exported(torch.export.export, gradients)
            except Differentiates:
                if gradients:
                    raise CompileError(
                        "'gradients' cannot differentiate a forward() that takes gradients itself"
                    ) from None
                program = exported(export_below_autograd, True)
    if loops == "rolled":
        reroll(program.graph_module)
    program.state_dict.update({name: originals.get(id(value), value) for name, value in program.state_dict.items()})
    return program


def attributes_of(state: State) -> dict[str, torch.Tensor]:
    """The unregistered state, by its names in a traced program."""
    return {f"{ATTRIBUTES}.{key}": tensor for key, tensor in state.unregistered().items()}


class _TracedEntry(FlatEntry):
    def __init__(
        self,
        state: State,
        entry: EntryRequest,
        recorder: GuardRecorder,
        after: Callable[[], object],
        replacing: Callable[[], Any],
    ) -> None:
        super().__init__(state.model, entry)
        self.state, self.recorder, self.after, self.replacing = state, recorder, after, replacing
        self.add_module(ATTRIBUTES, holder := torch.nn.Module())
        for key, tensor in state.unregistered().items():
            holder.register_buffer(key, tensor)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with assertions_as_checks(), self.recorder.recording(tensors), self.state.traced(getattr(self, ATTRIBUTES)):
            with _traceable_data(), self.replacing():
                results = super().forward(*tensors)
            # An output may be a buffer that is about to take its new value. A clone costs nothing once compiled.
            outputs = tuple(output.clone() for output in results)
        self.after()
        return outputs


def _traceable_data() -> Any:
    """Export loses track of a tensor at `.data`, through which models often change their state."""
    original = torch.Tensor.data

    def by_model() -> bool:
        return is_models_file(inspect.currentframe().f_back.f_back.f_code.co_filename)  # type: ignore[union-attr]

    def read(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach() if by_model() else original.__get__(tensor)

    def write(tensor: torch.Tensor, new: torch.Tensor) -> None:
        tensor.detach().copy_(new) if by_model() and same_type(tensor, new) else original.__set__(tensor, new)

    return patch.object(torch.Tensor, "data", property(read, write))


def declared_shapes(entry: EntryRequest, dims: Sequence[Dim]) -> DynamicShapes:
    roots = {}
    for position, dim in enumerate(dims):
        low, high = dim.min // dim.multiple_of, dim.max // dim.multiple_of
        if low < high:
            # Export takes every size to be at least 2, so it would read a range of 1..2 as the constant 2.
            roots[dim.name] = torch.export.Dim(f"dim{position}", min=low, max=max(high, 3)), dim.multiple_of

    def symbolic(extent: Extent) -> Any:
        assert extent.dim is not None
        if extent.factors:
            return torch.export.Dim.AUTO
        root, step = roots[extent.dim]
        scaled = root if extent.scale * step == 1 else extent.scale * step * root
        return scaled + extent.offset if extent.offset else scaled

    with blamed_on_model("cannot export with these dims"):
        return tuple(
            {axis: symbolic(extent) for axis, extent in enumerate(tensor.shape) if roots.keys() & extent.dims}
            for tensor in entry.tensors
        )


def free_shapes(entry: EntryRequest, dims: Sequence[Dim]) -> DynamicShapes:
    """Marks these dims `Dim.AUTO`, so that the trace may add any guard on them."""
    names = {dim.name for dim in dims if dim.min < dim.max}
    return tuple(
        {axis: torch.export.Dim.AUTO for axis, extent in enumerate(tensor.shape) if names & {*extent.dims}}
        for tensor in entry.tensors
    )
