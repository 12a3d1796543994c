# mypy: ignore-errors
"""A narrow recurrent layer, whose weights stay in registers for the whole sequence. Its tensors are dense."""

import triton
import triton.language as tl

from buildtool.compiler.backends.gpu.device import triton_library as bt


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
def _linear(hidden, weights):
    """A thread holds a unit's four gates and a long run of their terms, so that few sums pass between threads."""
    even, odd = tl.split(tl.reshape(tl.sum(weights * hidden[:, None], 0), (hidden.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def run_layer(block, inputs, y, weight, bias, first, moving, times, batch, SHAPE: tl.constexpr, KIND: tl.constexpr):
    """A block takes one row of the batch. `inputs` is [time, batch, gate, unit], after the layer's first matmul.

    `weight` is [hidden, unit, gate], padded. `y` is [time, batch, unit], followed by the last states. At each time,
    only the first `moving` rows move on.
    """
    WIDTH: tl.constexpr = SHAPE[0]
    PADDED: tl.constexpr = SHAPE[1]
    GATES: tl.constexpr = SHAPE[2]
    REVERSE: tl.constexpr = SHAPE[3]
    row, unit = block.to(tl.int64), tl.arange(0, PADDED)
    real = unit < WIDTH
    weights = tl.load(weight + unit[:, None] * 4 * PADDED + tl.arange(0, 4 * PADDED)[None, :])
    b0, b1, b2, b3 = _of_gates(bias + unit, real, WIDTH, GATES)
    hidden = tl.load(first + row * WIDTH + unit, real, 0.0)
    cell = tl.load(first + ((GATES == 4) * batch + row) * WIDTH + unit, real, 0.0)
    time = tl.cast((times - 1) * REVERSE, tl.int64)
    x0, x1, x2, x3 = _of_gates(inputs + (time * batch + row) * GATES * WIDTH + unit, real, WIDTH, GATES)
    moves = row < tl.load(moving + time)
    for _ in range(times):
        # The next loads go out first, since nothing else would hide their latency.
        later = tl.minimum(tl.maximum(time + 1 - 2 * REVERSE, 0), times - 1)
        n0, n1, n2, n3 = _of_gates(inputs + (later * batch + row) * GATES * WIDTH + unit, real, WIDTH, GATES)
        count = tl.load(moving + later)
        h0, h1, h2, h3 = _linear(tl.where(real, hidden, 0.0), weights)
        new = x0 + (h0 + b0)
        if KIND == "lstm":
            added = bt.sigmoid(new) * bt.tanh(x2 + (h2 + b2))
            cell = tl.where(moves, bt.sigmoid(x1 + (h1 + b1)) * cell + added, cell)
            new = bt.sigmoid(x3 + (h3 + b3)) * bt.tanh(cell)
        elif KIND == "gru":
            candidate = bt.tanh(x2 + bt.sigmoid(new) * (h2 + b2))
            new = (hidden - candidate) * bt.sigmoid(x1 + (h1 + b1)) + candidate
        elif KIND == "rnn_tanh":
            new = bt.tanh(new)
        else:
            new = tl.where(new < 0, 0.0, new)
        hidden = tl.where(moves, new, hidden)
        tl.store(y + (time * batch + row) * WIDTH + unit, hidden, real)
        time, moves, x0, x1, x2, x3 = later, row < count, n0, n1, n2, n3
    ends = y + (tl.cast(times, tl.int64) * batch + row) * WIDTH + unit
    tl.store(ends, hidden, real)
    if KIND == "lstm":
        tl.store(ends + batch * WIDTH, cell, real)
