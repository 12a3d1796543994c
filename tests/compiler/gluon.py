"""Gluon has no interpreter. These stand-ins for its hardware let Triton's run a warp-specialised kernel.

Each partition is a thread that runs until a barrier stops it. A wgmma reads its operands only once it is awaited, so a
buffer that is released too early gives a wrong result. Layouts are ignored.
"""

import ast
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

from buildtool.compiler.backends import gpu

TURN = threading.Condition()
JOB = threading.local()
PATIENCE = 120  # seconds


def tensor(array, dtype):
    return tl.tensor(TensorHandle(array.copy(), dtype), tl.block_type(dtype, list(array.shape)))


class Room:
    """Shared memory."""

    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, array.shape

    def index(self, at):
        return Room(self.array[at.__index__()], self.dtype)

    def slice(self, start, length):
        return Room(self.array[start : start + length], self.dtype)

    def permute(self, order):
        return Room(self.array.transpose(order), self.dtype)

    def load(self, layout=None):
        return tensor(self.array, self.dtype)

    def store(self, value):
        self.array[...] = value.handle.data


def allocate(dtype, shape, layout):
    if layout is Barrier:
        return Room(np.array([[Barrier()] for _ in range(shape[0])]), None)
    return Room(np.zeros(shape, _get_np_dtype(dtype)), dtype)


class Barrier:
    def init(self, arrivals):
        self.arrivals = self.missing = arrivals
        self.phase = self.bytes = 0

    def arrive(self, pred=True):
        self.advance(bool(pred), 0)

    def expect(self, count):
        self.advance(1, count)

    def advance(self, arrivals, count):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + count
        assert self.missing >= 0
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.arrivals, self.phase ^ 1
            TURN.notify_all()

    def wait(self, phase):
        phase = phase.__index__()
        assert TURN.wait_for(lambda: self.phase != phase, PATIENCE), "the jobs wait for each other"


def on_barrier(method):
    return lambda room, *arguments, **named: method(room.array[0], *arguments, **named)


def copy_in(matrix, corner, barrier, room):
    room.store(matrix.load(corner))
    barrier.array[0].advance(0, -room.array.nbytes)


class Wgmma:
    def __init__(self, left, right, sums, use_acc, is_async):
        self.operands, self.sums, self.adding, self.value = (left, right), sums, use_acc, None
        JOB.unfinished.append(self)

    def finish(self, dot):
        sums = self.sums.value if isinstance(self.sums, Wgmma) else self.sums
        left, right = (each.load() if isinstance(each, Room) else each for each in self.operands)
        self.value = dot(left, right, sums if self.adding else tl.full(sums.shape, 0, sums.dtype), None)


def run_jobs(jobs, warps, registers):
    def run(function, arguments):
        JOB.unfinished = []
        with TURN, np.errstate(all="ignore"):
            function(*arguments)

    with ThreadPoolExecutor(len(jobs)) as pool:
        for done in [pool.submit(run, *job) for job in reversed(jobs)]:
            done.result()


class Language:
    warp_specialize, allocate_shared_memory, static_range = staticmethod(run_jobs), staticmethod(allocate), range

    def __getattr__(self, name):
        return (lambda *_: None) if name.endswith("Layout") else getattr(tl, name)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, layout=None):
        return tl.full(shape, value, dtype)

    def convert_layout(self, x, layout):
        return x


def without_imports(path, names):
    """Runs a module as plain Python, with `names` in place of what it imports."""
    tree = ast.parse(Path(path).read_text())
    tree.body = [part for part in tree.body if not isinstance(part, ast.Import | ast.ImportFrom)]
    names["gluon"] = SimpleNamespace(jit=lambda function: function, constexpr_function=lambda function: function)
    exec(compile(tree, path, "exec"), names)
    return names


def simulated(path, name, device, clusters):
    """The kernel, as a function for Triton's interpreter."""

    def wgmma_wait(unfinished, values):
        while len(JOB.unfinished) > unfinished:
            JOB.unfinished.pop(0).finish(device.dot)
        done = [each.value if isinstance(each, Wgmma) and each.value is not None else each for each in values]
        return done if len(done) > 1 else done[0]

    def copy_out(matrix, corner, room):
        matrix.store(corner, room.load())

    barriers = {name: on_barrier(getattr(Barrier, name)) for name in ("init", "arrive", "expect", "wait")}
    hardware = {
        "gl": Language(),
        "mbarrier": SimpleNamespace(MBarrierLayout=lambda: Barrier, **barriers),
        "tma": SimpleNamespace(store_wait=lambda _: None),
        "gluon_builtins": lambda: (lambda: None, copy_in, copy_out),
        "hopper": SimpleNamespace(warpgroup_mma=Wgmma, warpgroup_mma_wait=wgmma_wait, fence_async_shared=lambda: None),
    }
    library = without_imports(str(Path(gpu.__path__[0], "device", "gluon_library.py")), hardware)
    library["like"] = lambda x, _: x
    library["as_left"] = lambda x, right: device.narrow(x, right.dtype)
    library["buffers"] = lambda matrix, count: allocate(matrix.dtype, [count, *map(int, matrix.block_shape)], None)
    modules = {"tl": Language(), "ws": SimpleNamespace(**library), "bt": device, "cl": clusters}
    kernel = without_imports(path, modules)[name]
    return Launcher(kernel, "warp_specialize" not in Path(path).read_text())


class Launcher:
    def __init__(self, kernel, is_one_job):
        self.kernel, self.is_one_job = kernel, is_one_job

    def __getitem__(self, grid):
        from triton.runtime import interpreter

        def launch(*arguments):
            arguments = list(map(interpreter._implicit_cvt, arguments))
            interpreter.interpreter_builder.set_grid_dim(*grid, 1, 1)
            for block in range(*grid):
                interpreter.interpreter_builder.set_grid_idx(block, 0, 0)
                JOB.unfinished = []
                with TURN if self.is_one_job else contextlib.nullcontext():
                    self.kernel(*arguments)

        return launch
