"""A model as export leaves it: tensors defined by formulas, with the heavy operations kept whole for the passes.

Views are not nodes. They are the indices with which a formula loads from the nodes before it.
"""

from __future__ import annotations

from dataclasses import dataclass

from buildtool.compiler.ir.index import Axis, Shape, Symbol
from buildtool.compiler.ir.term import Term
from buildtool.compiler.ir.value import Formula, Value, axes_of, load


@dataclass(frozen=True)
class Origin:
    """Where in the user's model something came from."""

    operator: str = ""
    module: str = ""
    source: str = ""  # file name and line


class Operation(Term):
    """How a node gets its elements."""


@dataclass(frozen=True, eq=False)
class Source(Operation):
    """`role` is `input`, `parameter`, `constant` or `state`. All but inputs have a raw weight of the node's name."""

    role: str


@dataclass(frozen=True, eq=False)
class Compute(Operation):
    formula: Formula


@dataclass(frozen=True, eq=False)
class Write(Term):
    """At each point of `axes` where `guard` holds, puts `value` at `index`. `combine` is `set` or `add`."""

    axes: tuple[Axis, ...]
    index: Shape
    value: Value
    guard: Value
    combine: str

    @property
    def binds(self) -> tuple[Axis, ...]:
        return self.axes


@dataclass(frozen=True, eq=False)
class Update(Operation):
    """`base` with `writes` made to it in order. Without a base, the writes cover every element."""

    base: Formula | None
    writes: tuple[Write, ...]


@dataclass(frozen=True, eq=False)
class Check(Operation):
    """Fails the call unless `holds` is true everywhere. Its node has no elements."""

    holds: Formula
    message: str


@dataclass(frozen=True, eq=False)
class Softmax(Operation):
    """Along the last dimension."""

    x: Formula


@dataclass(frozen=True, eq=False)
class Linear(Operation):
    """`x` [..., K] times `weight` [N, K] transposed, plus `bias` [N]."""

    x: Formula
    weight: Formula
    bias: Formula | None


@dataclass(frozen=True, eq=False)
class MatMul(Operation):
    """`left` [..., M, K] times `right` [..., K, N], with equal leading dimensions."""

    left: Formula
    right: Formula


@dataclass(frozen=True, eq=False)
class Convolution(Operation):
    """`x` [batch, C, ...] with `weight` [N, C / groups, ...]. `padding` is the zeros before each spatial dimension."""

    x: Formula
    weight: Formula
    bias: Formula | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


@dataclass(frozen=True, eq=False)
class Attend(Operation):
    """`softmax(score) @ value`, with operands of shape [batch, heads, length, size].

    `score` [batch, heads, queries, keys] is a formula of the Slot `product`, a query times a key. A row whose scores
    are all minus infinity gives zeros if `zero_masked_rows`, and NaN otherwise.
    """

    query: Formula
    key: Formula
    value: Formula
    score: Formula
    zero_masked_rows: bool


@dataclass(frozen=True)
class Node:
    name: str
    dtype: str
    shape: Shape
    operation: Operation
    origin: Origin = Origin()
    keeps_precision: bool = False  # a statistic, which 16 bits would spoil and which is small anyway

    @property
    def formula(self) -> Formula:
        """This node, read whole."""
        axes = axes_of(self.shape)
        return Formula(axes, load(self.name, self.dtype, axes))


@dataclass(frozen=True)
class Result:
    """An output; or the new value of the state or input that `name` names."""

    name: str
    dtype: str
    formula: Formula


@dataclass(frozen=True)
class Function:
    """An entry point. A node reads only those before it."""

    name: str
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Result, ...]
    mutations: tuple[Result, ...] = ()


@dataclass(frozen=True)
class Graph:
    dims: tuple[Symbol, ...]
    functions: tuple[Function, ...]
