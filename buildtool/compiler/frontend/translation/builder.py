"""The tensor type and the graph builder that operator translations use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import (
    EFFECTS,
    ByDevice,
    Check,
    Compute,
    Count,
    Device,
    Measure,
    Node,
    Operation,
    Origin,
    Region,
    Require,
    Result,
    Source,
    SourceRole,
    Variable,
)
from buildtool.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    DataSymbol,
    Index,
    IndexLike,
    Shape,
    as_index,
    maximum,
    minimum,
    product,
)
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import (
    TRUE,
    Apply,
    Const,
    Formula,
    FromIndex,
    Load,
    NonNegative,
    Number,
    Reduce,
    ReduceOp,
    Value,
    axes_of,
    cast,
    const,
    from_index,
    inside,
    reduce,
)

Element = Callable[..., Value]
UNBOUNDED = 2**62  # the limit of an unbacked size that nothing constrains


class Unsupported(Exception):
    """An operator cannot be translated with these arguments. The translator adds the model's source line."""


@dataclass(frozen=True)
class Tensor:
    """A symbolic tensor. Call it with one index for each dimension to get an element."""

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
Assignments = Sequence[tuple[Tensor, Tensor]]  # variables, with their new values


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


def filled(shape: Sequence[IndexLike], dtype: str, fill: Number) -> Tensor:
    return Tensor(dtype, formula_of(shape, lambda *_: const(fill, dtypes.computed_as(dtype))))


def is_unbounded(size: Index) -> bool:
    return size.bounds[1] > UNBOUNDED >> 20 and any(symbol.from_data for symbol in size.symbols)


def require_bounded(shape: Shape) -> None:
    if any(map(is_unbounded, shape)):
        raise Unsupported("a size that depends on data and has no upper bound; state one with torch._check(n <= LIMIT)")


def replaced(index: Sequence[Any], dimension: int, at: Any) -> tuple[Any, ...]:
    return (*index[:dimension], at, *index[dimension + 1 :])


@dataclass
class OperatorCall:
    """What PyTorch knows of the operator being translated. Each is worked out only if the translation asks."""

    origin: Origin = field(default_factory=Origin)
    describe: Callable[[], list[Type]] = list
    common_dtype: Callable[[], str] = str
    # The unbacked size, if tracing has equated it with other sizes; or else its range.
    unknown_size: Callable[[], Index | tuple[int, int]] = lambda: (-UNBOUNDED, UNBOUNDED)
    is_channels_last: Callable[[], bool] = bool  # the first argument, as eager would lay it out
    # Each result's dtype and sizes, with its range in place of an unbacked size.
    outlines: Callable[[], list[tuple[str, list[Index | tuple[int, int]]]]] = list
    changes: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # arguments, and their new values

    @cached_property
    def results(self) -> list[Type]:
        return self.describe()


class Builder:
    """Collects one function's nodes."""

    def __init__(self, prefix: str, size_numbers: Iterator[int] | None = None, is_partial: bool = False) -> None:
        self.is_partial = is_partial  # the function runs only for some of the sizes within the dims' bounds
        self.nodes: dict[str, Node] = {}
        self.call = OperatorCall()
        self.draws = 0  # of random numbers
        self._prefix, self._size_numbers = prefix, size_numbers or itertools.count()
        self._open_reductions = 0
        self._in_regions: set[str] = set()
        self._before_region: set[str] = set()

    @property
    def outer_nodes(self) -> tuple[Node, ...]:
        return tuple(node for name, node in self.nodes.items() if name not in self._in_regions)

    @property
    def results(self) -> list[Type]:
        return self.call.results

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> str:
        return self.results[0].dtype

    def source(self, name: str, role: SourceRole, kind: Type) -> Tensor:
        node = self.nodes.setdefault(name, Node(name, kind.dtype, kind.shape, Source(role)))
        return Tensor(kind.dtype, node.formula)

    def add(
        self, operation: Operation, shape: Sequence[IndexLike], dtype: str, keeps_precision: bool = False
    ) -> Tensor:
        name, extents = f"{self._prefix}%{len(self.nodes)}", tuple(map(as_index, shape))
        if ZERO in extents and not isinstance(operation, (*EFFECTS, Variable)):
            return filled(extents, dtype, 0)
        require_bounded(extents)
        node = Node(name, dtype, extents, operation, self.call.origin, keeps_precision)
        self.nodes[name] = node
        return Tensor(dtype, node.formula)

    def compute(
        self, shape: Sequence[IndexLike], dtype: str, element: Element, keeps_precision: bool = False
    ) -> Tensor:
        """A new tensor, whose elements are converted to `dtype`."""
        if ZERO in map(as_index, shape):
            return filled(shape, dtype, 0)
        formula = formula_of(shape, lambda *index: self._converted(element(*index), dtype))
        value = formula.value
        plain_load = isinstance(value, Load) and value.guard is TRUE and len(find(Load, value)) == 1
        index_arithmetic = not (value.buffers_read or dtypes.is_float(dtype) or find(Reduce, value))
        # These stay formulas, so that the index simplifier sees through them.
        if isinstance(value, Const | FromIndex) or index_arithmetic or (plain_load and self._stored_as(value) == dtype):
            return Tensor(dtype, formula)
        return self.add(Compute(formula), shape, dtype, keeps_precision)

    def statistic(self, shape: Sequence[IndexLike], dtype: str, element: Element) -> Tensor:
        """An intermediate result that no precision setting rounds."""
        return self.compute(shape, dtypes.computed_as(dtype), element, keeps_precision=True)

    def result(self, element: Element, number: int = 0) -> Tensor:
        """The operator's result, with the shape and dtype that PyTorch gives it."""
        return self.compute(self.results[number].shape, self.results[number].dtype, element)

    def reduce(self, op: ReduceOp, extents: Sequence[IndexLike], element: Element) -> Value:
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
        if formula.value is not TRUE and ZERO not in formula.shape:
            self.add(Check(formula, message), (0,), "bool")

    def require(self, holds: Value, message: str) -> None:
        """Checks a single condition and ends the call at once if it is false, so that indices may rely on it."""
        if holds is TRUE:
            return
        if (margin := _margin(holds)) is None:
            margin = -self.measure(cast(~holds, "int64"), 0, 1, message)
        self.add(Require(margin, message), (0,), "bool")

    def require_same_size(self, found: Index, needed: Index) -> None:
        """Tracing has already compared sizes that depend only on dims."""
        if any(symbol.from_data for symbol in (found - needed).symbols):
            self.require(inside(found - needed, 1), f"a size that depends on data is {found} and should be {needed}")

    def measure(self, value: Value, low: int, limit: IndexLike, message: str) -> Index:
        """An unbacked size, read from data at run time. The call fails unless it lies from `low` to `limit`."""
        symbol = DataSymbol(f"?{next(self._size_numbers)}", low, max(as_index(limit).bounds[1], low), 1)
        self.add(Measure(symbol, cast(value, "int64"), as_index(limit), message), (), "int64")
        return symbol.index

    def result_size(self, value: Value, low: int = 0, limit: IndexLike = UNBOUNDED) -> Index:
        """The operator's unbacked size, checked against what the model has asserted about it."""
        traced, low, limit = self.call.unknown_size(), max(low, -UNBOUNDED), minimum(limit, UNBOUNDED)
        if isinstance(traced, Index):
            self.require_same_size(self.measure(value, low, limit, "a size is out of range"), traced)
            return traced
        low, limit = max(low, traced[0]), minimum(limit, traced[1])
        span = f"{'-inf' if low <= -UNBOUNDED else low} to {'inf' if limit.constant == UNBOUNDED else limit}"
        return self.measure(value, low, limit, f"a size that depends on data is outside the model's range of {span}")

    def capped(self, size: Index, limit: Index) -> Index:
        """Memory is allocated before a run, so a size that the model leaves unbounded gets a limit."""
        message = (
            f"a size that depends on data exceeds the default limit of {limit}; set one with torch._check(n <= LIMIT)"
        )
        return self.measure(from_index(size), max(size.bounds[0], -limit.bounds[1]), limit, message)

    def by_device(self, cpu: Callable[[], Sequence[Tensor]], gpu: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
        """Tensors for which the two kinds of device want different algorithms."""
        origin, made = self.call.origin, []
        ways: dict[Device, Callable[[], Sequence[Tensor]]] = {"cpu": cpu, "gpu": gpu}
        if origin.device:
            return list(ways[origin.device]())
        for device, build in ways.items():
            self.call.origin = replace(origin, device=device)
            made.append(build())
        self.call.origin = origin
        return [self.add(ByDevice(x.formula, y.formula), y.shape, y.dtype, True) for x, y in zip(*made, strict=True)]

    def variable(self, first: Tensor) -> Tensor:
        return self.add(Variable(first.formula), first.shape, first.dtype, keeps_precision=True)

    def variable_before_region(self, kind: Type) -> Tensor:
        """Zeros, for a result whose type only the region's body shows."""
        variable = self.variable(filled(kind.shape, kind.dtype, 0))
        self._before_region.add(_name_of(variable))
        return variable

    def count(self, turns: Index) -> Count:
        return Count(DataSymbol(f"?{next(self._size_numbers)}", 0, max(turns.bounds[1] - 1, 0), 1), turns)

    def region(self, condition: Tensor | Count, body: Callable[[], Assignments], repeats: bool) -> None:
        """Runs what `body` builds if or while a variable is true, or at each turn."""
        start, call, draws, outer = len(self.nodes), self.call, self.draws, self._before_region
        self._before_region = set()
        assignments = tuple(Result(_name_of(old), old.dtype, new.formula) for old, new in body() if new != old)
        if self.draws > draws:
            raise Unsupported("random numbers inside it; draw them before, and pass them in")
        elsewhere = self._in_regions | self._before_region
        made = [node for name, node in itertools.islice(self.nodes.items(), start, None) if name not in elsewhere]
        nodes = tuple(node for node in made if not isinstance(node.operation, Source))
        self._in_regions.update(node.name for node in nodes)
        self.call, self._before_region = call, outer
        test = condition if isinstance(condition, Count) else _name_of(condition)
        self.add(Region(test, nodes, assignments, repeats), (0,), "bool")

    def _stored_as(self, value: Value) -> str:
        assert isinstance(value, Load)
        return self.nodes[value.buffer].dtype

    def _converted(self, value: Value, dtype: str) -> Value:
        return value if isinstance(value, Load) and self._stored_as(value) == dtype else cast(value, dtype)


def _name_of(variable: Tensor) -> str:
    (name,) = variable.formula.buffers_read
    return name


def _margin(condition: Value) -> Index | None:
    """An index that is negative just where a condition on sizes is false."""
    if isinstance(condition, Const):
        return as_index(int(condition.value) - 1)
    if isinstance(condition, NonNegative):
        return None if condition.buffers_read else condition.index
    if not isinstance(condition, Apply) or condition.op not in ("and", "or", "not"):
        return None
    first, last = _margin(condition.arguments[0]), _margin(condition.arguments[-1])
    if first is None or last is None:
        return None
    return -1 - first if condition.op == "not" else (minimum if condition.op == "and" else maximum)(first, last)
