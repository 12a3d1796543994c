"""Fourier transforms. A short one is a matmul; or, if its length has only small factors, a routine.

Cooley and Tukey's method cuts a long one into short ones, and Bluestein's turns any other length into a power of two.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import mul

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, element_as, formula_of, view
from buildtool.compiler.frontend.translation.complex_numbers import paired, parts
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import transposed
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import CallKernel, CallRoutine, Linear
from buildtool.compiler.ir.index import (
    ONE,
    Index,
    IndexLike,
    as_index,
    ceil_divide,
    dense_strides,
    flatten,
    minimum,
    power_of_two,
    product,
)
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Formula, Load, Value, apply, cast, guarded, inside, non_negative, where

Signal = tuple[Tensor, ...]  # along the last dimension: the real part, and the imaginary one if there is any
Pair = tuple[Value, Value]

_MOST_TERMS = 1 << 18  # of a matmul's matrix, where the length has factors
_MOST_TERMS_OF_ANY = 1 << 20
_RADIX, _GPU_RADIX, _GPU_THREADS, _SECTOR = 64, 32, 128, 8
_SHORTEST_ROUTINE, _LONGEST_ROUTINE, _BLOCK, _SMALL_PRIMES = 48, 4096, 16, 2 * 3 * 5 * 7 * 11 * 13  # see routines.h


@translates("_fft_r2c")
def of_reals(b: Builder, x: Tensor, dimensions: Sequence[int], normalisation: int, onesided: bool) -> Tensor:
    *others, last = dimensions
    signal = _along(last, (x,), lambda rows: _transform(b, rows, -1, b.shape[last]))
    return paired(*_scaled(b, _along_each(b, signal, others, -1), dimensions, x.shape, normalisation))


@translates("_fft_c2c")
def of_complex(b: Builder, x: Tensor, dimensions: Sequence[int], normalisation: int, forward: bool) -> Tensor:
    signal = _along_each(b, parts(x), dimensions, -1 if forward else 1)
    return paired(*_scaled(b, signal, dimensions, x.shape, normalisation))


@translates("_fft_c2r")
def to_reals(b: Builder, x: Tensor, dimensions: Sequence[int], normalisation: int, length: IndexLike) -> Tensor:
    *others, last = dimensions
    count = as_index(length)

    def from_half(rows: Signal) -> Signal:
        def doubled(part: Tensor, is_real: bool) -> Tensor:
            def element(*i: Index) -> Value:
                is_own_mirror = inside(i[-1], 1) | inside(2 * i[-1] - count, 1)
                return where(is_own_mirror, part(*i) if is_real else 0, part(*i) * 2)

            return Tensor(part.dtype, formula_of([*part.shape[:-1], count // 2 + 1], element))

        return _transform(b, (doubled(rows[0], True), doubled(rows[1], False)), 1, count, count, results=1)

    signal = _along(last, _along_each(b, parts(x), others, 1), from_half)
    return _scaled(b, signal, dimensions, b.shape, normalisation)[0]


def _along(dimension: int, signal: Signal, change: Callable[[Signal], Signal]) -> Signal:
    return tuple(transposed(x, dimension) for x in change(tuple(transposed(x, dimension) for x in signal)))


def _along_each(b: Builder, signal: Signal, dimensions: Sequence[int], sign: int) -> Signal:
    for dimension in reversed(dimensions):
        signal = _along(dimension, signal, lambda rows: _transform(b, rows, sign, rows[0].shape[-1]))
    return signal


def _scaled(b: Builder, signal: Signal, dimensions: Sequence[int], shape: Sequence[Index], how: int) -> Signal:
    count = element_as(product(shape[each] for each in dimensions), "float64")
    scale = cast(1 / (count if how == 2 else apply("sqrt", count)), signal[0].dtype)
    return tuple(b.compute(x.shape, b.dtype, lambda *i, x=x: x(*i) * scale if how else x(*i)) for x in signal)


def _transform(b: Builder, x: Signal, sign: int, kept: Index, length: Index | None = None, results: int = 2) -> Signal:
    """The first `kept` terms, of the real part alone if `results` is 1. Zeros fill the signal up to `length`."""
    length = length or x[0].shape[-1]
    fixed = length.constant or 0
    if fixed >= _SHORTEST_ROUTINE and _SMALL_PRIMES**32 % fixed == 0 and dtypes.computed_as(x[0].dtype) == "float32":
        on_cpu = partial(_by_routine, b, x, sign, kept, fixed, results)
        return tuple(b.by_device(on_cpu, partial(_by_kernel, b, x, sign, kept, fixed, results)))
    return _by_formulas(b, x, sign, kept, length, results)


def _by_routine(b: Builder, x: Signal, sign: int, kept: Index, length: int, results: int) -> Signal:
    """The routine has a row in each lane, so a long transform of few rows is cut into many short ones."""
    rows = x[0].shape[:-1]
    if length > (_LONGEST_ROUTINE if typical(product(rows)) >= _BLOCK // 2 else _LONGEST_ROUTINE // 4):
        first = _middle_factor(length)
        return _by_factors(b, x, sign, kept, first, length // first, results)
    name = f"fourier_{'real' if len(x) == 1 else 'complex'}"
    table = _roots(b, [length], as_index(length), sign, lambda at: at)
    call = CallRoutine(
        name, (table, *(part.formula for part in _at_length(x, length))), (product(rows), as_index(length))
    )
    spectra = b.add(call, [ceil_divide(product(rows), _BLOCK), length, 2, _BLOCK], "float32", keeps_precision=True)

    def element(part: int, *index: Index) -> Value:
        row = flatten(index[:-1], dense_strides(rows))
        return spectra(row // _BLOCK, index[-1], part, row % _BLOCK)

    return tuple(view(spectra, [*rows, kept], partial(element, part)) for part in range(results))


def _by_kernel(b: Builder, x: Signal, sign: int, kept: Index, length: int, results: int) -> Signal:
    if _radices(length):
        return _in_one_kernel(b, x, sign, kept, length, results)
    first = _middle_factor(length)
    if not _radices(first) or not _radices(second := length // first):
        return _by_factors(b, x, sign, kept, first, length // first, results)
    # Both halves read across their rows, which leaves the frequencies in order.
    turned = _in_one_kernel(b, _as_columns(x, first, second), sign, as_index(first), first, 2, is_first_half=True)
    outer = _in_one_kernel(b, tuple(map(transposed, turned)), sign, (kept - 1) // first + 1, second, results)
    rows = x[0].shape[:-1]
    return tuple(view(y, [*rows, kept], lambda *i, y=y: y(*i[:-1], i[-1] % first, i[-1] // first)) for y in outer)


@cache
def _radices(length: int) -> tuple[int, int, int] | None:
    """For the passes of one kernel, which pads each to a power of two. The middle one may be 1."""

    def cost(radices: tuple[int, ...]) -> tuple[float, int]:
        passes = 2 + (radices[1] > 1) + max(radices) // 17 / 2
        return passes * math.prod(map(power_of_two, radices)), max(radices)

    sizes = range(2, _GPU_RADIX + 1)
    found = [(a, length // a // c, c) for a in sizes for c in sizes if not length % (a * c)]
    found = [x for x in found if x[1] <= _GPU_RADIX and math.prod(map(power_of_two, x)) <= _LONGEST_ROUTINE]
    return min(found, key=cost, default=None)


def _described(radix: int, sign: int) -> tuple[object, ...]:
    stages, done = [], 1
    while done < radix:
        stages.append((done, next(each for each in range(2, radix + 1) if not radix // done % each)))
        done *= stages[-1][1]
    roots = (cmath.rect(1, 2 * math.pi * sign * at / radix) for at in range(radix))
    parts = tuple((round(x.real, 12), round(x.imag, 12)) for x in roots)
    return radix, power_of_two(radix), tuple(stages), parts


def _in_one_kernel(
    b: Builder, x: Signal, sign: int, kept: Index, length: int, results: int, is_first_half: bool = False
) -> Signal:
    rows, (*row_axes, _), radices = x[0].shape[:-1], x[0].formula.axes, _radices(length)
    assert radices
    loads = (load for load in find(Load, x[0].formula) if load.index and rows)
    is_across = is_first_half or any(load.index[-1].stride(row_axes[-1]) is ONE for load in loads)
    inner, writes_across = rows[-1] if is_across else ONE, is_across and not is_first_half
    parts = [transposed(part) if is_across else part for part in _at_length(x, length)]

    def twiddle(at: Index) -> Index:
        """For the first pass, [frequency, rest]; and then the same for the second."""
        rest, later = length // radices[0], minimum(at // length, 1)
        second = radices[0] * (at % length // radices[2]) * (at % radices[2])
        return at // rest * (at % rest) * (1 - later) + second * later

    twiddles = _roots(b, [length + length // radices[0]], as_index(length), sign, twiddle)
    turns = _roots(b, [inner, length], inner * length, sign, mul) if is_first_half else twiddles
    threads = math.prod(map(power_of_two, radices)) // power_of_two(max(radices))
    height = max(_GPU_THREADS // threads, min(_SECTOR, 4 * _GPU_THREADS // threads) * is_across, 1)
    described, form = tuple(_described(each, sign) for each in radices), (len(x), results, is_across, is_first_half)
    tensors, sizes = (twiddles, parts[0].formula, parts[-1].formula, turns), (product(rows), inner, kept)
    blocks, warps = ceil_divide(product(rows), height), height * threads // 32
    call = CallKernel("fourier.transform", tensors, sizes, (height, described, form), blocks, warps, False)
    shape = [*rows[:-1], kept, inner] if writes_across else [*rows, kept]
    spectra = b.add(call, [results, *shape], "float32", keeps_precision=True)
    found = (view(spectra, shape, partial(spectra, part)) for part in range(results))
    return tuple(map(transposed, found) if writes_across else found)


def _roots(b: Builder, shape: Sequence[IndexLike], count: Index, sign: int, power: Callable[..., Index]) -> Formula:
    """A table of powers of the `count`th root of unity, each with its two parts side by side."""
    turns = _turns(b, count, sign, "float32")
    return formula_of([*shape, 2], lambda *i: where(non_negative(i[-1] - 1), *turns(power(*i[:-1]))[::-1]))


def _at_length(x: Signal, length: int) -> Signal:
    return tuple(view(part, [*part.shape[:-1], length], lambda *i, part=part: _padded(part, i)) for part in x)


def _as_columns(x: Signal, first: int, second: int) -> Signal:
    shape = *x[0].shape[:-1], as_index(second), as_index(first)
    return tuple(view(y, shape, lambda *i, y=y: _padded(y, [*i[:-2], i[-1] * second + i[-2]])) for y in x)


def _middle_factor(length: int) -> int:
    return max(each for each in range(2, math.isqrt(length) + 1) if not length % each)


def _by_formulas(b: Builder, x: Signal, sign: int, kept: Index, length: Index, results: int) -> Signal:
    terms = len(x) * results * x[0].shape[-1].bounds[1] * kept.bounds[1]
    fixed = length.constant or 0
    radix = max((each for each in range(2, min(_RADIX, math.isqrt(fixed)) + 1) if not fixed % each), default=0)
    if terms <= (_MOST_TERMS if radix else _MOST_TERMS_OF_ANY):
        return _by_matmul(b, x, sign, kept, length, results)
    if radix:
        return _by_factors(b, x, sign, kept, radix, fixed // radix, results)
    return _by_convolution(b, x, sign, kept, length)[:results]


def _turns(b: Builder, count: Index, sign: int, dtype: str) -> Callable[[Index], Pair]:
    """From a whole number of `count`ths of a turn to its cosine and sine, which are exact at the quarters."""

    def table(function: str, zero_at: int) -> Tensor:
        def element(at: Index) -> Value:
            angle = element_as(at, "float64") / element_as(count, "float64") * (2 * math.pi * sign)
            return where(inside((4 * at + zero_at * count) % (2 * count), 1), 0, apply(function, angle))

        return b.statistic([count], dtype, element)

    cosines, sines = table("cos", 1), table("sin", 0)
    return lambda at: (cosines(at % count), sines(at % count))


def _times(left: Sequence[Value], right: Pair) -> Pair:
    if len(left) == 1:
        return left[0] * right[0], left[0] * right[1]
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


def _computed(b: Builder, shape: Sequence[IndexLike], dtype: str, element: Callable[..., Pair]) -> Signal:
    return tuple(b.statistic(shape, dtype, lambda *i, part=part: element(*i)[part]) for part in range(2))


def _padded(x: Tensor, index: Sequence[Index]) -> Value:
    real = inside(index[-1], x.shape[-1])
    return where(real, guarded(x(*index), real), 0)


def _by_matmul(b: Builder, x: Signal, sign: int, kept: Index, length: Index, results: int) -> Signal:
    (*rows, given), dtype = x[0].shape, dtypes.computed_as(x[0].dtype)
    turns = _turns(b, length, sign, dtype)

    def side_by_side(*index: Index) -> Value:
        late = non_negative(index[-1] - given)
        return where(late, guarded(x[-1](*index[:-1], index[-1] - given), late), guarded(x[0](*index), ~late))

    def weight(output: Index, depth: Index) -> Value:
        cosine, sine = turns(output % kept * (depth % given))
        takes, gives = non_negative(depth - given), non_negative(output - kept)  # the imaginary part
        return where(gives, where(takes, cosine, sine), where(takes, -sine, cosine))

    matrix = b.statistic([results * kept, len(x) * given], dtype, weight)
    operands = formula_of([*rows, len(x) * given], side_by_side), matrix.formula
    both = b.add(Linear(*operands, None), [*rows, results * kept], dtype, keeps_precision=True)
    return tuple(view(both, [*rows, kept], lambda *i, n=n: both(*i[:-1], n * kept + i[-1])) for n in range(results))


def _by_factors(b: Builder, x: Signal, sign: int, kept: Index, first: int, second: int, results: int) -> Signal:
    rows, dtype = x[0].shape[:-1], dtypes.computed_as(x[0].dtype)
    inner = _transform(b, _as_columns(x, first, second), sign, as_index(first))
    turns = _turns(b, as_index(first * second), sign, dtype)
    twiddles = _computed(b, [first, second], dtype, lambda k, j: turns(k * j))

    def turned(*i: Index) -> Pair:
        return _times([part(*i[:-2], i[-1], i[-2]) for part in inner], (twiddles[0](*i[-2:]), twiddles[1](*i[-2:])))

    outer = _transform(
        b, _computed(b, [*rows, first, second], dtype, turned), sign, (kept - 1) // first + 1, None, results
    )
    # A copy in order, which the transposed view that follows from it would not be.
    ordered = (b.statistic([*rows, y.shape[-1], first], dtype, transposed(y)) for y in outer)
    return tuple(view(y, [*rows, kept], lambda *i, y=y: y(*i[:-1], i[-1] // first, i[-1] % first)) for y in ordered)


def _by_convolution(b: Builder, x: Signal, sign: int, kept: Index, length: Index) -> Signal:
    """A dynamic length always pays for the longest."""
    rows, dtype = x[0].shape[:-1], dtypes.computed_as(x[0].dtype)
    size = as_index(1 << (2 * length.bounds[1] - 2).bit_length())
    turns = _turns(b, 2 * length, sign, dtype)
    chirps = _computed(b, [length], dtype, lambda at: turns(at * at))

    def chirp(at: Index) -> Pair:
        return _padded(chirps[0], [at]), _padded(chirps[1], [at])

    def mirrored(at: Index) -> Pair:
        real, imaginary = chirp(minimum(at, size - at))
        return real / element_as(size, dtype), -imaginary / element_as(size, dtype)

    spread = _computed(b, [*rows, size], dtype, lambda *i: _times([_padded(part, i) for part in x], chirp(i[-1])))
    left, right = _transform(b, spread, -1, size), _transform(b, _computed(b, [size], dtype, mirrored), -1, size)

    def multiplied(*i: Index) -> Pair:
        return _times([part(*i) for part in left], (right[0](i[-1]), right[1](i[-1])))

    sums = _transform(b, _computed(b, [*rows, size], dtype, multiplied), 1, as_index(kept.bounds[1]))
    return _computed(b, [*rows, kept], dtype, lambda *i: _times([part(*i) for part in sums], chirp(i[-1])))
