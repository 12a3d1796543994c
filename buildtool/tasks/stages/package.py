"""The package stage: links the library, assembles the package, checks its accuracy, and then publishes it."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from buildtool.compiler import runtime
from buildtool.compiler.frontend.loading.locations import Commits
from buildtool.compiler.options import BuildEnvironment
from buildtool.compiler.toolchain.c_compiler import Toolchain, Unit
from buildtool.package import contents, manifest
from buildtool.package.contents import RELEASE_WHEEL, Identity
from buildtool.tasks.engine.folders import replace_file, replace_folder
from buildtool.tasks.engine.task import Found, Job, Run, Task, WorkerCall
from buildtool.tasks.engine.tools import SOURCE
from buildtool.tasks.planner import Planner
from buildtool.tasks.stages import gate
from buildtool.tasks.stages.assets import GATHERED, LICENCE, add_assets, own_files, plan_assets
from buildtool.tasks.stages.export import HUB_COMMITS, model_tools
from buildtool.tasks.stages.lower import read_ir
from buildtool.tasks.stages.quantise import SCALES

KEPT_TAR = "package.tar"  # stays in the task's folder, for a release wheel
LOCKED_OUTPUTS = {"library": "library.so", "header": "header.h", "weights": "archive.safetensors"}
_PARTS = LOCKED_OUTPUTS | {"reference": "reference.safetensors"}


@dataclass(frozen=True)
class PackagePlan:
    """A package's tasks, by the part that they play."""

    planner: Planner
    export: Task
    lower: Task
    autotune: Task
    quantise: Task | None
    fold: Task
    link: Task
    publish: Task


def plan_package(
    planner: Planner, export: Task, lower: Task, autotune: Task, quantise: Task | None, fold: Task
) -> PackagePlan:
    recipe = planner.recipe
    runtime_sources = runtime.sources(planner.target.device, bool(recipe.export.generate))
    link = planner.task(
        "link",
        "package",
        WorkerCall(_link, (recipe.name, recipe.version, recipe.threads, recipe.alignment, recipe.cc)),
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
        head_start=tuple(partial(_compile_early, recipe.cc, source) for source in runtime_sources),
    )
    made = {"library.so": link, "header.h": link, "description.json": link}
    made |= {"archive.safetensors": fold, "weights.safetensors": export, "batching.json": export}
    made |= plan_assets(planner) | {HUB_COMMITS: export}
    own = own_files(recipe)
    if recipe.export.source.uses_hub:
        made["commit"] = export.needs[0]
    if quantise:  # the gate may measure again
        made |= {"graph.json": export, SCALES: quantise}
    made |= gate.plan_gate(planner, export, autotune, quantise)
    publish = planner.task(
        "publish",
        "package",
        partial(_publish, planner, made, own),
        settings={
            "version": recipe.version,
            **recipe.precision.settings(),
            "target": planner.target.name,
            "target.threads": recipe.threads,
            "package.alignment": recipe.alignment,
            "package.formats": recipe.formats,
            **gate.settings_of_gate(planner),
            "model": _provenance(planner),
            "lock": planner.locked and planner.locked.verdict(),
            "path": str(planner.output_folder / planner.label),
        },
        tools=tools_of_package(planner) | planner.tools.own("packaging"),
        made=made,
        files={f"{contents.ASSETS}/{name}": path for name, path in own.items()} or None,
        shareable=False,
    )
    return PackagePlan(planner, export, lower, autotune, quantise, fold, link, publish)


def tools_of_package(planner: Planner) -> dict[str, str]:
    tools = model_tools(planner) | planner.compiler_tools(c=True)
    return {name: version for name, version in sorted(tools.items()) if name != SOURCE}


def identity_of(planner: Planner) -> Identity:
    recipe = planner.recipe
    return Identity(recipe.name, recipe.version, planner.target.name, recipe.precision.default, recipe.variant)


def published_paths(planner: Planner, machine: str) -> dict[str, Path]:
    """By format, the folder first. A GPU target's `machine` depends on the C compiler, so only its library tells."""
    forms = [form for form in planner.recipe.formats if form != RELEASE_WHEEL]
    return {form: planner.output_folder / identity_of(planner).path_as(form, machine) for form in forms}


def paths_once_published(plan: PackagePlan) -> dict[str, Path]:
    machine = json.loads((plan.publish.folder / manifest.FILE).read_bytes())["requires"]["machine"]
    return published_paths(plan.planner, machine)


def _provenance(planner: Planner) -> dict[str, Any]:
    source = planner.recipe.export.source
    weights = "random" if source.random else "checkpoint" if source.checkpoint else "source"
    return {"kind": source.kind, "name": source.name, "weights": weights}


def _source(planner: Planner, part: dict[str, Path], run: Run) -> dict[str, Any]:
    commits = Commits.parse(part["commit"].read_text() if "commit" in part else None)
    optional = {
        "code_commits": commits.code,
        "hub_commits": json.loads(part[HUB_COMMITS].read_bytes()),
        "license": LICENCE in part and json.loads(part[LICENCE].read_bytes()),
    }
    always = {"commit": commits.model, "weights_sha256": run.digest(part["weights.safetensors"])}
    return _provenance(planner) | always | {key: value for key, value in optional.items() if value}


def _publish(planner: Planner, made: dict[str, Task], own: dict[str, Path], run: Run) -> Found:
    recipe, identity = planner.recipe, identity_of(planner)
    part = {name: task.folder / name for name, task in made.items()}
    source = _source(planner, part, run)
    if planner.locked:
        digests = {role: run.digest(part[name]) for role, name in LOCKED_OUTPUTS.items()}
        planner.locked.require_same_outputs(digests, source.get("hub_commits", {}))

    run.progress("assembling", 0, 0)
    folder = run.out / "package"
    contents.assemble(folder, identity, {role: part[name] for role, name in _PARTS.items()}, run.copy)
    assets = add_assets(folder, part.get(GATHERED), own, run)
    if planner.locked:
        planner.locked.require_same_assets(assets)
    description, batching = (json.loads(part[name].read_bytes()) for name in ("description.json", "batching.json"))
    description["entries"] = [entry | batching.get(entry["name"], {}) for entry in description["entries"]]
    fields = manifest.compose(
        identity,
        folder,
        description,
        threads=recipe.threads,
        source=source,
        **({"assets": assets} if assets else {}),
        built_with=tools_of_package(planner),
        alignment=recipe.alignment,
        accuracy=gate.limits(planner, description, part),
    )
    manifest.write(folder, fields)  # the gate loads the package as a user would
    fields["accuracy"] = gate.verdict(planner, folder, fields, part, run)
    manifest.write(folder, fields)
    contents.write_checksums(folder, run.digest)
    shutil.copyfile(folder / manifest.FILE, run.out / manifest.FILE)

    places = published_paths(planner, fields["requires"]["machine"])
    bundles = {form: run.out / place.name for form, place in places.items() if form != "dir"}
    kept = [("tar", run.out / KEPT_TAR)] if RELEASE_WHEEL in recipe.formats else []
    if bundles or kept:
        run.call(WorkerCall(_bundle, (folder, identity, [*bundles.items(), *kept])))
    published = [places[form] for form in bundles]
    if "dir" in places:
        published += [places["dir"] / name for name in contents.listing(folder)]
        replace_folder(folder, places["dir"])
    for form, bundle in bundles.items():
        replace_file(bundle, places[form])
    shutil.rmtree(folder, ignore_errors=True)
    return Found(published=tuple(published))


def _compile_early(cc: tuple[str, ...], source: Path, cache: Path) -> None:
    Toolchain(BuildEnvironment(cache, cc, jobs=1)).compile([Unit.of(source)])


def _link(job: Job, name: str, version: str, threads: int | None, alignment: int, cc: tuple[str, ...]) -> None:
    from buildtool.compiler import driver
    from buildtool.compiler.backends.host import describe_arena
    from buildtool.compiler.ir.work import describe_work

    main, tuning = read_ir(job.inputs["lower:main.json"]), read_ir(job.inputs["autotune:tuning.json"])
    driver.link(
        main,
        tuning,
        driver.archive_layout(main, alignment),
        name=name,
        version=version,
        threads=threads,
        destination=job.out / "library.so",
        build_env=job.build_env(cc),
    )
    (job.out / "header.h").write_text(driver.header(name, bool(main.generation)), encoding="utf-8")
    description = driver.describe(main, tuning)
    for fields, entry in zip(description["entries"], main.entries, strict=True):
        fields["arena"] = describe_arena(entry, {dim.name: dim.high for dim in main.dims})
    for fields, kernel in zip(description["kernels"], main.kernel_names, strict=True):
        fields["work"] = describe_work(kernel)
    (job.out / "description.json").write_text(json.dumps(description))


def _bundle(job: Job, folder: Path, identity: Identity, bundles: list[tuple[str, Path]]) -> None:
    from buildtool.package.tars import write_tar
    from buildtool.package.wheels import write_wheel

    for form, path in bundles:
        job.progress(f"writing the {form}", 0, 0)
        {"tar": write_tar, "wheel": write_wheel}[form](folder, identity, path)
