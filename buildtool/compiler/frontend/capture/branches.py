"""Checks that one traced graph is valid for the model at every size of a domain within `dims`.

Every guard is evaluated at every size. Where one of the model's own branches goes the other way, that region of sizes
is traced too, for the branches inside it. Its graph must have the same piecewise operators (clamps,
comparisons and the like), and at the region's corners make the same calls or else give the same results.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from buildtool.compiler.frontend.blame import summary
from buildtool.compiler.frontend.capture.equivalence import SYMBOLIC, make_same_calls
from buildtool.compiler.frontend.capture.guards import Guard, GuardRecorder
from buildtool.compiler.frontend.capture.python_loops import LoopTracing
from buildtool.compiler.frontend.capture.size_search import Undecided, holds_at, sizes_where, symbol_of
from buildtool.compiler.frontend.capture.snapshots import Change
from buildtool.compiler.frontend.capture.state import State
from buildtool.compiler.frontend.capture.tracing import attributes_of, free_shapes, trace
from buildtool.compiler.frontend.capture.trials import Trial, observe
from buildtool.compiler.frontend.capture.triton_kernels import intercepted_launches
from buildtool.compiler.frontend.eager.examples import Sizes, size_of, spelled
from buildtool.compiler.frontend.eager.graph_running import GraphRunner
from buildtool.compiler.frontend.eager.model import EagerModel
from buildtool.compiler.frontend.request import EntryRequest
from buildtool.compiler.frontend.tensors import to_numpy
from buildtool.compiler.frontend.torch_internals import pytree, without_stack_traces
from buildtool.compiler.options import Dim
from buildtool.errors import CompileError

ADVICE = "Narrow the dim with `min`, `max` or `multiple_of`, or give such sizes their own entry under `entries`."
_MOST_REGIONS = 12
_FIRST_SIZES, _FURTHEST = 3, 17
# Random inputs tell smooth functions apart, but these operators may act only on rare values.
_PIECEWISE = frozenset(
    {"clamp", "clamp_min", "clamp_max", "clip", "hardtanh", "relu", "relu6", "threshold", "hardshrink", "renorm"}
    | {"leaky_relu", "prelu", "elu", "celu", "abs", "sign", "minimum", "maximum", "fmin", "fmax", "remainder", "fmod"}
    | {"nan_to_num", "nansum", "nanmean", "isnan", "isinf", "isfinite", "isin", "where", "masked_fill"}
    | {"eq", "ne", "lt", "le", "gt", "ge"}
)


class Branches(CompileError):
    """The graph does not hold at some sizes. `condition` leaves them out, and is true at those that were traced."""

    def __init__(self, message: str, condition: Any = None) -> None:
        super().__init__(message)
        self.condition = condition


def is_one(entry: EntryRequest, name: str, sizes: Sizes) -> bool:
    """Whether the dim makes an axis of size 1 or 0, which export takes for a constant."""
    extents = (extent for tensor in entry.tensors for extent in tensor.shape if extent.dims == (name,))
    return any(size_of(extent, sizes) <= 1 for extent in extents)


def nearest(condition: Any, trial: Trial, dims: Sequence[Dim]) -> Sizes | None:
    """Sizes that satisfy the condition. As many dims as possible keep the trial's size, and few are 1."""
    if (found := next(sizes_where(condition, dims), None)) is None:
        return None
    sizes = trial.sizes | found
    for dim in (dim for dim in dims if dim.name in found):
        larger = (
            range(sizes[dim.name], dim.max + 1, dim.multiple_of)[1:_FURTHEST]
            if is_one(trial.entry, dim.name, sizes)
            else ()
        )
        choices = (sizes | {dim.name: size} for size in (trial.sizes[dim.name], *larger))
        sizes = next((each for each in choices if holds_at(condition, each)), sizes)
    return sizes


def require_guards_hold(guards: Iterable[Guard], dims: Sequence[Dim], domain: Any = sympy.true) -> None:
    for guard in guards:
        try:
            failure = next(_within(guard.failure, domain, dims), None)
        except Undecided:
            raise _undecided(guard) from None
        if failure is not None:
            raise _branch_error(guard, failure)


class GraphCheck:
    """`others` are calls of every entry, which give the state values that a branch could read.

    `start` restores the model to the state in which it was traced.
    """

    def __init__(
        self,
        eager: EagerModel,
        state: State,
        traced: Trial,
        dims: Sequence[Dim],
        others: Sequence[Trial],
        start: Callable[[], object],
        domain: Any = sympy.true,
        loops: LoopTracing = "plain",
    ) -> None:
        self._loops = loops
        self._start, self.domain, self._agreeing = start, domain, list[Any]()
        self._eager, self._state, self._traced, self._dims, self._others = eager, state, traced, dims, others
        self._tried: dict[str, str | None] = {}

    def require_one_graph(self, program: ExportedProgram, recorder: GuardRecorder) -> None:
        traced = self._traced.sizes
        require_guards_hold(
            (guard for guard in recorder.all if not guard.excludes_single_sizes), self._dims, self.domain
        )
        self._require_branches_agree(program, recorder.branches)
        # Torch itself adds `!=` guards wherever a stride happens to become contiguous, or an axis has size 1.
        for guard in (guard for guard in recorder.guards if guard.excludes_single_sizes):
            with contextlib.suppress(Undecided):
                for failure in itertools.islice(_within(guard.failure, self.domain, self._dims), _FIRST_SIZES):
                    if self._difference(program, traced | failure):
                        raise _branch_error(guard, failure)
        for ones, sizes in self._sizes_with_a_one():
            if difference := self._difference(program, sizes):
                raise Branches(
                    f"the model takes another path at {spelled(sizes)} than at {spelled(traced)}: {difference}. "
                    "Look for a test such as `x.shape[1] > 1`, or a squeeze() without an axis.",
                    ~ones,
                )

    def narrow_domain(self, program: ExportedProgram, recorder: GuardRecorder) -> list[Branches]:
        """Leaves out all sizes at which the graph does not hold, and gives the reasons."""
        reasons: list[Branches] = []
        while True:
            try:
                self.require_one_graph(program, recorder)
                return reasons
            except Branches as reason:
                if (narrower := self.domain & reason.condition) == self.domain:
                    raise
                self.domain = narrower
                reasons.append(reason)

    def checked_corners(self, program: ExportedProgram) -> list[Sizes]:
        """The traced sizes and the domain's corners, where the graph must match eager and leave no other change."""
        corners = [self._traced.sizes, *self._corners(self.domain, self._traced.sizes)]
        for sizes in corners:
            if difference := self._difference(program, sizes):
                raise Branches(f"no graph holds for the path that the model takes at {spelled(sizes)}: {difference}")
        return corners

    def cheapest_alike(self, recorder: GuardRecorder) -> Trial:
        """The smallest call that was checked and takes the traced path through the model's Python."""
        for _, sizes in reversed(self._sizes_with_a_one()):
            with contextlib.suppress(Undecided):
                if all(holds_at(branch.condition, sizes) for branch in recorder.branches):
                    return Trial(self._traced.entry, sizes)
        return self._traced

    # ---- the model's own branches ----

    def _require_branches_agree(self, program: ExportedProgram, branches: Sequence[Guard]) -> None:
        unexplored = self.domain & ~sympy.And(*(branch.condition for branch in branches)) & ~sympy.Or(*self._agreeing)
        for count in itertools.count():
            try:
                if (sizes := nearest(unexplored, self._traced, self._dims)) is None:
                    return
                branch = next(branch for branch in branches if not holds_at(branch.condition, sizes))
                if count == _MOST_REGIONS:
                    raise _branch_error(branch, sizes)
                self._agreeing.append(self._require_region_agrees(program, branch, sizes))
                unexplored &= ~self._agreeing[-1]
            except Undecided:
                raise _undecided(branches[0]) from None

    def _require_region_agrees(self, program: ExportedProgram, branch: Guard, sizes: Sizes) -> Any:
        """Returns the condition under which the model takes the path that it takes at these sizes."""

        def require_same(at: Sizes, difference: str | None) -> None:
            if difference and any(self._is_one(name, at) for name in at):
                raise Branches(
                    f"the model takes another path at {spelled(at)} than at {spelled(self._traced.sizes)}: "
                    f"{difference}{branch.line}",
                    branch.condition,
                )
            if difference:
                raise _branch_error(branch, at if at != sizes else self._mentioned(branch, at))

        require_same(sizes, self._difference(program, sizes))
        entry, recorder = self._traced.entry, GuardRecorder(self._traced.entry.tensors)
        free = [dim for dim in self._dims if not self._is_one(dim.name, sizes)]
        kept: list[Change] = []  # Python numbers that depend on sizes, which no graph shows

        def after_call() -> None:
            numbers = (each for each in self._eager.start.assignments() if isinstance(each.new, SYMBOLIC))
            kept.extend(each for each in numbers if not self._state.expects(each))

        try:
            self._start()
            with without_stack_traces():
                other = trace(
                    self._state,
                    Trial(entry, sizes),
                    free_shapes(entry, free),
                    recorder,
                    False,
                    after_call,
                    self._loops,
                )
        except Exception as error:
            require_same(sizes, f"that path cannot be exported ({summary(error)})")
        finally:
            self._eager.reset()
        ours, theirs = self._piecewise_operators(program), self._piecewise_operators(other)
        for name, *_ in [*(ours - theirs), *(theirs - ours), *self._unseen_inputs(program, other)]:
            require_same(sizes, f"its use of {name} differs")
        assumed = [guard.condition for guard in recorder.guards if not guard.excludes_single_sizes]
        assumed += [sympy.Eq(symbol_of(dim.name), sizes[dim.name]) for dim in self._dims if dim not in free]
        region = sympy.And(*assumed, *(each.condition for each in recorder.branches))
        for corner in self._corners(region & self.domain, sizes):
            is_whole = not kept and self._covers(recorder, free, corner)
            if not (is_whole and make_same_calls(program, other, self._shapes(corner))):
                require_same(corner, self._difference(program, corner))
        return region

    def _covers(self, recorder: GuardRecorder, free: Sequence[Dim], sizes: Sizes) -> bool:
        """Whether all that a trace assumed holds at these sizes, down to its strides and that no free axis is 1."""
        with contextlib.suppress(Undecided):
            has_a_one = any(self._is_one(dim.name, sizes) for dim in free)
            return not has_a_one and all(holds_at(guard.condition, sizes) for guard in recorder.all)
        return False

    def _shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        return [tuple(size_of(extent, sizes) for extent in tensor.shape) for tensor in self._traced.entry.tensors]

    def _mentioned(self, branch: Guard, sizes: Sizes) -> Sizes:
        """Leaves out the dims that have no part in the branch."""
        involved = {symbol.name for symbol in branch.condition.free_symbols}
        return {name: size for name, size in sizes.items() if name in involved or size != self._traced.sizes[name]}

    def _corners(self, region: Any, inside: Sizes) -> Iterator[Sizes]:
        """The first few sizes of a region, and each dim at its largest there."""
        yield from (inside | each for each in itertools.islice(sizes_where(region, self._dims), _FIRST_SIZES))
        for dim in self._dims:
            others = [sympy.Eq(symbol_of(name), size) for name, size in inside.items() if name != dim.name]
            along = sympy.And(region, *others, symbol_of(dim.name) >= dim.min + (dim.min < dim.max))
            yield from (inside | each for each in itertools.islice(sizes_where(along, self._dims, dim.name), 1))

    def _piecewise_operators(self, program: ExportedProgram) -> Counter[tuple[Any, ...]]:
        """Counts the piecewise operators that depend on the inputs or the state, with their constants."""
        state = {id(each.tensor) for each in self._state.tensors}
        weights = {**program.constants, **program.state_dict}
        inputs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
        varying = {n for s, n in inputs if s.kind == InputKind.USER_INPUT or id(weights.get(s.target)) in state}
        found: Counter[tuple[Any, ...]] = Counter()
        for part in program.graph_module.modules():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                is_inner_input = node.op == "placeholder" and part is not program.graph_module
                is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | int)
                if is_inner_input or (not is_size and not varying.isdisjoint(node.all_input_nodes)):
                    varying.add(node)
                    name = getattr(node.target, "__name__", "").partition(".")[0].strip("_")
                    numbers = (each for each in pytree.tree_leaves((node.args, node.kwargs)) if _is_number(each))
                    found.update([(name, *map(repr, numbers))] if name in _PIECEWISE else [])
        return found

    def _unseen_inputs(self, *programs: ExportedProgram) -> Iterator[tuple[str]]:
        """Inputs that only one graph reads and whose `range` is a single value, so that no trial shows their effect."""
        entry = self._traced.entry
        for position, tensor in enumerate(entry.tensors):
            if len(set(entry.ranges.get(tensor.name) or ())) == 1:
                nodes = (each.graph.find_nodes(op="placeholder")[position - len(entry.tensors)] for each in programs)
                if len({any("sym_size" not in str(user.target) for user in node.users) for node in nodes}) > 1:
                    yield (f"'{tensor.name}'",)

    # ---- trials ----

    def _is_one(self, name: str, sizes: Sizes) -> bool:
        return is_one(self._traced.entry, name, sizes)

    def _sizes_with_a_one(self) -> list[tuple[Any, Sizes]]:
        """Export never considers an axis of size 1 or 0, nor a dim of just `multiple_of`, and leaves no guard there.

        Each trial comes with the condition that it stands for.
        """
        ones = [
            (dim.name, size)
            for dim in self._dims
            for size in range(dim.min, dim.max + 1, dim.multiple_of)[:2]
            if size == dim.multiple_of or self._is_one(dim.name, {dim.name: size})
        ]
        trials = []
        for chosen in (*({name: size} for name, size in ones), dict(ones[::-1]), dict(ones)):
            condition = sympy.And(*(sympy.Eq(symbol_of(name), size) for name, size in chosen.items()))
            if not holds_at(condition, self._traced.sizes):
                trials.append((condition, nearest(condition & self.domain, self._traced, self._dims)))
        return [(condition, sizes) for condition, sizes in trials if sizes]

    def _difference(self, program: ExportedProgram, sizes: Sizes) -> str | None:
        """How the graph's call differs from eager's at these sizes: from fresh state, and from other states."""
        if (key := str(sizes)) not in self._tried:
            trial = Trial(self._traced.entry, sizes)
            histories = (None, self._perturb_state) if self._state.tensors else (None,)
            self._tried[key] = next(filter(None, (self._difference_after(h, program, trial) for h in histories)), None)
        return self._tried[key]

    def _perturb_state(self) -> None:
        """Makes some calls, then fills the zeros that only many more would reach, such as the end of a delay line."""
        for earlier in self._others:
            with contextlib.suppress(CompileError):
                observe(self._eager, self._state, earlier)
        generator = torch.Generator().manual_seed(0)
        for tensor in (each for each in self._state.values().values() if each.is_floating_point()):
            tensor.data.add_(torch.rand(tensor.shape, generator=generator) * (tensor == 0))

    def _difference_after(
        self, history: Callable[[], None] | None, program: ExportedProgram, trial: Trial
    ) -> str | None:
        eager, state = self._eager, self._state

        def prepare() -> None:
            eager.reset()
            if history:
                history()

        def run_graph(inputs: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
            runner = GraphRunner(program, attributes=attributes_of(state))
            with torch.no_grad(), intercepted_launches():
                state.write_back()
                found = runner.outputs(eager.entries[trial.entry.name], list(inputs.values()))
            if any(result.dim() != node.meta["val"].dim() for result, node in found):
                return {name: np.empty(0) for name in expected.outputs}  # a squeeze() took another axis too
            return dict(zip(expected.outputs, (to_numpy(result) for result, _ in found), strict=True))

        try:
            prepare()
            try:
                expected = observe(eager, state, trial)
            except CompileError:
                if history:
                    return None  # the model does not allow this order of calls, as when a cache is full
                raise
            for change in eager.start.changes():
                if not state.expects(change):
                    return f"it changes {change.place.name}"
            prepare()
            try:
                return observe(eager, state, trial, run_graph).difference(expected)
            except Exception as error:
                return f"the graph fails there ({str(error).partition(chr(10))[0]})"
        finally:
            eager.reset()


def _within(condition: Any, domain: Any, dims: Sequence[Dim]) -> Iterator[Sizes]:
    """Most guards never fail, which a search over their own dims alone shows sooner."""
    return iter(()) if next(sizes_where(condition, dims), None) is None else sizes_where(condition & domain, dims)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _branch_error(guard: Guard, failure: Sizes) -> Branches:
    message = f"the model's graph holds only where {guard}, which is false at {spelled(failure)}{guard.line}"
    return Branches(message, guard.condition)


def _undecided(guard: Guard) -> CompileError:
    return CompileError(
        f"the model's graph holds only where {guard}, and 'dims' allows too many sizes to check that{guard.line}\n"
        "Lower the dims' `max`."
    )
