"""Reductions: operators that combine elements along dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Element, Tensor, element_as
from buildtool.compiler.frontend.translation.operators.pointwise import is_nan
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import reshaped
from buildtool.compiler.ir.index import ONE, Index, dense_strides, flatten, product
from buildtool.compiler.ir.value import ReduceOp, Value, apply, from_index, where

Dimensions = int | Sequence[int] | None


class Reduction:
    """The elements of `x`, split into the dimensions that are reduced and those that are kept."""

    def __init__(self, b: Builder, x: Tensor, dimensions: Dimensions) -> None:
        listed = [dimensions] if isinstance(dimensions, int) else dimensions or range(x.rank)
        self.b, self.x = b, x
        self.dimensions = sorted({x.dimension(number) for number in listed} if x.rank else ())
        self.extents = [x.shape[d] for d in self.dimensions]
        self.shape = [ONE if d in self.dimensions else extent for d, extent in enumerate(x.shape)]

    def _along(self, kept: Sequence[Index], element: Element) -> Element:
        def at(*reduced: Index) -> Value:
            chosen = dict(zip(self.dimensions, reduced, strict=True))
            return element(*(chosen.get(d, position) for d, position in enumerate(kept)))

        return at

    def combine(
        self, op: ReduceOp, dtype: str, element: Element, finish: Callable[[Value], Value] = lambda v: v
    ) -> Tensor:
        """Reduces `element` of x's own indices. The result keeps every dimension, so that it broadcasts against x."""
        return self.b.statistic(
            self.shape, dtype, lambda *i: finish(self.b.reduce(op, self.extents, self._along(i, element)))
        )

    def mean(self, dtype: str, element: Element, correction: float = 0) -> Tensor:
        count = apply("max", element_as(product(self.extents), dtype) - correction, 0) if correction else None
        divisor = element_as(product(self.extents), dtype) if count is None else count
        return self.combine("add", dtype, element, lambda summed: summed / divisor)

    def moments(self, correction: float = 0) -> tuple[Tensor, Tensor]:
        """The mean and the variance, in two passes to avoid cancellation."""
        mean = self.mean(self.x.dtype, self.x)

        def squared(*index: Index) -> Value:
            distance = self.x(*index) - mean.broadcast(*index)
            return distance * distance

        return mean, self.mean(self.x.dtype, squared, correction)

    def position_of(self, best: Tensor) -> Tensor:
        """The first position that holds `best`, or that holds NaN."""
        strides = dense_strides(self.extents)

        def candidate(*index: Index) -> Value:
            value = self.x(*index)
            position = from_index(flatten([index[d] for d in self.dimensions], strides))
            return where(apply("eq", value, best.broadcast(*index)) | is_nan(value), position, 2**62)

        return self.combine("min", "int64", candidate)

    def finish(self, kept: Tensor, number: int = 0) -> Tensor:
        """A combined tensor as the operator's result."""
        result = reshaped(kept, self.b.results[number].shape)
        return result if result.dtype == self.b.results[number].dtype else self.b.result(result, number)


def _reduce(op: ReduceOp, b: Builder, x: Tensor, dimensions: Dimensions = None, *_: Any, **__: Any) -> Tensor:
    reduction = Reduction(b, x, dimensions)
    return reduction.finish(reduction.combine(op, b.dtype, lambda *i: element_as(x, b.dtype, i)))


_ATEN_NAMES: dict[ReduceOp, tuple[str, ...]] = {
    "add": ("sum",),
    "mul": ("prod",),
    "max": ("amax", "max.default"),
    "min": ("amin", "min.default"),
}
for _op, _names in _ATEN_NAMES.items():
    translates(*_names)(partial(_reduce, _op))


def _reduce_truth(op: ReduceOp, b: Builder, x: Tensor, dimensions: Dimensions = None, keep: bool = False) -> Tensor:
    if dimensions == []:
        return b.result(lambda *i: element_as(x, "bool", i))
    reduction = Reduction(b, x, dimensions)
    return reduction.finish(reduction.combine(op, "bool", lambda *i: element_as(x, "bool", i)))


translates("any", "_is_any_true")(partial(_reduce_truth, "max"))
translates("all", "_is_all_true")(partial(_reduce_truth, "min"))


@translates("mean")
def mean(b: Builder, x: Tensor, dimensions: Dimensions = None, keep: bool = False, dtype: Any = None) -> Tensor:
    reduction = Reduction(b, x, dimensions)
    return reduction.finish(reduction.mean(b.dtype, lambda *i: element_as(x, b.dtype, i)))


def _extreme(op: ReduceOp, b: Builder, x: Tensor, dimension: Dimensions = None, keep: bool = False) -> Any:
    reduction = Reduction(b, x, dimension)
    best = reduction.combine(op, x.dtype, x)
    if len(b.results) == 1:
        return reduction.finish(reduction.position_of(best))
    return reduction.finish(best), reduction.finish(reduction.position_of(best), 1)


translates("max.dim", "argmax")(partial(_extreme, "max"))
translates("min.dim", "argmin")(partial(_extreme, "min"))


def _spread(root: bool, b: Builder, x: Tensor, dimensions: Dimensions = None, **options: Any) -> Any:
    reduction, correction = Reduction(b, x, dimensions), options.get("correction")
    centre, variance = reduction.moments(1 if correction is None else correction)
    spread = b.statistic(variance.shape, x.dtype, lambda *i: apply("sqrt", variance(*i))) if root else variance
    return reduction.finish(spread) if len(b.results) == 1 else (reduction.finish(spread), reduction.finish(centre, 1))


translates("var.correction", "var_mean.correction")(partial(_spread, False))
translates("std.correction", "std_mean.correction")(partial(_spread, True))
