"""The tuner times real candidates, trusts none of them, and remembers what it found."""

import itertools
import json

import pytest
import torch

from buildtool import Error, host
from buildtool.compiler import driver, tuning
from buildtool.compiler.backends.cpu.backend import CpuBackend
from buildtool.compiler.options import LowerOptions, TuneOptions
from buildtool.compiler.toolchain import digest_of
from buildtool.compiler.tuning import trials, tune
from compiler import interpreter, test_kernels
from compiler.harness import assert_as_good_as_eager, assert_matches, capture, compiled, eager, workshop


class FaultyBackend(CpuBackend):
    bench = "compiler.faulty_bench:FaultyBench"
    faults = ()

    def runnables(self, variants):
        faults = [*self.faults, *[""] * len(variants)]
        pairs = zip(super().runnables(variants), faults, strict=False)
        return [Error("it does not compile") if fault == "broken" else [*real, fault] for real, fault in pairs]


@pytest.fixture
def program():
    graph, _ = capture(torch.nn.Linear(1500, 300), [torch.randn(200, 1500)])
    return driver.lower(graph, LowerOptions(host.resolve_target("cpu"))).main


def records():
    return set((workshop().cache / "tuning").glob("*.json"))


@pytest.mark.parametrize("kind", test_kernels.CASES)
def test_tuned_kernels_pass_their_reference_and_the_choice_is_cached(kind, caplog, monkeypatch):
    model, graph = test_kernels.captured(kind)
    points, before = [{"batch": 4, "seq": 300}], records()
    with compiled(graph, points=points, measure=True) as library:
        x = test_kernels.CASES[kind](2, 40)
        assert_matches(library(x), eager(model, x))
    assert "dropped" not in caplog.text
    timed = [json.loads(path.read_text())["seconds"] for path in records() - before]
    assert timed and all(len(each) > 1 and min(seconds for _, seconds in each) > 0 for each in timed)

    monkeypatch.setattr(trials, "_messages", None)  # nothing may be timed again
    assert driver.autotune(library.program, TuneOptions(library.tuning.points, True), workshop()) == library.tuning


def test_candidates_that_fail_in_any_way_are_dropped_and_logged(program, caplog, monkeypatch):
    monkeypatch.setattr(trials, "PATIENCE", 4.0)
    backend = FaultyBackend(host.resolve_target("cpu"), workshop())
    backend.faults = ("broken", "crash", "wrong", "hang")
    (choice,) = tune(program, backend, TuneOptions((), True, threads=1), workshop()).choices
    (kernel,) = program.kernel_names
    assert choice.configurations[0] in backend.candidates(kernel, {}, 10)[4:]
    for reason in ("does not compile", "crashed with signal 9", "wrong result", "no answer"):
        assert reason in caplog.text


def test_a_gpu_product_has_tiles_for_the_heights_between_the_timed_ones(monkeypatch):
    layer, heights = torch.nn.Linear(256, 768), (8, 2048)
    graph = capture(layer, [torch.randn(5, 256)], [{0: "rows"}], {"rows": (1, 2048)})

    class SecondWins:
        def __init__(self, *_):
            self.best = {}

        def measure(self, trials, _):
            self.best = {trial: trial.candidates[1] for trial in trials}

    monkeypatch.setattr(tuning, "Stopwatch", SecondWins)
    launched, prepare = [], interpreter.interpreted
    monkeypatch.setattr(interpreter, "interpreted", lambda path, name: launched.append(name) or prepare(path, name))
    with compiled(graph, "sm_90", "bf16", points=[{"rows": rows} for rows in heights], measure=True) as library:
        choice = library.tuning.choices[-1]
        for rows, winner in zip(heights, choice.configurations, strict=True):
            assert next(each for most, each in choice.ladder if rows <= most) == winner
        assert set(choice.in_use) > set(choice.configurations)
        for (most, below), (_, above) in itertools.pairwise(choice.ladder[:3]):
            for rows, expected in ((most, below), (most + 1, above)):
                x = torch.randn(rows, 256)
                assert_as_good_as_eager(library(x), layer, [x], "bf16")
                assert torch.cuda.is_available() or launched[-1].endswith(digest_of(expected)[:6])


def test_a_kernel_with_no_working_candidate_fails_the_build(program):
    backend = FaultyBackend(host.resolve_target("cpu"), workshop())
    backend.faults = ("wrong",) * 99
    with pytest.raises(Error, match="no configuration of the kernel linear"):
        tune(program, backend, TuneOptions((), True, threads=2), workshop())
