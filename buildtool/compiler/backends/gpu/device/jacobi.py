# mypy: ignore-errors
"""Jacobi's method, with a block for each small matrix. Its tensors are dense.

The turns are those of `jacobi` in the front end. For each matrix, `y` has its rows and then the rotations', twice over:
the turns go back and forth between the two, and end in the first. They pass through memory, since Triton's compiler can
hang on a loop that gathers from registers.
"""

import triton
import triton.language as tl


@triton.jit
def _rotation(gap, shared, j, partner, NEGLIGIBLE: tl.constexpr):
    """Its tangent, which need not be exact, and the cosine that belongs to that."""
    twice = 2 * shared
    length = tl.abs(gap) + tl.sqrt(gap * gap + twice * twice)
    is_ahead = (gap > 0) | ((gap == 0) & (j > partner))
    is_idle = (j == partner) | (length < tl.full((), NEGLIGIBLE, gap.dtype))
    tangent = tl.where(is_idle, 0.0, tl.where(is_ahead, twice, -twice) / length)
    square = 1 + tangent * tangent
    rough = tl.rsqrt(square)
    return tangent, tl.fma(0.5 * rough, 1 - square * rough * rough, rough)


@triton.jit
def _diagonalising(a, j, partner, COUNT: tl.constexpr, NEGLIGIBLE: tl.constexpr):
    gap = tl.load(a + j * (COUNT + 1)) - tl.load(a + partner * (COUNT + 1))
    shared = tl.load(a + tl.maximum(j, partner) * COUNT + tl.minimum(j, partner))  # the same number for both
    return _rotation(gap, shared, j, partner, NEGLIGIBLE)


@triton.jit
def _rotated(rows, j, partner, tangent, cosine):
    return (tl.load(rows + j) + tangent * tl.load(rows + partner)) * cosine


@triton.jit
def _copies(y, turn, TURNS: tl.constexpr, SIZE: tl.constexpr):
    """The one that a turn reads, and the one that it writes."""
    return y + (TURNS + turn) % 2 * SIZE, y + (TURNS + turn + 1) % 2 * SIZE


@triton.jit
def diagonalise(block, x, y, SHAPE: tl.constexpr, SWEEPS: tl.constexpr, NEGLIGIBLE: tl.constexpr):
    """Each element works out its own rotations, which is quicker than passing them between threads."""
    COUNT: tl.constexpr = SHAPE[1]
    AREA: tl.constexpr = COUNT * COUNT
    place = tl.arange(0, SHAPE[2] * SHAPE[3])
    real, at = place < AREA, tl.minimum(place, AREA - 1)
    i, j, y = at // COUNT, at % COUNT, y + block.to(tl.int64) * 4 * AREA
    first, start = tl.load(x + block.to(tl.int64) * AREA + at), _copies(y, 0, SWEEPS * COUNT, 2 * AREA)[0]
    tl.store(start + at, first, real)
    tl.store(start + AREA + at, (i == j).to(first.dtype), real)
    for turn in range(SWEEPS * COUNT):
        tl.debug_barrier()
        old, new = _copies(y, turn, SWEEPS * COUNT, 2 * AREA)
        partner, other = (turn + COUNT - j) % COUNT, (turn + COUNT - i) % COUNT
        tangent, cosine = _diagonalising(old, j, partner, COUNT, NEGLIGIBLE)
        row_tangent, row_cosine = _diagonalising(old, i, other, COUNT, NEGLIGIBLE)
        a = row_tangent * _rotated(old + other * COUNT, j, partner, tangent, cosine)
        a = (a + _rotated(old + i * COUNT, j, partner, tangent, cosine)) * row_cosine
        rotations = _rotated(old + AREA + i * COUNT, j, partner, tangent, cosine)
        tl.store(new + at, a, real)
        tl.store(new + AREA + at, rotations, real)


@triton.jit
def orthogonalise(block, x, y, SHAPE: tl.constexpr, SWEEPS: tl.constexpr, NEGLIGIBLE: tl.constexpr):
    ROWS: tl.constexpr = SHAPE[0]
    COUNT: tl.constexpr = SHAPE[1]
    SIZE: tl.constexpr = (ROWS + COUNT) * COUNT
    row, low, column = tl.arange(0, SHAPE[2])[:, None], tl.arange(0, SHAPE[3])[:, None], tl.arange(0, SHAPE[3])[None, :]
    in_matrix, in_rotations = (row < ROWS) & (column < COUNT), (low < COUNT) & (column < COUNT)
    i, k, j = tl.minimum(row, ROWS - 1), ROWS + tl.minimum(low, COUNT - 1), tl.minimum(column, COUNT - 1)
    y += block.to(tl.int64) * 2 * SIZE
    first, start = tl.load(x + (block.to(tl.int64) * ROWS + i) * COUNT + j), _copies(y, 0, SWEEPS * COUNT, SIZE)[0]
    tl.store(start + i * COUNT + j, first, in_matrix)
    tl.store(start + k * COUNT + j, (low == column).to(first.dtype), in_rotations)
    for turn in range(SWEEPS * COUNT):
        tl.debug_barrier()
        old, new = _copies(y, turn, SWEEPS * COUNT, SIZE)
        partner = (turn + COUNT - j) % COUNT
        a, b = tl.load(old + i * COUNT + j, row < ROWS, 0.0), tl.load(old + i * COUNT + partner, row < ROWS, 0.0)
        gap = tl.sum((a - b) * (a + b), 0, keep_dims=True)
        tangent, cosine = _rotation(gap, tl.sum(a * b, 0, keep_dims=True), j, partner, NEGLIGIBLE)
        rotations = _rotated(old + k * COUNT, j, partner, tangent, cosine)
        tl.store(new + i * COUNT + j, (a + tangent * b) * cosine, in_matrix)
        tl.store(new + k * COUNT + j, rotations, in_rotations)
