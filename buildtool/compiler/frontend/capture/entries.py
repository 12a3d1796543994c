"""Exports each entry point as one graph that is valid at every size and after any calls."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.export import ExportedProgram

from buildtool.compiler.frontend.blame import summary
from buildtool.compiler.frontend.capture.branches import ADVICE, GraphCheck, require_guards_hold
from buildtool.compiler.frontend.capture.discovery import discover_state
from buildtool.compiler.frontend.capture.guards import GuardRecorder
from buildtool.compiler.frontend.capture.rewrites import rewritten
from buildtool.compiler.frontend.capture.state import State
from buildtool.compiler.frontend.capture.tracing import attributes_of, declared_shapes, trace
from buildtool.compiler.frontend.capture.trials import Trial, observe
from buildtool.compiler.frontend.capture.widening import mark_widened
from buildtool.compiler.frontend.eager.examples import dims_of, small_sizes
from buildtool.compiler.frontend.eager.model import EagerModel, trained_parameters
from buildtool.compiler.frontend.loading.saved_program import SavedProgram
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest
from buildtool.compiler.frontend.translation.translate import ExportedEntry
from buildtool.errors import CompileError, Error
from buildtool.messages import suggestion


def exported_entries(
    model: torch.nn.Module, request: ExportRequest, progress: Callable[[str, int, int], None]
) -> list[ExportedEntry]:
    # Eager goes first: its errors are far clearer than the same ones under tracing.
    progress("running eager", 0, 0)
    state = discover_state(model, request)
    eager = EagerModel(model, request.entries)
    entries: list[ExportedEntry] = []
    for entry in request.entries:
        progress(f"tracing {entry.name}", len(entries), len(request.entries))
        entries.append(rewritten(_capture(eager, state, entry, request), request.rewrites))
    if (loss := request.entries[0].loss) and not any(entry.loss for entry in entries):
        outputs = dict.fromkeys(name for entry in entries for name in entry.outputs)
        raise CompileError(f"gradients.loss: there is no output '{loss}'; {suggestion(loss, outputs, 'outputs')}")
    return entries


def _capture(eager: EagerModel, state: State, entry: EntryRequest, request: ExportRequest) -> ExportedEntry:
    dims, outputs = dims_of(entry, request.dims), state.outputs[entry.name]
    traced, loss = Trial(entry, small_sizes(dims)), entry.loss if entry.loss in outputs else None
    others = [Trial(each, small_sizes(dims_of(each, request.dims)), 1) for each in request.entries]

    def checked(start: Callable[[], object]) -> tuple[ExportedProgram, Trial]:
        recorder = GuardRecorder(entry.tensors)
        try:
            start()
            program = trace(state, traced, declared_shapes(entry, dims), recorder, bool(loss))
        except Error:
            raise
        except Exception as error:
            require_guards_hold(recorder.all, dims)
            raise CompileError(f"cannot export {entry.method}(): {summary(error)}{_advice_for(error)}") from None
        finally:
            eager.reset()
        check = GraphCheck(eager, state, traced, dims, others, start)
        check.require_one_graph(program, recorder)
        return program, check.cheapest_alike(recorder)

    try:
        program, cheapest = checked(eager.reset)
    except CompileError as refusal:
        # A table cached by our first call may fit only that call's sizes, so try tracing the code that makes it.
        if state.before_caching is None:
            raise
        try:
            program, cheapest = checked(state.clear_caches)
        except CompileError:
            raise refusal from None
    if not isinstance(eager.model, SavedProgram):  # a .pt2 file has no Python to run with 16-bit dtypes
        mark_widened(program.graph_module, lambda: (eager.reset(), observe(eager, State(eager.model), cheapest)))
        eager.reset()
    trained = trained_parameters(eager.model)
    return ExportedEntry(entry.name, program, entry.tensors, outputs, loss, trained, attributes=attributes_of(state))


def _advice_for(error: Exception) -> str:
    if "DataDependent" in type(error).__name__:
        return "\nA graph cannot follow Python's branches on a tensor's values; use torch.where or torch.cond."
    return f"\n{ADVICE}" if "Constraints violated" in str(error) else ""
