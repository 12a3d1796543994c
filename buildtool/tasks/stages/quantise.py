"""The tasks that quantisation needs before constants are folded: calibration, and the search for scales."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from buildtool.compiler.frontend.request import CalibrationData, ExportRequest
from buildtool.compiler.precision import QUANTISED, Precision
from buildtool.tasks.engine.digests import digest_of
from buildtool.tasks.engine.task import Found, Job, Task, WorkerCall
from buildtool.tasks.engine.tools import host_compiler
from buildtool.tasks.planner import Planner
from buildtool.tasks.stages.export import model_call, model_task, with_model
from buildtool.tasks.stages.lower import read_ir

STATISTICS, SCALES = "calibration.json", "scales.safetensors"


def plan_calibrate(planner: Planner, export: Task) -> Task | None:
    recipe, precision = planner.recipe, planner.recipe.precision
    if not precision.weight_kinds and not (precision.calibrated and precision.used & set(QUANTISED)):
        return None
    if locked := planner.locked and planner.locked.calibration:
        restore, mark = WorkerCall(_restore, (locked,)), {"locked calibration": digest_of(locked)[:12]}
        return planner.task("calibrate", "constant-fold", restore, settings=mark, tools={}, shareable=False)
    call = model_call(recipe, _calibrate, precision, recipe.calibration)
    settings = precision.settings() | recipe.calibration_settings()
    files = {recipe.labels[file]: file for file in recipe.calibration.files} if recipe.calibration else {}
    return model_task(planner, "calibrate", "constant-fold", call, settings, {"graph.json": export}, files)


def plan_quantise(planner: Planner, export: Task) -> Task | None:
    if not (calibrate := plan_calibrate(planner, export)):
        return None
    precision, cc = planner.recipe.precision, host_compiler(planner.recipe.cc)
    return planner.task(
        "quantise",
        "constant-fold",
        WorkerCall(_quantise, (precision, cc)),
        settings=precision.settings() | {"calibrated": precision.calibrated},
        tools=planner.tools.own("compiler") | {"cc": planner.tools.compiler(cc)},
        made={"graph.json": export, "weights.safetensors": export, STATISTICS: calibrate},
    )


def _restore(job: Job, statistics: str) -> None:
    (job.out / STATISTICS).write_text(statistics)


def _calibrate(
    job: Job, request: ExportRequest, root: Path | None, precision: Precision, data: CalibrationData | None
) -> Found:
    from buildtool.compiler.driver import quantisation_plan
    from buildtool.compiler.frontend.eager.calibration import calibrate

    def run(model: Any, whole: ExportRequest) -> None:
        graph = read_ir(job.inputs["export:graph.json"])
        seen = calibrate(model, whole, quantisation_plan(graph, precision), data, graph.generation, job.progress)
        (job.out / STATISTICS).write_text(seen.text())

    return with_model(job, request, root, run)


def _quantise(job: Job, precision: Precision, cc: tuple[str, ...]) -> None:
    from buildtool.compiler import driver
    from buildtool.compiler.quantising.statistics import Statistics
    from buildtool.compiler.raw_weights import RawWeights

    plan = driver.quantisation_plan(read_ir(job.inputs["export:graph.json"]), precision)
    seen = Statistics.parse(job.inputs[f"calibrate:{STATISTICS}"].read_text())
    raw = RawWeights(job.inputs["export:weights.safetensors"])
    driver.write_scales(job.out / SCALES, plan, raw, seen, job.build_env(cc))
