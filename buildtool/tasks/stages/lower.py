"""The lower stage: from the graph to the `main` program, and the `prepare` program that packs its weights."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from buildtool.compiler.options import LowerOptions
from buildtool.tasks.engine.folders import IR_DUMPS
from buildtool.tasks.engine.task import Job, Task, WorkerCall
from buildtool.tasks.planner import Planner


def plan_lower(planner: Planner, export: Task) -> Task:
    recipe = planner.recipe
    return planner.task(
        "lower",
        "lower",
        lower_call(planner),
        settings={"target": planner.target.name} | recipe.lowering_settings(),
        tools=planner.tools.own("compiler"),
        made={"graph.json": export},
    )


def lower_call(planner: Planner, dumps: tuple[Path, ...] = ()) -> WorkerCall:
    """Each folder in `dumps` gets the IR after each pass. That changes none of the task's outputs."""
    return WorkerCall(_lower, (planner.lower_options, dumps))


def read_ir(path: Path) -> Any:
    from buildtool.compiler.ir import serialise

    return serialise.loads(path.read_text(encoding="utf-8"))


def write_ir(path: Path, content: Any) -> None:
    from buildtool.compiler.ir import serialise

    path.write_text(serialise.dumps(content), encoding="utf-8")


def _lower(job: Job, options: LowerOptions, dumps: tuple[Path, ...]) -> None:
    from buildtool.compiler import driver

    graph = read_ir(job.inputs["export:graph.json"])
    try:
        lowered = driver.lower(graph, options, dumps[0] if dumps else None)
    finally:
        for folder in dumps[1:]:
            _copy_dumps(dumps[0], folder)
    for warning in filter(None, driver.warnings(graph, lowered, options)):
        job.warn(warning)
    write_ir(job.out / "main.json", lowered.main)
    write_ir(job.out / "prepare.json", lowered.prepare)


def _copy_dumps(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob(IR_DUMPS):
        stale.unlink()
    for file in source.glob(IR_DUMPS):
        shutil.copyfile(file, folder / file.name)
