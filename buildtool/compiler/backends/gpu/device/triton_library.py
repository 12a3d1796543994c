# mypy: ignore-errors
"""The Triton functions that generated kernels call."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

__all__ = ["libdevice"]

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def pdl_wait():
    """Programmatic dependent launch: waits for the previous kernel to end."""
    tl.extra.cuda.gdc_wait()


@triton.jit
def pdl_trigger():
    """Lets the next kernel start, and run as far as its own wait."""
    tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(weights, BYTES: tl.constexpr, lanes):
    """Prefetches a weight into the L2 cache, a part for each block."""
    lines = tl.cast(weights, tl.pointer_type(tl.int8))
    for first in range(tl.program_id(0) * 16384, BYTES, tl.num_programs(0) * 16384):
        address = lines + tl.minimum(first + lanes * 128, BYTES - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [address], tl.int32, False, 1)


@triton.jit
def prefetch_runs(starts, BYTES: tl.constexpr, mask):
    """Prefetches into the L2 cache with TMA. There must be a start for each thread, or several threads ask for it."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r,r",
        [starts, tl.full(mask.shape, BYTES, tl.int32), mask.to(tl.int32)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def load(pointer, mask):
    pointer, mask = tl.broadcast(pointer, mask)
    return tl.load(pointer, mask, other=0.0 if pointer.dtype.element_ty.is_fp8() else 0)


@triton.jit
def load_once(pointer, mask):
    """For weights that no other block reads, which would otherwise push the activations out of the L2 cache."""
    pointer, mask = tl.broadcast(pointer, mask)
    return tl.load(pointer, mask, 0.0 if pointer.dtype.element_ty.is_fp8() else 0, eviction_policy="evict_first")


@triton.jit
def store(pointer, value, mask):
    pointer, mask = tl.broadcast(pointer, mask)
    pointer, value = tl.broadcast(pointer, value)
    tl.store(pointer, value, mask)


@triton.jit
def store_sum(pointer, value, mask):
    pointer, mask = tl.broadcast(pointer, mask)
    pointer, value = tl.broadcast(pointer, value)
    tl.atomic_add(pointer, value, mask, sem="relaxed")


@triton.jit
def widen(x):
    return x.to(tl.float32)


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    return x.to(DTYPE)


@triton.jit
def dot(left, right, sums, PRECISION: tl.constexpr):
    return tl.dot(left, right, sums, input_precision=PRECISION, out_dtype=sums.dtype)


@triton.jit
def halves(sums):
    return tl.split(tl.permute(tl.reshape(sums, (sums.shape[0], 2, sums.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def run_sums(x, RUN: tl.constexpr):
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // RUN, RUN)), 2)


@triton.jit
def arrives_last(counter, count):
    """Says that this block's stores are done. The last to do so leaves the counter at zero again."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def reduce_split_k(sums, tile, split, splits, scratch, COUNTERS: tl.constexpr, SPLITS: tl.constexpr):
    within = tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    return sum_parts(sums, within, tile, split, splits, scratch, COUNTERS, SPLITS)


@triton.jit
def sum_parts(sums, within, tile, split, splits, scratch, COUNTERS: tl.constexpr, SPLITS: tl.constexpr):
    """The last of a tile's blocks to arrive adds up all their sums, always in the same order."""
    is_last = split >= 0  # true, in a way that Gluon takes too
    if splits > 1:
        SIZE: tl.constexpr = sums.shape[0] * sums.shape[1]
        places = tl.cast(scratch + COUNTERS, tl.pointer_type(sums.dtype)) + tile * SPLITS * SIZE + within
        tl.store(places + split * SIZE, sums)
        is_last = arrives_last(scratch + tile, SPLITS)
        if is_last:
            joined = tl.load(places, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                joined += tl.load(places + other * SIZE, cache_modifier=".cg")
            sums = joined
    return sums, is_last


@triton.jit
def reduce_split_kv(
    sums,
    largest,
    total,
    real,
    UNIT: tl.constexpr,
    tile,
    split,
    splits,
    scratch,
    COUNTERS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """The same for the online softmax of the `real` rows. UNIT turns `largest` into a natural exponent."""
    is_last = tl.full((), 1, tl.int1)
    if splits > 1:
        COLUMNS: tl.constexpr = sums.shape[1]
        SIZE: tl.constexpr = sums.shape[0] * (COLUMNS + 4)  # a row ends in its statistics, and stays aligned
        rows = tl.cast(scratch + COUNTERS, tl.pointer_type(tl.float32)) + tile * splits * SIZE
        rows += tl.arange(0, sums.shape[0])[:, None] * (COLUMNS + 4)
        places = rows + tl.arange(0, COLUMNS)[None, :]
        tl.store(places + split * SIZE, sums, real)
        tl.store(rows + split * SIZE + COLUMNS, largest, real)
        tl.store(rows + split * SIZE + COLUMNS + 1, total, real)
        is_last = arrives_last(scratch + tile, splits)
        if is_last:
            for other in tl.static_range(SPLITS):
                theirs = left_by_other(rows + other * SIZE + COLUMNS, real & (other < splits), float("-inf"))
                largest = tl.maximum(largest, theirs)
            shift = tl.where(largest == float("-inf"), 0.0, largest)
            sums, total = tl.zeros_like(sums), tl.zeros_like(total)
            for other in tl.static_range(SPLITS):
                exists = real & (other < splits)
                theirs = left_by_other(rows + other * SIZE + COLUMNS, exists, float("-inf"))
                carried = exp2((theirs - shift) * (UNIT * LOG2_E))
                total += left_by_other(rows + other * SIZE + COLUMNS + 1, exists, 0.0) * carried
                sums += left_by_other(places + other * SIZE, exists, 0.0) * carried
            total = tl.where(real, total, 1.0)
    return sums, largest, total, is_last


@triton.jit
def left_by_other(places, exists, absent):
    places, exists = tl.broadcast(places, exists)
    return tl.load(places, exists, absent, cache_modifier=".cg")


@triton.jit
def floor_mod(a, b):
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)


@triton.jit
def floor_div(a, b):
    return (a - floor_mod(a, b)) // b


@triton.jit
def quotient(a, b):
    return tl.where(b == 0, 0, a // tl.where(b == 0, 1, b))


@triton.jit
def rest(a, b):
    return a % tl.where(b == 0, 1, b)


@triton.jit
def shift_left(a, b):
    return tl.where((b < 0) | (b >= a.dtype.primitive_bitwidth), 0, a << b)


@triton.jit
def shift_right(a, b):
    last: tl.constexpr = a.dtype.primitive_bitwidth - 1
    return tl.where((b < 0) | (b > last), a >> last >> 1, a >> b)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def multiply(a, b):
    return a * b


@triton.jit
def across_add(x):
    return tl.sum(x, 1, keep_dims=True).to(x.dtype)


@triton.jit
def across_mul(x):
    return tl.reduce(x, 1, multiply, keep_dims=True)


@triton.jit
def across_max(x):
    return tl.reduce(x, 1, maximum, keep_dims=True)


@triton.jit
def across_min(x):
    return tl.reduce(x, 1, minimum, keep_dims=True)


@triton.jit
def largest(counts, most):
    return tl.max(tl.minimum(tl.maximum(counts, 0), most).to(tl.int32) + tl.zeros((1,), tl.int32))


@tl.core.builtin
def exp2(x, _semantic=None):
    """Gives zero for a result under 1e-38. On NVIDIA's GPUs that is one instruction, where keeping it takes four."""
    if _semantic.builder.options.backend_name != "cuda":
        return tl.exp2(x, _semantic=_semantic)
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1, _semantic=_semantic)


@triton.jit
def sigmoid(x):
    return 1.0 / (1.0 + tl.exp(-x))


@tl.core.builtin
def reciprocal(x, _semantic=None):
    """Like `exp2`, it gives up results under 1e-38 to be one instruction."""
    if _semantic.builder.options.backend_name != "cuda":
        return _semantic.truediv(_semantic.to_tensor(1.0), x)
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1, _semantic=_semantic)


@triton.jit
def quick_sigmoid(x):
    """As accurate, but for results under 1e-38."""
    return reciprocal(1.0 + exp2(x * -LOG2_E))


@triton.jit
def tanh(x):
    size = tl.abs(x)
    square = x * x
    series = tl.fma(tl.fma(square, -0.00571700404, 0.0206505524), square, -0.053743488)
    series = tl.fma(tl.fma(series, square, 0.133314912), square, -0.333332839)
    large = tl.fma(reciprocal(exp2(size * (2 * LOG2_E)) + 1.0), -2.0, 1.0)
    return tl.where(size < 0.625, x * tl.fma(series, square, 1.0), tl.where(x < 0, -large, large))


@triton.jit
def atan(x):
    """Like `sinh` and `asinh`, it is quicker than libdevice's for having no branch."""
    size = tl.abs(x)
    t = tl.where(size > 1.0, reciprocal(size), size)
    square = t * t
    series = tl.fma(tl.fma(tl.fma(square, 0.00297453625, -0.0165809853), square, 0.0435532458), square, -0.0758055582)
    series = tl.fma(tl.fma(tl.fma(series, square, 0.10678931), square, -0.142142071), square, 0.19994137)
    angle = tl.fma(tl.fma(series, square, -0.33333167) * square, t, t)
    return libdevice.copysign(tl.where(size > 1.0, 1.57079637 - angle, angle), x)


@triton.jit
def sinh(x):
    size, square = minimum(tl.abs(x), 100.0), x * x
    series = tl.fma(tl.fma(tl.fma(square, 1 / 362880, 1 / 5040), square, 1 / 120), square, 1 / 6)
    power = libdevice.rint(size * LOG2_E)
    left = tl.fma(power, 2.1219444e-4, tl.fma(power, -0.693359375, size))  # ln 2 in two parts
    half = exp2(left * LOG2_E) * exp2(power - 2.0) * 2.0
    large = tl.fma(reciprocal(half), -0.25, half)
    return libdevice.copysign(tl.where(size < 1.0, tl.fma(series * square, size, size), large), x)


@triton.jit
def asinh(x):
    size = tl.abs(x)
    is_far = size > 33554432.0  # from where it is the logarithm of twice the size
    near = tl.fma(x * x, reciprocal(1.0 + tl.sqrt(tl.fma(x, x, 1.0))), size)
    return libdevice.copysign(libdevice.log1p(tl.where(is_far, size, near)) + tl.where(is_far, 0.693147182, 0.0), x)


@triton.jit
def gelu(x):
    """x times the normal distribution, whose tail is 2 to the power of a polynomial."""
    size = tl.abs(x)
    power = tl.fma(tl.fma(size, -2.27336787e-6, 3.2940429e-5), size, -0.000157159075)
    power = tl.fma(tl.fma(tl.fma(power, size, -0.000202740242), size, 0.00714308555), size, -0.0525466189)
    tail = exp2(tl.fma(tl.fma(tl.fma(power, size, -0.459193006), size, -1.15110695), size, -1.0))
    return x * tl.where(x > 0, 1.0 - tail, tail)


@triton.jit
def normal_tail(size):
    """Within 1e-6, which a 16-bit result cannot tell from exact."""
    power = tl.fma(tl.fma(tl.fma(size, -0.000500255468, 0.00728236057), size, -0.0523432221), size, -0.459414072)
    return exp2(tl.fma(tl.fma(power, size, -1.15105206), size, -1.00000185))


@triton.jit
def gelu_for_halves(x):
    tail = normal_tail(tl.abs(x))
    return x * tl.where(x > 0, 1.0 - tail, tail)


@tl.core.builtin
def rough_tanh(x, _semantic=None):
    """Within 5e-4. On NVIDIA's GPUs it is one instruction."""
    if _semantic.builder.options.backend_name != "cuda":
        return tl.extra.hip.libdevice.tanh(x, _semantic=_semantic)
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1, _semantic=_semantic)


@triton.jit
def gelu_for_bytes(x):
    """The form with tanh is within 5e-4, a small part of one step."""
    half = 0.5 * x
    return tl.fma(half, rough_tanh(x * tl.fma(x * x, 0.0356774081, 0.797884561)), half)


@triton.jit
def fma(a, b, c):
    return tl.fma(a, b, c)


@triton.jit
def erf_for_halves(x):
    """Near zero, the tail would leave too few digits."""
    size = tl.fma(normal_tail(tl.abs(x) * 1.41421356), -2.0, 1.0)
    return tl.where(tl.abs(x) < 0.015, x * 1.12837917, tl.where(x < 0, -size, size))


@triton.jit
def one_plus_erf(x):
    tail = normal_tail(tl.abs(x) * 1.41421356)
    return 2.0 * tl.where(x > 0, 1.0 - tail, tail)


@triton.jit
def one_plus_tanh(x):
    return reciprocal(tl.fma(exp2(x * (-2 * LOG2_E)), 0.5, 0.5))


@triton.jit
def exp_for_halves(x):
    return exp2(x * LOG2_E)


@triton.jit
def online_softmax(scores, largest, total, SCALE: tl.constexpr):
    """One step of an online softmax: unnormalised probabilities, the rescaling of earlier sums, and new statistics.

    SCALE is a factor that the scores still lack. Zero says that they lack none, and may hold a mask's huge numbers.
    """
    if SCALE == 0:
        now_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(now_largest == float("-inf"), 0.0, now_largest)
        probabilities = exp2((scores - shift) * LOG2_E)
        carried = exp2((largest - shift) * LOG2_E)
    else:
        now_largest = tl.maximum(largest, tl.max(scores, 1, keep_dims=True) * (SCALE * LOG2_E))
        shift = tl.where(now_largest == float("-inf"), 0.0, now_largest)
        probabilities = exp2(tl.fma(scores, SCALE * LOG2_E, -shift))
        carried = exp2(largest - shift)
    return probabilities, carried, now_largest, tl.fma(total, carried, tl.sum(probabilities, 1, keep_dims=True))


@triton.jit
def gather_bytes(source, destination, count, element_bytes, extents, strides, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    position, offset = at // element_bytes, at % element_bytes
    for dimension in tl.static_range(len(extents) - 1, -1, -1):
        offset += position % extents[dimension] * strides[dimension]
        position //= extents[dimension]
    inside = at < count * element_bytes
    tl.store(destination + at, tl.load(source + offset, inside), inside)
