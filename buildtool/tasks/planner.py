"""One package of a build, with everything that its stages need to plan their tasks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool.compiler.options import LowerOptions
from buildtool.recipe import Recipe
from buildtool.targets import GpuTarget, Target
from buildtool.tasks.engine.digests import digest_of
from buildtool.tasks.engine.folders import recipe_folder
from buildtool.tasks.engine.task import Found, Run, Stage, Task, WorkerCall
from buildtool.tasks.engine.tools import Tools
from buildtool.tasks.lock_file import LockedPackage

# The recipe fields that export depends on. Packages that differ only in other matrix axes share its folder.
_MODEL_FIELDS = ("model", "dims", "inputs", "outputs", "entries", "samples", "operators", "passes", "gradients")

# By model and precision, and then by planned cases: what an `eager-error` task read, and the files that it wrote.
EagerResults = dict[str, dict[str, tuple[Found, dict[str, bytes]]]]


@dataclass
class Planner:
    recipe: Recipe
    target: Target
    why_not_runnable: str | None
    can_time: bool  # on this machine, or on a worker of the cluster
    tools: Tools
    build_folder: Path
    output_folder: Path
    locked: LockedPackage | None
    known_tasks: dict[str, Task]  # all of the build's, so that packages share what they can
    eager_results: EagerResults  # the build's too

    @property
    def label(self) -> str:
        return f"{self.recipe.name}-{self.recipe.version}/{self.target.name}/{self.recipe.variant}"

    @property
    def lower_options(self) -> LowerOptions:
        return LowerOptions(self.target, self.recipe.precision, self.recipe.disabled_passes, self.recipe.folding)

    def compiler_tools(self, *, c: bool) -> dict[str, str]:
        """The tools that turn kernels into machine code."""
        triton = self.tools.versions("triton") if isinstance(self.target, GpuTarget) else {}
        return self.tools.own("compiler") | triton | ({"cc": self.tools.compiler(self.recipe.cc)} if c else {})

    def task(
        self,
        name: str,
        stage: Stage,
        action: WorkerCall | Callable[[Run], Found | None],
        *,
        settings: dict[str, Any],
        tools: dict[str, str],
        made: dict[str, Task] | None = None,
        files: dict[str, Path] | None = None,
        **traits: Any,
    ) -> Task:
        """A task that reads the user's `files` and, under each name in `made`, that output of another task."""
        made = made or {}
        inputs = (files or {}) | {f"{maker.name}:{file}": maker.folder / file for file, maker in made.items()}
        root = self.recipe.file.parent
        # A model's reads are recorded relative to the recipe's folder, so recipes elsewhere cannot share its tasks.
        scope = root if files is not None else None
        identity = digest_of([name, settings, tools, sorted(map(str, inputs.values())), scope])
        needs = tuple(dict.fromkeys(made.values()))
        task = Task(name, stage, self.label, self._folder(name, stage), root, settings, tools, inputs, needs, action)
        vars(task).update(traits)
        return self.known_tasks.setdefault(identity, task)

    def _folder(self, name: str, stage: Stage) -> Path:
        axes = self.recipe.coordinates
        if stage == "export":
            axes = {axis: value for axis, value in axes.items() if axis.split(".")[0] in _MODEL_FIELDS}
        parent = recipe_folder(self.build_folder, self.recipe.name, self.recipe.file)
        return parent / (f"{name}-{digest_of(axes)[:8]}" if axes else name)
