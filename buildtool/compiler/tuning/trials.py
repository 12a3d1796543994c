"""Times candidates in a child process. One that crashes, hangs or is wrong is dropped, and the rest go on."""

from __future__ import annotations

import fcntl
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from buildtool.child_process import Child, ChildExitedError, compiler_environment
from buildtool.compiler.ir import serialise
from buildtool.compiler.ir.kernel import Kernel
from buildtool.compiler.ir.program import Configuration
from buildtool.compiler.tuning.child import Report
from buildtool.errors import CompileError

PATIENCE = 120.0  # seconds of silence after which a candidate is taken to hang


@dataclass(eq=False)
class Trial:
    """One kernel at one set of sizes."""

    kernel: Kernel
    name: str
    sizes: dict[str, int]
    candidates: list[Configuration]
    warn: Callable[[str], None]
    runnables: dict[int, Any] = field(default_factory=dict)  # by candidate
    seconds: dict[int, float] = field(default_factory=dict)
    dropped: set[int] = field(default_factory=set)
    is_cut_short: bool = False  # by the budget
    is_disturbed: bool = False

    def passed(self, configuration: Configuration) -> bool:
        return self.candidates.index(configuration) in self.seconds

    def drop(self, number: int, reason: str) -> None:
        self.runnables.pop(number, None)
        self.dropped.add(number)
        self.warn(f"{self.name}: dropped the candidate {dict(self.candidates[number])} because {reason}")


def run_trials(
    trials: Sequence[Trial], bench: str, threads: int, lock: Path, deadline: float | None
) -> Iterator[Trial]:
    """Yields each trial once its `seconds` are known, until the deadline. Builds that share `lock` take turns."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # two at once would disturb each other's timings
        yield from _run_pending(list(trials), bench, threads, deadline or math.inf)


def _run_pending(pending: list[Trial], bench: str, threads: int, deadline: float) -> Iterator[Trial]:
    while pending and time.monotonic() < deadline:
        work = [(serialise.dumps(trial.kernel), trial.sizes, trial.runnables) for trial in pending]
        running = None
        for message in _messages((bench, threads, work), deadline):
            match message:
                case Report.TRYING, number:
                    running = number
                case Report.DROPPED, number, reason:
                    pending[0].drop(number, reason)
                    running = None
                case Report.UNCHECKED, difference:
                    pending[0].warn(
                        f"{pending[0].name}: left untuned, for the accuracy gate to judge, because no candidate "
                        f"matches the reference on made-up inputs: {difference}"
                    )
                case (Report.DISTURBED,):
                    pending[0].is_disturbed = True
                case Report.TIMED, seconds:
                    pending[0].seconds, running = seconds, None
                    yield pending.pop(0)
                case Report.ENDED, how if pending:
                    if running is None:
                        raise CompileError(f"tuning {pending[0].name} failed before any candidate ran: {how}")
                    pending[0].drop(running, how)


def _messages(job: object, deadline: float) -> Iterator[tuple[Any, ...]]:
    """What the child reports, and then how it ended."""
    child = Child(f"{__package__}.child", compiler_environment())
    try:
        child.send(job)
        while message := child.receive(max(min(PATIENCE, deadline - time.monotonic()), 0)):
            yield message
        if time.monotonic() < deadline:
            yield Report.ENDED, f"it gave no answer in {PATIENCE:g} seconds"
    except ChildExitedError as end:
        yield Report.ENDED, f"it crashed with signal {-end.status}" if end.status < 0 else f"it failed: {end.last_line}"
    finally:
        child.kill()
