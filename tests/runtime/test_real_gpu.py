"""What the stand-in driver cannot show: a compiled package beside torch on real hardware."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import buildtool

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

EXAMPLE = Path(__file__).parents[2] / "examples/c"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scorer")
    settings = ("target=cuda", "autotune=off")
    built = buildtool.build(EXAMPLE / "recipe.yaml", settings=settings, output=folder, build_dir=folder / "build")
    return built.packages[0].path


@pytest.fixture(scope="module")
def scorer(package):
    return buildtool.load(package)


@pytest.fixture(scope="module")
def assert_right():
    torch.manual_seed(0)
    eager = runpy.run_path(EXAMPLE / "model.py")["scorer"]().requires_grad_(False)
    return lambda x, scores: torch.testing.assert_close(scores.cpu(), eager(x.cpu()), rtol=1e-4, atol=1e-5)


def test_each_device_can_be_chosen_and_no_other(package, assert_right):
    count = torch.cuda.device_count()
    for device in (torch.device("cuda", number) for number in range(count)):
        x = torch.randn(8, 4, device=device)
        scores = buildtool.load(package, device=device)(x)["scores"]
        assert scores.device == device
        assert_right(x, scores)
    with pytest.raises(buildtool.Error, match=f"there is no GPU number {count}"):
        buildtool.load(package, device=count)


def test_graphs_follow_new_pointers_and_sizes(scorer, assert_right):
    inputs = [torch.randn(batch, 4, device="cuda") for batch in (8, 8, 64, 8, 1, 8)]
    for x, result in zip(inputs, [scorer(x) for x in inputs], strict=True):
        assert result["scores"].device == x.device
        assert_right(x, result["scores"])


def test_strided_misaligned_and_host_inputs(scorer, assert_right):
    whole = torch.randn(200, device="cuda")
    for x in (whole[:40].view(4, 10).T, whole[1:41].view(10, 4), whole[:4].expand(5, 4), whole.cpu().view(4, 50).T):
        assert_right(x, scorer(x)["scores"])


def test_a_call_comes_after_the_work_on_torchs_stream(scorer, assert_right):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(8, 4, device="cuda")
        torch.cuda._sleep(50_000_000)
        x.normal_()
        assert_right(x, scorer(x)["scores"])


def test_a_context_is_not_held_up_by_one_on_another_stream(scorer, assert_right):
    x, slow, quick = torch.randn(8, 4, device="cuda"), scorer.context(), scorer.context()
    streams = torch.cuda.Stream(), torch.cuda.Stream()

    def call(context, stream):
        with torch.cuda.stream(stream):
            return context(x)["scores"]

    for pair in zip((slow, quick), streams, strict=True):
        call(*pair)  # a first call allocates, which may wait for the whole device
    with torch.cuda.stream(streams[0]):
        torch.cuda._sleep(4_000_000_000)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(call, slow, streams[0])
        results = [call(quick, streams[1]) for _ in range(20)]
        assert not waiting.done()
    for scores in (*results, waiting.result()):
        assert_right(x, scores)


def test_a_call_can_be_captured(scorer, assert_right):
    x, graph, context = torch.zeros(8, 4, device="cuda"), torch.cuda.CUDAGraph(), scorer.context()
    with torch.cuda.graph(graph):
        scores = context(x)["scores"]
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_right(x, scores)


def test_another_librarys_tensors(scorer, assert_right):
    x = torch.randn(8, 4, device="cuda")

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    assert_right(x, torch.from_dlpack(scorer(Foreign())["scores"]))


def test_threads_that_also_synchronise_the_device(scorer, assert_right):
    def call(number):
        x = torch.randn(1 + number % 64, 4, device="cuda")
        torch.cuda.synchronize()
        return x, scorer(x)["scores"]

    with ThreadPoolExecutor(4) as threads:
        for x, scores in threads.map(call, range(200)):
            assert_right(x, scores)


def test_a_profile_times_the_launches(scorer):
    profile = scorer.entries["forward"].profile(torch.randn(64, 4, device="cuda"))
    assert sum(seconds for _, seconds in profile) > 0
