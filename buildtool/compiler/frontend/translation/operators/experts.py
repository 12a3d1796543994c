"""Grouped matmuls, with which a mixture of experts multiplies each run of its rows by another matrix."""

from __future__ import annotations

from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, Unsupported
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import transposed
from buildtool.compiler.ir.graph import Compute, GroupedLinear
from buildtool.compiler.ir.index import Indirect
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import TRUE, Formula, Load, inline


@translates("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_matmul(
    b: Builder, x: Tensor, matrices: Tensor, ends: Tensor | None = None, bias: Any = None, dtype: Any = None
) -> Tensor:
    if (x.rank, matrices.rank) != (2, 3) or ends is None or bias:
        raise Unsupported("anything but rows times a stack of matrices")
    return b.add(GroupedLinear(_looked_up(b, x), transposed(matrices).formula, ends.formula), b.shape, b.dtype)


def _looked_up(b: Builder, x: Tensor) -> Formula:
    """`x` as a lookup in the tensor that it was gathered from, if it was, so that the GEMM can gather for itself."""
    formula = x.formula
    while isinstance(element := formula.value, Load) and element.guard is TRUE:
        operation = b.nodes[element.buffer].operation
        source = operation.formula.value if isinstance(operation, Compute) else None
        if not (isinstance(operation, Compute) and isinstance(source, Load) and find(Indirect, source)):
            break
        formula = inline(formula, {element.buffer: operation.formula})
    return formula
