"""The tuner times real candidates, trusts none of them, and remembers what it found."""

import itertools
import json

import pytest
import torch
from operators.checking import Function

from buildtool import Error, host
from buildtool.compiler import driver
from buildtool.compiler.backends.cpu.backend import CpuBackend
from buildtool.compiler.backends.gpu.backend import GpuBackend
from buildtool.compiler.options import LowerOptions, Search, TuneOptions
from buildtool.compiler.toolchain.c_compiler import digest_of
from buildtool.compiler.tuning import measuring, trials, tune
from compiler import interpreter, test_kernels
from compiler.harness import assert_matches, build_env, capture, compiled, eager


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
    return set((build_env().cache / "tuning").glob("*.json"))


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
    assert driver.autotune(library.program, TuneOptions(library.tuning.points, True), build_env()) == library.tuning


def timed_on(backend, program, threads=None):
    options = TuneOptions(((),), True, threads=threads)
    return tune(program, backend, options, [driver.sizes_by_kernel(program, ())], build_env())


def test_candidates_that_fail_in_any_way_are_dropped_and_logged(program, caplog, monkeypatch):
    monkeypatch.setattr(trials, "PATIENCE", 4.0)
    backend = FaultyBackend(host.resolve_target("cpu"), build_env())
    backend.faults = ("broken", "crash", "wrong", "hang")
    (choice,) = timed_on(backend, program, threads=1).choices
    (kernel,) = program.kernel_names
    assert choice.configurations[0] in backend.candidates(kernel, {}, 10)[4:]
    for reason in ("does not compile", "crashed with signal 9", "wrong result", "no answer"):
        assert reason in caplog.text


@pytest.mark.parametrize(("bench", "threads", "stays_busy"), [("BusyBench", 3, False), ("EverBusyBench", 4, True)])
def test_a_busy_device_is_waited_for_or_else_named(program, caplog, bench, threads, stays_busy):
    backend, before = CpuBackend(host.resolve_target("cpu"), build_env()), records()
    backend.bench = f"compiler.faulty_bench:{bench}"
    timed_on(backend, program, threads)
    assert ("another process used the GPU while 1 kernel(s)" in caplog.text) == stays_busy
    assert (records() == before) == stays_busy, "disturbed timings are not cached"


def test_a_gpu_gemm_has_tiles_for_the_heights_between_the_timed_ones(monkeypatch):
    layer, heights = torch.nn.Linear(256, 768).bfloat16(), (8, 8192)
    graph = capture(layer, [torch.randn(5, 256).bfloat16()], [{0: "rows"}], {"rows": (1, 8192)})

    def second_wins(trials, *_):
        """In place of a GPU, on which tiles of 64 by 64 give wrong results."""
        for trial in trials:
            working = [n for n, each in enumerate(trial.candidates) if not is_wrong(each)]
            trial.seconds = {number: 1 + (number != working[1]) for number in working}
            yield trial

    def is_wrong(configuration):
        return dict(configuration)["block_rows"] == dict(configuration)["block_columns"] == 64

    monkeypatch.setattr(measuring, "run_trials", second_wins)
    monkeypatch.setattr(GpuBackend, "identity", lambda _: "no GPU")
    points = [{"rows": rows} for rows in heights]
    launched, prepare = [], interpreter.interpreted
    monkeypatch.setattr(interpreter, "interpreted", lambda path, name: launched.append(name) or prepare(path, name))
    with compiled(graph, "sm_90", "bf16", points=points, measure=True, top_k=3) as library:
        choice = library.tuning.choices[-1]
        for rows, winner in zip(heights, choice.configurations, strict=True):
            assert next(each for most, each in choice.row_buckets if rows <= most) == winner
        assert set(choice.in_use) > set(choice.configurations) and not any(map(is_wrong, choice.in_use))
        again = TuneOptions(library.tuning.points, True, search=Search(top_k=3))
        assert driver.autotune(library.program, again, build_env()) == library.tuning
        for (most, below), (_, above) in itertools.pairwise(choice.row_buckets[:3]):
            for rows, expected in ((most, below), (most + 1, above)):
                x = torch.randn(rows, 256).bfloat16()
                assert_matches(library(x), eager(layer, x))
                assert torch.cuda.is_available() or launched[-1].endswith(digest_of(expected)[:6])


def test_a_kernel_with_no_working_candidate_fails_the_build(program):
    backend = FaultyBackend(host.resolve_target("cpu"), build_env())
    backend.faults = ("broken", "crash", *["broken"] * 99)
    with pytest.raises(Error, match="no configuration of the kernel linear"):
        timed_on(backend, program, threads=2)


def test_a_kernel_that_the_reference_cannot_judge_is_left_to_the_gate(caplog):
    class Overflowing(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x) * 200).exp()

    model, x = Overflowing(1500, 300), torch.randn(200, 1500) / 1000
    with compiled(capture(model, [x]), measure=True) as library:
        assert_matches(library(x), eager(model, x))
    assert "left untuned" in caplog.text and "is inf" in caplog.text and "dropped" not in caplog.text


def scatters(x, source, rows):
    places = rows[:, None].expand_as(source)
    largest = (x * 9).int().scatter_reduce(0, places, (source * 9).int(), "amax")
    return x.index_add(0, rows, source), (x + 1).scatter_add(0, places, source), largest


def test_scatters_are_not_timed(caplog, monkeypatch):
    inputs = torch.randn(50, 256), torch.randn(160, 256), torch.randint(50, (160,))
    with compiled(capture(Function(scatters), inputs), "sm_90", measure=torch.cuda.is_available()) as library:
        assert_matches(library(*inputs), list(scatters(*inputs)))
    assert "dropped" not in caplog.text and "untuned" not in caplog.text
    monkeypatch.setattr(GpuBackend, "identity", lambda _: "no GPU")
    backend, timed = GpuBackend(host.resolve_target("sm_90"), build_env()), []
    monkeypatch.setattr(measuring.Benchmarker, "measure", lambda _, trials, budget: timed.extend(trials))
    timed_on(backend, library.program)
    colliding = [kernel for kernel in library.program.kernel_names if kernel.body.collides]
    assert colliding and all(len(backend.candidates(kernel, {}, 10)) > 1 for kernel in colliding)
    assert not any(trial.kernel in colliding for trial in timed)


@pytest.mark.parametrize(("many", "light_ones"), [(2, 1), (100, 10)])
def test_a_model_of_many_kernels_spends_its_candidates_on_the_heavy_ones(monkeypatch, many, light_ones):
    class Uneven(torch.nn.Module):
        def forward(self, large, small):
            return large @ large, small @ small

    def measure(self, trials, budget):
        gemms = (trial for trial in trials if trial.kernel.body.is_tiled)
        counts.update({trial.kernel.body.row.extent.constant: len(trial.candidates) for trial in gemms})

    counts, backend = {}, GpuBackend(host.resolve_target("sm_90"), build_env())
    graph, _ = capture(Uneven(), [torch.empty(9000, 9000), torch.empty(200, 200)])
    main = driver.lower(graph, LowerOptions(host.resolve_target("sm_90"))).main
    monkeypatch.setattr("buildtool.compiler.tuning._MANY_KERNELS", many)
    monkeypatch.setattr(measuring.Benchmarker, "measure", measure)
    monkeypatch.setattr(backend, "identity", str)
    monkeypatch.setattr(backend, "refusals", lambda variants: [None] * len(variants))
    tune(main, backend, TuneOptions(((),), True), [dict.fromkeys(main.kernel_names, ())], build_env())
    assert (counts[9000], counts.get(200, 1)) == (10, light_ones)
