"""Records a finished build for its lock file, and checks a planned build against that record."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from buildtool.errors import Error
from buildtool.package import manifest
from buildtool.tasks.engine.digests import Digests
from buildtool.tasks.engine.stamps import Stamp, changed_files, changed_values
from buildtool.tasks.engine.task import Task
from buildtool.tasks.lock_file import LockedPackage, refuse_drift
from buildtool.tasks.planner import Planner
from buildtool.tasks.reads.findings import Finding
from buildtool.tasks.stages.package import LOCKED_OUTPUTS, PackagePlan, tools_of_package
from buildtool.tasks.stages.quantise import STATISTICS

_SYSTEM = ("/etc/", "/usr/")


def require_same_sources(locked: LockedPackage, plan: PackagePlan, digests: Digests) -> None:
    planner, export = plan.planner, plan.export
    tools = tools_of_package(planner)
    tools |= planner.tools.versions(*(locked.tools.keys() - tools.keys()))
    if "; " not in locked.tools.get("cc", ""):  # the first release recorded no assembler and no linker
        tools["cc"] = re.split(r"; | \(script ", tools["cc"])[0]
    declared = _declared_files(plan)
    if locked.environment is None:
        declared = [label for label in declared if label in locked.inputs or not _is_hidden(label, export.root)]
    files = {label: digests.of(export.locate(label)) for label in (*locked.inputs, *declared)}
    # A file that the model found outside the project need not have moved with it.
    moved = {label for label in files if files[label] is None and label.startswith("../") and label not in declared}
    files |= {label: locked.inputs[label] for label in moved}
    refuse_drift(
        [
            *changed_values(locked.settings, _settings(planner)),
            *changed_values(locked.tools, tools),
            *changed_files(locked.inputs, files, export),
        ]
    )


def record(plan: PackagePlan) -> LockedPackage:
    planner, recipe = plan.planner, plan.planner.recipe
    export, link, fold = (Stamp.read(task.folder) for task in (plan.export, plan.link, plan.fold))
    if not (export and link and fold):
        raise Error("a file changed during the build, so no lock file was written; run the command again")
    found, variables = (export.found.get(kind, {}) for kind in (Finding.FILE, Finding.VARIABLE))
    found = {label: digest for label, digest in found.items() if not _is_of_machine(label, plan.export)}
    if Finding.ENVIRONMENT in export.found:  # the model read them all
        variables = {}
    statistics = plan.quantise and plan.quantise.inputs[f"calibrate:{STATISTICS}"]
    published = manifest.read(plan.publish.folder)
    return LockedPackage(
        name=recipe.name,
        version=recipe.version,
        requested_target=recipe.target,
        target=planner.target.name,
        variant=recipe.variant,
        settings=_settings(planner),
        commit=published["source"]["commit"],
        code_commits=published["source"].get("code_commits", {}),
        hub_commits=published["source"].get("hub_commits", {}),
        assets=published.get("assets", {}),
        inputs={label: export.inputs[label] for label in _declared_files(plan)} | found,
        tools=tools_of_package(planner) | export.found_tools,
        outputs={role: (link.outputs | fold.outputs)[name] for role, name in LOCKED_OUTPUTS.items()},
        accuracy=published["accuracy"],
        tuning=(plan.autotune.folder / "tuning.json").read_text(encoding="utf-8"),
        environment=variables,
        calibration=statistics.read_text() if statistics else None,
    )


def _is_of_machine(label: str, export: Task) -> bool:
    """Files such as `.git/HEAD`, `.env`, the hub's cache and the system's settings differ between checkouts."""
    is_system = label.startswith("../") and str(export.locate(label)).startswith(_SYSTEM)
    return not label.endswith(".py") and (_has_dot_name(label) or is_system or "/models--" in label)


def _has_dot_name(label: str) -> bool:
    return any(part.startswith(".") and part != ".." for part in Path(label).parts)


def _is_hidden(label: str, root: Path) -> bool:
    """In a folder of `model.depends`, the first release skipped dotfiles and symlinked folders."""
    folders = Path(os.path.expanduser(label)).parents
    return _has_dot_name(label) or any((root / folder).is_symlink() for folder in folders)


def _declared_files(plan: PackagePlan) -> list[str]:
    return [label for label, path in plan.export.inputs.items() if path == plan.export.locate(label)]


def _settings(planner: Planner) -> dict[str, Any]:
    recipe = planner.recipe
    settings = recipe.export_settings() | {
        **{f"dims.{name}.tune": sizes for name, sizes in recipe.tune.items()},
        "version": recipe.version,
        **recipe.lowering_settings(),
        **recipe.calibration_settings(),
        "target.threads": recipe.threads,
        "autotune": recipe.autotune,
        "package.alignment": recipe.alignment,
        "verify.tolerance": recipe.tolerance,
    }
    return json.loads(json.dumps({key: value for key, value in settings.items() if value is not None}))
