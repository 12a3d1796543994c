"""The accuracy gate: plans the tasks that it needs, and checks an assembled package against eager."""

from __future__ import annotations

import hashlib
import json
import pickle
import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildtool.compiler.frontend.request import ExportRequest
from buildtool.compiler.options import VerifyEffort
from buildtool.compiler.precision import QUANTISED, Precision
from buildtool.errors import Error
from buildtool.package import accuracy
from buildtool.recipe import Recipe
from buildtool.targets import CpuTarget
from buildtool.tasks.engine.digests import digest_of
from buildtool.tasks.engine.task import Found, Job, Run, Task, WorkerCall
from buildtool.tasks.planner import Planner
from buildtool.tasks.stages.export import model_call, model_files, model_task, with_model
from buildtool.tasks.stages.lower import read_ir
from buildtool.tasks.stages.quantise import SCALES

if TYPE_CHECKING:
    from buildtool.compiler.frontend.eager.completion import Completed
    from buildtool.compiler.frontend.eager.shipped import Shipped

_CASES, _ERRORS = "reference.safetensors", "errors.json"


def plan_gate(planner: Planner, export: Task, autotune: Task, quantise: Task | None) -> dict[str, Task]:
    """The files that the gate reads, with the tasks that make them."""
    recipe = planner.recipe
    if recipe.skip_verify:
        return {_CASES: export}
    # This runs even where the library cannot, so that `buildtool verify` has its cases and limits where it can.
    # Otherwise eager's fp32 error is measured only if the library exceeds the minimum tolerances. That is rare, unless
    # 16-bit inputs round the references themselves.
    measures_fp32 = planner.why_not_runnable or recipe.export.has_half_inputs
    precision = recipe.precision if not _is_fp32(planner) else Precision() if measures_fp32 else None
    action = partial(_complete_once, planner, [export, *filter(None, [quantise])], precision)
    settings = recipe.precision.settings() | {"verify.effort": recipe.verify_effort, "measured": bool(precision)}
    settings |= {"references round": True} if _references_round(recipe) else {}
    lower = next(task for task in autotune.needs if task.stage == "lower")
    made = {_CASES: export, "main.json": lower, "tuning.json": autotune}
    made |= {"graph.json": export, SCALES: quantise} if quantise else {}
    return dict.fromkeys((_CASES, _ERRORS), model_task(planner, "eager-error", "package", action, settings, made))


def settings_of_gate(planner: Planner) -> dict[str, Any]:
    return {"verify.tolerance": planner.recipe.tolerance, "no gate because": _why_no_gate(planner)}


def limits(planner: Planner, description: dict[str, Any], files: dict[str, Path]) -> dict[str, Any]:
    """The manifest's `accuracy` before the gate has run."""
    entries = accuracy.gated_entries(description)
    if _ERRORS not in files:
        return accuracy.limits(entries, {} if _is_fp32(planner) else None, planner.recipe.tolerance)
    own = json.loads(files[_ERRORS].read_bytes())
    allowed = accuracy.limits(entries, own["errors"], planner.recipe.tolerance, own["details"], own["unchecked"])
    return allowed | ({"quantisation": own["quantisation"]} if own["quantisation"] else {})


def _references_round(recipe: Recipe) -> bool:
    """Whether they have the rounding of int8 and fp8 layers. A tolerance bounds that rounding too, so not with one."""
    return bool(recipe.precision.used & set(QUANTISED)) and recipe.tolerance is None


def _is_fp32(planner: Planner) -> bool:
    precision = planner.recipe.precision
    if precision.weight_kinds and isinstance(planner.target, CpuTarget):  # its kernels round their inputs
        return False
    return all(accuracy.is_fp32(each, planner.target) for each in (*precision.used, precision.output or "fp32"))


def _why_no_gate(planner: Planner) -> str | None:
    if planner.recipe.skip_verify:
        return "the recipe sets verify.skip"
    return planner.why_not_runnable and f"the building machine cannot run {planner.target.name}"


def verdict(planner: Planner, folder: Path, fields: dict[str, Any], files: dict[str, Path], run: Run) -> dict[str, Any]:
    """The manifest's `accuracy`. Raises if the library fails."""
    recipe, allowed = planner.recipe, fields["accuracy"]
    if why_not := _why_no_gate(planner):
        if planner.locked and accuracy.passes(planner.locked.accuracy):
            return _as_locked(planner.locked.accuracy, allowed, recipe.skip_verify)
        if not recipe.skip_verify:
            run.warn(f"not verified, because it cannot run here: {planner.why_not_runnable}")
        return allowed | {"note": why_not}

    def judge() -> dict[str, Any]:
        found = run.call(WorkerCall(_run_cases, (folder,)))
        return accuracy.judge(allowed, found["errors"], found["details"])

    judged, own = judge(), json.loads(files[_ERRORS].read_bytes())
    if _is_fp32(planner) and not own["drift"] and not own["errors"] and not accuracy.passes(judged):
        run.call(model_call(recipe, _measure_against_fp64, own, recipe.precision))
        shutil.move(run.out / _CASES, folder / _CASES)
        allowed = limits(planner, fields, {_ERRORS: run.out / _ERRORS})
        judged, own = judge(), json.loads((run.out / _ERRORS).read_bytes())
    if not accuracy.passes(judged):
        explanation = accuracy.explain_failure(judged, recipe.precision.default, own["drift"])
        raise Error(f"the accuracy gate failed, so nothing was published:\n{explanation}")
    for warning in accuracy.warnings(judged, recipe.precision.default):
        run.warn(warning)
    return judged


def _as_locked(locked: dict[str, Any], allowed: dict[str, Any], skips: bool) -> dict[str, Any]:
    """The lock file's errors, under the limits that go with this package's own cases."""
    note = "the library and archive are those that the lock file " + ("verified" if locked["verified"] else "checked")
    errors = {(record["entry"], record["output"]): record["error"] for record in locked["outputs"]}
    outputs = [record | {"error": errors.get((record["entry"], record["output"]))} for record in allowed["outputs"]]
    if skips:  # then only the lock file has limits, and only the pooled ones suit export's cases
        outputs = [{key: value for key, value in each.items() if key != "worst"} for each in locked["outputs"]]
    verified = locked["verified"] and not allowed.get("unchecked")
    return locked | allowed | {"verified": verified, "outputs": outputs, "note": note}


def _complete_once(planner: Planner, makers: list[Task], precision: Precision | None, run: Run) -> Found:
    """Eager knows no target, so the packages of a build that plan the same cases at one precision share its results."""
    recipe, rounds = planner.recipe, _references_round(planner.recipe)
    sources = [run.digest(file) for file in model_files(recipe).values()]
    key = [[task.folder for task in makers], sources, repr(precision), rounds]
    done = planner.eager_results.setdefault(digest_of(key), {})
    arguments = precision, (recipe.precision, rounds), recipe.verify_effort, set(done)
    plan, found = run.call(model_call(recipe, _complete, *arguments))
    if plan not in done:
        done[plan] = found, {name: (run.out / name).read_bytes() for name in (_CASES, _ERRORS)}
        return done[plan][0]
    found, files = done[plan]
    for name, content in files.items():
        (run.out / name).write_bytes(content)
    return found


def _complete(
    job: Job,
    request: ExportRequest,
    root: Path | None,
    precision: Precision | None,
    quantisation: tuple[Precision, bool],
    effort: VerifyEffort,
    done: set[str],
) -> tuple[str, Found]:
    """Returns a digest of its plan too. It writes nothing if that is among those `done`."""
    from buildtool.compiler.frontend.eager.completion import completed
    from buildtool.compiler.frontend.eager.coverage import planned_cases
    from buildtool.compiler.frontend.eager.shipped import rounds_blocks
    from buildtool.compiler.ir.term import deep_recursion
    from buildtool.reference import read_references

    digest = ""

    def complete(model: Any, whole: ExportRequest) -> None:
        nonlocal digest
        references = read_references(job.inputs[f"export:{_CASES}"])
        with deep_recursion():
            program, tuning = read_ir(job.inputs["lower:main.json"]), read_ir(job.inputs["autotune:tuning.json"])
            plan = planned_cases(whole, references.cases, program, tuning, effort)
            shipped = replace(_shipped(job, *quantisation), rounds_blocks=rounds_blocks(program))
            shipped = replace(shipped, generation=program.generation)
        # Unlike a repr, a pickle holds all of an array.
        if (digest := hashlib.sha256(pickle.dumps((plan, shipped.rounds_blocks))).hexdigest()) not in done:
            _write(job.out, completed(model, whole, references, plan, precision, job.progress, shipped))

    found = with_model(job, request, root, complete)
    return digest, found


def _shipped(job: Job, precision: Precision, rounds_layers: bool) -> Shipped:
    from buildtool.compiler.driver import quantisation_plan
    from buildtool.compiler.frontend.eager.shipped import Shipped
    from buildtool.compiler.raw_weights import RawWeights

    if not (scales := job.inputs.get(f"quantise:{SCALES}")):
        return Shipped(rounds_layers=rounds_layers)
    plan = quantisation_plan(read_ir(job.inputs["export:graph.json"]), precision)
    return Shipped(plan, RawWeights(scales), rounds_layers)


def _measure_against_fp64(
    job: Job, request: ExportRequest, root: Path | None, earlier: dict[str, Any], precision: Precision
) -> Found:
    from buildtool.compiler.frontend.eager.completion import completed
    from buildtool.compiler.frontend.eager.coverage import Plan
    from buildtool.reference import read_references

    def measure(model: Any, whole: ExportRequest) -> None:
        references = read_references(job.inputs[f"eager-error:{_CASES}"])
        _shipped(job, precision, False).give_weights_to(model)
        result = completed(model, whole, references, Plan(unchecked=earlier["unchecked"]), Precision(), job.progress)
        _write(job.out, replace(result, quantisation=earlier["quantisation"]))

    return with_model(job, request, root, measure)


def _write(folder: Path, result: Completed) -> None:
    from buildtool.reference import write_references

    write_references(folder / _CASES, result.references)
    notes = {"unchecked": result.unchecked, "drift": result.drift, "quantisation": result.quantisation}
    (folder / _ERRORS).write_text(json.dumps(asdict(result.own) | notes))


def _run_cases(job: Job, folder: Path) -> dict[str, Any]:
    from buildtool.package.running import measure_errors

    return asdict(measure_errors(folder, job.progress))
