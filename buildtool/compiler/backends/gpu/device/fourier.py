# mypy: ignore-errors
"""Fourier transforms that fit in a block's registers. Their tensors are dense."""

import triton
import triton.language as tl


@triton.jit
def _turns(table, at):
    return tl.load(table + 2 * at), tl.load(table + 2 * at + 1)


@triton.jit
def _halves(x):
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], x.shape[1], 2, x.shape[2] // 2)), (0, 1, 3, 2)))


@triton.jit
def _butterflies(even, odd):
    both = tl.permute(tl.join(even + odd, even - odd), (0, 3, 1, 2))
    return tl.reshape(both, (even.shape[0], 2 * even.shape[1], even.shape[2]))


@triton.jit
def _frequencies(COUNT: tl.constexpr, ODD: tl.constexpr, PADDED: tl.constexpr):
    """Each run of ODD frequencies takes PADDED places. The spare ones repeat the last."""
    at = tl.arange(0, COUNT)[None, :, None]
    return at // PADDED * ODD + tl.minimum(at % PADDED, ODD - 1), at % PADDED < ODD


@triton.jit
def transform(block, table, y, reals, imaginaries, rows, kept, SHAPE: tl.constexpr, PARTS: tl.constexpr):
    """Of rows whose length is ODD * 2^BITS: a plain sum for the odd factor, and then Stockham's radix-2 stages.

    A tile is [row, frequency, sequence]. `table` has the roots of unity, and `y` is [part, row, frequency].
    """
    HEIGHT: tl.constexpr = SHAPE[0]
    ODD: tl.constexpr = SHAPE[1]
    PADDED: tl.constexpr = SHAPE[2]
    BITS: tl.constexpr = SHAPE[3]
    row = block.to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None, None]
    places = tl.minimum(row, rows - 1) * (ODD << BITS) + tl.arange(0, 1 << BITS)[None, None, :]
    real = tl.broadcast_to(tl.load(reals + places), (HEIGHT, PADDED, 1 << BITS))
    imaginary = tl.zeros_like(real)
    if PARTS[0] == 2:
        imaginary += tl.load(imaginaries + places)
    frequency, _ = _frequencies(PADDED, ODD, PADDED)
    for term in tl.range(1, ODD, loop_unroll_factor=4):
        cosine, sine = _turns(table, frequency * term % ODD << BITS)
        x = tl.load(reals + places + (term << BITS))
        real, imaginary = tl.fma(x, cosine, real), tl.fma(x, sine, imaginary)
        if PARTS[0] == 2:
            x = tl.load(imaginaries + places + (term << BITS))
            real, imaginary = tl.fma(x, -sine, real), tl.fma(x, cosine, imaginary)
    for stage in tl.static_range(BITS):
        cosine, sine = _turns(table, _frequencies(PADDED << stage, ODD, PADDED)[0] << BITS - 1 - stage)
        even_real, odd_real = _halves(real)
        even_imaginary, odd_imaginary = _halves(imaginary)
        real = _butterflies(even_real, tl.fma(odd_real, cosine, odd_imaginary * -sine))
        imaginary = _butterflies(even_imaginary, tl.fma(odd_real, sine, odd_imaginary * cosine))
    frequency, exists = _frequencies(PADDED << BITS, ODD, PADDED)
    wanted = exists & (frequency < kept) & (row < rows)
    tl.store(y + row * kept + frequency, real, wanted)
    if PARTS[1] == 2:
        tl.store(y + (rows + row) * kept + frequency, imaginary, wanted)
