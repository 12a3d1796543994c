"""Completes export's reference cases for one tuned program, and measures eager's own error on all of them."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from buildtool.compiler.frontend.eager.cases import STORED_VALUES, Progress
from buildtool.compiler.frontend.eager.coverage import Plan
from buildtool.compiler.frontend.eager.error import EagerRuns, NotRepeatable
from buildtool.compiler.frontend.eager.shipped import AS_LOADED, Shipped
from buildtool.compiler.frontend.request import ExportRequest
from buildtool.compiler.precision import Precision
from buildtool.errors import CompileError
from buildtool.reference.cases import References
from buildtool.reference.measures import Measures, measured

_MOST_SHARING = 24  # up to this many cases share a fixed storage budget; more make the file grow


@dataclass
class Completed:
    references: References
    own: Measures  # without `errors` where it was not measured, or does not count
    unchecked: list[str] = field(default_factory=list)
    drift: str | None = None
    quantisation: dict[str, Any] | None = None  # what it costs, as the manifest tells it


def completed(
    model: torch.nn.Module,
    request: ExportRequest,
    references: References,
    plan: Plan,
    precision: Precision | None,
    progress: Progress,
    shipped: Shipped = AS_LOADED,
) -> Completed:
    """Without a `precision`, eager's own error is not measured. With one, `model` is cast in place."""
    runs, own = EagerRuns(model, request, references, progress, shipped), None
    cost = _quantise(runs, model, precision or Precision(), shipped) if shipped.changes_references else None
    references = runs.references
    try:
        refused = runs.add_cases(plan.cases, STORED_VALUES // min(max(len(plan.cases), 1), _MOST_SHARING))
        # A model that cannot run in fp64 gets the tightest limits.
        with contextlib.suppress(CompileError) if precision == Precision() else contextlib.nullcontext():
            own = runs.own_errors(precision) if precision else None
    except NotRepeatable as drift:
        return Completed(references, _no_errors(references), [f"the tuned sizes, because {drift}"], str(drift), cost)
    unchecked = [*plan.unchecked, *(f"{case}, which fails in eager" for case in plan.required if case in refused)]
    return Completed(runs.references, own or _no_errors(runs.references), unchecked, None, cost)


def _quantise(runs: EagerRuns, model: torch.nn.Module, precision: Precision, shipped: Shipped) -> dict[str, Any]:
    if shipped.generation:
        from buildtool.compiler.frontend.eager.sampled_text import SampledText  # needs transformers

        before = (text := SampledText(model, shipped.generation, 1)).log_probabilities()
    errors = runs.quantise(precision)
    records = [(entry, name, error) for entry, outputs in errors.items() for name, error in outputs.items()]
    cost: dict[str, Any] = {
        "outputs": [{"entry": e, "output": name, "error": x if math.isfinite(x) else None} for e, name, x in records]
    }
    if shipped.generation:
        with runs.as_reference():
            after = text.log_probabilities()
        divergence = float((before.exp() * (before - after)).nan_to_num(0, 0, 0).sum(-1).mean())
        agreement = float((before.argmax(-1) == after.argmax(-1)).float().mean())
        cost |= {"kl_divergence": max(divergence, 0), "top1_agreement": agreement}
    return cost


def _no_errors(references: References) -> Measures:
    cases = references.cases
    exact = [{name: expected.sketch() for name, expected in case.outputs.items()} for case in cases]
    return Measures({}, measured(cases, exact).details)
