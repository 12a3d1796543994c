# mypy: ignore-errors
"""A narrow recurrent layer, whose weights stay in registers for the whole sequence. Its tensors are dense.

Four neighbouring threads share a unit. Each sums a quarter of the terms of all its gates, so no sum passes between
warps, and all four then hold the unit's state.
"""

import triton
import triton.language as tl

from buildtool.compiler.backends.gpu.device import triton_library as bt

MOST_HELD = tl.constexpr(16)  # terms of each gate, in a thread's registers


@triton.jit
def _of_gates(places, real, STEP: tl.constexpr, GATES: tl.constexpr):
    """Always four, of which a compiler drops those that nothing reads."""
    first = tl.load(places, real, 0.0)
    if GATES == 1:
        return first, first, first, first
    else:
        second, third = tl.load(places + STEP, real, 0.0), tl.load(places + 2 * STEP, real, 0.0)
        return first, second, third, tl.load(places + (GATES - 1) * STEP, real, 0.0)


@triton.jit
def _weights(weight, UNITS: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr):
    places = tl.arange(FIRST, FIRST + COUNT)[:, None] * 16 * UNITS + tl.arange(0, 16 * UNITS)[None, :]
    return tl.reshape(tl.load(weight + places), (COUNT, UNITS, 4, 4))


@triton.jit
def _linear(hidden, held, weight):
    """The weights that are not held come from the L1 cache at each step."""
    UNITS: tl.constexpr = held.shape[1]
    HELD: tl.constexpr = held.shape[0]
    once = tl.split(tl.split(tl.reshape(hidden, (UNITS, 2, 2)))[0])[0]
    if 4 * HELD == UNITS:
        sums = tl.sum(held * tl.reshape(once, (HELD, 4))[:, None, :, None], 0)
    else:
        early, late = tl.split(tl.permute(tl.reshape(once, (2, HELD, 4)), (1, 2, 0)))
        sums = tl.sum(held * early[:, None, :, None], 0)
        sums += tl.sum(_weights(weight, UNITS, HELD, HELD) * late[:, None, :, None], 0)
    shared = tl.broadcast_to(tl.sum(sums, 1)[:, None, :], (UNITS, 4, 4))
    even, odd = tl.split(tl.reshape(shared, (4 * UNITS, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def run_layer(block, inputs, y, weight, bias, first, moving, times, batch, SHAPE: tl.constexpr, KIND: tl.constexpr):
    """A block takes one row of the batch. `inputs` is [time, batch, gate, unit], after the layer's first matmul.

    `weight` is [term // 4, unit, term % 4, gate], padded. `y` is [time, batch, unit], followed by the last states.
    At each time, only the first `moving` rows move on.
    """
    WIDTH: tl.constexpr = SHAPE[0]
    PADDED: tl.constexpr = SHAPE[1]
    GATES: tl.constexpr = SHAPE[2]
    REVERSE: tl.constexpr = SHAPE[3]
    HELD: tl.constexpr = min(PADDED // 4, MOST_HELD)
    row, thread = block.to(tl.int64), tl.arange(0, 4 * PADDED)
    unit = thread // 4
    real, stores = unit < WIDTH, (unit < WIDTH) & (thread % 4 == 0)
    held = _weights(weight, PADDED, 0, HELD)
    b0, b1, b2, b3 = _of_gates(bias + unit, real, WIDTH, GATES)
    hidden = tl.load(first + row * WIDTH + unit, real, 0.0)
    cell = tl.load(first + ((GATES == 4) * batch + row) * WIDTH + unit, real, 0.0)
    # A step is shorter than a load's latency, unless it reads weights, which are too large to pipeline.
    for step in tl.range(times, num_stages=4 if 4 * HELD == PADDED else 1):
        time = tl.cast(times - 1 - step if REVERSE else step, tl.int64)
        x0, x1, x2, x3 = _of_gates(inputs + (time * batch + row) * GATES * WIDTH + unit, real, WIDTH, GATES)
        moves = row < tl.load(moving + time)
        h0, h1, h2, h3 = _linear(tl.where(real, hidden, 0.0), held, weight)
        new = x0 + (h0 + b0)
        if KIND == "lstm":
            added = bt.quick_sigmoid(new) * bt.tanh(x2 + (h2 + b2))
            cell = tl.where(moves, bt.quick_sigmoid(x1 + (h1 + b1)) * cell + added, cell)
            new = bt.quick_sigmoid(x3 + (h3 + b3)) * bt.tanh(cell)
        elif KIND == "gru":
            candidate = bt.tanh(x2 + bt.quick_sigmoid(new) * (h2 + b2))
            new = (hidden - candidate) * bt.quick_sigmoid(x1 + (h1 + b1)) + candidate
        elif KIND == "rnn_tanh":
            new = bt.tanh(new)
        else:
            new = tl.where(new < 0, 0.0, new)
        hidden = tl.where(moves, new, hidden)
        tl.store(y + (time * batch + row) * WIDTH + unit, hidden, stores)
    ends = y + (tl.cast(times, tl.int64) * batch + row) * WIDTH + unit
    tl.store(ends, hidden, stores)
    if KIND == "lstm":
        tl.store(ends + batch * WIDTH, cell, stores)
