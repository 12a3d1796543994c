"""Runs single kernels on this machine's cores."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from buildtool.compiler.backends.repeated import Repeated
from buildtool.compiler.ir.kernel import Kernel
from buildtool.errors import Error

_COLD_BYTES = 48 << 20  # of weights between two uses of the same ones: a model's do not stay in the cache
_MOST_COPIES = 48
_SHORTEST_TIMING = 1e-3


class KernelLibrary:
    """What `CpuBackend.runnables` compiles, with a pool of threads."""

    def __init__(self, path: str, threads: int) -> None:
        self._library = library = ctypes.CDLL(path)
        library.bt_bench_start.restype, library.bt_bench_run.restype = ctypes.c_void_p, ctypes.c_double
        self._pool = ctypes.c_void_p(library.bt_bench_start(threads))
        if not self._pool:
            raise Error("the builder cannot start its threads, or was refused the CPU's tile registers")

    def run(self, number: int, argument_sets: Sequence[Sequence[int]], configuration: Sequence[int]) -> float:
        """Each set is a kernel's structure of arguments: addresses and then sizes, all of 64 bits."""
        sets = [(ctypes.c_int64 * len(values))(*values) for values in argument_sets]
        pointers = (ctypes.c_void_p * len(sets))(*map(ctypes.addressof, sets))
        settings = (ctypes.c_int32 * len(configuration))(*configuration)
        return float(self._library.bt_bench_run(self._pool, number, pointers, len(sets), settings))

    def close(self) -> None:
        self._library.bt_bench_stop(self._pool)


def aligned_bytes(count: int) -> np.ndarray:
    memory = np.empty(count + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:count]


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(array.nbytes).view(array.dtype)
    copy[:] = array
    return copy


class CpuBench:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._libraries: dict[str, KernelLibrary] = {}

    def load(self, kernel: Kernel, sizes: Mapping[str, int], made_up: Mapping[str, Repeated]) -> None:
        arrays = {name: np.asarray(each) for name, each in made_up.items()}
        self._initial = {p.name: arrays[p.name] for p in kernel.parameters if p.written}
        self._arrays = {name: _aligned_copy(array) for name, array in arrays.items()}
        weights = [p.name for p in kernel.parameters if p.constant]
        copies = min(_COLD_BYTES // max(sum(arrays[name].nbytes for name in weights), 1), _MOST_COPIES)
        self._sets = [self._arrays]
        self._sets += [self._arrays | {name: _aligned_copy(arrays[name]) for name in weights} for _ in range(copies)]
        numbers = [sizes[symbol.name] for symbol in kernel.sizes]
        arguments = [[each[p.name].ctypes.data for p in kernel.parameters] + numbers for each in self._sets]
        self._arguments = itertools.cycle(arguments)

    def run(self, runnable: Any) -> Mapping[str, np.ndarray]:
        for name, array in self._initial.items():
            self._arrays[name][:] = array
        self._repeats = math.ceil(_SHORTEST_TIMING / max(self._launch(runnable, 1), 1e-6))
        return self._arrays

    def time(self, runnable: Any) -> float:
        return self._launch(runnable, self._repeats) / self._repeats

    def is_busy(self) -> bool:
        return False  # the least of several short timings is one that nothing interrupted

    def _launch(self, runnable: Any, count: int) -> float:
        path, number, configuration = runnable
        if path not in self._libraries:
            self._libraries[path] = KernelLibrary(path, self._threads)
        return self._libraries[path].run(number, list(itertools.islice(self._arguments, count)), configuration)
