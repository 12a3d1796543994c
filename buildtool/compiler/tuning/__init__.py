"""Chooses a configuration for each kernel at each tuning point."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from buildtool.compiler.backends.interface import Backend, Variant
from buildtool.compiler.ir.index import product
from buildtool.compiler.ir.kernel import Kernel
from buildtool.compiler.ir.program import Choice, Configuration, Point, Program, RowBuckets, Tuning
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Load
from buildtool.compiler.ir.work import bytes_moved
from buildtool.compiler.options import BuildEnvironment, TuneOptions
from buildtool.compiler.tuning.candidates import Proposer
from buildtool.compiler.tuning.measuring import Benchmarker
from buildtool.compiler.tuning.trials import Trial
from buildtool.errors import CompileError

_MANY_KERNELS, _SHARED_CANDIDATES = 100, 1000
_LAUNCH_BYTES, _FLOPS_FOR_BYTE = 4e6, 150  # about what a GPU does in the same time


def tune(
    program: Program,
    backend: Backend,
    options: TuneOptions,
    at_points: Sequence[Mapping[Kernel, Point]],
    build_env: BuildEnvironment,
) -> Tuning:
    """`at_points` has, for each tuning point, the sizes that stand for it in each kernel."""
    trials: dict[tuple[object, ...], Trial] = {}
    wanted: dict[str, list[Trial]] = {}
    proposer = Proposer(backend, options.search, build_env.warn)
    for kernel, name in program.kernel_names.items():
        used = {symbol.name for symbol in kernel.symbols}
        for point in at_points:
            sizes = {dim: size for dim, size in point[kernel] if dim in used}
            if (key := (kernel, *sizes.items())) not in trials:
                trials[key] = Trial(kernel, name, sizes, proposer.candidates(kernel, sizes), build_env.warn)
            wanted.setdefault(kernel.digest, []).append(trials[key])
    proposer.report_unused()
    if options.measure and backend.compiles_each_candidate and not (options.search.exhaustive or options.search.own):
        _spend_on_the_heavy(program, wanted)

    worthwhile = [
        trial for trial in trials.values() if options.measure and len(trial.candidates) > 1 and _can_be_timed(trial)
    ]
    best, buckets = {}, {}
    if worthwhile:
        benchmarker = Benchmarker(backend, options.threads or 0, build_env)
        benchmarker.measure(worthwhile, options.search.budget)
        best = dict(benchmarker.best)
        if options.search.budget is None:
            buckets = _row_buckets([each for each in wanted.values() if best.keys() >= set(each)], backend, benchmarker)
    best |= _first_choices([trial for trial in trials.values() if trial not in best], backend, proposer)
    for kernel, name in program.kernel_names.items():
        if kernel.body.depends_on_data:
            buckets[kernel.digest] = _untimed_row_buckets(kernel, name, backend)
    choices = tuple(
        Choice(digest, tuple(best[trial] for trial in each), buckets.get(digest, ())) for digest, each in wanted.items()
    )
    return Tuning(options.points, choices, options.measure)


def _spend_on_the_heavy(program: Program, trials: Mapping[str, list[Trial]]) -> None:
    """In an entry of very many kernels, each keeps candidates in proportion to its share of a call's work."""
    kept: dict[Trial, int] = {}
    for entry in program.entries:
        launches = Counter(launch.kernel for launch in entry.launches)
        for at_point in zip(*(trials[kernel.digest] for kernel in launches), strict=True):
            weights = [launches[trial.kernel] * _weight(trial) for trial in at_point]
            for trial, weight in zip(at_point, weights, strict=True):
                share = weight / sum(weights) if len(launches) > _MANY_KERNELS else 1
                kept[trial] = max(kept.get(trial, 0), 1 + int(share * _SHARED_CANDIDATES))
    for trial, count in kept.items():
        del trial.candidates[count:]


def _weight(trial: Trial) -> float:
    """By the roofline model, in bytes."""
    kernel, sizes = trial.kernel, trial.sizes
    return _LAUNCH_BYTES + max(bytes_moved(kernel).at(sizes), kernel.body.flops.at(sizes) / _FLOPS_FOR_BYTE)


def _row_buckets(by_kernel: list[list[Trial]], backend: Backend, benchmarker: Benchmarker) -> dict[str, RowBuckets]:
    """By kernel. Each is tried at the timed sizes, and a bucket that fails leaves its rows to a neighbour."""
    proposed: list[tuple[RowBuckets, list[Trial]]] = []
    for trials in by_kernel:
        kernel, name, warn = trials[0].kernel, trials[0].name, trials[0].warn
        if row_buckets := backend.row_buckets(kernel, [(trial.sizes, benchmarker.best[trial]) for trial in trials]):
            distinct = list(dict.fromkeys(configuration for _, configuration in row_buckets))
            proposed.append(
                (row_buckets, [Trial(kernel, name, each.sizes, distinct, warn) for each in dict.fromkeys(trials)])
            )
    benchmarker.measure([check for _, checks in proposed for check in checks], None)
    return {
        checks[0].kernel.digest: tuple(
            bucket for bucket in row_buckets if all(check.passed(bucket[1]) for check in checks)
        )
        for row_buckets, checks in proposed
    }


def _untimed_row_buckets(kernel: Kernel, name: str, backend: Backend) -> RowBuckets:
    """A kernel that cannot be timed gains nothing from the tuning points, so the cost model chooses at every size."""
    if not (proposed := backend.row_buckets(kernel, [])):
        return ()
    refusals = backend.refusals([Variant(kernel, name, configuration) for _, configuration in proposed])
    return tuple(bucket for bucket, refusal in zip(proposed, refusals, strict=True) if refusal is None)


def _first_choices(trials: list[Trial], backend: Backend, proposer: Proposer) -> dict[Trial, Configuration]:
    """The most promising candidates that compile."""
    best: dict[Trial, Configuration] = {}
    proposed = {trial: len(trial.candidates) for trial in trials}
    for number in itertools.count():
        if not (pending := [trial for trial in trials if trial not in best]):
            break
        refusals = backend.refusals([Variant(trial.kernel, trial.name, trial.candidates[number]) for trial in pending])
        for trial, refusal in zip(pending, refusals, strict=True):
            if refusal is None and number not in trial.dropped:
                best[trial] = trial.candidates[number]
                continue
            if refusal and number + 1 == proposed[trial]:
                reserves = proposer.reserves(trial.kernel, trial.sizes)
                trial.candidates += [each for each in reserves if each not in trial.candidates]
            if number + 1 == len(trial.candidates):
                raise CompileError(f"the kernel {trial.name} cannot be built: {refusal or 'no candidate works'}")
    return best


def _can_be_timed(trial: Trial) -> bool:
    body = trial.kernel.body
    # Made-up indices would repeat where the real ones are known to differ, and no two results would agree.
    places = find(Load, *(store.index[0] for store in body.stores))
    permutes = not body.is_scatter and any(place.free_axes for place in places)
    if body.depends_on_data or permutes:
        return False
    counts = (parameter.elements for parameter in trial.kernel.parameters)
    return product([*counts, *(axis.extent for axis in trial.kernel.body.axes)]).at(trial.sizes) > 0
