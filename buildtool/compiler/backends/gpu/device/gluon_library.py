# mypy: ignore-errors
"""The Gluon functions that generated kernels call.

A ring is a pipeline of buffers in shared memory, each with a `full` and a `free` mbarrier. Its TMA boxes are numbered
from the kernel's start, and a box's number gives both its stage and its barriers' phase.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from buildtool.compiler.toolchain.triton_internals import gluon_builtins

_thread_barrier, _tma_load, _tma_store = gluon_builtins()


@gluon.constexpr_function
def accumulator_layout(columns, operand_bits=16):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


@gluon.constexpr_function
def rows_layout(columns, neighbours=8):
    """Each thread has that many neighbours in a row."""
    across = min(columns // neighbours, 32)
    return gl.BlockedLayout([1, neighbours], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(COUNT):
        mbarrier.init(made.index(number), ARRIVALS)
    return made


@gluon.jit
def buffers(matrix, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(matrix.dtype, [COUNT, matrix.block_shape[0], matrix.block_shape[1]], matrix.layout)


@gluon.jit
def ring(matrices, COUNT: gl.constexpr, READERS: gl.constexpr):
    return barriers(COUNT, 1), barriers(COUNT, READERS), [buffers(matrix, COUNT) for matrix in matrices]


@gluon.jit
def _place(ring, number):
    number = gl.cast(number, gl.uint32)
    return (number % ring[0].shape[0]).to(gl.int32), (number // ring[0].shape[0] & 1).to(gl.int32)


@gluon.constexpr_function
def _bytes(kinds):
    return sum(kind.nbytes for kind in kinds)


@gluon.jit
def own_ring(matrix, COUNT: gl.constexpr):
    """For a warpgroup that is its own producer, and so knows when a stage is free."""
    full = barriers(COUNT, 1)
    hopper.fence_async_shared()
    return full, full, [buffers(matrix, COUNT)]


@gluon.jit
def await_warps():
    _thread_barrier()


@gluon.jit
def start_loads(ring, number, matrices, corners):
    full, rooms = ring[0], ring[2]
    slot, _ = _place(ring, number)
    mbarrier.expect(full.index(slot), _bytes([matrix.block_type for matrix in matrices]))
    for at in gl.static_range(len(matrices)):
        _tma_load(matrices[at], corners[at], full.index(slot), rooms[at].index(slot))


@gluon.jit
def fill(ring, number, matrices, corners):
    slot, phase = _place(ring, number)
    mbarrier.wait(ring[1].index(slot), phase ^ 1)
    start_loads(ring, number, matrices, corners)


@gluon.jit
def take(ring, number):
    full, _, rooms = ring
    slot, phase = _place(ring, number)
    mbarrier.wait(full.index(slot), phase)
    return [room.index(slot) for room in rooms]


@gluon.jit
def release(ring, number, wanted=True):
    slot, _ = _place(ring, number)
    _thread_barrier()  # one thread arrives for the whole warpgroup
    mbarrier.arrive(ring[1].index(slot), pred=wanted)


@gluon.jit
def read(ring, number, sums):
    """The boxes' contents, laid out like `sums`."""
    contents = [room.load(accumulator_layout(sums.shape[1])) for room in take(ring, number)]
    hopper.fence_async_shared()
    release(ring, number)
    return contents


@gluon.jit
def await_turn(turns, CONSUMER: gl.constexpr, number):
    """Orders ping-pong consumers. The first turn of the first consumer needs no wait."""
    mbarrier.wait(turns.index(CONSUMER), gl.cast(number + (CONSUMER == 0) & 1, gl.int32))


@gluon.jit
def end_turn(turns, CONSUMER: gl.constexpr):
    _thread_barrier()
    mbarrier.arrive(turns.index((CONSUMER + 1) % turns.shape[0]))


@gluon.jit
def zeros(ROWS: gl.constexpr, COLUMNS: gl.constexpr, operand):
    """The accumulator for a wgmma of what `operand` points at."""
    DTYPE: gl.constexpr = operand.dtype.element_ty
    SUMS: gl.constexpr = gl.int32 if DTYPE.is_int() else gl.float32
    return gl.full((ROWS, COLUMNS), 0, SUMS, accumulator_layout(COLUMNS, DTYPE.primitive_bitwidth))


@gluon.jit
def as_result(sums):
    return gl.convert_layout(sums, accumulator_layout(sums.shape[1])).to(gl.float32)


@gluon.jit
def wgmma(left, right, sums, adding=True):
    return hopper.warpgroup_mma(left, right, sums, use_acc=adding, is_async=True)


@gluon.jit
def wgmma_wait(UNFINISHED: gl.constexpr, values):
    """Until only the latest wgmmas are pending. `values` keep their registers till then, and are returned."""
    return hopper.warpgroup_mma_wait(UNFINISHED, values)


@gluon.jit
def as_left(x, right):
    return gl.convert_layout(x.to(right.dtype), gl.DotOperandLayout(0, accumulator_layout(right.block_shape[1]), 2))


@gluon.jit
def like(x, other):
    return gl.convert_layout(x, other.type.layout)


@gluon.jit
def clear_rows(buffer, first):
    """Consumers that share the buffer may do this at once, since they write the same."""
    LAYOUT: gl.constexpr = rows_layout(buffer.shape[1])
    ROWS: gl.constexpr = buffer.shape[0]
    for start in gl.static_range(0, ROWS, 32):
        part, rows = buffer.slice(start, 32), start + gl.arange(0, 32, gl.SliceLayout(1, LAYOUT))
        part.store(gl.where(rows[:, None] < first, part.load(LAYOUT), 0.0))
    hopper.fence_async_shared()
    _thread_barrier()


@gluon.jit
def in_layout(x, sums, LAYOUT: gl.constexpr):
    x, _ = gl.broadcast(x, sums)
    return gl.convert_layout(x, LAYOUT)


@gluon.jit
def store(matrix, corner, x, sums, buffer):
    x, _ = gl.broadcast(x, sums)
    tma.store_wait(0)
    _thread_barrier()
    buffer.store(x)
    hopper.fence_async_shared()
    _thread_barrier()
    _tma_store(matrix, corner, buffer)


@gluon.jit
def tma_store_wait():
    tma.store_wait(0)
