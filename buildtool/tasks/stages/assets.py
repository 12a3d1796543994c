"""The task that gathers a hub model's tokenizer and settings, and the step that puts them into a package."""

from __future__ import annotations

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

from buildtool.compiler.frontend.loading.locations import Commits, asset_files, subfolder_of
from buildtool.compiler.frontend.request import ExportRequest
from buildtool.errors import Error
from buildtool.messages import shown
from buildtool.package.contents import ASSETS, listing
from buildtool.recipe import Recipe
from buildtool.tasks.engine.task import Job, Run, Task
from buildtool.tasks.planner import Planner
from buildtool.tasks.stages.export import files_in, model_call, model_tools
from buildtool.tasks.stages.revision import plan_revision

GATHERED, LICENCE = "assets.tar", "licence.json"


def plan_assets(planner: Planner) -> dict[str, Task]:
    """Its outputs by name. Only a hub's model, or a folder in that form, has any."""
    recipe, source = planner.recipe, planner.recipe.export.source
    if source.kind in ("python", "exported") or not (source.path or source.uses_hub):
        return {}
    files: dict[str, Path] = {}
    for root in (each for each in (source.path, source.adapter) if isinstance(each, Path)):
        for folder in (root, root / subfolder_of(source), *root.glob("0_*")):
            files |= {_label(recipe, root, path): path for path in asset_files(folder).values()}
    settings = {key: value for key, value in recipe.export_settings().items() if key.startswith("model.")}
    task = planner.task(
        "assets",
        "export",
        model_call(recipe, _gather),
        settings={key: value for key, value in settings.items() if key != "model.weights"},
        tools=model_tools(planner),
        made={"commit": plan_revision(planner)} if source.uses_hub else {},
        files=files,
        shareable=False,  # it may have been made without the hub
    )
    return {GATHERED: task, LICENCE: task}


def own_files(recipe: Recipe) -> dict[str, Path]:
    """Those of `package.files`, by their names in `assets/`."""
    files = {}
    for path in recipe.files:
        for file in files_in(path) if path.is_dir() else [path]:
            name = file.relative_to(path.parent).as_posix()
            if not name.isprintable() or "\\" in name:
                raise Error(f"package.files: {shown(file)!r} has a name that a list of checksums cannot hold")
            files[name] = file
    return files


def add_assets(package: Path, gathered: Path | None, own: dict[str, Path], run: Run) -> dict[str, str | None]:
    """The user's own files replace the model's. Returns each file's hash."""
    folder = package / ASSETS
    if gathered:
        with tarfile.open(gathered) as tar:
            for member in tar:
                if member.name not in own and (content := tar.extractfile(member)):
                    (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / member.name).write_bytes(content.read())
    for name, file in own.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)  # never a link, through which an edit would change the package
    return {name: run.digest(folder / name) for name in listing(folder)}


def _label(recipe: Recipe, root: Path, file: Path) -> str:
    return os.path.normpath(os.path.join(recipe.labels[root], file.relative_to(root)))


def _gather(job: Job, request: ExportRequest, _: Path) -> None:
    from buildtool.compiler.frontend.loading.assets import gather_assets

    commits = Commits.parse(job.inputs["revision:commit"].read_text() if request.source.uses_hub else None)
    files, licence = gather_assets(request.source, commits, job.warn)
    with tarfile.open(job.out / GATHERED, "w") as tar:
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    (job.out / LICENCE).write_text(json.dumps(licence))
