"""Exports each entry point as graphs that are valid after any calls, and between them at every size."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from buildtool.compiler.frontend.blame import summary
from buildtool.compiler.frontend.capture.branches import (
    ADVICE,
    Branches,
    GraphCheck,
    is_one,
    nearest,
    require_guards_hold,
)
from buildtool.compiler.frontend.capture.discovery import discover_state
from buildtool.compiler.frontend.capture.guards import GuardRecorder
from buildtool.compiler.frontend.capture.python_loops import LoopTracing
from buildtool.compiler.frontend.capture.rerolling import Irregular
from buildtool.compiler.frontend.capture.rewrites import rewritten
from buildtool.compiler.frontend.capture.size_search import Undecided, holds_at, symbol_of
from buildtool.compiler.frontend.capture.state import State
from buildtool.compiler.frontend.capture.tracing import (
    DynamicShapes,
    attributes_of,
    declared_shapes,
    free_shapes,
    trace,
)
from buildtool.compiler.frontend.capture.trials import Trial, observe
from buildtool.compiler.frontend.capture.widening import mark_widened
from buildtool.compiler.frontend.eager.examples import Sizes, dims_of, small_sizes, spelled
from buildtool.compiler.frontend.eager.model import EagerModel, differentiated
from buildtool.compiler.frontend.loading.saved_program import SavedProgram
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest
from buildtool.compiler.frontend.torch_internals import size_oblivious
from buildtool.compiler.frontend.translation.control_flow import repeat
from buildtool.compiler.frontend.translation.normalise import calls
from buildtool.compiler.frontend.translation.translate import ExportedEntry, SizeRegion
from buildtool.compiler.options import Dim
from buildtool.errors import CompileError, Error
from buildtool.messages import suggestion

MOST_GRAPHS = 8
_DATA_ADVICE = "\nA graph cannot follow Python's branches on a tensor's values; use torch.where or torch.cond."


def exported_entries(
    model: torch.nn.Module, request: ExportRequest, progress: Callable[[str, int, int], None]
) -> list[ExportedEntry]:
    # Eager goes first: its errors are far clearer than the same ones under tracing.
    progress("running eager", 0, 0)
    state = discover_state(model, request)
    eager = EagerModel(model, request.entries)
    entries: list[ExportedEntry] = []
    for number, entry in enumerate(request.entries):
        progress(f"tracing {entry.name}", number, len(request.entries))
        entries += (rewritten(each, request.rewrites) for each in _Capture(eager, state, entry, request).graphs())
    if (loss := request.entries[0].loss) and not any(entry.loss for entry in entries):
        outputs = dict.fromkeys(name for entry in entries for name in entry.outputs)
        raise CompileError(f"gradients.loss: there is no output '{loss}'; {suggestion(loss, outputs, 'outputs')}")
    return entries


class _Capture:
    def __init__(self, eager: EagerModel, state: State, entry: EntryRequest, request: ExportRequest) -> None:
        self._eager, self._state, self._entry, self._request = eager, state, entry, request
        self._dims, self._outputs = dims_of(entry, request.dims), state.outputs[entry.name]
        self._first, self._loss = (
            Trial(entry, small_sizes(self._dims)),
            entry.loss if entry.loss in self._outputs else None,
        )
        self._others = [Trial(each, small_sizes(dims_of(each, request.dims)), 1) for each in request.entries]
        self._loops: LoopTracing = "unrolled" if request.rewrites else "rolled"
        self._has_rolled, self._loop_fault = False, ""

    def graphs(self) -> list[ExportedEntry]:
        # A table cached by our first call may fit only that call's sizes, so also try tracing the code that makes it.
        starts = [self._eager.reset, *[self._state.clear_caches] * (self._state.before_caching is not None)]
        refusals = []
        for start in starts:
            try:
                return [self._one_graph(start)]
            except CompileError as refusal:
                refusals.append(refusal)
        if not isinstance(reason := refusals[0], Branches):
            raise reason
        try:
            if self._entry.function:  # generation's steps have one graph each
                raise reason
            return self._rolled_or_not(starts[-1])
        except Branches as refusal:
            line = "" if "\n  at " in str(refusal) else "".join(str(reason).partition("\n  at ")[1:])
            raise CompileError(f"{refusal}{line}{self._loop_fault}\n{ADVICE}") from None

    def _one_graph(self, start: Callable[[], object]) -> ExportedEntry:
        recorder = GuardRecorder(self._entry.tensors)
        try:
            program = self._traced(self._first, declared_shapes(self._entry, self._dims), recorder, start)
        except _NotExported as failure:
            require_guards_hold(recorder.all, self._dims)
            is_about_sizes = any(
                words in str(failure) for words in ("Constraints violated", "Specializations unexpected")
            )
            raise (Branches if is_about_sizes else CompileError)(str(failure)) from None
        check = GraphCheck(self._eager, self._state, self._first, self._dims, self._others, start)
        check.require_one_graph(program, recorder)
        return self._exported(program, check.cheapest_alike(recorder))

    def _rolled_or_not(self, start: Callable[[], object]) -> list[ExportedEntry]:
        try:
            return self._by_region(start)
        except Branches as refusal:
            if not self._has_rolled:
                raise
            self._loops, self._loop_fault = "unrolled", f"\nTracing its Python with dynamic sizes failed: {refusal}"
            return self._by_region(start)

    def _by_region(self, start: Callable[[], object]) -> list[ExportedEntry]:
        """Traces at sizes that no graph covers yet, until there are none."""
        graphs, regions, reasons, uncovered = list[ExportedEntry](), list[SizeRegion](), list[Branches](), sympy.true
        while sizes := self._uncovered_sizes(uncovered):
            if len(graphs) == MOST_GRAPHS or self._fixes_a_long_dim(regions):
                raise Branches(
                    f"{self._entry.method}() would need over {MOST_GRAPHS} graphs for its sizes: {reasons[-1]}"
                )
            trial, ones = Trial(self._entry, sizes), [dim for dim in self._dims if is_one(self._entry, dim.name, sizes)]
            program, recorder = self._traced_freely(trial, [dim for dim in self._dims if dim not in ones], start)
            domain = sympy.And(*(sympy.Eq(symbol_of(dim.name), sizes[dim.name]) for dim in ones))
            check = GraphCheck(self._eager, self._state, trial, self._dims, self._others, start, domain, self._loops)
            reasons += check.narrow_domain(program, recorder)
            fixed = {name: size for name, size in sizes.items() if self._is_fixed(check.domain, name, size)}
            region = SizeRegion(check.domain, tuple(check.checked_corners(program)), fixed)
            graphs.append(self._exported(program, check.cheapest_alike(recorder)))
            regions.append(region)
            if _result_types(program) != _result_types(graphs[0].program):
                raise Branches(
                    f"the model's outputs have another number, rank or dtype at {spelled(sizes)} than at "
                    f"{spelled(self._first.sizes)}. Look for a squeeze() without an axis."
                )
            uncovered &= ~check.domain
        kept = self._without_overlaps(graphs, regions)
        if len(kept) > 1 and self._request.rewrites:
            raise Branches(f"passes.add needs one graph for every size, and {reasons[0]}")
        return kept if len(kept) > 1 or kept[0].region.fixed else [replace(kept[0], region=None)]  # type: ignore[union-attr]

    def _without_overlaps(self, graphs: list[ExportedEntry], regions: list[SizeRegion]) -> list[ExportedEntry]:
        """A later graph may lack a guard that held by chance in an earlier one, and so serve for both."""
        kept, uncovered = [], sympy.true
        for graph, region in zip(reversed(graphs), reversed(regions), strict=True):
            if sizes := self._uncovered_sizes(own := region.condition & uncovered):
                examples = tuple(each for each in region.examples if holds_at(own, each)) or (sizes,)
                kept.append(replace(graph, region=SizeRegion(own, examples, region.fixed)))
            uncovered &= ~region.condition
        return kept[::-1]

    def _uncovered_sizes(self, uncovered: Any) -> Sizes | None:
        try:
            return nearest(uncovered, self._first, self._dims)
        except Undecided:
            raise Branches(
                "the model branches on its sizes, and 'dims' allows too many to tell which go where"
            ) from None

    def _is_fixed(self, domain: Any, name: str, size: int) -> bool:
        return self._uncovered_sizes(domain & sympy.Ne(symbol_of(name), size)) is None

    def _fixes_a_long_dim(self, regions: list[SizeRegion]) -> bool:
        """As a Python loop over it does. Tracing it further would only take time."""
        long = (dim.name for dim in self._dims if dim.max - dim.min >= MOST_GRAPHS * dim.multiple_of)
        return len(regions) > 3 and any(all(name in each.fixed for each in regions) for name in long)

    def _traced_freely(
        self, trial: Trial, free: list[Dim], start: Callable[[], object]
    ) -> tuple[ExportedProgram, GuardRecorder]:
        """First without most of torch's own guards, whose place its operators then fill with `min` and `max`."""
        shapes, failures = free_shapes(self._entry, free), []
        settings: list[Callable[[], contextlib.AbstractContextManager[object]]] = [
            size_oblivious,
            contextlib.nullcontext,
        ]
        ways: list[LoopTracing] = ["rolled", "unrolled", "plain"]
        for loops, setting in itertools.product(ways[ways.index(self._loops) :], settings):
            recorder, self._loops = GuardRecorder(self._entry.tensors), loops
            try:
                with setting():
                    program = self._traced(trial, shapes, recorder, start, loops)
            except _NotExported as failure:
                failures.append(failure)
            else:
                if failures and loops != "rolled" and not self._request.rewrites:
                    self._loop_fault = (
                        self._loop_fault or f"\nTracing its Python with dynamic sizes failed: {failures[0]}"
                    )
                self._has_rolled |= any(node.target is repeat for node in calls(program.graph_module))
                return program, recorder
        raise Branches(f"at {spelled(trial.sizes)}, {failures[-1]}")

    def _traced(
        self,
        trial: Trial,
        shapes: DynamicShapes,
        recorder: GuardRecorder,
        start: Callable[[], object],
        loops: LoopTracing = "plain",
    ) -> ExportedProgram:
        try:
            start()
            return trace(self._state, trial, shapes, recorder, bool(self._loss), loops=loops)
        except Error:
            raise
        except Irregular as reason:
            raise _NotExported(reason) from None
        except Exception as error:
            advice = _DATA_ADVICE * ("DataDependent" in type(error).__name__)
            raise _NotExported(f"cannot export {self._entry.method}(): {summary(error)}{advice}") from None
        finally:
            self._eager.reset()

    def _exported(self, program: ExportedProgram, cheapest: Trial) -> ExportedEntry:
        eager, entry = self._eager, self._entry
        if not isinstance(eager.model, SavedProgram):  # a .pt2 file has no Python to run with 16-bit dtypes
            mark_widened(program.graph_module, lambda: (eager.reset(), observe(eager, State(eager.model), cheapest)))
            eager.reset()
        trained, attributes = (
            differentiated(eager.model, entry, {tensor.name: tensor.name for tensor in entry.tensors}),
            attributes_of(self._state),
        )
        return ExportedEntry(
            entry.name, program, entry.tensors, self._outputs, self._loss, trained, attributes=attributes
        )


class _NotExported(Exception):
    pass


def _result_types(program: ExportedProgram) -> list[tuple[int, torch.dtype]]:
    results = zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True)
    return [
        (node.meta["val"].dim(), node.meta["val"].dtype)
        for spec, node in results
        if spec.kind == OutputKind.USER_OUTPUT
    ]
