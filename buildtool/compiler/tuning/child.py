"""The process that runs candidates. It says what it is about to try, so its parent knows which one crashed."""

from __future__ import annotations

import enum
import pkgutil
import time
from multiprocessing.connection import Connection
from typing import Any

from buildtool.compiler.backends.interface import Bench
from buildtool.compiler.ir import serialise
from buildtool.compiler.ir.kernel import Kernel
from buildtool.compiler.tuning.reference import Reference, make_arrays

_MOST_ROUNDS, _LEAST_ROUNDS = 7, 2
_SECONDS_PER_TRIAL = 0.25
_ATTEMPTS, _PAUSE = 5, 0.5
_TOO_SLOW = 1.3  # a candidate that takes this many times the best so far is not timed again


class Report(enum.Enum):
    """A message is one of these, followed by the values that its comment lists."""

    TRYING = enum.auto()  # the candidate's number
    DROPPED = enum.auto()  # the candidate's number, and why
    UNCHECKED = enum.auto()  # how the first candidate differs from the reference, which none matches
    DISTURBED = enum.auto()  # nothing; another process used the device
    TIMED = enum.auto()  # seconds by candidate; the trial is over
    ENDED = enum.auto()  # how the child ended; the parent adds this one


def _try(
    parent: Connection, bench: Bench, kernel: Kernel, sizes: dict[str, int], candidates: dict[int, Any], attempts: int
) -> tuple[dict[int, float], bool]:
    """Seconds by candidate, and whether another process disturbed every attempt to measure them."""
    arrays = make_arrays(kernel, sizes)
    reference = Reference(kernel, sizes, arrays)
    bench.load(kernel, sizes, arrays)
    runnables: dict[int, Any] = {}
    faults: dict[int, str] = {}
    for number, runnable in candidates.items():
        parent.send((Report.TRYING, number))
        if fault := reference.disagreement(bench.run(runnable)):
            faults[number] = fault
        else:
            runnables[number] = runnable
    if faults and not runnables:
        # Synthetic inputs may hit a discontinuity or an overflow, where the float64 reference is no guide.
        number, runnable = next(iter(candidates.items()))
        parent.send((Report.UNCHECKED, faults[number]))
        return {number: bench.time(runnable)}, False
    for number, fault in faults.items():
        parent.send((Report.DROPPED, number, f"it computes a wrong result: {fault}"))
    for _ in range(attempts):
        was_busy, best = bench.is_busy(), _fastest(parent, bench, runnables)
        if not (was_busy or bench.is_busy()):
            return best, False
        time.sleep(_PAUSE * (attempts > 1))
    parent.send((Report.DISTURBED,))
    return best, True


def _fastest(parent: Connection, bench: Bench, runnables: dict[int, Any]) -> dict[int, float]:
    best: dict[int, float] = {}
    # Interleaving the candidates spreads timing noise over all of them.
    deadline = time.monotonic() + _SECONDS_PER_TRIAL
    for rounds in range(1, _MOST_ROUNDS + 1):
        for number, runnable in runnables.items():
            parent.send((Report.TRYING, number))
            best[number] = min(bench.time(runnable), best.get(number, float("inf")))
        if rounds >= _LEAST_ROUNDS:
            runnables = {n: runnable for n, runnable in runnables.items() if best[n] < _TOO_SLOW * min(best.values())}
            if len(runnables) < 2 or time.monotonic() > deadline:
                break
    return best


def serve(parent: Connection) -> None:
    bench_class, threads, trials = parent.recv()
    bench = pkgutil.resolve_name(bench_class)(threads)
    was_disturbed = False
    for kernel, sizes, candidates in trials:
        attempts = 1 if was_disturbed else _ATTEMPTS  # a device that stays busy is not waited for at every kernel
        seconds, was_disturbed = _try(parent, bench, serialise.loads(kernel), sizes, candidates, attempts)
        parent.send((Report.TIMED, seconds))
