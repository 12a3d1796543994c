"""The task that pins a hub model and its remote code to commits."""

from __future__ import annotations

import os
from pathlib import Path

from buildtool.compiler.frontend.loading.locations import Commits, subfolder_of
from buildtool.compiler.frontend.request import ModelSource
from buildtool.tasks.engine.task import Job, Run, Task, WorkerCall
from buildtool.tasks.planner import Planner

_CHOOSING_ARGS = ("code_revision", "auto_map", "pretrained_cfg", "pretrained_cfg_overlay")  # these name repositories


def plan_revision(planner: Planner) -> Task:
    """Has no tools among its dependencies, so that only --force or a new revision asks the hub again."""
    source = planner.recipe.export.source
    locked = Commits(planner.locked.commit, planner.locked.code_commits) if planner.locked else Commits()
    settings: dict[str, object] = {
        f"model.{source.kind}": source.name,
        "model.revision": source.revision,
        "locked commit": locked.model,
    }
    settings |= {f"locked commit of {repository}": commit for repository, commit in locked.code.items()}
    settings |= {f"model.args.{key}": source.args[key] for key in _CHOOSING_ARGS if key in source.args}
    if subfolder := subfolder_of(source):
        settings["model.subfolder"] = subfolder
    if isinstance(source.adapter, str):
        settings["model.adapter"] = source.adapter
    if source.trust_remote_code:
        settings["model.class"] = source.factory
    files = {}
    if source.path:
        name = Path(subfolder, "config.json")
        files[os.path.normpath(planner.recipe.labels[source.path] / name)] = source.path / name

    def pin(run: Run) -> None:
        imports = ("torch", "timm") if source.kind == "timm" else ()
        is_known = locked.model and not source.trust_remote_code
        text = locked.text() if is_known else run.call(WorkerCall(_resolve, (source, locked), imports))
        (run.out / "commit").write_text(text)

    return planner.task("revision", "export", pin, settings=settings, tools={}, files=files, shareable=False)


def _resolve(job: Job, source: ModelSource, locked: Commits) -> str:
    from buildtool.compiler.frontend.loading.hub import resolve_commit

    job.progress("asking the hub", 0, 0)
    return resolve_commit(source, locked)
