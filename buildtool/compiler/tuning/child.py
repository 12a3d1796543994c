"""The process that runs candidates. It says what it is about to try, so that its parent knows whom to blame."""

from __future__ import annotations

import json
import pkgutil
import sys
import time
from typing import Any

from buildtool.compiler.backends.interface import Bench
from buildtool.compiler.ir import serialise
from buildtool.compiler.tuning.reference import Reference, make_arrays

_MOST_ROUNDS, _LEAST_ROUNDS = 7, 2
_SECONDS_PER_TRIAL = 0.25
_HOPELESS = 1.3  # times the best so far


def _report(**message: Any) -> None:
    print(json.dumps(message), flush=True)


def _try(bench: Bench, trial: dict[str, Any]) -> dict[int, float]:
    kernel, sizes = serialise.loads(trial["kernel"]), trial["sizes"]
    arrays = make_arrays(kernel, sizes)
    reference = Reference(kernel, sizes, arrays)
    bench.load(kernel, sizes, arrays)
    runnables: dict[int, Any] = {}
    faults: dict[int, str] = {}
    for number, runnable in trial["candidates"]:
        _report(trying=number)
        if fault := reference.disagreement(bench.run(runnable)):
            faults[number] = fault
        else:
            runnables[number] = runnable
    if faults and not runnables:
        # Made-up inputs may meet a step or an overflow, where float64 says nothing about the kernel's own result.
        number, runnable = trial["candidates"][0]
        _report(unjudged=faults[number])
        return {number: bench.time(runnable)}
    for number, fault in faults.items():
        _report(dropped=number, reason=f"it computes a wrong result: {fault}")
    best: dict[int, float] = {}
    # Taking turns spreads any disturbance over all the candidates.
    deadline = time.monotonic() + _SECONDS_PER_TRIAL
    for rounds in range(1, _MOST_ROUNDS + 1):
        for number, runnable in runnables.items():
            _report(trying=number)
            best[number] = min(bench.time(runnable), best.get(number, float("inf")))
        if rounds >= _LEAST_ROUNDS:
            runnables = {n: runnable for n, runnable in runnables.items() if best[n] < _HOPELESS * min(best.values())}
            if len(runnables) < 2 or time.monotonic() > deadline:
                break
    return best


def main() -> None:
    job = json.load(sys.stdin)
    bench = pkgutil.resolve_name(job["bench"])(job["threads"])
    for trial in job["trials"]:
        _report(seconds=list(_try(bench, trial).items()))


if __name__ == "__main__":
    main()
