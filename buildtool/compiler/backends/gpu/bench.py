"""Runs single kernels on this machine's GPU, through the driver alone."""

from __future__ import annotations

import base64
import ctypes
import json
import statistics
import time
from collections.abc import Mapping
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from buildtool.compiler.backends.gpu.codegen.signature import SCRATCH, SCRATCH_BYTES, Pointer, Size, Source, TensorMap
from buildtool.compiler.backends.gpu.compiling.pool import box_columns, swizzle_code
from buildtool.compiler.backends.repeated import Elements, Repeated
from buildtool.compiler.ir import dtypes, serialise
from buildtool.compiler.ir.kernel import Kernel
from buildtool.errors import Error
from buildtool.host import gpu_multiprocessors

_MAX_DYNAMIC_SHARED_BYTES, _EARLY_START = 8, 6  # a function's attribute, and a launch's
_SHORTEST_TIMING = 5e-4
_LEAST_LAUNCHES, _MOST_LAUNCHES = 4, 48
_PROBES, _SHORTEST_SLICE = 7, 5e-4
_COLD_BYTES = 96 << 20  # of weights between two uses of the same ones: a model's do not stay in the cache


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int64), ("value", c_int32 * 16))


class _LaunchConfiguration(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    )


class Driver:
    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, byref(name))
            raise Error(f"{function} gave {(name.value or b'an unknown error').decode()}")

    def make(self, function: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(function, byref(handle), *arguments)
        return handle

    def describe(self) -> tuple[str, int, int]:
        name, version = ctypes.create_string_buffer(256), c_int()
        self.call("cuDeviceGetName", name, len(name), 0)
        self.call("cuDriverGetVersion", byref(version))
        return name.value.decode(), version.value, gpu_multiprocessors()


@dataclass(frozen=True)
class _OnDevice:
    driver: Driver
    address: int
    dtype: np.dtype[Any]

    def __getitem__(self, places: np.ndarray) -> np.ndarray:
        found, size = np.empty(len(places), self.dtype), self.dtype.itemsize
        for number, place in enumerate(places.tolist()):
            to, source = c_void_p(found.ctypes.data + number * size), c_void_p(self.address + place * size)
            self.driver.call("cuMemcpyDtoH_v2", to, source, c_size_t(size))
        return found


class GpuBench:
    def __init__(self, threads: int) -> None:
        self._driver = driver = Driver()
        driver.call("cuCtxSetCurrent", driver.make("cuDevicePrimaryCtxRetain", 0))
        self._stream = driver.make("cuStreamCreate", 0)
        self._events = [driver.make("cuEventCreate", 0) for _ in range(2)]
        self._multiprocessors = gpu_multiprocessors()
        self._probed = driver.make("cuMemAlloc_v2", c_size_t(4096))
        self._memory: list[c_void_p] = []
        self._graphs: dict[str, tuple[c_void_p, int]] = {}

    def load(self, kernel: Kernel, sizes: Mapping[str, int], made_up: Mapping[str, Repeated]) -> None:
        for memory in self._memory:
            self._driver.call("cuMemFree_v2", memory)
        for graph, _ in self._graphs.values():
            self._driver.call("cuGraphExecDestroy", graph)
        self._memory, self._graphs, self._sizes = [], {}, sizes
        self._written = {p.name: made_up[p.name] for p in kernel.parameters if p.written}
        weights = [p.name for p in kernel.parameters if p.constant]
        copies = min(_COLD_BYTES // max(sum(made_up[name].nbytes for name in weights), 1), _MOST_LAUNCHES - 1) + 1
        addresses = {name: self._upload(array, copies if name in weights else 1) for name, array in made_up.items()}
        addresses[SCRATCH.name] = self._upload(Repeated(np.zeros(1 << 16, np.uint8), SCRATCH_BYTES), 1)
        self._sets = [{name: each[copy % len(each)] for name, each in addresses.items()} for copy in range(copies)]

    def _upload(self, array: Repeated, copies: int) -> list[int]:
        stride = -(-array.nbytes // 256) * 256
        self._memory.append(self._driver.make("cuMemAlloc_v2", c_size_t(max(stride * copies, 1))))
        first, *others = ((self._memory[-1].value or 0) + copy * stride for copy in range(copies))
        self._fill(first, array)
        for address in others:
            self._copy("DtoD", address, first, array.nbytes)
        return [first, *others]

    def _fill(self, address: int, array: Repeated) -> None:
        """The device doubles the pattern, since moving whole buffers would take longer than timing them."""
        self._copy("HtoD", address, array.pattern.ctypes.data, done := array.pattern.nbytes)
        while done < array.nbytes:
            self._copy("DtoD", address + done, address, min(done, array.nbytes - done))
            done *= 2

    def _copy(self, direction: str, to: int, source: int, count: int) -> None:
        self._driver.call(f"cuMemcpy{direction}_v2", c_void_p(to), c_void_p(source), c_size_t(count))

    def run(self, runnable: Any) -> Mapping[str, Elements]:
        driver, record, source = (
            self._driver,
            json.loads(Path(runnable[0]).read_text()),
            serialise.loads(runnable[1], Source, Pointer, Size, TensorMap),
        )
        module = driver.make("cuModuleLoadData", base64.b64decode(record["image"]))
        function = driver.make("cuModuleGetFunction", module, source.name.encode())
        driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, record["shared_bytes"])
        for name, array in self._written.items():
            self._fill(self._sets[0][name], array)
        once = self._timed(lambda: self._launch(function, source, record, self._sets[0]))

        # A graph of many launches is how a model runs them, and it hides the cost of launching.
        count = min(max(int(2 * _SHORTEST_TIMING / once), len(self._sets), _LEAST_LAUNCHES), _MOST_LAUNCHES)
        driver.call("cuStreamBeginCapture_v2", self._stream, 0)
        for launch in range(count):
            self._launch(function, source, record, self._sets[launch % len(self._sets)])
        graph = c_void_p()
        driver.call("cuStreamEndCapture", self._stream, byref(graph))
        self._graphs[runnable[0]] = driver.make("cuGraphInstantiateWithFlags", graph, c_uint64(0)), count
        driver.call("cuGraphDestroy", graph)
        return {name: _OnDevice(driver, self._sets[0][name], x.pattern.dtype) for name, x in self._written.items()}

    def time(self, runnable: Any) -> float:
        graph, count = self._graphs[runnable[0]]
        self._driver.call("cuGraphLaunch", graph, self._stream)  # keeps the GPU busy while the timed one is queued
        return self._timed(lambda: self._driver.call("cuGraphLaunch", graph, self._stream)) / count

    def is_busy(self) -> bool:
        """Processes take turns on a GPU, so beside a busy one even the least work waits for a time slice."""
        waits = []
        for _ in range(_PROBES):
            time.sleep(_SHORTEST_SLICE)  # which ends our own turn
            start = time.perf_counter()
            self._timed(lambda: self._driver.call("cuMemsetD32Async", self._probed, 0, c_size_t(1024), self._stream))
            waits.append(time.perf_counter() - start)
        return statistics.median(waits) > _SHORTEST_SLICE

    def _timed(self, work: Any) -> float:
        (start, end), milliseconds = self._events, c_float()
        self._driver.call("cuEventRecord", start, self._stream)
        work()
        self._driver.call("cuEventRecord", end, self._stream)
        self._driver.call("cuEventSynchronize", end)
        self._driver.call("cuEventElapsedTime", byref(milliseconds), start, end)
        return max(milliseconds.value * 1e-3, 1e-7)

    def _launch(self, function: c_void_p, source: Source, record: dict[str, Any], addresses: dict[str, int]) -> None:
        values: list[Any] = []
        for argument in source.arguments:
            if isinstance(argument, Pointer):
                values.append(c_void_p(addresses[argument.name]))
            elif isinstance(argument, Size):
                values.append((c_int32 if argument.bits == 32 else c_int64)(argument.value.at(self._sizes)))
            else:
                values += self._matrix(argument, addresses[argument.buffer])
        values += [c_void_p() for _ in record["widths"][len(values) :]]
        early = _Attribute(_EARLY_START, (1,))
        blocks = source.blocks.at(self._sizes)
        if source.resident:
            blocks = min(blocks, source.resident * self._multiprocessors)
        grid, block = (blocks, 1, 1), (record["threads"], 1, 1)
        launch = _LaunchConfiguration(
            grid, block, record["shared_bytes"], self._stream, ctypes.pointer(early), source.uses_pdl
        )
        self._driver.call(
            "cuLaunchKernelEx", byref(launch), function, (c_void_p * len(values))(*map(ctypes.addressof, values)), None
        )

    def _matrix(self, matrix: TensorMap, address: int) -> list[Any]:
        start, rows, columns, stride = (
            part.at(self._sizes) for part in (matrix.start, matrix.rows, matrix.columns, matrix.row_stride)
        )
        size, room = dtypes.BYTES[matrix.dtype], ctypes.create_string_buffer(256)
        tensor_map = (c_uint64 * 16).from_buffer(room, -ctypes.addressof(room) % 128)
        extents, box = (c_uint64 * 2)(columns, rows), (c_uint32 * 2)(box_columns(matrix), matrix.box[0])
        layout = extents, (c_uint64 * 1)(stride * size), box, (c_uint32 * 2)(1, 1), 0, swizzle_code(matrix), 2, 0
        self._driver.call("cuTensorMapEncodeTiled", tensor_map, size // 2, 2, c_void_p(address + start * size), *layout)
        return [tensor_map, c_int32(rows), c_int32(columns), c_int64(stride), c_int64(1)]
