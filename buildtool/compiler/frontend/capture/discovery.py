"""Finds the state that a model's calls mutate, before anything is traced.

A mutated tensor of fixed shape becomes state. A graph freezes any other mutated value, so that must affect no result.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from buildtool.compiler.frontend.blame import model_line, watching_lines
from buildtool.compiler.frontend.capture import drift
from buildtool.compiler.frontend.capture.places import Place, contents
from buildtool.compiler.frontend.capture.snapshots import Change, Snapshot, checksum, checksums, is_lazy, same_type
from buildtool.compiler.frontend.capture.state import STATE_ADVICE, State, StateTensor
from buildtool.compiler.frontend.capture.trials import Outcome, Trial, observe
from buildtool.compiler.frontend.eager.examples import dims_of, odd_sizes, small_sizes
from buildtool.compiler.frontend.eager.model import EagerModel
from buildtool.compiler.frontend.request import ExportRequest
from buildtool.compiler.frontend.torch_internals import is_view
from buildtool.errors import CompileError

_MOST_SUSPECTS = 8  # the most changes that are undone one at a time, to find the cause
_HOST_DRAWS = 8
_SHORTEST_RUN, _LONGEST_RUN, _WEIGHTS_IN_A_RUN = 4, 64, 1 << 26  # a large model makes fewer calls


def discover_state(model: torch.nn.Module, request: ExportRequest) -> State:
    """Leaves the model's state as it was, but with its caches filled and its lazy tensors made."""
    discovery = _Discovery(model, request)
    return replace(discovery.state(), outputs=discovery.outputs)


class _Discovery:
    def __init__(self, model: torch.nn.Module, request: ExportRequest) -> None:
        self.model, self.eager, self.known = model, EagerModel(model, request.entries), State(model)
        self.fresh, self.parameters = self.eager.start, list[torch.Tensor]()  # the parameters that change
        self.outputs: dict[str, tuple[str, ...]] = {}
        self.firsts, self.trials = [], []
        for entry in request.entries:
            dims = dims_of(entry, request.dims)
            choices = small_sizes(dims), odd_sizes(dims, (7, 19, 11)), {dim.name: dim.min for dim in dims}
            self.firsts.append(Trial(entry, choices[0]))
            self.trials += [Trial(entry, sizes, seed) for seed, sizes in enumerate(choices, 1)]

    def call(self, trial: Trial) -> Outcome:
        return observe(self.eager, self.known, trial)

    def attempt(self, trial: Trial) -> Outcome | None:
        """None where the model does not allow the call now, as when a cache is full."""
        with contextlib.suppress(CompileError):
            return self.call(trial)
        return None

    def snapshot(self) -> Snapshot:
        return Snapshot(self.model, self.parameters)

    def state(self) -> State:
        changes = [change for trial in self.firsts for change in self._first_changes(trial)]
        if not self.parameters and all(change.keeps_type for change in changes):
            self.known = self._adopt(changes)
            if self.fresh.opaque:
                self._require_same_run(start := self.snapshot(), start)
            return self.known
        expected: list[Outcome] = []
        changes = self._lasting_changes()
        self.known = State(self.model, [StateTensor(each.new, (each.place,)) for each in changes])
        self.trials = [trial for trial in self.trials if self._from_fresh(trial, expected)]
        start = self._start_that_matches(changes, expected)
        harmless = {change.place for change in self.fresh.changes()} | self._require_no_hidden_state(start, expected)
        self._require_same_run(self.fresh, start)
        is_new = (not same_type(self.fresh.value_at(each.places[0]), each.tensor) for each in self.known.tensors)
        can_clear = not any(is_new) and self.call(self.trials[0]).generator == expected[0].generator
        start.restore()
        return replace(self.known, harmless=frozenset(harmless), before_caching=self.fresh if can_clear else None)

    def _from_fresh(self, trial: Trial, outcomes: list[Outcome]) -> bool:
        """Records the trial's outcome on a fresh model. If the call fails, the checks of sizes report it later."""
        self.fresh.restore()
        outcomes += filter(None, [outcome := self.attempt(trial)])
        return outcome is not None

    # ---- what changes ----

    def _first_changes(self, trial: Trial) -> list[Change]:
        """What the first call changes. Undoing that and calling again must give the same results."""
        lazy = sum(map(is_lazy, self.model.modules()))
        parameters = [each for each in self.model.parameters() if id(each) in self.fresh.places]
        sums, generators = checksums(parameters), _host_generators()
        first, drew = self.call(trial), generators != _host_generators()
        changes, self.outputs[trial.entry.name] = self.fresh.changes(), tuple(first.outputs)
        self.fresh.restore()
        written = [each for each, old, new in zip(parameters, sums, checksums(parameters), strict=True) if old != new]
        was_lazy = lazy > sum(map(is_lazy, self.model.modules()))
        if written or was_lazy:
            self.parameters += written
            self.fresh = self.snapshot()
        if was_lazy:
            return self._first_changes(trial)
        for _ in range(_HOST_DRAWS if drew else 1):
            difference = first.difference(self.call(trial))
            self.fresh.restore()
            if difference and written:
                places = [self.fresh.places[id(each)][0] for each in written]
                raise self._refusal([Change(*each, each[1]) for each in zip(places, written, strict=True)], trial)
            if difference:
                raise CompileError(_not_repeatable(trial, difference, drew, self.fresh.opaque))
        return changes

    def _lasting_changes(self) -> list[Change]:
        """The tensors that every call changes and whose shape is fixed. A memoised table is not one of them."""
        found: dict[Place, Change] = {}
        unfit: set[Place] = set()
        for trial in self.trials:
            self.fresh.restore()
            if not self.attempt(trial):
                continue
            first, warm = self.fresh.changes(), self.snapshot()
            for change in warm.changes() if self.attempt(replace(trial, seed=0)) else first:
                if not change.keeps_type or not same_type(found.setdefault(change.place, change).new, change.new):
                    unfit.add(change.place)
        return [change for place, change in found.items() if place not in unfit]

    def _adopt(self, changes: Sequence[Change]) -> State:
        """Gives each reassigned place its own tensor, since `[zeros] * layers` is shared only until the first call."""
        assigned = {change.place for change in changes if change.old is not change.new}
        now = self.snapshot()
        for place in assigned:
            tensor = place.get(self.model)
            if len(now.places[id(tensor)]) > 1 or tensor.grad_fn or is_view(tensor) or not place.is_buffer:
                place.put(self.model, tensor.detach().clone(memory_format=torch.contiguous_format))
        now = self.snapshot() if assigned else now
        tensors = {id(tensor): tensor for tensor in (change.place.get(self.model) for change in changes)}
        return State(self.model, [StateTensor(tensor, tuple(now.places[key])) for key, tensor in tensors.items()])

    # ---- whether other changes affect results ----

    def _start_that_matches(self, changes: Sequence[Change], expected: Sequence[Outcome]) -> Snapshot:
        """The model after its first calls, with values for its state from which it acts as a fresh one does.

        A tensor that the first call makes may start as the number that it replaces, as zeros, or as a constant that was
        first assigned to it.
        """
        missing = [each.place for each in changes if not same_type(self.fresh.value_at(each.place), each.new)]
        for guess_zeros in (True, False) if missing else (True,):
            initial = {} if guess_zeros else self._first_values(missing)
            self.fresh.restore()
            for trial in self.firsts:
                self.attempt(trial)
            present = [each for each in changes if same_type(each.place.get(self.model), each.new)]
            self.known = self._adopt(present)
            for each in self.known.tensors:
                value = initial.get(each.places[0], self.fresh.value_at(each.places[0]))
                _fill(each.tensor, value)
            start = self.snapshot()
            if not (failed := next(self._mismatches(start, expected), None)):
                start.restore()
                return start
        assert failed
        start.restore()
        raise self._refusal(self._suspects(*failed), failed[0])

    def _first_values(self, places: Sequence[Place]) -> dict[Place, torch.Tensor]:
        """What is first assigned to each place, where that is the same for other inputs."""
        one, other = (self._first_writes(places, trials) for trials in (self.firsts, self.trials))
        pairs = ((place, one[place][1], other[place][1]) for place in one.keys() & other.keys())
        return {place: mine for place, mine, theirs in pairs if same_type(mine, theirs) and torch.equal(mine, theirs)}

    def _mismatches(self, start: Snapshot, expected: Sequence[Outcome]) -> Iterator[tuple[Trial, Outcome]]:
        for trial, wanted in zip(self.trials, expected, strict=True):
            start.restore()
            if self._differs(trial, wanted):
                yield trial, wanted

    def _differs(self, trial: Trial, wanted: Outcome) -> bool:
        return (found := self.attempt(trial)) is None or found.difference(wanted) is not None

    def _require_no_hidden_state(self, start: Snapshot, expected: Sequence[Outcome]) -> set[Place]:
        """Requires equal results when only the state is reset between calls. Returns the other places that changed."""
        changed: set[Place] = set()
        start.restore()
        for trial, wanted in zip(self.trials, expected, strict=True):
            for _ in range(2):
                self._put_state(start.value_at)
                before = self.snapshot()
                if self._differs(trial, wanted):
                    before.restore()
                    raise self._refusal(self._suspects(trial, wanted), trial)
                changed |= {change.place for change in before.changes()}
            if trial is next(each for each in self.trials if each.entry is trial.entry):
                self._require_no_drift(before, trial, wanted)
        return changed

    def _require_no_drift(self, before: Snapshot, trial: Trial, wanted: Outcome) -> None:
        """Extrapolates the changes since `before`, a call ago. Equal layers change alike, so they move together."""
        kinds: dict[Any, list[Change]] = {}
        for change in self._besides_state(before.changes()):
            kinds.setdefault((change.place.keys[-1], type(change.new)), []).append(change)
        for changes in kinds.values():
            for moves in drift.extrapolations(changes, before):
                before.restore()
                moves()
                if (found := self.attempt(trial)) and found.difference(wanted):
                    raise self._refusal(changes, trial)
        before.restore()

    def _require_same_run(self, fresh: Snapshot, start: Snapshot) -> None:
        """A series of eager calls must equal one in which only the state persists, as in a compiled library."""
        weights = sum(each.numel() for each in self.model.parameters())
        count = min(max(_WEIGHTS_IN_A_RUN // max(weights, 1), _SHORTEST_RUN), _LONGEST_RUN)
        calls = [replace(trial, seed=seed) for seed, trial in zip(range(count), itertools.cycle(self.firsts))]
        fresh.restore()
        expected = list(itertools.takewhile(bool, map(self.attempt, calls)))
        changes = self._besides_state(fresh.changes())
        start.restore()
        for trial, wanted in zip(calls, expected, strict=False):
            found = self.attempt(trial)
            if difference := found.difference(wanted) if found and wanted else "it fails":
                if changes:
                    raise self._refusal(changes, trial)
                raise CompileError(_not_repeatable(trial, difference, False, self.fresh.opaque))
            values = {each.places[0]: each.places[0].get(self.model).detach().clone() for each in self.known.tensors}
            start.restore()
            self._put_state(values.__getitem__)
        start.restore()

    def _put_state(self, value_at: Callable[[Place], torch.Tensor]) -> None:
        for each in self.known.tensors:
            each.tensor.data.copy_(value_at(each.places[0]))
            for place in each.places:
                place.put(self.model, each.tensor)

    def _besides_state(self, changes: Sequence[Change]) -> list[Change]:
        state = {place for each in self.known.tensors for place in each.places}
        return [change for change in changes if change.place not in state or not change.keeps_type]

    # ---- error messages ----

    def _suspects(self, trial: Trial, wanted: Outcome) -> list[Change]:
        """How the model now differs from a fresh one: if possible, only the change that affects the result."""
        changes, now = self._besides_state(self.fresh.changes()), self.snapshot()
        for change in [each for each in changes if each.old is not each.new][:_MOST_SUSPECTS]:
            now.restore()
            change.place.put(self.model, change.old)
            if not self._differs(trial, wanted):
                return [change]
        return changes

    def _first_writes(
        self, places: Sequence[Place], trials: Sequence[Trial]
    ) -> dict[Place, tuple[list[traceback.FrameSummary], Any]]:
        """For each place, the model's line that first changes it, and the value that this leaves."""
        self.fresh.restore()
        fingerprints = {place: _fingerprint(place.get(self.model)) for place in places}
        found: dict[Place, tuple[list[traceback.FrameSummary], Any]] = {}

        def after(line: list[traceback.FrameSummary]) -> None:
            for place in fingerprints.keys() - found.keys():
                if _fingerprint(value := place.get(self.model)) != fingerprints[place]:
                    found[place] = line, value.clone() if isinstance(value, torch.Tensor) else value

        with watching_lines(after):
            for trial in trials:
                if len(found) < len(fingerprints):
                    self.attempt(trial)
        self.fresh.restore()
        return found

    def _refusal(self, changes: Sequence[Change], trial: Trial) -> CompileError:
        names = list(dict.fromkeys(change.place.name for change in changes))
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        advice = " ".join(dict.fromkeys(map(_advice, changes[:3])))
        writes = self._first_writes([change.place for change in changes[:1]], [*self.firsts, *self.trials])
        line = next((stack for stack, _ in writes.values()), [])
        return CompileError(
            f"a call changes {listed or 'something in the model'}, and later results of {trial.entry.method}() "
            f"depend on that, but a compiled model keeps only tensors of a fixed shape{model_line(line)}\n{advice}"
        )


def _fill(tensor: torch.Tensor, value: Any) -> None:
    """Fills the tensor with a number or a tensor that broadcasts to it, or else with zeros."""
    tensor.data.zero_()
    if isinstance(value, torch.Tensor | int | float):
        with contextlib.suppress(RuntimeError):
            tensor.data.copy_(torch.as_tensor(value).detach())


def _fingerprint(value: Any) -> Any:
    """A fingerprint that changes when the value is replaced or mutated."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return id(value), checksum(value)
    return id(value), [*map(id, (contents(value) or {}).values())]


def _host_generators() -> Any:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), bytes(words), position  # type: ignore[arg-type]


def _advice(change: Change) -> str:
    if isinstance(change.new, torch.nn.Parameter):
        return "Make a parameter that changes a buffer, with register_buffer, or change it once before the build."
    if isinstance(change.new, torch.Tensor | list | tuple | dict) or contents(change.new) is not None:
        return f"To keep it: {STATE_ADVICE}."
    return (
        "Keep a number or a flag in a tensor, with register_buffer, and choose by it with torch.where or by indexing; "
        "or pass it as an input."
    )


def _not_repeatable(trial: Trial, difference: str, drew: bool, opaque: Sequence[Place]) -> str:
    if drew:
        cause = "It draws from Python's or NumPy's random generator; use torch.rand and the like, which are compiled."
    else:
        suspects = f"{', '.join(place.name for place in opaque[:3])}, " if opaque else ""
        cause = f"Look for what it reads besides its inputs, such as {suspects}the clock or a file, and pass that in."
    return f"the same call of {trial.entry.method}(), on the same model, gives two results: {difference}.\n{cause}"
