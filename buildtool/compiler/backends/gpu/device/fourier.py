# mypy: ignore-errors
"""Fourier transforms that fit in a block's registers, in two or three passes. Their tensors are dense.

In a pass, each thread takes a short transform of its own, whose points are a tuple of (real, imaginary) pairs. The
threads then exchange points. A radix is (its size, the next power of two, its stages, its roots of unity).
A stage is (the frequencies so far, a prime).
"""

import triton
import triton.language as tl


@triton.jit
def _plus_turned(total, x, COSINE: tl.constexpr, SINE: tl.constexpr):
    real, imaginary = total
    if COSINE != 0:
        real, imaginary = tl.fma(x[0], COSINE, real), tl.fma(x[1], COSINE, imaginary)
    if SINE != 0:
        real, imaginary = tl.fma(x[1], -SINE, real), tl.fma(x[0], SINE, imaginary)
    return real, imaginary


@triton.jit
def _stage(x, ROOTS: tl.constexpr, DONE: tl.constexpr, PRIME: tl.constexpr):
    """Stockham's step from [DONE frequencies, sequences] to PRIME times as many frequencies."""
    REST: tl.constexpr = len(x) // DONE // PRIME
    joined = ()
    for at in tl.static_range(len(x)):
        total = x[at // REST % DONE * REST * PRIME + at % REST]
        for term in tl.static_range(1, PRIME):
            total = _plus_turned(
                total,
                x[(at // REST % DONE * PRIME + term) * REST + at % REST],
                ROOTS[at // REST * term * REST % len(x)][0],
                ROOTS[at // REST * term * REST % len(x)][1],
            )
        joined = joined + (total,)  # noqa: RUF005
    return joined


@triton.jit
def _stacked(x, PART: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr, PADDED: tl.constexpr):
    if STEP == PADDED:
        return x[min(FIRST, len(x) - 1)][PART]
    else:
        return tl.join(_stacked(x, PART, FIRST, 2 * STEP, PADDED), _stacked(x, PART, FIRST + STEP, 2 * STEP, PADDED))


@triton.jit
def _unstacked(x):
    if x.shape[1] == 2:
        return tl.split(x)
    else:
        first, second = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        return _unstacked(first) + _unstacked(second)


@triton.jit
def _short_transform(real, imaginary, RADIX: tl.constexpr):
    """Along the last dimension of a tile, which becomes [thread, point]."""
    real = tl.reshape(real, (real.numel // RADIX[1], RADIX[1]))
    reals, imaginaries, x = _unstacked(real), _unstacked(tl.reshape(imaginary, real.shape)), ()
    for at in tl.static_range(RADIX[0]):
        x = x + ((reals[at], imaginaries[at]),)  # noqa: RUF005
    for stage in tl.static_range(len(RADIX[2])):
        x = _stage(x, RADIX[3], RADIX[2][stage][0], RADIX[2][stage][1])
    real = tl.reshape(_stacked(x, 0, 0, 1, RADIX[1]), real.shape)
    return real, tl.reshape(_stacked(x, 1, 0, 1, RADIX[1]), real.shape)


@triton.jit
def _places(starts, step, RADIX: tl.constexpr):
    """A tile of pointers. The hints, which allow no vectors, keep each thread's points in its own registers."""
    steps = tl.minimum(tl.arange(0, RADIX[1]), RADIX[0] - 1).to(tl.int64) * step
    return tl.max_contiguous(tl.multiple_of(starts[:, None] + steps[None, :], (4, 4)), (2, 1))


@triton.jit
def _turned(real, imaginary, twiddles, step, RADIX: tl.constexpr):
    cosine, sine = tl.load(_places(twiddles, 2 * step, RADIX)), tl.load(_places(twiddles + 1, 2 * step, RADIX))
    return tl.fma(real, cosine, imaginary * -sine), tl.fma(real, sine, imaginary * cosine)


@triton.jit
def _permuted(x, SHAPE: tl.constexpr, ORDER: tl.constexpr):
    """Triton 3.6 cannot pass these tuples on whole."""
    return tl.permute(tl.reshape(x, SHAPE[0], SHAPE[1], SHAPE[2], SHAPE[3]), ORDER[0], ORDER[1], ORDER[2], ORDER[3])


@triton.jit
def _exchanged(real, imaginary, SHAPE: tl.constexpr, ORDER: tl.constexpr):
    return _permuted(real, SHAPE, ORDER), _permuted(imaginary, SHAPE, ORDER)


@triton.jit
def _digits(HEIGHT: tl.constexpr, HIGH: tl.constexpr, LOW: tl.constexpr, ACROSS: tl.constexpr):
    """Each thread's row, the number that its two digits make, and whether that is more than padding."""
    thread = tl.arange(0, HEIGHT * HIGH[1] * LOW[1])
    if ACROSS:
        row, both = thread % HEIGHT, thread // HEIGHT
    else:
        row, both = thread // (HIGH[1] * LOW[1]), thread % (HIGH[1] * LOW[1])
    high, low = both // LOW[1], both % LOW[1]
    return row, tl.minimum(high, HIGH[0] - 1) * LOW[0] + tl.minimum(low, LOW[0] - 1), (high < HIGH[0]) & (low < LOW[0])


@triton.jit
def transform(
    block,
    twiddles,
    y,
    reals,
    imaginaries,
    turns,
    rows,
    inner,
    kept,
    HEIGHT: tl.constexpr,
    RADICES: tl.constexpr,
    FORM: tl.constexpr,
):
    """Along the middle of [outer, length, inner], for `rows` = outer * inner. `y` is [part, outer, kept, inner].

    FORM has the parts of the input and of the result, whether `inner` is more than 1, and whether this is the first
    half of a longer transform. That is multiplied by `turns`, and both are [inner, kept].
    """
    A: tl.constexpr = RADICES[0]
    B: tl.constexpr = RADICES[1]
    C: tl.constexpr = RADICES[2]
    READS_ACROSS: tl.constexpr = FORM[2]
    WRITES_ACROSS: tl.constexpr = FORM[2] and not FORM[3]
    first = block.to(tl.int64) * HEIGHT
    row, at, _ = _digits(HEIGHT, B, C, READS_ACROSS)
    row = tl.minimum(first + row, rows - 1)
    places = (row // inner * (A[0] * B[0] * C[0]) + at) * inner + row % inner
    step = tl.cast(inner, tl.int64) * (B[0] * C[0])
    real = tl.load(_places(reals + places, step, A))
    # Unlike +0, -0 changes no sum, so the compiler drops it.
    imaginary = tl.load(_places(imaginaries + places, step, A)) if FORM[0] == 2 else tl.zeros_like(real) * -1.0
    real, imaginary = _short_transform(real, imaginary, A)
    real, imaginary = _turned(real, imaginary, twiddles + 2 * at, B[0] * C[0], A)
    # The tile's dimensions, and where the row and the digits B and C are in it.
    SHAPE: tl.constexpr = (B[1], C[1], HEIGHT, A[1]) if READS_ACROSS else (HEIGHT, B[1], C[1], A[1])
    ROW: tl.constexpr = 2 * READS_ACROSS
    SECOND: tl.constexpr = 1 - READS_ACROSS
    if B[0] == 1:
        ORDER: tl.constexpr = (SECOND, 3, ROW, SECOND + 1) if WRITES_ACROSS else (ROW, SECOND, 3, SECOND + 1)
        real, imaginary = _exchanged(real, imaginary, SHAPE, ORDER)
    else:
        real, imaginary = _exchanged(real, imaginary, SHAPE, (ROW, SECOND + 1, 3, SECOND))
        real, imaginary = _short_transform(real, imaginary, B)
        later = twiddles + 2 * (A[0] * B[0] * C[0] + _digits(HEIGHT, C, A, False)[1] // A[0])
        real, imaginary = _turned(real, imaginary, later, C[0], B)
        ORDER: tl.constexpr = (3, 2, 0, 1) if WRITES_ACROSS else (0, 3, 2, 1)
        real, imaginary = _exchanged(real, imaginary, (HEIGHT, C[1], A[1], B[1]), ORDER)
    real, imaginary = _short_transform(real, imaginary, C)
    row, at, exists = _digits(HEIGHT, B, A, WRITES_ACROSS)
    row, point = first + row, tl.arange(0, C[1])[None, :]
    if FORM[3]:
        real, imaginary = _turned(real, imaginary, turns + 2 * (row % inner * kept + at), A[0] * B[0], C)
    places = (row // inner * kept + at) * inner + row % inner if WRITES_ACROSS else row * kept + at
    step = tl.cast(inner if WRITES_ACROSS else 1, tl.int64) * (A[0] * B[0])
    wanted = (exists & (row < rows))[:, None] & (point < C[0]) & (at[:, None] + point * A[0] * B[0] < kept)
    tl.store(_places(y + places, step, C), real, wanted)
    if FORM[1] == 2:
        tl.store(_places(y + places + tl.cast(rows, tl.int64) * kept, step, C), imaginary, wanted)
