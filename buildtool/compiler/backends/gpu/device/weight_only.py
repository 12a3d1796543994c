# mypy: ignore-errors
"""Decodes weights in small numbers. `ir/weight_formats.py` describes the layout.

Each function takes the words of some rows, and their scales and zero points: one for each equal share of a row.
"""

import triton
import triton.language as tl

from buildtool.compiler.backends.gpu.device import triton_library as bt


@triton.jit
def _in_order(planes, PLANES: tl.constexpr):
    """From the fields of each 16-bit word to the order of the depth. This only renames registers."""
    ROWS: tl.constexpr = planes.shape[0]
    BLOCKS: tl.constexpr = planes.shape[1] * PLANES // 32
    return tl.reshape(
        tl.permute(tl.reshape(planes, (ROWS, BLOCKS, 32 // PLANES, PLANES)), (0, 1, 3, 2)), (ROWS, BLOCKS * 32)
    )


@triton.jit
def _spread(groups, COUNT: tl.constexpr):
    ROWS: tl.constexpr = groups.shape[0]
    return tl.reshape(
        tl.broadcast_to(groups[:, :, None], (ROWS, groups.shape[1], COUNT // groups.shape[1])), (ROWS, COUNT)
    )


@triton.jit
def _fp8(codes):
    """In 256ths. The bits fit float16 once they are shifted, on any GPU."""
    return ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def decode(words, scales, zeros, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """For any GPU and dtype, from 16-bit words."""
    bits = words.to(tl.int32)
    if KIND == "int4":
        steps = _in_order(tl.join(tl.join(bits & 15, bits >> 8 & 15), tl.join(bits >> 4 & 15, bits >> 12 & 15)), 4)
    else:
        steps = _in_order(tl.join(bits & 255, bits >> 8 & 255), 2)
    if KIND == "fp8":
        values = _fp8(steps) * 256.0
    elif zeros is None:
        values = steps.to(tl.float32) - (8.0 if KIND == "int4" else 128.0)
    else:
        values = steps.to(tl.float32) - _spread(zeros.to(tl.float32), steps.shape[1])
    return bt.narrow(values * _spread(bt.widen(scales), steps.shape[1]), DTYPE)


@triton.jit
def _nibbles_plus(words, BIAS_BITS: tl.constexpr, DTYPE: tl.constexpr):
    """Puts each nibble under the exponent of a power of two, whose last bit is worth 1. It takes two words at once."""
    a, b, c, d = tl.inline_asm_elementwise(
        """{ .reg .b32 t; lop3.b32 $0, $4, 0x000f000f, $5, 0xea;
        shr.u32 t, $4, 4; lop3.b32 $1, t, 0x000f000f, $5, 0xea;
        shr.u32 t, $4, 8; lop3.b32 $2, t, 0x000f000f, $5, 0xea;
        shr.u32 t, $4, 12; lop3.b32 $3, t, 0x000f000f, $5, 0xea; }""",
        "=r,=r,=r,=r,r,r",
        [words, tl.full(words.shape, BIAS_BITS, tl.int16)],
        (tl.int16, tl.int16, tl.int16, tl.int16),
        True,
        2,
    )
    return a.to(DTYPE, bitcast=True), b.to(DTYPE, bitcast=True), c.to(DTYPE, bitcast=True), d.to(DTYPE, bitcast=True)


@triton.jit
def decode_in_halves(words, scales, zeros, KIND: tl.constexpr, DTYPE: tl.constexpr):
    """The same for integers on NVIDIA's GPUs, two at a time. All is exact up to the multiplication by the scale."""
    BIAS: tl.constexpr = 128.0 if tl.bfloat16 == DTYPE else 1024.0
    a, b, c, d = _nibbles_plus(words, 0x4300 if tl.bfloat16 == DTYPE else 0x6400, DTYPE)
    if KIND == "int4":
        steps = _in_order(tl.join(tl.join(a, c), tl.join(b, d)), 4)
        if zeros is None:
            values = steps - (BIAS + 8)
        elif zeros.dtype == tl.float32:
            values = steps - BIAS - _spread(zeros.to(DTYPE), steps.shape[1])
        else:
            values = steps - _spread((zeros.to(tl.float32) + BIAS).to(DTYPE), steps.shape[1])
    else:
        sixteen, back = tl.full((), 16, DTYPE), tl.full((), -17 * BIAS - (128 if zeros is None else 0), DTYPE)
        values = _in_order(tl.join(tl.fma(b, sixteen, back) + a, tl.fma(d, sixteen, back) + c), 2)
        if zeros is not None:
            values -= _spread(zeros.to(tl.float32).to(DTYPE), values.shape[1])
    return values * _spread(scales.to(tl.float32).to(DTYPE), values.shape[1])


@triton.jit
def _fields(x, BITS: tl.constexpr):
    """The elements of a vector that meet each field of the 32-bit words, from the lowest bits up."""
    ROWS: tl.constexpr = x.shape[0]
    BLOCKS: tl.constexpr = x.shape[1] // 32
    x = tl.permute(tl.reshape(x, (ROWS, BLOCKS, 16 // BITS, BITS, 2)), (0, 1, 3, 2, 4))
    if BITS == 8:
        low, high = tl.split(tl.reshape(x, (ROWS, BLOCKS * 8, 2, 2)))
        x0, x1 = tl.split(low)
        x2, x3 = tl.split(high)
        fields = x0, x1, x2, x3
    else:
        low, high = tl.split(tl.reshape(x, (ROWS, BLOCKS * 4, 2, 2, 2)))
        even, odd = tl.split(low)
        x0, x2 = tl.split(even)
        x1, x3 = tl.split(odd)
        even, odd = tl.split(high)
        x4, x6 = tl.split(even)
        x5, x7 = tl.split(odd)
        fields = x0, x1, x2, x3, x4, x5, x6, x7
    return fields


@triton.jit
def block_sums(words, scales, zeros, KIND: tl.constexpr, x):
    """Each block of each row times the vector `x`, from 32-bit words.

    A masked field is a subnormal float as it stands, which a GPU multiplies at full speed. So a weight costs a mask
    and a multiply-add. `x` is raised by 2^80 to meet it, which suits magnitudes from 2^-57 to 2^47.
    """
    BITS: tl.constexpr = 4 if KIND == "int4" else 8
    ROWS: tl.constexpr = words.shape[0]
    BLOCKS: tl.constexpr = words.shape[1] // BITS
    fields, sums = _fields(x, BITS), tl.zeros(words.shape, tl.float32)
    for field in tl.static_range(32 // BITS):
        if KIND == "fp8":
            sums = tl.fma(_fp8(words >> 8 * field), fields[field], sums)
        elif field * BITS < 24:
            steps = (words & (2**BITS - 1) * 2 ** (field * BITS)).to(tl.float32, bitcast=True)
            sums = tl.fma(steps, fields[field] * 2.0 ** (80 - field * BITS), sums)
        else:
            steps = (words >> 8 & (2**BITS - 1) * 2 ** (field * BITS - 8)).to(tl.float32, bitcast=True)
            sums = tl.fma(steps, fields[field] * 2.0 ** (88 - field * BITS), sums)
    sums = tl.sum(tl.reshape(sums, (ROWS, BLOCKS, BITS)), 2) * (256.0 if KIND == "fp8" else 2.0**69)
    if KIND != "fp8":
        totals = tl.sum(tl.reshape(x, (x.shape[0], BLOCKS, 32)), 2)
        sums -= totals * (2.0 ** (BITS - 1) if zeros is None else _spread(zeros.to(tl.float32), BLOCKS))
    return sums * _spread(bt.widen(scales), BLOCKS)
