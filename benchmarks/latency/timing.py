"""How the benchmarks time a call."""

import collections
import contextlib
import fcntl
import functools
import statistics
import time
from pathlib import Path
from unittest.mock import patch

import torch

from buildtool.compiler.tuning.measuring import TIMING_LOCK
from buildtool.tasks.engine.folders import usable_cache

ROUNDS = 5
SETTLING_SECONDS = 0.05  # the last contender's threads may still be spinning


@contextlib.contextmanager
def card_to_itself():
    """Takes the lock that buildtool's tuners take turns by."""
    with (usable_cache(Path(".buildtool"), print) / TIMING_LOCK).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@functools.cache
def make_inductor_take_turns():
    """So that builds can run side by side, and each tuner still has the card to itself."""
    from torch._inductor.runtime.benchmarking import benchmarker

    plain = benchmarker.benchmark_gpu

    def in_turn(*arguments, **options):
        with card_to_itself(), patch.object(benchmarker, "benchmark_gpu", plain):  # it may call itself
            return plain(*arguments, **options)

    benchmarker.benchmark_gpu = in_turn


def replayed(call):
    """The call as a CUDA graph, which leaves only its kernels."""
    graph = torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        call()
    graph.call = call  # the graph holds only the addresses of the tensors that the call owns
    return graph.replay


def measure(calls, device, seconds, settling=SETTLING_SECONDS):
    """The median seconds of each call. They take turns, so that a drifting machine treats all alike."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    samples = collections.defaultdict(list)
    for _ in range(ROUNDS):
        for name, call in calls.items():
            warm = time.perf_counter() + (settling if device == "cpu" else 0.005)
            while time.perf_counter() < warm:
                call()
                wait()
            end = (now := time.perf_counter()) + seconds / ROUNDS
            while now < end:
                call()
                wait()
                samples[name].append(-now + (now := time.perf_counter()))
    return {name: statistics.median(times) for name, times in samples.items()}


def print_kernels(entry, arguments):
    runs = [entry.profile(**arguments) for _ in range(7)]
    kernels = collections.defaultdict(list)
    for launch in zip(*runs, strict=True):
        kernels[launch[0][0]].append(statistics.median(seconds for _, seconds in launch))
    for kernel, times in sorted(kernels.items(), key=lambda item: -sum(item[1])):
        print(f"    {1e6 * sum(times):10.1f} us = {len(times):3} x {1e6 * statistics.mean(times):8.1f}  {kernel}")
