"""What operator translations are written with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Check, Compute, Node, Operation, Origin, Source
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, IndexLike, Shape, as_index, product
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import (
    TRUE,
    Const,
    Formula,
    Load,
    Number,
    Reduce,
    Value,
    axes_of,
    cast,
    const,
    from_index,
    reduce,
)

Element = Callable[..., Value]


class Unsupported(Exception):
    """An operator cannot be translated with these arguments. The translator adds the model's source line."""


@dataclass(frozen=True)
class Tensor:
    """Call it with one index for each dimension to get an element."""

    dtype: str
    formula: Formula

    @property
    def shape(self) -> Shape:
        return self.formula.shape

    @property
    def rank(self) -> int:
        return len(self.formula.axes)

    def __call__(self, *index: IndexLike) -> Value:
        return self.formula(*index)

    def broadcast(self, *index: IndexLike) -> Value:
        """The element that broadcasting pairs with `index` of a larger tensor."""
        mine = index[len(index) - self.rank :]
        return self(*(ZERO if extent is ONE else at for at, extent in zip(mine, self.shape, strict=True)))

    def dimension(self, number: int) -> int:
        return number % max(self.rank, 1)


Scalar = Number | Index | Value
Operand = Tensor | Scalar


@dataclass(frozen=True)
class Type:
    shape: Shape
    dtype: str


def formula_of(shape: Sequence[IndexLike], element: Element) -> Formula:
    axes = axes_of(shape)
    return Formula(axes, element(*(axis.index for axis in axes)))


def view(x: Tensor, shape: Sequence[IndexLike], element: Element) -> Tensor:
    """Elements of `x` under other indices. It costs nothing: readers load from what `x` loads from."""
    return Tensor(x.dtype, formula_of(shape, element))


def element_as(operand: Operand, dtype: str, index: Sequence[IndexLike] = ()) -> Value:
    """A broadcast tensor's element, or a scalar, converted for arithmetic in `dtype`."""
    if isinstance(operand, Tensor):
        value = operand.broadcast(*index)
        return value if operand.dtype == dtype else cast(value, dtype if operand.rank else dtypes.computed_as(dtype))
    if isinstance(operand, Index):
        operand = from_index(operand)
    dtype = dtypes.computed_as(dtype)
    return cast(operand, dtype) if isinstance(operand, Value) else const(operand, dtype)


def replaced(index: Sequence[Any], dimension: int, at: Any) -> tuple[Any, ...]:
    return (*index[:dimension], at, *index[dimension + 1 :])


class Builder:
    """Collects one function's nodes. `results` and `origin` describe the operator being translated."""

    def __init__(self, prefix: str) -> None:
        self.nodes: dict[str, Node] = {}
        self.results: list[Type] = []
        self.origin = Origin()
        self.common_dtype: Callable[[], str] = lambda: self.dtype
        self._prefix = prefix
        self._open_reductions = 0

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> str:
        return self.results[0].dtype

    def source(self, name: str, role: str, kind: Type) -> Tensor:
        node = self.nodes.setdefault(name, Node(name, kind.dtype, kind.shape, Source(role)))
        return Tensor(kind.dtype, node.formula)

    def add(
        self, operation: Operation, shape: Sequence[IndexLike], dtype: str, keeps_precision: bool = False
    ) -> Tensor:
        name = f"{self._prefix}%{len(self.nodes)}"
        node = Node(name, dtype, tuple(map(as_index, shape)), operation, self.origin, keeps_precision)
        self.nodes[name] = node
        return Tensor(dtype, node.formula)

    def compute(
        self, shape: Sequence[IndexLike], dtype: str, element: Element, keeps_precision: bool = False
    ) -> Tensor:
        """A new tensor, whose elements are converted to `dtype`."""
        formula = formula_of(shape, lambda *index: self._converted(element(*index), dtype))
        value = formula.value
        plain_load = isinstance(value, Load) and value.guard is TRUE and len(find(Load, value)) == 1
        index_arithmetic = not (value.buffers_read or dtypes.is_float(dtype) or find(Reduce, value))
        # These stay formulas, so that the index simplifier sees through them.
        if isinstance(value, Const) or index_arithmetic or (plain_load and self._stored_as(value) == dtype):
            return Tensor(dtype, formula)
        return self.add(Compute(formula), shape, dtype, keeps_precision)

    def statistic(self, shape: Sequence[IndexLike], dtype: str, element: Element) -> Tensor:
        """An intermediate result that no precision setting rounds."""
        return self.compute(shape, dtypes.computed_as(dtype), element, keeps_precision=True)

    def result(self, element: Element, number: int = 0) -> Tensor:
        """The operator's result, with the shape and dtype that PyTorch gives it."""
        return self.compute(self.results[number].shape, self.results[number].dtype, element)

    def reduce(self, op: str, extents: Sequence[IndexLike], element: Element) -> Value:
        self._open_reductions += 1
        axes = [Axis(f"r{self._open_reductions}_{n}", as_index(extent)) for n, extent in enumerate(extents)]
        body = element(*(axis.index for axis in axes))
        self._open_reductions -= 1
        return reduce(op, axes, body)

    def mean(self, extents: Sequence[IndexLike], element: Element) -> Value:
        summed = self.reduce("add", extents, element)
        return summed / element_as(product(extents), summed.dtype)

    def check(self, shape: Sequence[IndexLike], holds: Element, message: str) -> None:
        formula = formula_of(shape, holds)
        if formula.value is not TRUE:
            self.add(Check(formula, message), (0,), "bool")

    def _stored_as(self, value: Value) -> str:
        assert isinstance(value, Load)
        return self.nodes[value.buffer].dtype

    def _converted(self, value: Value, dtype: str) -> Value:
        return value if isinstance(value, Load) and self._stored_as(value) == dtype else cast(value, dtype)
