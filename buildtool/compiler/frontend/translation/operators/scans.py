"""Scans: cumulative sums, products and extremes."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, formula_of
from buildtool.compiler.frontend.translation.operators.pointwise import is_nan
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import along_last, reshaped, transposed
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Scan
from buildtool.compiler.ir.index import Index
from buildtool.compiler.ir.value import ReduceOp, apply, cast, from_index, where


def counting_dtype(most: Index) -> str:
    return "int32" if most.bounds[1] < 2**31 else "int64"


def scanned(b: Builder, op: ReduceOp | Literal["logaddexp"], x: Tensor) -> Tensor:
    """Inclusive, along the last dimension. The result has at least 32 bits."""
    dtype = dtypes.computed_as(x.dtype)
    dtype = dtype if dtypes.BYTES[dtype] >= 4 else "int32"
    return b.add(Scan(op, formula_of(x.shape, lambda *i: cast(x(*i), dtype))), x.shape, dtype, keeps_precision=True)


def _restored(b: Builder, result: Tensor, dimension: int) -> Tensor:
    return reshaped(transposed(result, dimension), b.shape)


def _accumulate(op: Any, b: Builder, x: Tensor, dimension: int, dtype: Any = None) -> Tensor:
    converted = Tensor(b.dtype, formula_of(x.shape, lambda *i: cast(x(*i), b.dtype))) if x.dtype != b.dtype else x
    return _restored(b, scanned(b, op, along_last(converted, dimension)), dimension)


translates("cumsum")(partial(_accumulate, "add"))
translates("cumprod")(partial(_accumulate, "mul"))
translates("logcumsumexp", "_logcumsumexp")(partial(_accumulate, "logaddexp"))


def _running_extreme(op: ReduceOp, b: Builder, x: Tensor, dimension: int) -> tuple[Tensor, Tensor]:
    x = along_last(x, dimension)
    best, dtype = scanned(b, op, x), counting_dtype(x.shape[-1])

    def record(*i: Index) -> Any:
        return where(apply("eq", cast(x(*i), best.dtype), best(*i)) | is_nan(x(*i)), cast(from_index(i[-1]), dtype), 0)

    return _restored(b, best, dimension), _restored(b, scanned(b, "max", b.compute(x.shape, dtype, record)), dimension)


translates("cummax")(partial(_running_extreme, "max"))
translates("cummin")(partial(_running_extreme, "min"))
