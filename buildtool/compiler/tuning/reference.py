"""What a kernel should write, worked out with NumPy at a sample of its points."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from buildtool.compiler.backends.repeated import Elements, Repeated
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ONE, Axis, Index, product
from buildtool.compiler.ir.kernel import RUN, Gemm, Kernel
from buildtool.compiler.ir.term import Term, find
from buildtool.compiler.ir.value import Apply, Load, Reduce, Slot
from buildtool.compiler.ir.weight_formats import Dequantised
from buildtool.compiler.tuning.evaluation import Evaluator, narrowed, widened

_MOST_POINTS, _MOST_WORK = 96, 1 << 19
_LEAST_FP8_STEP = 2**-9
_QUANTISED = "int8", "uint8", "int16"


def make_arrays(kernel: Kernel, sizes: Mapping[str, int]) -> dict[str, Repeated]:
    """Every array's length comes from the one choice of sizes that the kernel's indices will use too."""
    generator = np.random.default_rng(0)
    body, arrays, terms = kernel.body, {}, _terms_summed(kernel)
    packed = find(Dequantised, body)
    words = {each.word.buffer for each in packed}
    zeros = {each.zero.buffer: 1 << each.format.bits for each in packed if each.zero}
    rounded = body.left.buffers_read if packed and isinstance(body, Gemm) and body.arithmetic == "int8" else ()
    partial_sums = {name for part in find(Reduce, body) if isinstance(body, Gemm) for name in part.buffers_read}
    for parameter in kernel.parameters:
        count = parameter.elements.at(sizes)
        pattern = min(count, 65521)  # a prime, so that no stride meets the same values again
        values: np.ndarray
        if parameter.name in words:
            values = generator.integers(-(1 << 31), 1 << 31, pattern)
        elif parameter.name in zeros:
            values = generator.integers(0, zeros[parameter.name], pattern)
        elif parameter.name in rounded:  # these lose nothing when a block is rounded to 8 bits
            values = generator.integers(-1, 2, pattern)
        elif parameter.dtype in _QUANTISED:
            values = generator.integers(0 if parameter.dtype == "uint8" else -127, 128, pattern)
        elif not dtypes.is_float(parameter.dtype):
            values = generator.random(pattern) < 0.9
        elif parameter.written and parameter.name not in body.buffers_read:
            values = np.full(pattern, np.nan)
        elif parameter.name in partial_sums:  # of squares too, whose mean must exceed the square of the other's
            values = generator.uniform(0.25, 0.5, pattern) * RUN
        else:
            values = generator.standard_normal(pattern) / math.sqrt(terms.get(parameter.name, ONE).at(sizes) or 1)
        arrays[parameter.name] = Repeated(narrowed(values, parameter.dtype), count)
    return arrays


def _terms_summed(kernel: Kernel) -> dict[str, Index]:
    """By the buffer of each matmul's weights. Unless it is scaled down, an epilogue may overflow and the sample not."""
    body = kernel.body
    if packed := find(Dequantised, body):
        depth = body.depth if isinstance(body, Gemm) else next((part.axes[0] for part in find(Reduce, body)), None)
        return {each.scale.buffer: (depth.extent if depth else ONE) * 4 ** (each.format.bits - 1) for each in packed}
    if isinstance(body, Gemm):
        return {body.stored_right.buffer: body.tap.extent * body.depth.extent}
    return {
        factor.buffer: product(axis.extent for axis in part.axes)
        for part in find(Reduce, body)
        if part.op == "add" and isinstance(part.body, Apply) and part.body.op == "mul"
        for factor in part.body.arguments
        if isinstance(factor, Load) and factor.free_axes > set(part.axes)
    }


class Reference(Evaluator):
    def __init__(self, kernel: Kernel, sizes: Mapping[str, int], arrays: Mapping[str, Elements]) -> None:
        super().__init__(sizes, arrays, kernel.dtypes)
        self._kernel = kernel
        body, generator = kernel.body, np.random.default_rng(1)
        inner = {axis for axis in find(Axis, body) if axis not in body.axes}
        loops = [part.axes for part in find(Reduce, body) if not body.is_tiled] or [tuple(inner)]
        work = max(product(axis.extent for axis in axes).at(sizes) for axes in loops)
        count = max(min(_MOST_POINTS, _MOST_WORK // max(work, 1)), 2)
        points: dict[Term, Any] = {}
        for axis in body.axes:
            extent = axis.extent.at(sizes)
            points[axis] = np.r_[0, extent - 1, generator.integers(0, extent, count - 2)]
        self._expected = []
        with np.errstate(all="ignore"):
            for store in body.stores:
                parts = (self.evaluate(part, points, 1) for part in (store.index[0], store.value, store.guard))
                offsets, values, made, _ = np.broadcast_arrays(*parts, np.empty(count))
                if store.combine == "sum":
                    starts = points[column := body.axes[-1]] // RUN * RUN
                    fixed: dict[Term, Any] = {axis: points[axis] for axis in body.axes}
                    values = np.sum(
                        [self.evaluate(store.value, fixed | {column: starts + n}, 1) for n in range(RUN)], 0
                    )
                self._expected.append((store.buffer, offsets[made], values[made]))
        rounds = not set(dtypes.NARROW).isdisjoint(kernel.dtypes.values()) or body.arithmetic == "tf32"
        coarse = any(kernel.dtypes[name] in dtypes.FP8 for name in body.buffers_written)
        self._tolerance = 7e-2 if coarse else 3e-2 if rounds else 1e-3  # fp8 keeps three bits of a fraction

    def disagreement(self, written: Mapping[str, Elements]) -> str | None:
        for name, offsets, expected in self._expected:
            found = widened(written[name][offsets], self._kernel.dtypes[name]).astype(float)
            finite = np.abs(expected[np.isfinite(expected)].astype(float))
            slack = self._tolerance * (finite.mean() if finite.size else 0)
            slack = max(slack, self._kernel.dtypes[name] in _QUANTISED)  # a near tie may round either way
            slack = max(slack, _LEAST_FP8_STEP * (self._kernel.dtypes[name] in dtypes.FP8))
            close = np.isclose(found, expected, self._tolerance, slack, equal_nan=True)
            if not close.all():
                at = int(np.argmin(close))
                return f"{name}[{offsets[at]}] is {found[at]:.6g} and should be {expected[at]:.6g}"
        return None

    def _slot(self, slot: Slot, known: dict[Term, Any], rank: int) -> Any:
        return self.evaluate(self._kernel.body.slot_values[slot.name], known, rank)
