"""Starts worker processes and hands them calls."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from buildtool.child_process import Child, ChildExitedError
from buildtool.errors import Error
from buildtool.messages import shown
from buildtool.tasks.engine.task import Job, WorkerCall
from buildtool.tasks.engine.worker_process import Imports, Reply, Request
from buildtool.tasks.reads import trace

_SECONDS_BETWEEN_CHECKS = 0.2


def _environment(for_torch: bool) -> dict[str, str]:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if for_torch:
        # Eager always runs on the CPU, and a process that has touched CUDA cannot fork.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        # By default OpenMP's threads spin for milliseconds. Two builds on the same cores then take 40 times as long.
        environment.setdefault("GOMP_SPINCOUNT", "1000")
        # Eager maps each large tensor anew, and with small pages the faults take a fifth of its time.
        environment.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    return environment


class _Worker(Child):
    def __init__(self, tracer: Path | None) -> None:
        self.for_torch = tracer is not None
        with tracer.open("rb") if tracer else contextlib.nullcontext() as library:
            preloading, descriptors = (trace.preloading(library.fileno()), [library.fileno()]) if library else ({}, [])
            environment = _environment(self.for_torch) | {"PYTHONHASHSEED": "0"} | preloading
            super().__init__(f"{__package__}.worker_process", environment, leader=True, pass_fds=descriptors)


class Workers:
    """A pool that grows to the number of calls in flight. Calls that need torch have workers of their own."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._lock = threading.Lock()
        self._closed = False

    def call(self, call: WorkerCall, job: Job, log: Path) -> Any:
        for_torch = "torch" in call.imports
        worker = self._take(call, job.cache)
        outcome: dict[Reply, Any] = {}
        reusable = False
        try:
            environment = _environment(for_torch)
            worker.send(Request(call, job.inputs, job.out, job.cache, job.parallelism, log, os.getcwd(), environment))
            while Reply.EXIT not in outcome:
                if not job.is_wanted():
                    raise Error("nothing needs this task any more")
                match worker.receive(_SECONDS_BETWEEN_CHECKS):
                    case Reply.PROGRESS, step:
                        job.progress(*step)
                    case Reply.WARNING, message:
                        job.warn(message)
                    case kind, content:
                        outcome[kind] = content
            reusable = True
        except ChildExitedError as ended:  # the worker itself, and not its fork for this call
            outcome[Reply.EXIT] = ended.status
        finally:
            self._give_back(worker, reusable)
        if Reply.ERROR in outcome:
            raise Error(outcome[Reply.ERROR])
        if Reply.RESULT not in outcome:
            raise Error(_explain_exit(outcome[Reply.EXIT], log))
        return outcome[Reply.RESULT]

    def prepare(self, call: WorkerCall, cache: Path) -> None:
        """Has the worker that will take this call begin its imports, and returns at once."""
        with self._lock:
            self._first_idle(call, cache).send(Imports(call.imports, _environment("torch" in call.imports)))

    def _take(self, call: WorkerCall, cache: Path) -> _Worker:
        with self._lock:
            self._idle.remove(worker := self._first_idle(call, cache))
            self._busy.add(worker)
            return worker

    def _first_idle(self, call: WorkerCall, cache: Path) -> _Worker:
        if self._closed:
            raise Error("the build was interrupted")
        for_torch = "torch" in call.imports
        if not any(idle.for_torch == for_torch for idle in self._idle):
            self._idle.append(_Worker(trace.build_library(cache, call.cc) if for_torch else None))
        return next(idle for idle in self._idle if idle.for_torch == for_torch)

    def _give_back(self, worker: _Worker, reusable: bool) -> None:
        with self._lock:
            self._busy.discard(worker)
            if reusable and not self._closed:
                self._idle.append(worker)
            else:
                worker.kill()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in (*self._idle, *self._busy):
                worker.kill()


_open_pools: list[Workers] = []


@contextlib.contextmanager
def kept_workers() -> Iterator[None]:
    """Builds inside this block share their workers, so that torch is imported once for all of them."""
    with contextlib.closing(Workers()) as pool:
        _open_pools.append(pool)
        try:
            yield
        finally:
            _open_pools.remove(pool)


def workers_for_build() -> contextlib.AbstractContextManager[Workers]:
    return contextlib.nullcontext(_open_pools[-1]) if _open_pools else contextlib.closing(Workers())


def _explain_exit(code: int, log: Path) -> str:
    if code == -signal.SIGKILL:
        return "the worker process was killed, most likely for lack of memory; lower -j or the dims' max"
    cause = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    with contextlib.suppress(OSError):
        if printed := log.read_text(errors="replace").strip().splitlines():
            return "\n  ".join([f"the worker process {cause}; {shown(log)} ends with:", *printed[-20:]])
    return f"the worker process {cause}"
