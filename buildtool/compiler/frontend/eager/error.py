"""Measures the error that eager PyTorch itself makes at a precision. The accuracy gate's limits follow from it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.capture.entries import exported_entries
from buildtool.compiler.frontend.eager.cases import Progress, run_case, with_eager_results
from buildtool.compiler.frontend.eager.decisions import NearTies
from buildtool.compiler.frontend.eager.mixed_precision import MATMULS, QuantisedWeights, Rounding
from buildtool.compiler.frontend.eager.model import EagerModel, checked_entries
from buildtool.compiler.frontend.eager.shipped import AS_LOADED, Shipped
from buildtool.compiler.frontend.eager.ties import StableOrder
from buildtool.compiler.frontend.loading.lazy_weights import LazyWeight
from buildtool.compiler.frontend.request import ExportRequest
from buildtool.compiler.frontend.tensors import to_numpy
from buildtool.compiler.frontend.torch_internals import TorchDispatchMode, has_amx, pytree
from buildtool.compiler.precision import DTYPES, Precision
from buildtool.errors import CompileError
from buildtool.reference.cases import WRITTEN, Case, References
from buildtool.reference.measures import Measures, Sketches, measured, relative_error, sketched, with_reach, with_slack
from buildtool.reference.sketches import FEWEST_SUMS, Expected, Sketch, expected_from, sketch_like

# The references are fp32, so fp32's own error shows against fp64.
_CAST_TO = {"fp32": torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16, "amp": torch.bfloat16}
_HALVES = (torch.float16, torch.bfloat16)
# On a CPU, torch sums these norms' gradients in 16 bits, and its error would then let any gradient through.
_SUMMED_WIDE = (*MATMULS, torch.ops.aten.native_layer_norm_backward, torch.ops.aten.native_group_norm_backward)
_ALL_NOISE, _VANISHING = 0.5, 1e-3  # a relative error; and a share of a neighbour's size
# How far eager may differ from itself: in one process; from export, perhaps on another machine; and where sums in
# another order can change what is rounded to 16 bits or to an integer.
_SAME, _SAME_ELSEWHERE, _SAME_ROUNDED = 1e-4, 1e-3, 0.1
_FAR = 4  # times the perturbation that finds near ties


class NotRepeatable(Exception):
    """Eager gave two results for one call, so its error says nothing about a precision."""


@dataclass(frozen=True)
class _Setting:
    """One way to run the model."""

    label: str
    float_inputs: torch.dtype = torch.float32
    modes: Callable[[EagerModel], Sequence[Any]] = lambda _: ()
    converted: tuple[torch.dtype, ...] = (torch.float32,)
    output: str | None = None  # the precision of the results


class EagerRuns:
    """A loaded model beside its reference cases. Each method raises `NotRepeatable` if two equal calls disagree."""

    def __init__(
        self,
        model: torch.nn.Module,
        request: ExportRequest,
        references: References,
        progress: Progress,
        shipped: Shipped = AS_LOADED,
    ) -> None:
        self.references, self._shipped = references, shipped
        self._quantised: QuantisedWeights = {}
        self._layers_precision: Precision | None = None  # of the references, where they have 8-bit layers
        self._model, self._request, self._progress = model, request, progress
        self._exported = exported_entries(model, request, progress) if request.rewrites else ()
        cases = references.cases
        self._written = {
            case.entry: [name.removeprefix(WRITTEN) for name in case.outputs if name.startswith(WRITTEN)]
            for case in cases
        }
        self._near_ties = NearTies(any(each.is_discrete for case in cases for each in case.outputs.values()))
        # An entry's second case is at its odd sizes, where it has dims.
        fresh = {
            name: [n for n, c in enumerate(cases) if c.entry == name and not c.continues] for name in self._written
        }
        self._probes = [numbers[:2][-1] for numbers in fresh.values() if numbers]
        self._first: dict[int, dict[str, Sketch]] = {}
        self._is_rounded = any(tensor.dtype in _HALVES for tensor in model.parameters()) or request.has_half_inputs
        self._is_rounded |= shipped.rounds_layers

    def _eager(self, is_reference: bool = True) -> EagerModel:
        around = self.as_reference if is_reference else contextlib.nullcontext
        return EagerModel(self._model, checked_entries(self._request), self._exported, self.references.draws, around)

    def as_reference(self, eager: EagerModel | None = None) -> Any:
        """A context in which the model rounds as the references do."""
        if not self._layers_precision:
            return contextlib.nullcontext()
        return Rounding(eager or self._eager(), self._layers_precision, self._quantised, self._shipped, True).watching()

    def quantise(self, precision: Precision) -> dict[str, dict[str, float]]:
        """Makes the model, and the cases' results, those that the package ships. Returns how far that moves them."""
        self._shipped.give_weights_to(self._model)
        self._layers_precision = precision if self._shipped.rounds_layers else None
        eager, before, cases, moved = self._eager(), self.references.cases, [], []
        for number, case in enumerate(before):
            self._progress("running eager with the shipped weights", number, len(before))
            results = self._run(eager, case, _Setting("fp32"), ())
            moved += sketched([case], lambda _, results=results: results)  # type: ignore[misc]
            outputs = {
                name: replace(
                    expected_from(results[name], max(old.sample.size, FEWEST_SUMS)), sized_by_data=old.sized_by_data
                )
                for name, old in case.outputs.items()
            }
            cases.append(replace(case, outputs=outputs))
        eager.reset()
        self.references = replace(self.references, cases=cases)
        return measured(before, moved).errors

    def _order(self) -> Any:
        return StableOrder() if self.references.ties else contextlib.nullcontext()

    def add_cases(self, planned: Sequence[Case], values: int) -> list[Case]:
        """Adds the cases that eager can run, and returns the others."""
        eager = self._eager()
        self._repeat(eager)
        with self._order():
            cases, refused = with_eager_results(eager, planned, self._written, values, self._progress)
        if planned:
            self._repeat(eager)
        known = self.references.cases
        sized = {(case.entry, name) for case in known for name, each in case.outputs.items() if each.sized_by_data}
        for case in cases:
            for name, each in case.outputs.items():
                case.outputs[name] = replace(each, sized_by_data=(case.entry, name) in sized)
        self.references = replace(self.references, cases=[*known, *cases])
        return refused

    def _repeat(self, eager: EagerModel) -> None:
        """Checks that eager is repeatable: first against export's results, and later against that first run."""
        for number in self._probes:
            case = self.references.cases[number]
            found = self._probe(eager, case, _Setting("fp32"), [self._near_ties.recording(case.entry, number)])
            if number in self._first:
                _require_same(case, found, self._first[number], _SAME_ROUNDED if self._is_rounded else _SAME)
            else:
                stored = {name: expected.sketch() for name, expected in case.outputs.items()}
                _require_same(case, found, stored, _SAME_ROUNDED if self._is_rounded else _SAME_ELSEWHERE)
                self._first[number] = found

    def _probe(self, eager: EagerModel, case: Case, setting: _Setting, modes: Sequence[Any]) -> dict[str, Sketch]:
        """Sketches of one call's outputs, without gradients, which would treble the cost."""
        try:
            results = self._run(eager, case, setting, modes, gradients=False)
            return {name: sketch_like(case.outputs[name], results[name]) for name in case.outputs if name in results}
        finally:
            eager.reset()

    def _run(
        self, eager: EagerModel, case: Case, setting: _Setting, modes: Sequence[Any], gradients: bool = True
    ) -> dict[str, np.ndarray]:
        def convert(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(setting.float_inputs if tensor.dtype in setting.converted else tensor.dtype, copy=True)

        if not case.continues:
            eager.reset()
        around = [self._order(), *modes, *setting.modes(eager)]
        with blamed_on_model(f"the model fails in eager at {setting.label}"):
            results = run_case(eager, case, self._written[case.entry], convert, gradients, around)
        return {
            name: _as_output(value, None if name.startswith(WRITTEN) else setting.output, case.outputs[name])
            for name, value in results.items()
            if name in case.outputs
        }

    def own_errors(self, precision: Precision) -> Measures:
        """Casts the model in place, and marks in the cases which values near ties can change."""
        eager = self._eager()
        if not self._first:
            self._repeat(eager)
        for number, case in enumerate(self.references.cases):
            is_new = not case.continues and not self._near_ties.has_recorded(number)
            if is_new and self._near_ties.wants_more_of(case.entry):
                self._probe(eager, case, _Setting("fp32"), [self._near_ties.recording(case.entry, number)])
        del eager  # its copy of the state

        if not self._request.has_half_inputs:
            runs = [self._at_precision(precision)]
        else:
            # With 16-bit inputs the references are rounded themselves, and that shows only against a wider run.
            runs = [self._at_precision(precision)] if precision.used != {"fp32"} or self._shipped.rounds_blocks else []
            self._model.float()
            wide = _Setting(
                "fp32", torch.float32, lambda _: [_WideAccumulation(torch.float32)], _HALVES, precision.output
            )
            runs.append(self._sketches(wide))
        cases = self.references.cases
        own, *others = (measured(cases, run) for run in runs)
        for other in others:
            own = _worse_of(own, other)
        own.errors = {entry: _with_vanishing_gradients(errors, cases, entry) for entry, errors in own.errors.items()}
        return own

    def _at_precision(self, precision: Precision) -> Sketches:
        def measure(dtype: torch.dtype, modes: Callable[[EagerModel], Sequence[Any]]) -> Sketches:
            def with_kernels(eager: EagerModel) -> Sequence[Any]:
                return *modes(eager), *self._shipped.kernels_rounding(eager.model)

            return self._sketches(_Setting(precision.default, dtype, with_kernels, output=precision.output))

        def with_rounding() -> Sketches:
            def modes(eager: EagerModel) -> Sequence[Any]:
                rounding = Rounding(eager, precision, self._quantised, self._shipped)
                return _WideAccumulation(torch.float32), rounding.watching()

            return measure(torch.float32, modes)

        if precision.used == {"fp32"} and self._shipped.rounds_blocks:
            return measure(torch.float32, lambda _: ())
        if len(precision.used) > 1 or precision.default not in _CAST_TO:
            return with_rounding()
        dtype = _CAST_TO[precision.default]
        if precision.default != "amp":
            self._cast(dtype)
            try:
                return measure(dtype, lambda _: [_WideAccumulation(dtype)])
            except CompileError:
                if precision.default == "fp32":
                    raise
            # Some models make fp32 tensors of their own and mix them with their weights, which only autocast allows.
            self._model.float()
        try:
            # Autocast's cache would hold a second copy of every weight.
            return measure(
                torch.float32, lambda _: [torch.autocast("cpu", dtype, cache_enabled=False), _WideAccumulation(dtype)]
            )
        except CompileError:  # as when it copies a result into an fp32 cache
            return with_rounding()

    def _cast(self, dtype: torch.dtype) -> None:
        """As `from_pretrained` does, a language model keeps its buffers: 16 bits would ruin its rotary frequencies."""
        if not self._request.generate or dtype not in _HALVES:
            self._model.to(dtype)
            return
        for parameter in self._model.parameters():
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data

    def _sketches(self, setting: _Setting) -> Sketches:
        eager, cases, near_ties = self._eager(is_reference=False), self.references.cases, self._near_ties

        def sketch(number: int, modes: Sequence[Any]) -> dict[str, Sketch]:
            self._progress(f"running eager for {setting.label}", number, len(cases))
            return sketched([cases[number]], lambda case: self._run(eager, case, setting, modes))[0]

        def perturbed(number: int, times: int) -> dict[str, Sketch]:
            try:
                return sketch(number, [near_ties.perturbing(cases[number].entry, times)])
            except CompileError:  # a perturbation has put an index out of range
                return found[number]

        try:
            found = [sketch(number, near_ties.comparing(case.entry, number)) for number, case in enumerate(cases)]
            for number in self._probes:
                most = _SAME if setting.float_inputs == torch.float64 and not self._is_rounded else _SAME_ROUNDED
                _require_same(cases[number], self._probe(eager, cases[number], setting, ()), found[number], most)
            if near_ties.are_inexact():
                for times in (1, -1, _FAR, -_FAR) if near_ties.has_discrete_outputs else (1, -1):
                    mark = with_slack if abs(times) == 1 else with_reach
                    cases = mark(cases, found, [perturbed(number, times) for number in range(len(cases))])
        finally:
            eager.reset()
        self.references = replace(self.references, cases=cases)
        return found


def _require_same(case: Case, found: dict[str, Sketch], before: dict[str, Sketch], most: float) -> None:
    for name, one in found.items():
        other = before[name]
        error = relative_error(one.sums, other.sums) if one.shape == other.shape else 1
        if error > most:
            raise NotRepeatable(f"eager does not repeat itself: two calls of {case} differ by {error:.1e} in '{name}'")


def _worse_of(one: Measures, other: Measures) -> Measures:
    for entry, outputs in one.details.items():
        for name, details in outputs.items():
            one.errors[entry][name] = max(one.errors[entry][name], other.errors[entry][name])
            theirs = other.details[entry][name]
            details |= {key: max(value, details.get(key, 0)) for key, value in theirs.items() if key != "at"}
    return one


def _with_vanishing_gradients(errors: dict[str, float], cases: Sequence[Case], entry: str) -> dict[str, float]:
    """A gradient that is zero in exact arithmetic, as a bias's before a batch norm, is only noise in the reference.

    Two correct runs can differ there by any ratio, so it is allowed the absolute error of its neighbouring gradients.
    """
    sizes = {}
    for name in (name for name in errors if name.startswith("grad.")):
        values = np.concatenate([case.outputs[name].sample for case in cases if case.entry == entry]).astype(float)
        sizes[name] = float(np.sqrt(np.square(values).sum() / max(values.size, 1)))
    names, allowed = list(sizes), dict(errors)
    for at, name in enumerate(names):
        around = [other for other in names[max(at - 1, 0) : at + 2] if _VANISHING * sizes[other] > sizes[name] > 0]
        if errors[name] > _ALL_NOISE:
            allowed[name] = max([errors[name], *(errors[other] * sizes[other] / sizes[name] for other in around)])
    return allowed


def _as_output(value: np.ndarray, precision: str | None, expected: Expected) -> np.ndarray:
    if value.dtype.kind != "f":
        return value
    if (scales := expected.scales) and scales.threshold and value.dtype != np.float32:
        # A mask takes its sentinel from the model's dtype, or overflows to infinity. Neither is an error of rounding.
        magnitudes = np.abs(value)
        extreme = (magnitudes >= np.finfo(value.dtype).max / 2) & (np.isfinite(value) | (not expected.non_finite))
        value = np.where(extreme, np.sign(value).astype(np.float64) * scales.sentinel, value)
    if precision is None:
        return value
    return to_numpy(torch.from_numpy(value).to(getattr(torch, DTYPES[precision])))


class _WideAccumulation(TorchDispatchMode):  # type: ignore[misc]
    """Computes matmuls as hardware for `dtype` does: rounded operands, fp32 sums, one rounding at the end.

    Few CPUs have such hardware, and torch's fallback for the others is too slow for a build. AMX is such hardware,
    and a large model gains most from it.
    """

    supports_higher_order_operators = True

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, dtype, packet = kwargs or {}, self._dtype, getattr(operator, "overloadpacket", None)
        if packet is torch.ops.aten._assert_tensor_metadata:
            return None  # a .pt2 file asserts the dtypes with which it was exported
        applies = any(isinstance(operand, torch.Tensor) and operand.dtype == dtype for operand in args)
        if packet not in _SUMMED_WIDE or kwargs.get("out") is not None or not applies:
            return operator(*args, **kwargs)
        if dtype == torch.bfloat16 and any(isinstance(operand, LazyWeight) for operand in args) and has_amx():
            return operator(*pytree.tree_map_only(torch.Tensor, lambda t: t.to(dtype), args), **kwargs)
        wide = torch.promote_types(dtype, torch.float32)
        result = operator(
            *pytree.tree_map_only(torch.Tensor, lambda t: (t.to(dtype) if packet in MATMULS else t).to(wide), args),
            **kwargs,
        )
        return pytree.tree_map_only(torch.Tensor, lambda t: t.to(dtype), result)
