"""Chooses a configuration for each kernel at each tuning point."""

from __future__ import annotations

import contextlib
import itertools
import json
from pathlib import Path

from buildtool.compiler.backends.interface import Backend, Variant
from buildtool.compiler.ir.index import product
from buildtool.compiler.ir.program import Choice, Configuration, Program, Tuning
from buildtool.compiler.options import TuneOptions, Workshop
from buildtool.compiler.toolchain import digest_of, replacing
from buildtool.compiler.tuning.trials import Trial, run_trials
from buildtool.errors import CompileError, Error

_CLEAR_WIN = 0.99  # a candidate must beat the cost model's earlier ones by more than noise


def tune(program: Program, backend: Backend, options: TuneOptions, workshop: Workshop) -> Tuning:
    points = options.points or (tuple((dim.name, dim.high) for dim in program.dims),)
    trials: dict[tuple[object, ...], Trial] = {}
    wanted: dict[str, list[Trial]] = {}
    for kernel, name in program.kernel_names.items():
        used = {symbol.name for symbol in kernel.symbols}
        for point in points:
            sizes = {dim: size for dim, size in point if dim in used}
            if (key := (kernel, *sizes.items())) not in trials:
                trials[key] = Trial(kernel, name, sizes, backend.candidates(kernel, sizes, options.top_k))
            wanted.setdefault(kernel.digest, []).append(trials[key])

    worthwhile = [
        trial for trial in trials.values() if options.measure and len(trial.candidates) > 1 and _has_work(trial)
    ]
    best = _measure(worthwhile, backend, options.threads or 0, workshop) if worthwhile else {}
    best |= _first_choices([trial for trial in trials.values() if trial not in best], backend)
    choices = tuple(Choice(digest, tuple(best[trial] for trial in each)) for digest, each in wanted.items())
    return Tuning(tuple(points), choices, options.measure)


def _first_choices(trials: list[Trial], backend: Backend) -> dict[Trial, Configuration]:
    """The most promising candidates that compile."""
    best = {}
    for number in itertools.count():
        if not (pending := [trial for trial in trials if trial not in best]):
            break
        refusals = backend.refusals([Variant(trial.kernel, trial.name, trial.candidates[number]) for trial in pending])
        for trial, refusal in zip(pending, refusals, strict=True):
            if refusal is None:
                best[trial] = trial.candidates[number]
            elif number + 1 == len(trial.candidates):
                raise CompileError(f"the kernel {trial.name} cannot be built: {refusal}")
    return best


def _has_work(trial: Trial) -> bool:
    counts = (parameter.elements for parameter in trial.kernel.parameters)
    return product([*counts, *(axis.extent for axis in trial.kernel.body.axes)]).at(trial.sizes) > 0


def _measure(trials: list[Trial], backend: Backend, threads: int, workshop: Workshop) -> dict[Trial, Configuration]:
    device = backend.identity()

    def record(trial: Trial) -> Path:
        key = digest_of(device, threads, trial.kernel.digest, trial.sizes, trial.candidates)
        return workshop.cache / "tuning" / f"{key}.json"

    best = {}
    for trial in trials:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # a damaged record is measured again
            best[trial] = trial.candidates[json.loads(record(trial).read_text())["best"]]
    missing = [trial for trial in trials if trial not in best]
    if not missing:
        return best

    places = [(trial, number) for trial in missing for number in range(len(trial.candidates))]
    runnables = backend.runnables([Variant(trial.kernel, trial.name, trial.candidates[n]) for trial, n in places])
    for (trial, number), runnable in zip(places, runnables, strict=True):
        if isinstance(runnable, Error):
            trial.drop(number, str(runnable))
        else:
            trial.runnables[number] = runnable
    for done, trial in enumerate(run_trials(missing, backend.bench, threads, workshop.cache / "timing.lock"), 1):
        if not trial.seconds:
            raise CompileError(f"no configuration of the kernel {trial.name} works at {trial.sizes or 'its sizes'}")
        fastest = min(trial.seconds.values())
        winner = min(number for number, seconds in trial.seconds.items() if seconds * _CLEAR_WIN <= fastest)
        best[trial] = trial.candidates[winner]
        timings = [[dict(trial.candidates[number]), seconds] for number, seconds in trial.seconds.items()]
        with replacing(record(trial)) as new:
            new.write_text(json.dumps({"kernel": trial.name, "sizes": trial.sizes, "best": winner, "seconds": timings}))
        workshop.progress("timing kernels", done, len(missing))
    return best
