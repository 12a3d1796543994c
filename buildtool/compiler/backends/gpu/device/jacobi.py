# mypy: ignore-errors
"""Jacobi's method, with a block for each small matrix. Its tensors are dense."""

import triton
import triton.language as tl


@triton.jit
def _root(x):
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def _ratio(a, b):
    return a / b if b.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def _rotation(gap, shared, j, partner, NEGLIGIBLE: tl.constexpr):
    """Its tangent and its cosine."""
    twice = 2 * shared
    length = tl.abs(gap) + _root(gap * gap + twice * twice)
    is_ahead = (gap > 0) | ((gap == 0) & (j > partner))
    is_idle = (j == partner) | (length < tl.full((), NEGLIGIBLE, gap.dtype))
    tangent = tl.where(is_idle, 0.0, _ratio(tl.where(is_ahead, twice, -twice), length))
    return tangent, _ratio(tl.full(tangent.shape, 1, gap.dtype), _root(1 + tangent * tangent))


@triton.jit
def _diagonalising(a, j, partner, COUNT: tl.constexpr, NEGLIGIBLE: tl.constexpr):
    gap = tl.load(a + j * (COUNT + 1)) - tl.load(a + partner * (COUNT + 1))
    shared = tl.load(a + tl.maximum(j, partner) * COUNT + tl.minimum(j, partner))  # the same number for both
    return _rotation(gap, shared, j, partner, NEGLIGIBLE)


@triton.jit
def _rotated(rows, j, partner, tangent, cosine):
    return (tl.load(rows + j) + tangent * tl.load(rows + partner)) * cosine


@triton.jit
def rotate(block, x, y, SHAPE: tl.constexpr, SWEEPS: tl.constexpr, SYMMETRIC: tl.constexpr, NEGLIGIBLE: tl.constexpr):
    """The turns of `jacobi` in the front end. For each matrix, `y` has its rows and then the rotations', twice over.

    The turns go back and forth between the two, and end in the first. They pass through memory, since Triton's
    compiler can hang on a loop that gathers from registers.
    """
    ROWS: tl.constexpr = SHAPE[0]
    COUNT: tl.constexpr = SHAPE[1]
    SIZE: tl.constexpr = (ROWS + COUNT) * COUNT
    row, low, column = tl.arange(0, SHAPE[2])[:, None], tl.arange(0, SHAPE[3])[:, None], tl.arange(0, SHAPE[3])[None, :]
    in_matrix, in_rotations = (row < ROWS) & (column < COUNT), (low < COUNT) & (column < COUNT)
    i, k, j = tl.minimum(row, ROWS - 1), ROWS + tl.minimum(low, COUNT - 1), tl.minimum(column, COUNT - 1)
    y += block.to(tl.int64) * 2 * SIZE
    first, new = tl.load(x + (block.to(tl.int64) * ROWS + i) * COUNT + j), y + SWEEPS * COUNT % 2 * SIZE
    tl.store(new + i * COUNT + j, first, in_matrix)
    tl.store(new + k * COUNT + j, (low == column).to(first.dtype), in_rotations)
    for turn in range(SWEEPS * COUNT):
        tl.debug_barrier()
        old, new = y + (SWEEPS * COUNT + turn) % 2 * SIZE, y + (SWEEPS * COUNT + turn + 1) % 2 * SIZE
        partner = (turn + COUNT - j) % COUNT
        if SYMMETRIC:
            other = (turn + COUNT - i) % COUNT
            tangent, cosine = _diagonalising(old, j, partner, COUNT, NEGLIGIBLE)
            row_tangent, row_cosine = _diagonalising(old, i, other, COUNT, NEGLIGIBLE)
            a = row_tangent * _rotated(old + other * COUNT, j, partner, tangent, cosine)
            a = (a + _rotated(old + i * COUNT, j, partner, tangent, cosine)) * row_cosine
        else:
            a, b = tl.load(old + i * COUNT + j, row < ROWS, 0.0), tl.load(old + i * COUNT + partner, row < ROWS, 0.0)
            gap = tl.sum((a - b) * (a + b), 0, keep_dims=True)
            tangent, cosine = _rotation(gap, tl.sum(a * b, 0, keep_dims=True), j, partner, NEGLIGIBLE)
            a = (a + tangent * b) * cosine
        rotations = _rotated(old + k * COUNT, j, partner, tangent, cosine)
        tl.store(new + i * COUNT + j, a, in_matrix)
        tl.store(new + k * COUNT + j, rotations, in_rotations)
