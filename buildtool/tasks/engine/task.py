"""One step of a build, and what its action may use."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from buildtool.compiler.options import BuildEnvironment
from buildtool.tasks.reads.record import Reads

Stage = Literal["export", "lower", "autotune", "constant-fold", "package"]
Status = Literal["ran", "up-to-date", "cached", "failed", "skipped"]

STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True)
class Job:
    """What a function in a worker process is handed. The function may touch no files of the build but these."""

    inputs: dict[str, Path]
    out: Path
    cache: Path
    parallelism: int
    progress: Callable[[str, int, int], None]
    warn: Callable[[str], None]
    is_wanted: Callable[[], bool] = lambda: True  # the call is ended once this is false

    def build_env(self, cc: tuple[str, ...]) -> BuildEnvironment:
        return BuildEnvironment(self.cache, cc, self.parallelism, self.progress, self.warn)


@dataclass(frozen=True)
class WorkerCall:
    """`function(job, *arguments)`, to be run in a worker process."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    imports: tuple[str, ...] = ("buildtool.compiler.driver",)  # slow ones, which the worker makes once for all calls
    cc: tuple[str, ...] = ("cc",)  # the recipe's, with which a worker for torch can build its tracer


@dataclass(frozen=True)
class Found:
    """What an action turned out to read or to write, besides its declared inputs and its own folder."""

    reads: Reads = field(default_factory=Reads)
    distributions: tuple[str, ...] = ()
    published: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Run:
    """What an action in the build's own process is handed."""

    out: Path  # an empty folder, which becomes the task's folder if the action succeeds
    call: Callable[[WorkerCall], Any]
    digest: Callable[[Path], str | None]
    copy: Callable[[Path, Path], None]  # passes on the original's digest
    progress: Callable[[str, int, int], None]
    warn: Callable[[str], None]


@dataclass(eq=False)
class Task:
    name: str
    stage: Stage
    package: str
    folder: Path
    root: Path  # the recipe's folder
    settings: dict[str, Any]
    tools: dict[str, str]
    inputs: dict[str, Path]
    needs: tuple[Task, ...]
    action: WorkerCall | Callable[[Run], Found | None]
    shareable: bool = True  # its outputs may go to, and come from, the shared cache
    remote_cc: tuple[str, ...] | None = None  # set if another machine can run it, given its inputs and this compiler
    times_on: str | None = None  # the target on which it times kernels, with nothing else running
    full_paths: tuple[str, ...] = ()  # the recipe's paths that start with `/` or `~`, which don't move with it
    head_start: tuple[Callable[[Path], object], ...] = ()  # short steps that fill the cache, and need no input
    forced_by: str | None = None  # an option that makes it run even if it is up to date or in the shared cache

    def locate(self, label: str) -> Path:
        return Path(os.path.normpath(self.root / os.path.expanduser(label)))


@dataclass(frozen=True)
class TaskResult:
    package: str
    stage: Stage
    task: str
    status: Status
    reason: str = ""
    seconds: float = 0.0
    error: str | None = None
