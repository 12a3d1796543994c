"""The package stage: links the library, puts the package together, gates it, and only then publishes it."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildtool.compiler.frontend.request import ExportRequest
from buildtool.compiler.precision import Precision
from buildtool.errors import Error
from buildtool.package import accuracy, contents, manifest
from buildtool.package.contents import Identity
from buildtool.tasks.export import model_call, model_task, model_tools, with_model
from buildtool.tasks.folders import replace_file, replace_folder
from buildtool.tasks.lower import read_ir
from buildtool.tasks.planner import Planner
from buildtool.tasks.task import Call, Found, Job, Run, Task
from buildtool.tasks.tools import SOURCE

if TYPE_CHECKING:
    from buildtool.compiler.ir.program import Entry

LOCKED_OUTPUTS = {"library": "library.so", "header": "header.h", "weights": "archive.safetensors"}
_PARTS = LOCKED_OUTPUTS | {"reference": "reference.safetensors"}


@dataclass(frozen=True)
class PackagePlan:
    """A package's tasks, by the part that they play."""

    planner: Planner
    export: Task
    autotune: Task
    fold: Task
    link: Task
    publish: Task


def plan_package(planner: Planner, export: Task, lower: Task, autotune: Task, fold: Task) -> PackagePlan:
    recipe = planner.recipe
    link = planner.task(
        "link",
        "package",
        Call(_link, (recipe.name, recipe.version, recipe.threads, recipe.alignment, recipe.cc)),
        settings={
            "name": recipe.name,
            "version": recipe.version,
            "target.threads": recipe.threads,
            "target.cc": recipe.cc,
            "package.alignment": recipe.alignment,
        },
        tools=planner.compiler_tools(c=True),
        made={"main.json": lower, "tuning.json": autotune},
        remote_cc=recipe.cc,
    )
    made = {"library.so": link, "header.h": link, "description.json": link}
    made |= {"archive.safetensors": fold, "reference.safetensors": export}
    if recipe.export.source.uses_hub:
        made["commit"] = export.needs[0]
    # Measured even where the library cannot run, so that `buildtool verify` has its limits on a machine where it can.
    if not (recipe.skip_verify or _rests_on_lock(planner) or _is_fp32(planner)):
        call = model_call(recipe, _measure_eager, recipe.precision)
        settings, cases = recipe.precision.settings(), {"reference.safetensors": export}
        made["errors.json"] = model_task(planner, "eager-error", "package", call, settings, cases)
    publish = planner.task(
        "publish",
        "package",
        partial(_publish, planner, made),
        settings={
            "version": recipe.version,
            **recipe.precision.settings(),
            "target": planner.target.name,
            "target.threads": recipe.threads,
            "package.alignment": recipe.alignment,
            "package.formats": recipe.formats,
            "verify.tolerance": recipe.tolerance,
            "no gate because": _why_no_gate(planner),
            "model": _provenance(planner),
            "lock": planner.locked and planner.locked.verdict(),
            "path": str(planner.output_folder / planner.label),
        },
        tools=tools_of_package(planner) | planner.tools.own("packaging"),
        made=made,
        shareable=False,
    )
    return PackagePlan(planner, export, autotune, fold, link, publish)


def tools_of_package(planner: Planner) -> dict[str, str]:
    tools = model_tools(planner) | planner.compiler_tools(c=True)
    return {name: version for name, version in sorted(tools.items()) if name != SOURCE}


def identity_of(planner: Planner) -> Identity:
    recipe = planner.recipe
    return Identity(recipe.name, recipe.version, planner.target.name, recipe.precision.default, recipe.variant)


def published_paths(planner: Planner) -> dict[str, Path]:
    """By format, the folder first."""
    return {form: planner.output_folder / identity_of(planner).path_as(form) for form in planner.recipe.formats}


def _is_fp32(planner: Planner) -> bool:
    precision = planner.recipe.precision
    return all(accuracy.is_fp32(each, planner.target) for each in (*precision.used, precision.output or "fp32"))


def _why_no_gate(planner: Planner) -> str | None:
    if planner.recipe.skip_verify:
        return "the recipe sets verify.skip"
    return planner.why_not_runnable and f"the building machine cannot run {planner.target.name}"


def _rests_on_lock(planner: Planner) -> bool:
    return bool(planner.locked and planner.locked.accuracy["verified"] and _why_no_gate(planner))


def _provenance(planner: Planner) -> dict[str, Any]:
    source = planner.recipe.export.source
    weights = "random" if source.random else "checkpoint" if source.checkpoint else "source"
    return {"kind": source.kind, "name": source.name, "weights": weights}


def _publish(planner: Planner, made: dict[str, Task], run: Run) -> Found:
    recipe, identity = planner.recipe, identity_of(planner)
    part = {name: task.folder / name for name, task in made.items()}
    if planner.locked:
        planner.locked.require_same_outputs({role: run.digest(part[name]) for role, name in LOCKED_OUTPUTS.items()})

    run.progress("assembling", 0, 0)
    folder = run.out / "package"
    contents.assemble(folder, identity, {role: part[name] for role, name in _PARTS.items()})
    description = json.loads(part["description.json"].read_bytes())
    eager = json.loads(part["errors.json"].read_bytes()) if "errors.json" in part else None
    fields = manifest.compose(
        identity,
        folder,
        description,
        threads=recipe.threads,
        source=_provenance(planner) | {"commit": part["commit"].read_text() if "commit" in part else None},
        built_with=tools_of_package(planner),
        alignment=recipe.alignment,
        accuracy=accuracy.limits(description["entries"], {} if _is_fp32(planner) else eager, recipe.tolerance),
    )
    manifest.write(folder, fields)  # the gate loads the package as a user would
    fields["accuracy"] = _gate(planner, folder, fields, run)
    manifest.write(folder, fields)
    contents.write_checksums(folder, run.digest)
    shutil.copyfile(folder / manifest.FILE, run.out / manifest.FILE)

    places = published_paths(planner)
    bundles = {form: run.out / place.name for form, place in places.items() if form != "dir"}
    if bundles:
        run.call(Call(_bundle, (folder, identity, bundles)))
    published = [places[form] for form in bundles]
    if "dir" in places:
        published += [places["dir"] / name for name in contents.listing(folder)]
        replace_folder(folder, places["dir"])
    for form, bundle in bundles.items():
        replace_file(bundle, places[form])
    shutil.rmtree(folder, ignore_errors=True)
    return Found(published=tuple(published))


def _gate(planner: Planner, folder: Path, fields: dict[str, Any], run: Run) -> dict[str, Any]:
    """The manifest's `accuracy`. Raises if the library fails."""
    recipe, limits = planner.recipe, fields["accuracy"]
    if planner.locked and _rests_on_lock(planner):
        return planner.locked.accuracy | {"note": "the library and archive are those that the lock file verified"}
    if why_not := _why_no_gate(planner):
        if not recipe.skip_verify:
            run.warn(f"not verified, because it cannot run here: {planner.why_not_runnable}")
        return limits | {"note": why_not}

    errors = run.call(Call(_run_cases, (folder,)))
    if _is_fp32(planner) and recipe.tolerance is None and accuracy.exceeds_floor(errors):
        run.call(model_call(recipe, _measure_eager, Precision()))
        limits = accuracy.limits(fields["entries"], json.loads((run.out / "errors.json").read_bytes()), None)
    verdict = accuracy.judge(limits, errors)
    if not verdict["verified"]:
        explanation = accuracy.explain_failure(verdict, recipe.precision.default)
        raise Error(f"the accuracy gate failed, so nothing was published:\n{explanation}")
    for warning in accuracy.warnings(verdict, recipe.precision.default):
        run.warn(warning)
    return verdict


def _link(job: Job, name: str, version: str, threads: int | None, alignment: int, cc: tuple[str, ...]) -> None:
    from buildtool.compiler import driver
    from buildtool.compiler.work import describe_work

    main, tuning = read_ir(job.inputs["lower:main.json"]), read_ir(job.inputs["autotune:tuning.json"])
    driver.link(
        main,
        tuning,
        driver.archive_layout(main, alignment),
        name=name,
        version=version,
        threads=threads,
        destination=job.out / "library.so",
        workshop=job.workshop(cc),
    )
    (job.out / "header.h").write_text(driver.header(name), encoding="utf-8")
    description = driver.describe(main, tuning)
    for fields, entry in zip(description["entries"], main.entries, strict=True):
        fields["arena"] = _memory_plan(entry, {dim.name: dim.high for dim in main.dims})
    for fields, kernel in zip(description["kernels"], main.kernel_names, strict=True):
        fields["work"] = describe_work(kernel)
    (job.out / "description.json").write_text(json.dumps(description))


def _memory_plan(entry: Entry, sizes: dict[str, int]) -> list[dict[str, Any]]:
    from buildtool.compiler.ir.ranges import largest

    lives: dict[str, list[int]] = {}
    for position, launch in enumerate(entry.launches):
        for name in launch.arguments:
            lives.setdefault(name, [position, position])[1] = position
    return [
        {
            "max_bytes": max(largest(entry.buffer[name].bytes, entry.limits).at(sizes) for name in slot),
            "lives": sorted(lives[name] for name in slot if name in lives),
        }
        for slot in entry.slots
    ]


def _measure_eager(job: Job, request: ExportRequest, root: Path | None, precision: Precision) -> Found:
    from buildtool.compiler.frontend.eager_error import eager_errors
    from buildtool.reference import read_cases

    def measure(model: Any, whole: ExportRequest) -> None:
        cases = read_cases(job.inputs["export:reference.safetensors"])
        errors = eager_errors(model, whole, cases, precision, job.progress)
        (job.out / "errors.json").write_text(json.dumps(errors))

    return with_model(job, request, root, measure)


def _run_cases(job: Job, folder: Path) -> accuracy.Errors:
    from buildtool.package.running import measure_errors

    return measure_errors(folder, job.progress)


def _bundle(job: Job, folder: Path, identity: Identity, bundles: dict[str, Path]) -> None:
    from buildtool.package import formats

    for form, path in bundles.items():
        job.progress(f"writing the {form}", 0, 0)
        formats.WRITERS[form](folder, identity, path)
