"""A build from start to finish: recipes to tasks, tasks to results."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from buildtool import host
from buildtool.errors import Error, UsageError
from buildtool.messages import os_failure, shown, suggestion
from buildtool.package.contents import RELEASE_WHEEL
from buildtool.recipe import Recipe, read_recipes
from buildtool.targets import GpuTarget, why_not_quantised
from buildtool.tasks import lock_file, locking
from buildtool.tasks.engine import folders
from buildtool.tasks.engine.digests import Digests
from buildtool.tasks.engine.progress import ConsoleProgress, Progress
from buildtool.tasks.engine.runner import TaskRunner
from buildtool.tasks.engine.task import STAGES, Stage, Task, TaskResult
from buildtool.tasks.engine.tools import Tools
from buildtool.tasks.engine.workers import workers_for_build
from buildtool.tasks.ir_dumps import plan_ir_dumps
from buildtool.tasks.planner import EagerResults, Planner
from buildtool.tasks.stages.autotune import plan_autotune
from buildtool.tasks.stages.constant_fold import plan_constant_fold
from buildtool.tasks.stages.export import plan_export
from buildtool.tasks.stages.lower import plan_lower
from buildtool.tasks.stages.package import PackagePlan, paths_once_published, plan_package, published_paths
from buildtool.tasks.stages.quantise import plan_quantise
from buildtool.tasks.stages.release_wheel import plan_release_wheels, release_wheel_of

PathLike = str | os.PathLike[str]

_ANY_MACHINE = "*"


@dataclass(frozen=True)
class BuiltPackage:
    name: str
    version: str
    target: str
    precision: str
    path: Path  # the folder, or the first of `files` if package.formats has no `dir`
    files: tuple[Path, ...]  # the tar and the wheels


@dataclass
class BuildResult:
    packages: list[BuiltPackage] = field(default_factory=list)
    tasks: list[TaskResult] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(task.status != "failed" for task in self.tasks)

    def failures(self) -> str:
        return "\n".join(f"{task.package}: {task.stage}: {task.error}" for task in self.tasks if task.error)

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "packages": [
                asdict(package) | {"path": shown(package.path), "files": list(map(shown, package.files))}
                for package in self.packages
            ],
            "tasks": [{key: value for key, value in asdict(task).items() if value is not None} for task in self.tasks],
        }


def build(
    *recipes: PathLike,
    output: PathLike = "dist",
    build_dir: PathLike = ".buildtool",
    settings: Sequence[str] = (),
    jobs: int | None = None,
    until: Stage = "package",
    dry_run: bool = False,
    force: bool = False,
    locked: bool = False,
    write_lock: bool = False,
    cache: str | None = None,
    scheduler: str | None = None,
    dump_ir: PathLike | None = None,
    progress: Progress | None = None,
    check: bool = True,
) -> BuildResult:
    """Does what `buildtool build` does; `settings` are its `--set` arguments, such as "precision=bf16".

    Raises `Error` if a package fails, once the others are built. With `check=False` the result says so instead.
    """
    if until not in STAGES:
        raise UsageError(f"'{until}' is not a stage; {suggestion(until, STAGES, 'stages')}")
    if not recipes or (jobs is not None and jobs < 1):
        raise UsageError("a build needs at least one recipe, and at least one job")
    if dump_ir is not None and until == "export":
        raise UsageError("--dump-ir needs the lower stage, which --until export does not run")
    wanted = read_recipes(recipes, settings)
    build_folder, output_folder = _absolute(build_dir), _absolute(output)
    result = BuildResult()
    try:
        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(contextlib.closing(progress or ConsoleProgress()))
            digests = Digests(build_folder / folders.DIGESTS)
            workers = stack.enter_context(workers_for_build())
            runner = TaskRunner(digests, Tools(), workers, progress, folders.cache_folder(), jobs, force)
            if scheduler:
                from buildtool.tasks.engine.cluster import Cluster

                runner.cluster = stack.enter_context(contextlib.closing(Cluster(scheduler)))
            if cache:
                from buildtool.tasks.engine.shared_cache import SharedCache

                runner.shared = SharedCache(cache, digests, runner.tools, progress.say)
            plans = _plan(wanted, build_folder, output_folder, locked, runner, result)
            if dump_ir is not None:
                plan_ir_dumps(plans, _absolute(dump_ir), use_subfolders=len(wanted) > 1)
            tasks = _in_order(plan.publish for plan in plans)
            selected = [task for task in tasks if STAGES.index(task.stage) <= STAGES.index(until)]
            wheels = plan_release_wheels(wanted, plans)
            if dry_run:
                runner.preview(selected + (wheels if until == "package" else []))
            elif selected:
                stack.enter_context(folders.exclusive_use(build_folder, progress.say))
                stack.callback(digests.save)
                spare_cache = folders.recipe_folder(build_folder, "cache", build_folder)
                runner.cache = folders.usable_cache(spare_cache, progress.say)
                runner.run(selected)
                # Run separately, so that one failed package does not stop the other packages of its wheel.
                if ready := [wheel for wheel in wheels if all(_is_made(need, runner) for need in wheel.needs)]:
                    runner.run(ready)
            _collect(plans, tasks, wheels, runner, until, result)
            if not dry_run:
                paths = [path for plan in plans for path in published_paths(plan.planner, _ANY_MACHINE).values()]
                for path in (*paths, *(file for package in result.packages for file in package.files)):
                    folders.sweep_beside(path)
            if write_lock and result.ok and len(result.packages) == len(wanted):
                for file in dict.fromkeys(recipe.file for recipe in wanted):
                    records = [locking.record(plan) for plan in plans if plan.planner.recipe.file == file]
                    lock_file.write_lock(file, records)
    except OSError as error:
        raise Error(os_failure(error)) from None
    if check and not result.ok:
        raise Error(result.failures())
    return result


def _absolute(path: PathLike) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _plan(
    recipes: Sequence[Recipe], build_folder: Path, output: Path, locked: bool, runner: TaskRunner, result: BuildResult
) -> list[PackagePlan]:
    """A package that cannot even start is recorded as failed, and the others go on."""
    known_tasks: dict[str, Task] = {}
    eager_results: EagerResults = {}
    plans = []
    for recipe in recipes:
        try:
            lock = lock_file.locked_package(recipe) if locked else None
            target = host.resolve_target(lock.target if lock else recipe.target)
            for precision in sorted(recipe.precision.used):
                if reason := why_not_quantised(precision, target):
                    raise Error(f"{reason}, and this machine's is {target.name}")
            why_not = host.why_not_runnable(target)
            can_time = why_not is None or bool(runner.cluster and runner.cluster.has_hardware(target.name))
            can_time &= not (isinstance(target, GpuTarget) and target.is_amd)  # the tuner drives only CUDA
            planner = Planner(
                recipe, target, why_not, can_time, runner.tools, build_folder, output, lock, known_tasks, eager_results
            )
            export = plan_export(planner)
            lower = plan_lower(planner, export)
            tune, quantise = plan_autotune(planner, export, lower), plan_quantise(planner, export)
            fold = plan_constant_fold(planner, export, lower, quantise)
            plan = plan_package(planner, export, lower, tune, quantise, fold)
            if lock:
                locking.require_same_sources(lock, plan, runner.digests)
            plans.append(plan)
        except Error as error:
            label = f"{recipe.name}-{recipe.version}/{recipe.target}/{recipe.variant}"
            result.tasks.append(TaskResult(label, "package", "plan", "failed", "it cannot start", error=str(error)))
    _refuse_shared_paths(plans)
    return plans


def _refuse_shared_paths(plans: Sequence[PackagePlan]) -> None:
    owners: dict[Path, Recipe] = {}
    for plan in plans:
        recipe = plan.planner.recipe
        paths = list(published_paths(plan.planner, _ANY_MACHINE).values())
        if RELEASE_WHEEL in recipe.formats:
            paths.append(plan.planner.output_folder / plan.planner.label)  # as it is inside the wheel
        for path in paths:
            if (first := owners.setdefault(path, recipe)) is not recipe:
                both = " and ".join(f"{shown(r.file)} {r.coordinates or ''}".strip() for r in (first, recipe))
                raise UsageError(f"{both} would both be published as {shown(path)}; give each its package.variant")


def _in_order(goals: Iterable[Task]) -> list[Task]:
    """The goals and all that they need, each after its needs and, for one package, stage by stage."""
    ordered: dict[Task, None] = {}

    def reach(task: Task) -> dict[Task, None]:
        return {found: None for need in task.needs for found in reach(need)} | {task: None}

    for goal in goals:
        ordered |= dict.fromkeys(sorted(reach(goal), key=lambda task: STAGES.index(task.stage)))
    return list(ordered)


def _is_made(task: Task, runner: TaskRunner) -> bool:
    return task in runner.results and runner.results[task].status in ("ran", "up-to-date")


def _collect(
    plans: list[PackagePlan],
    tasks: list[Task],
    wheels: list[Task],
    runner: TaskRunner,
    until: Stage,
    result: BuildResult,
) -> None:
    for task in (*tasks, *wheels):
        reason = "an earlier task failed" if until == "package" else f"--until {until}"
        result.tasks.append(
            runner.results.get(task, TaskResult(task.package, task.stage, task.name, "skipped", reason))
        )
    for plan in (plan for plan in plans if _is_made(plan.publish, runner)):
        recipe, target, paths = plan.planner.recipe, plan.planner.target.name, paths_once_published(plan)
        for wheel in wheels:
            if plan.publish in wheel.needs and _is_made(wheel, runner):
                paths[RELEASE_WHEEL] = release_wheel_of(wheel, target, plan.planner.output_folder)
        if paths:
            files = tuple(path for form, path in paths.items() if form != "dir")
            path = next(iter(paths.values()))
            result.packages.append(
                BuiltPackage(recipe.name, recipe.version, target, recipe.precision.default, path, files)
            )
