"""The export stage: from the user's model to a graph, its raw weights and eager's reference cases."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from buildtool.compiler.frontend.loading.locations import folder_files
from buildtool.compiler.frontend.request import ExportRequest
from buildtool.recipe import Recipe
from buildtool.tasks.engine.folders import is_build_output
from buildtool.tasks.engine.task import Found, Job, Run, Stage, Task, WorkerCall
from buildtool.tasks.planner import Planner
from buildtool.tasks.stages.revision import plan_revision

HUB_COMMITS = "hub_commits.json"

_LIBRARIES: dict[str, tuple[str, ...]] = {"huggingface": ("transformers",), "timm": ("timm",)}
_LIBRARIES["sentence_transformers"] = ("transformers", "sentence-transformers")
_SLOW_IMPORTS: dict[str, tuple[str, ...]] = {
    "huggingface": ("transformers.modeling_utils", "transformers.models.auto.modeling_auto")
}
_SLOW_IMPORTS["sentence_transformers"] = (*_SLOW_IMPORTS["huggingface"], "sentence_transformers")
# They differ between checkouts. What a model really reads from one is found like any other read.
_VERSION_CONTROL = frozenset({".git", ".hg", ".svn"})
_MARKS_OF_TOOLS = ("pyvenv.cfg", "CACHEDIR.TAG")  # of a virtual environment, and of a cache such as pytest's


def plan_export(planner: Planner) -> Task:
    return model_task(planner, "export", "export", model_call(planner.recipe, _export))


def model_task(
    planner: Planner,
    name: str,
    stage: Stage,
    action: WorkerCall | Callable[[Run], Found],
    settings: dict[str, Any] | None = None,
    made: dict[str, Task] | None = None,
    files: dict[str, Path] | None = None,
) -> Task:
    """A task that loads the model, and so depends on everything that the model is made from."""
    recipe, source = planner.recipe, planner.recipe.export.source
    commit = {"commit": plan_revision(planner)} if source.uses_hub else {}
    # A module's name is looked up beside the file that gives it, which may be one that the recipe extends.
    folder = os.path.relpath(source.folder, recipe.file.parent) if source.kind == "python" and not source.path else None
    return planner.task(
        name,
        stage,
        action,
        settings=recipe.export_settings() | {"the model's folder": folder} | (settings or {}),
        tools=model_tools(planner),
        made=commit | (made or {}),
        files=model_files(recipe) | (files or {}),
        full_paths=_full_paths(recipe),
    )


def _full_paths(recipe: Recipe) -> tuple[str, ...]:
    source = recipe.export.source
    paths = [*recipe.labels.values(), *_strings_in(source.args), source.name.partition(":")[2]]
    if source.kind == "python" and source.path:
        paths.append(os.path.dirname(recipe.labels[source.path]))
    return tuple(os.path.normpath(path) for path in paths if path.startswith(("/", "~/")))


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def model_tools(planner: Planner) -> dict[str, str]:
    source = planner.recipe.export.source
    libraries = _LIBRARIES.get(source.kind, ()) + (("peft",) if source.adapter else ())
    return planner.tools.own("front end") | planner.tools.versions("torch", *libraries)


def model_call(recipe: Recipe, function: Callable[..., Any], *arguments: Any) -> WorkerCall:
    source = recipe.export.source
    imports: tuple[str, ...] = ("torch", "torch._dynamo", "torch.export._trace", "buildtool.compiler.frontend.export")
    imports += _SLOW_IMPORTS.get(source.kind, _LIBRARIES.get(source.kind, ()))
    return WorkerCall(function, (recipe.export, recipe.file.parent, *arguments), imports, recipe.cc)


def model_files(recipe: Recipe) -> dict[str, Path]:
    """The files that the recipe says the model is made from. What else it reads is found by running it."""
    source = recipe.export.source
    named: list[tuple[Path, list[Path]]] = [(path, [path]) for path in recipe.export.samples]
    named += [(path, list(files_in(path)) if path.is_dir() else [path]) for path in recipe.depends]
    if source.path:
        named.append((source.path, folder_files(source) if source.path.is_dir() else [source.path]))
    if isinstance(source.adapter, Path):
        named.append((source.adapter, sorted(source.adapter.glob("adapter_*.*"))))
    if source.checkpoint:
        named.append((source.checkpoint, [source.checkpoint, *_shards(source.checkpoint)]))
    return {
        os.path.normpath(os.path.join(recipe.labels[path], os.path.relpath(file, path))): file
        for path, files in named
        for file in files
    }


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:  # a link that leads back up
        return
    for path in sorted(folder.iterdir()):
        if path.name in _VERSION_CONTROL or is_build_output(str(path)):
            continue
        if not path.is_dir():
            yield path
        elif os.access(path, os.R_OK | os.X_OK) and not any((path / mark).exists() for mark in _MARKS_OF_TOOLS):
            yield from files_in(path, (*above, folder.resolve()))


def _shards(checkpoint: Path) -> list[Path]:
    # An index that cannot be read is reported by the task itself.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if checkpoint.suffix == ".json":
            shards = json.loads(checkpoint.read_bytes())["weight_map"].values()
            return [checkpoint.parent / shard for shard in sorted(set(shards))]
    return []


def with_model(job: Job, request: ExportRequest, root: Path | None, use: Callable[[Any, ExportRequest], None]) -> Found:
    """Loads the model, calls `use` with it, and returns what was read on the way."""
    from buildtool.compiler.frontend.loading.saved_program import SavedProgram
    from buildtool.compiler.frontend.loading.sources import load_model
    from buildtool.tasks.reads.watching import watching

    commit = job.inputs["revision:commit"].read_text() if request.source.uses_hub else None
    job.progress("loading the model", 0, 0)
    source = request.source
    named = [os.path.expanduser(text) for text in _strings_in(source.args) if text.startswith(("/", "~/"))]
    named += [str(path if path.is_dir() else path.parent) for path in (source.path, source.checkpoint) if path]
    named += [str(source.adapter)] if isinstance(source.adapter, Path) else []
    with watching(source, root or source.folder, named) as (recorder, reads):
        model = load_model(request.source, commit, recorder, job.warn)
        if not any(entry.loss for entry in request.entries):
            for parameter in model.parameters():
                parameter.requires_grad = False  # a lazy module's parameters refuse requires_grad_()
        use(model, model.complete(request) if isinstance(model, SavedProgram) else request)
    return Found(reads, tuple(recorder.distributions()))


def _export(job: Job, request: ExportRequest, root: Path | None) -> Found:
    from buildtool.compiler.frontend.capture.padding_warning import padding_warnings
    from buildtool.compiler.frontend.export import export_model

    def export(model: Any, whole: ExportRequest) -> None:
        export_model(model, whole, job.out, job.progress)
        for warning in padding_warnings(model, whole):
            job.warn(warning)
        if whole.generate:
            from buildtool.compiler.frontend.generation.token_rules import settings_left_out

            if names := settings_left_out(model):
                job.warn(f"generate: the package does not apply {', '.join(names)} from the model's generation_config")

    found = with_model(job, request, root, export)
    (job.out / HUB_COMMITS).write_text(json.dumps({} if request.source.uses_hub else found.reads.hub_commits))
    return found
