"""Pooling over the last one to three dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, element_as
from buildtool.compiler.frontend.translation.operators.matmuls import per_dimension
from buildtool.compiler.frontend.translation.operators.pointwise import is_nan
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.scans import counting_dtype
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import (
    Index,
    IndexLike,
    ceil_divide,
    dense_strides,
    flatten,
    maximum,
    minimum,
    product,
)
from buildtool.compiler.ir.value import (
    TRUE,
    ReduceOp,
    Value,
    apply,
    cast,
    from_index,
    guarded,
    inside,
    non_negative,
    where,
)

# Given an output position and a step along one dimension of its window: the input position, and whether it counts.
Placement = Callable[[int, Index, Index], tuple[Index, Value]]
IntOrInts = int | Sequence[int]


class Windows:
    def __init__(self, b: Builder, x: Tensor, extents: Sequence[IndexLike], place: Placement) -> None:
        self.b, self.x, self.extents, self.place = b, x, extents, place

    def reduce(
        self, op: ReduceOp, index: Sequence[Index], pick: Callable[[Value, Index], Value], neutral: float
    ) -> Value:
        """Combines `pick(element, its position in its plane)` over one output's window."""
        count = len(self.extents)
        leading, outputs = index[:-count], index[-count:]

        def element(*steps: Index) -> Value:
            placed = [self.place(d, outputs[d], steps[d]) for d in range(count)]
            source = [position for position, _ in placed]
            counted: Value = TRUE
            for _, condition in placed:
                counted = counted & condition
            position = flatten(source, dense_strides(self.x.shape[-count:]))
            return where(counted, guarded(pick(self.x(*leading, *source), position), counted), neutral)

        return self.b.reduce(op, self.extents, element)

    def largest(self) -> Any:
        lowest = dtypes.limits(self.x.dtype)[0]
        best = self.b.result(lambda *i: self.reduce("max", i, lambda value, _: value, lowest))
        if len(self.b.results) == 1:
            return best

        dtype = counting_dtype(product(self.x.shape[-len(self.extents) :]))
        beyond = int(dtypes.limits(dtype)[1])

        def position(*index: Index) -> Value:
            """PyTorch reports the first of equal values, but the last NaN."""

            def if_best(value: Value, at: Index) -> Value:
                return where(apply("eq", value, best(*index)), cast(from_index(at), dtype), beyond)

            def if_nan(value: Value, at: Index) -> Value:
                return where(is_nan(value), cast(from_index(at), dtype), -1)

            first, last_nan = self.reduce("min", index, if_best, beyond), self.reduce("max", index, if_nan, -1)
            return where(is_nan(best(*index)), last_nan, first)

        return best, self.b.result(position, 1)

    def average(self, divisor: Callable[[Sequence[Index]], IndexLike]) -> Tensor:
        def element(*index: Index) -> Value:
            summed = self.reduce("add", index, lambda value, _: value, 0)
            count = element_as(product([divisor(index[-len(self.extents) :])]), summed.dtype)
            return summed / count if dtypes.is_float(summed.dtype) else apply("quotient", summed, count)

        return self.b.result(element)


def _sliding(
    b: Builder, x: Tensor, count: int, size: IntOrInts, stride: IntOrInts, padding: IntOrInts, spread: IntOrInts
) -> Windows:
    steps, pads, spreads = (per_dimension(values, count) for values in (stride or size, padding, spread))

    def place(d: int, output: Index, step: Index) -> tuple[Index, Value]:
        position = output * steps[d] + step * spreads[d] - pads[d]
        return position, inside(position, x.shape[d - count])

    return Windows(b, x, per_dimension(size, count), place)


def _max_pool(
    count: int,
    b: Builder,
    x: Tensor,
    size: IntOrInts,
    stride: IntOrInts = (),
    padding: IntOrInts = 0,
    dilation: IntOrInts = 1,
    ceil_mode: bool = False,
) -> Any:
    return _sliding(b, x, count, size, stride, padding, dilation).largest()


def _average_pool(
    count: int,
    b: Builder,
    x: Tensor,
    size: IntOrInts,
    stride: IntOrInts = (),
    padding: IntOrInts = 0,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    sizes, steps, pads = (per_dimension(values, count) for values in (size, stride or size, padding))

    def covered(d: int, output: Index) -> Index:
        start, margin = output * steps[d] - pads[d], pads[d] if count_padding else 0
        return minimum(start + sizes[d], x.shape[d - count] + margin) - maximum(start, -margin)

    windows = _sliding(b, x, count, size, stride, padding, 1)
    return windows.average(lambda outputs: divisor or product(map(covered, range(count), outputs)))


def _adaptive_pool(count: int, average: bool, b: Builder, x: Tensor, _: Any) -> Any:
    inputs, outputs = x.shape[-count:], b.shape[-count:]

    def span(d: int, output: Index) -> tuple[Index, Index]:
        start = output * inputs[d] // outputs[d]
        return start, ceil_divide((output + 1) * inputs[d], outputs[d]) - start

    def place(d: int, output: Index, step: Index) -> tuple[Index, Value]:
        start, length = span(d, output)
        return start + step, non_negative(length - 1 - step)

    even = [(size % parts).constant == 0 for size, parts in zip(inputs, outputs, strict=True)]
    extents = [ceil_divide(inputs[d], outputs[d]) + int(not even[d]) for d in range(count)]
    windows = Windows(b, x, extents, place)
    if average:
        return windows.average(lambda at: product(span(d, output)[1] for d, output in enumerate(at)))
    return windows.largest()


for _count in (1, 2, 3):
    translates(f"max_pool{_count}d", f"max_pool{_count}d_with_indices")(partial(_max_pool, _count))
    translates(f"avg_pool{_count}d")(partial(_average_pool, _count))
    translates(f"adaptive_avg_pool{_count}d", f"_adaptive_avg_pool{_count}d")(partial(_adaptive_pool, _count, True))
    translates(f"adaptive_max_pool{_count}d")(partial(_adaptive_pool, _count, False))
