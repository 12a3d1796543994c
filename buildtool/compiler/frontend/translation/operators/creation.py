"""Operators that make a tensor from sizes and numbers, and those that only assert."""

from __future__ import annotations

from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Operand, Scalar, Tensor, element_as
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import Index, maximum
from buildtool.compiler.ir.value import Value, apply, cast, inside, non_negative, where


def _filled(b: Builder, fill: Operand) -> Tensor:
    return b.result(lambda *_: element_as(fill, b.dtype))


@translates("zeros", "zeros_like", "new_zeros", "zero")
@translates("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
def zeros(b: Builder, *_: Any, **__: Any) -> Tensor:
    return _filled(b, 0)


@translates("ones", "ones_like", "new_ones")
def ones(b: Builder, *_: Any, **__: Any) -> Tensor:
    return _filled(b, 1)


@translates("full", "full_like", "new_full", "scalar_tensor")
def full(b: Builder, *arguments: Any, **_: Any) -> Tensor:
    return _filled(b, arguments[-1])


@translates("eye")
def eye(b: Builder, *_: Any, **__: Any) -> Tensor:
    """torch's decomposition counts in uint16 at some sizes."""
    return b.result(lambda row, column: inside(row - column, 1))


@translates("arange")
def arange(b: Builder, *limits: Scalar, **_: Any) -> Tensor:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1
    whole = not dtypes.is_float(b.dtype) or not any(isinstance(x, float) or hasattr(x, "dtype") for x in (start, step))
    exact = "int64" if whole else "float64"
    return b.result(lambda i: element_as(start, exact) + element_as(i, exact) * element_as(step, exact))


def _spaced(b: Builder, start: Operand, end: Operand, at: Index) -> Value:
    """As in eager, the ends are converted to the result's dtype first, and each half is counted from its own end."""
    first, last = (cast(cast(element_as(each, "float64"), b.dtype), "float64") for each in (start, end))
    (count,) = b.shape
    step = (last - first) / element_as(maximum(count - 1, 1), "float64")
    early = non_negative(maximum(count // 2, 1) - 1 - at)
    return where(early, first + step * element_as(at, "float64"), last - step * element_as(count - 1 - at, "float64"))


@translates("linspace")
def evenly_spaced(b: Builder, start: Operand, end: Operand, *_: Any, **__: Any) -> Tensor:
    return b.result(lambda at: _spaced(b, start, end, at))


@translates("logspace")
def evenly_spaced_powers(b: Builder, start: Operand, end: Operand, _: Any, base: float = 10, **__: Any) -> Tensor:
    return b.result(lambda at: apply("pow", base, _spaced(b, start, end, at)))


@translates("tril")
def lower_triangle(b: Builder, x: Tensor, diagonal: int = 0) -> Tensor:
    return b.result(lambda *i: where(non_negative(i[-2] + diagonal - i[-1]), x(*i), 0))


@translates("triu")
def upper_triangle(b: Builder, x: Tensor, diagonal: int = 0) -> Tensor:
    return b.result(lambda *i: where(non_negative(i[-1] - diagonal - i[-2]), x(*i), 0))


@translates("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def checked_at_export(b: Builder, *_: Any, **__: Any) -> None:
    """Dtypes are fixed, and a size's range is checked where the size is found."""


@translates("_assert_async")
def assert_true(b: Builder, condition: Tensor, message: str = "an assertion failed") -> None:
    b.check(condition.shape, lambda *i: element_as(condition, "bool", i), message)
