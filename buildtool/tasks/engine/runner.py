"""Runs tasks. doit orders them; stamps alone decide which are current."""

from __future__ import annotations

import contextlib
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from doit.control import TaskControl
from doit.dependency import Dependency, JsonDB
from doit.reporter import ZeroReporter
from doit.runner import MThreadRunner, Runner
from doit.task import Task as DoitTask

from buildtool.cores import usable_cores
from buildtool.errors import Error
from buildtool.messages import os_failure, shown
from buildtool.tasks.engine.digests import Digests
from buildtool.tasks.engine.folders import replace_folder
from buildtool.tasks.engine.head_starts import HeadStarts
from buildtool.tasks.engine.progress import Progress
from buildtool.tasks.engine.stamps import STAMP, Stamp, in_brief, reason_to_run
from buildtool.tasks.engine.task import Found, Job, Run, Stage, Status, Task, TaskResult, WorkerCall
from buildtool.tasks.engine.tools import Tools
from buildtool.tasks.engine.workers import Workers
from buildtool.tasks.reads.findings import Observer

if TYPE_CHECKING:
    from buildtool.tasks.engine.cluster import Cluster
    from buildtool.tasks.engine.shared_cache import SharedCache

# These find nearly all mistakes in a recipe, so every package passes them before any is tuned or compiled.
_FIRST_STAGES: tuple[Stage, ...] = ("export", "lower")
_NOT_NEEDED = "every package that needs it has failed"


@dataclass
class TaskRunner:
    digests: Digests
    tools: Tools
    workers: Workers
    progress: Progress
    cache: Path
    jobs: int | None = None
    force: bool = False
    shared: SharedCache | None = None
    cluster: Cluster | None = None
    results: dict[Task, TaskResult] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._pending: dict[Task, tuple[Stamp, str]] = {}
        self._turns = _Turns()
        self._tasks: Sequence[Task] = ()
        self._wanted: set[Task] = set()
        self._failing = threading.Lock()

    def run(self, tasks: Sequence[Task]) -> None:
        """Runs every task that is out of date and can still lead to a package. Each comes after its needs."""
        self._tasks, self._wanted = tasks, set(tasks)
        # With a shared cache or a cluster, even a new task may never run here.
        is_spare = (self.jobs or usable_cores()) > 1 and not (self.shared or self.cluster)
        self._head_starts = HeadStarts(self.workers, self.cache, tasks if is_spare else ())
        with contextlib.closing(self._head_starts):
            self._run_together([task for task in tasks if task.stage in _FIRST_STAGES])
        self._run_together([task for task in tasks if task.stage not in _FIRST_STAGES and task in self._wanted])
        for task in tasks:
            if task not in self.results:
                self._record(task, "skipped", "an earlier task failed")

    def _run_together(self, tasks: Sequence[Task]) -> None:
        names = {task: str(number) for number, task in enumerate(tasks)}
        control = TaskControl(
            [
                DoitTask(
                    name,
                    [(self._execute, [task])],
                    task_dep=[names[need] for need in task.needs if need in names],
                    uptodate=[(self._is_current, [task])],
                    io={"capture": False},
                )
                for task, name in names.items()
            ]
        )
        control.process(None)
        shared = Dependency(_NoDatabase, ""), ZeroReporter(None, {}), True
        threads = self.jobs or (len(tasks) if self.cluster else 1)
        runner = MThreadRunner(*shared, num_process=threads) if threads > 1 else Runner(*shared)
        runner.run_all(control.task_dispatcher())

    def preview(self, tasks: Sequence[Task]) -> None:
        """Says what `run` would do, and changes nothing."""
        for task in tasks:
            stale = [need for need in task.needs if self.results[need].status != "up-to-date"]
            wanted, last = Stamp.wanted(task, self.digests), Stamp.read(task.folder)
            if last:
                # What a stale task will write is not known yet.
                unknown = [label for label, path in task.inputs.items() if path.parent in [n.folder for n in stale]]
                wanted = replace(wanted, inputs=wanted.inputs | {label: last.inputs.get(label) for label in unknown})
            if reason := self._reason(task, wanted):
                self._record(task, "skipped", f"would run: {reason}")
            elif stale:
                self._record(task, "skipped", f"would run if {' or '.join(n.name for n in stale)} changes its output")
            else:
                self._record(task, "up-to-date")

    def _reason(self, task: Task, wanted: Stamp) -> str | None:
        return "--force" if self.force else reason_to_run(task, wanted, self.digests, self.tools) or task.forced_by

    def _is_current(self, subject: Task) -> bool:
        try:
            wanted = Stamp.wanted(subject, self.digests)
            reason = self._reason(subject, wanted)
        except Error as error:
            self._record(subject, "failed", "a file is unreadable", error=str(error))
            return False
        if reason is None:
            self._record(subject, "up-to-date")
            return True
        self._pending[subject] = wanted, reason
        return False

    def _execute(self, subject: Task) -> bool:
        if subject not in self._pending:
            return False
        wanted, reason = self._pending[subject]
        with self._turns.take(alone=bool(subject.times_on) and not (self.cluster and self.cluster.takes(subject))):
            if subject not in self._wanted:
                self._record(subject, "skipped", _NOT_NEEDED)
                return False
            self.progress.started(subject, reason)
            start = time.monotonic()
            try:
                status, failure = self._make(subject, wanted), None
            except Error as error:
                status, failure = "failed", str(error)
            except OSError as error:
                status, failure = "failed", os_failure(error, subject.folder.parent)
            except Exception as error:
                status, failure = "failed", f"this is a fault in buildtool; please report it: {error!r}"
            if failure is not None and subject not in self._wanted:
                status, reason, failure = "skipped", _NOT_NEEDED, None
            self._record(subject, status, reason, time.monotonic() - start, failure)
        return status in ("ran", "cached")

    def _make(self, task: Task, wanted: Stamp) -> Status:
        """Outputs and stamp appear together, by one rename, so a build that is killed leaves nothing half made."""
        for leftover in task.folder.parent.glob(f".{task.folder.name}.*"):
            shutil.rmtree(leftover, ignore_errors=True)
        out = task.folder.with_name(f".{task.folder.name}.{uuid.uuid4().hex[:8]}")
        out.mkdir(parents=True)
        shared = self.shared if task.shareable else None
        try:
            cached = shared.fetch(task, wanted, out) if shared and not (self.force or task.forced_by) else None
            stamp, changed = (cached, []) if cached else self._act(task, wanted, out)
            now = Stamp.wanted(task, self.digests).inputs
            changed += [str(path) for label, path in task.inputs.items() if now[label] != wanted.inputs[label]]
            if not changed:
                (out / STAMP).write_bytes(stamp.text())
                if shared and not cached:
                    shared.store(task, stamp, out)
            else:
                names = in_brief([shown(path) for path in changed])
                self._warn(task, f"{names} changed while it was being read, so the next build runs this task again")
            replace_folder(out, task.folder)
        finally:
            shutil.rmtree(out, ignore_errors=True)
        return "cached" if cached else "ran"

    def _act(self, task: Task, wanted: Stamp, out: Path) -> tuple[Stamp, list[str]]:
        """Also returns the paths that have changed since the action found and read them."""
        progress, warn = partial(self.progress.advanced, task), partial(self._warn, task)
        cores = self.jobs or usable_cores()
        job = Job(task.inputs, out, self.cache, cores, progress, warn, lambda: task in self._wanted)

        def call(work: WorkerCall) -> Any:
            if self.cluster and self.cluster.takes(task):
                return self.cluster.call(work, job, task)
            return self.workers.call(work, job, task.folder.with_name(f"{task.folder.name}.log"))

        if task.stage == "export":
            self._head_starts.beside(task)
        action, run = task.action, Run(out, call, self.digests.of, self.digests.copy, progress, warn)
        found = (call(action) if isinstance(action, WorkerCall) else action(run)) or Found()
        outputs = {file.name: file for file in sorted(out.iterdir())} | {str(file): file for file in found.published}
        findings, changed = Observer(task, self.digests).record(found.reads, found.distributions)
        stamp = replace(
            wanted,
            found=findings,
            root=str(task.root) if findings else "",
            found_tools=self.tools.versions(*found.distributions),
            outputs={name: self.digests.of_output(file) for name, file in outputs.items()},
        )
        return stamp, changed

    def _warn(self, task: Task, message: str) -> None:
        self.progress.say(f"warning: {task.package}: {message}")

    def _record(
        self, task: Task, status: Status, reason: str = "", seconds: float = 0, error: str | None = None
    ) -> None:
        result = TaskResult(task.package, task.stage, task.name, status, reason, round(seconds, 3), error)
        self.results[task] = result
        self.progress.finished(task, result)
        if status == "failed":
            with self._failing:
                self._wanted = self._still_useful()
            # The caller reports every error at the end, which may now be a long way off.
            if any(other not in self.results for other in self._wanted):
                self.progress.say(f"error: {task.package}: {error}")

    def _still_useful(self) -> set[Task]:
        """The last tasks of the packages in which nothing has failed, and all that they need."""
        lost = {task for task in self._tasks if task in self.results and self.results[task].status == "failed"}
        for task in self._tasks:
            if lost.intersection(task.needs):
                lost.add(task)
        useful = set(self._tasks) - lost - {need for task in self._tasks for need in task.needs}
        for task in reversed(self._tasks):
            if task in useful:
                useful.update(task.needs)
        return useful


class _NoDatabase(JsonDB):
    """doit's own record misses edits that keep the mtime, and trusts the outputs of killed builds. None is kept."""

    def dump(self) -> None:
        pass


class _Turns:
    """Lets tasks overlap, except with one that is timing kernels."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: list[bool] = []

    @contextlib.contextmanager
    def take(self, alone: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._running if alone else not any(self._running))
            self._running.append(alone)
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(alone)
                self._changed.notify_all()
