"""The constant-fold stage: runs the `prepare` program on the raw weights, which gives the weights archive."""

from __future__ import annotations

from buildtool.tasks.engine.task import Job, Task, WorkerCall
from buildtool.tasks.engine.tools import host_compiler
from buildtool.tasks.planner import Planner
from buildtool.tasks.stages.lower import read_ir
from buildtool.tasks.stages.quantise import SCALES


def plan_constant_fold(planner: Planner, export: Task, lower: Task, quantise: Task | None) -> Task:
    cc = host_compiler(planner.recipe.cc)
    return planner.task(
        "constant-fold",
        "constant-fold",
        WorkerCall(_fold, (planner.recipe.alignment, cc)),
        settings={"package.alignment": planner.recipe.alignment},
        tools=planner.tools.own("compiler") | {"cc": planner.tools.compiler(cc)},
        made={"weights.safetensors": export, "main.json": lower, "prepare.json": lower}
        | ({SCALES: quantise} if quantise else {}),
    )


def _fold(job: Job, alignment: int, cc: tuple[str, ...]) -> None:
    from buildtool import archive
    from buildtool.compiler import driver
    from buildtool.compiler.raw_weights import RawWeights

    layout = driver.archive_layout(read_ir(job.inputs["lower:main.json"]), alignment)
    raw = RawWeights(*(path for name, path in job.inputs.items() if name.endswith(".safetensors")))
    with archive.create(job.out / "archive.safetensors", layout) as packed:
        driver.fold(read_ir(job.inputs["lower:prepare.json"]), raw, packed, job.build_env(cc))
