"""Finds each kernel's fastest candidate, within a budget, and remembers it."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Sequence
from pathlib import Path

from buildtool.compiler.backends.interface import Backend, Variant
from buildtool.compiler.ir.program import Configuration
from buildtool.compiler.options import BuildEnvironment
from buildtool.compiler.toolchain.c_compiler import digest_of, replacing
from buildtool.compiler.tuning.trials import Trial, run_trials
from buildtool.errors import CompileError, Error

TIMING_LOCK = "timing.lock"  # in the cache
_CLEAR_WIN = 0.99  # a candidate must beat the cost model's earlier ones by more than noise
_SHARE_FOR_COMPILING = 0.7
_DAMAGED = OSError, ValueError, LookupError, TypeError, AttributeError


class Benchmarker:
    def __init__(self, backend: Backend, threads: int, build_env: BuildEnvironment) -> None:
        self._backend, self._threads, self._build_env, self._device = backend, threads, build_env, backend.identity()
        self.best: dict[Trial, Configuration] = {}

    def measure(self, trials: Sequence[Trial], budget: float | None) -> None:
        for trial in trials:
            with contextlib.suppress(*_DAMAGED):  # such a record is measured again
                record = json.loads(self._record(trial).read_text())
                trial.seconds = {trial.candidates.index(tuple(each.items())): took for each, took in record["seconds"]}
                self.best[trial] = trial.candidates[record["best"]]
        missing = [trial for trial in trials if trial not in self.best]
        self._count = len(self.best) + len(missing)
        if budget is not None:
            self._measure_within(missing, time.monotonic() + budget)
        elif missing:
            self._compile([(trial, number) for trial in missing for number in range(len(trial.candidates))])
            self._time(missing, None)
        if disturbed := sum(trial.is_disturbed for trial in missing):
            self._build_env.warn(
                f"another process used the GPU while {disturbed} kernel(s) were timed, so they may be slower than they "
                "could be. To time them again, run `buildtool clean` and build when the GPU is idle"
            )

    def _measure_within(self, trials: list[Trial], deadline: float) -> None:
        """The heaviest kernels go first, each with an equal share of the time that is left."""
        trials = sorted(trials, key=lambda trial: -trial.kernel.body.flops.at(trial.sizes))
        batch = max(self._build_env.jobs, 2)
        for done, trial in enumerate(trials):
            if (now := time.monotonic()) >= deadline:
                break
            enough = now + _SHARE_FOR_COMPILING * (deadline - now) / (len(trials) - done)
            for first in range(0, len(trial.candidates), batch):
                self._compile([(trial, number) for number in range(len(trial.candidates))[first : first + batch]])
                if time.monotonic() >= enough:
                    trial.is_cut_short = first + batch < len(trial.candidates)
                    break
            self._time([trial], deadline)
        if untimed := sum(trial not in self.best for trial in trials):
            self._build_env.warn(f"autotune.budget ran out, so {untimed} kernel(s) take the cost model's first choice")

    def _compile(self, places: Sequence[tuple[Trial, int]]) -> None:
        variants = [Variant(trial.kernel, trial.name, trial.candidates[number]) for trial, number in places]
        for (trial, number), runnable in zip(places, self._backend.runnables(variants), strict=True):
            if isinstance(runnable, Error):
                trial.drop(number, str(runnable))
            else:
                trial.runnables[number] = runnable

    def _time(self, trials: Sequence[Trial], deadline: float | None) -> None:
        lock = self._build_env.cache / TIMING_LOCK
        compiled = [trial for trial in trials if trial.runnables]  # the others are left to take a reserve
        for trial in run_trials(compiled, self._backend.bench, self._threads, lock, deadline):
            if not trial.seconds:
                raise CompileError(f"no configuration of the kernel {trial.name} works at {trial.sizes or 'its sizes'}")
            fastest = min(trial.seconds.values())
            winner = min(number for number, seconds in trial.seconds.items() if seconds * _CLEAR_WIN <= fastest)
            self.best[trial] = trial.candidates[winner]
            timings = [[dict(trial.candidates[number]), seconds] for number, seconds in trial.seconds.items()]
            record = {"kernel": trial.name, "sizes": trial.sizes, "best": winner, "seconds": timings}
            if not (trial.is_cut_short or trial.is_disturbed):
                with replacing(self._record(trial)) as new:
                    new.write_text(json.dumps(record))
            self._build_env.progress("timing kernels", len(self.best), self._count)

    def _record(self, trial: Trial) -> Path:
        key = digest_of(self._device, self._threads, trial.kernel.digest, trial.sizes, trial.candidates)
        return self._build_env.cache / "tuning" / f"{key}.json"
