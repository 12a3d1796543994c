"""The lock file: what a release was made from and what came out, so that the same release can be built again."""

from __future__ import annotations

import json
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from buildtool.errors import Error
from buildtool.messages import shown
from buildtool.package import manifest
from buildtool.recipe import Recipe
from buildtool.tasks.engine.digests import digest_of
from buildtool.tasks.reads.findings import change_of, changed_variables

FORMAT = 1

_REMEDY = "Undo the change, or run `buildtool lock` to accept it."


@dataclass(frozen=True)
class LockedPackage:
    name: str
    version: str
    requested_target: str  # `cuda` must still mean the locked GPU on a machine that has none
    target: str
    variant: str
    settings: dict[str, Any]
    commit: str | None
    inputs: dict[str, str | None]
    tools: dict[str, str]
    outputs: dict[str, str | None]
    accuracy: dict[str, Any]
    tuning: str
    code_commits: dict[str, str] = field(default_factory=dict)  # of remote code and adapters, by repository
    environment: dict[str, str | None] | None = None  # hashes; the first release recorded none
    calibration: str | None = None  # its statistics, so that other machines quantise alike
    hub_commits: dict[str, str] = field(default_factory=dict)  # of the hub's models that the user's own Python loads
    assets: dict[str, str] | None = None  # hashes; the first release recorded none

    def verdict(self) -> str:
        return digest_of([self.outputs, self.accuracy, self.assets])[:12]

    def require_same_outputs(self, digests: Mapping[str, str | None], hub_commits: Mapping[str, str]) -> None:
        drift = [
            f"the {role} has the hash {str(digest)[:12]}, not {str(self.outputs.get(role))[:12]}"
            for role, digest in digests.items()
            if digest != self.outputs.get(role)
        ]
        self._refuse_other_model(drift, hub_commits)

    def require_same_assets(self, digests: Mapping[str, str | None]) -> None:
        if (locked := self.assets) is not None:
            states = {name: (locked.get(name), digests.get(name)) for name in sorted({*locked, *digests})}
            refuse_drift([f"assets/{name} {change_of(*pair)}" for name, pair in states.items() if len(set(pair)) > 1])

    def require_tuned(self, kernels: Iterable[str], tuned: Container[str], hub_commits: Mapping[str, str]) -> None:
        is_other = any(kernel not in tuned for kernel in kernels)
        self._refuse_other_model(["the model has other kernels"] * is_other, hub_commits)

    def _refuse_other_model(self, drift: list[str], hub_commits: Mapping[str, str]) -> None:
        # Variables such as tokens and paths differ between machines, so they are listed only once the outputs differ.
        if drift:
            moved = [
                f"{name} is at {hub_commits[name][:12]} on the hub; load it with revision='{commit}'"
                for name, commit in self.hub_commits.items()
                if hub_commits.get(name, commit) != commit
            ]
            refuse_drift([*moved, *changed_variables(self.environment or {}), *drift])


def lock_path(recipe_file: Path) -> Path:
    return recipe_file.with_suffix(".lock")


def locked_package(recipe: Recipe) -> LockedPackage:
    path = lock_path(recipe.file)
    packages = _read(path)
    matches = [
        package
        for package in packages
        if (package.name, package.variant) == (recipe.name, recipe.variant)
        and recipe.target in (package.requested_target, package.target)
    ]
    if not matches:
        held = ", ".join(f"{package.name} for {package.target}/{package.variant}" for package in packages)
        raise Error(f"{shown(path)} has no {recipe.name} for {recipe.target}/{recipe.variant}, only {held}. {_REMEDY}")
    return next((package for package in matches if package.version == recipe.version), matches[0])


def write_lock(recipe_file: Path, packages: Sequence[LockedPackage]) -> None:
    path = lock_path(recipe_file)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(json.dumps({"format": FORMAT, "packages": [*map(asdict, packages)]}, indent=2))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path) -> list[LockedPackage]:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise Error(f"{shown(path)} has format {content['format']}, newer than {FORMAT}; upgrade buildtool")
        packages = [LockedPackage(**package) for package in content["packages"]]
        for package in packages:
            for each in fields(package):
                expected = dict if str(each.type).startswith("dict") else str | None
                value = getattr(package, each.name)
                if not isinstance(value, expected) and value is not each.default:
                    raise ValueError(f"'{each.name}' has the wrong type")
            manifest.require_valid_accuracy(package.accuracy)
    except FileNotFoundError:
        raise Error(f"--locked needs {shown(path)}; `buildtool lock` writes it") from None
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise Error(f"cannot read {shown(path)}: {error}; `buildtool lock` writes it again") from None
    return packages


def refuse_drift(drift: list[str]) -> None:
    if drift:
        raise Error("\n  ".join(["the build has drifted from its lock file:", *drift]) + f"\n{_REMEDY}")
