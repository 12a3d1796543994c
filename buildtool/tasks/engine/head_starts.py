"""Gives later tasks a head start on a spare core, since importing torch and tracing a model use only one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from buildtool.errors import Error
from buildtool.tasks.engine.task import Task, WorkerCall
from buildtool.tasks.engine.workers import Workers


class HeadStarts:
    """A failure here is ignored, because the task itself meets it again and explains it."""

    def __init__(self, workers: Workers, cache: Path, tasks: Iterable[Task]) -> None:
        self._workers, self._cache = workers, cache
        self._new = [task for task in tasks if not task.folder.exists()]  # any other may well be up to date
        self._waiting = [step for task in self._new for step in task.head_start]
        self._thread = ThreadPoolExecutor(1)

    def beside(self, running: Task) -> None:
        if following := next((task for task in self._new if running in task.needs), None):
            with contextlib.suppress(Error, OSError):
                if isinstance(following.action, WorkerCall):
                    self._workers.prepare(following.action, self._cache)
        if isinstance(running.action, WorkerCall):  # before that, the spare core is importing
            waiting, self._waiting = self._waiting, []
            for work in waiting:
                self._thread.submit(work, self._cache)

    def close(self) -> None:
        """Drops the steps not begun, and waits for the one in progress, which would disturb the timing of kernels."""
        self._waiting = []
        self._thread.shutdown(cancel_futures=True)
