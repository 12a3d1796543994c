"""A model as export leaves it: tensors defined by formulas, with the heavy operations kept whole for the passes.

Views are not nodes. They are the indices with which a formula loads from the nodes before it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from buildtool.compiler.ir.index import Axis, Index, Shape, Symbol
from buildtool.compiler.ir.term import Mapper, Term
from buildtool.compiler.ir.value import TRUE, Const, Formula, Load, ReduceOp, Value, axes_of, load
from buildtool.compiler.ir.weight_formats import WeightFormat

GENERATOR = "random state"  # two int64: a context's seed, and how many of its calls have drawn numbers
PAGE = 32  # tokens in a page of the KV cache; AMX takes that many keys in a step

# How a store meets what is there. `max` is for 32-bit and 64-bit integers, and `sum` only for a GPU's `Gemm`.
Combine = Literal["set", "add", "max", "sum"]
AttentionVariant = Literal["plain", "zeros", "statistics"]
FloatPrecision = Literal["fp32", "tf32", "bf16", "fp16", "amp"]
Quantisation = Literal["", "int8", "fp8"]
Device = Literal["cpu", "gpu"]
SourceRole = Literal["input", "parameter", "constant", "state"]


@dataclass(frozen=True)
class Origin:
    """Where in the user's model something came from."""

    operator: str = ""
    module: str = ""
    source: str = ""  # file name and line
    widened: tuple[str, ...] = ()  # the model computes this in fp32 even when it is cast to these precisions
    device: Device | None = None  # the only kind for which it is built


class Operation(Term):
    """How a node gets its elements."""


@dataclass(frozen=True, eq=False)
class Source(Operation):
    """A tensor from outside. All but inputs have a raw weight of the node's name."""

    role: SourceRole


@dataclass(frozen=True, eq=False)
class Compute(Operation):
    formula: Formula


@dataclass(frozen=True, eq=False)
class Write(Term):
    """At each point of `axes` where `guard` holds, puts `value` at `index`."""

    axes: tuple[Axis, ...]
    index: Shape
    value: Value
    guard: Value
    combine: Combine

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
class Measure(Operation):
    """Gives `symbol` its value for all later nodes. The call ends unless it lies from `symbol.low` to `limit`."""

    symbol: Symbol
    value: Value
    limit: Index
    message: str


@dataclass(frozen=True, eq=False)
class Require(Operation):
    """Ends the call if `margin` is negative. Unlike after a Check, later nodes may rely on it to stay in bounds."""

    margin: Index
    message: str


@dataclass(frozen=True, eq=False)
class Variable(Operation):
    """Holds `first` until a Region assigns to it. Only nodes inside or after that Region read it."""

    first: Formula


@dataclass(frozen=True, eq=False)
class Count(Term):
    """Gives `turn` the values below `turns`, in order. The host knows that size, so it never waits for a device."""

    turn: Symbol
    turns: Index


@dataclass(frozen=True, eq=False)
class Region(Operation):
    """If the Variable named `condition` is true, runs `nodes` and then assigns to Variables, all at once.

    Where it `repeats`, it does so until the condition is false, or for each turn of a Count. To the passes it is one
    node, without elements.
    """

    condition: str | Count
    nodes: tuple[Node, ...]
    assignments: tuple[Result, ...]
    repeats: bool

    @cached_property
    def children(self) -> tuple[Term, ...]:
        count = [self.condition] if isinstance(self.condition, Count) else []
        return (*count, *(node.operation for node in self.nodes), *(result.formula for result in self.assignments))

    @cached_property
    def buffers_read(self) -> frozenset[str]:
        variables = frozenset(
            x for x in (self.condition, *(each.name for each in self.assignments)) if isinstance(x, str)
        )
        return variables.union(*(child.buffers_read for child in self.children)) - {node.name for node in self.nodes}

    def map(self, change: Mapper) -> Region:
        nodes = tuple(replace(node, operation=change(node.operation)) for node in self.nodes)
        assignments = tuple(replace(result, formula=change(result.formula)) for result in self.assignments)
        condition = change(self.condition) if isinstance(self.condition, Count) else self.condition
        return Region(condition, nodes, assignments, self.repeats)


@dataclass(frozen=True, eq=False)
class Foreign(Operation):
    """Calls a C function that `source` defines. Each Formula reads a whole Variable; the first few take the results."""

    function: str
    source: str
    arguments: tuple[Formula | Index | Const, ...]


@dataclass(frozen=True, eq=False)
class Triton(Foreign):
    """Launches a model's own kernel. The fields are as in the kernel UserKernel, with tensors before sizes."""

    written: tuple[int, ...]  # among the tensors
    warps: int
    stages: int


@dataclass(frozen=True, eq=False)
class Overwrite(Operation):
    """Makes `write` in place, to the input or the Variable that `pool` reads whole. Its node has no elements.

    The generator keeps a sequence's recurrent state and its encoder's keys in such inputs, and no node of the call
    reads what it writes there. A Variable is written so only inside a Region.
    """

    pool: Formula
    write: Write


EFFECTS = (Check, Measure, Require, Region, Foreign, Overwrite)  # these matter although nothing reads them


@dataclass(frozen=True, eq=False)
class Softmax(Operation):
    """Along the last dimension."""

    x: Formula


@dataclass(frozen=True, eq=False)
class SafeSoftmax(Softmax):
    """A row of nothing but minus infinity gives zeros, and not NaN."""


@dataclass(frozen=True, eq=False)
class Sort(Operation):
    """The int64 `items` of each row in rising order, from the rank `first` on. Those that are kept must all differ."""

    items: Formula
    first: Index


@dataclass(frozen=True, eq=False)
class Scan(Operation):
    """Inclusive, along the last dimension, in a dtype of 32 or 64 bits."""

    op: ReduceOp | Literal["logaddexp"]
    x: Formula


@dataclass(frozen=True, eq=False)
class CallRoutine(Operation):
    """A function in a CPU's `routines.h`, of dense tensors that all have the node's dtype."""

    name: str
    tensors: tuple[Formula, ...]
    sizes: Shape


@dataclass(frozen=True, eq=False)
class CallKernel(Operation):
    """The same for a GPU's `module.function`, which takes its block, the first tensor, the result, and the rest."""

    name: str
    tensors: tuple[Formula, ...]
    sizes: Shape
    constants: tuple[Any, ...]
    blocks: Index
    warps: int
    needs_cache: bool  # see UserKernel


@dataclass(frozen=True, eq=False)
class ByDevice(Operation):
    """One tensor, made in two ways, since a graph serves every target. Each way's nodes name their device."""

    cpu: Formula
    gpu: Formula


@dataclass(frozen=True, eq=False)
class Linear(Operation):
    """`x` [..., K] times `weight` [N, K] transposed, plus `bias` [N]."""

    x: Formula
    weight: Formula
    bias: Formula | None


@dataclass(frozen=True, eq=False)
class RowMoments(Operation):
    """[..., 2]: each row's mean, and the inverse of its deviation. Its first reader is a `NormalisedLinear`."""

    x: Formula
    epsilon: float


@dataclass(frozen=True, eq=False)
class NormalisedLinear(Operation):
    """A `Linear` of the rows of `x`, after each is standardised by its `moments`."""

    x: Formula
    weight: Formula
    bias: Formula
    moments: Formula


@dataclass(frozen=True, eq=False)
class Dequantise(Operation):
    """A weight [..., N, K] that is never stored whole. `steps` are unsigned, and the others are [..., N, groups].

    `rounds_inputs` says when a CPU may round what it multiplies to 8 bits, by block.
    """

    steps: Formula
    scales: Formula
    zeros: Formula | None
    format: WeightFormat
    rounds_inputs: Literal["never", "in 16 bits", "always"]


def dequantised_rows(weight: Formula, known: Mapping[str, Dequantise]) -> Dequantise | None:
    """What `weight` reads, if that is whole rows of one of the `known` nodes."""
    element, depth = weight.value, weight.axes[-1]
    if not isinstance(element, Load) or element.buffer not in known or element.guard is not TRUE:
        return None
    whole, (*rows, last) = known[element.buffer], element.index
    is_whole_row = last is depth.index and depth.extent is whole.steps.shape[-1]
    if not is_whole_row or weight.symbols or any(depth in at.free_axes or at.buffers_read for at in rows):
        return None

    def restricted(part: Formula) -> Formula:
        along = Axis(depth.name, part.shape[-1])
        return Formula((*weight.axes[:-1], along), part(*rows, along))

    return whole.map(lambda part: restricted(part) if isinstance(part, Formula) else part)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class MatMul(Operation):
    """`left` [..., M, K] times `right` [..., K, N], with equal leading dimensions."""

    left: Formula
    right: Formula


@dataclass(frozen=True, eq=False)
class GroupedLinear(Operation):
    """Each run of the rows of `x` [rows, K] times its own `weight` [groups, N, K] transposed, as experts multiply.

    `ends` [groups] is where each run ends, and never falls. The rows after the last run give zeros.
    """

    x: Formula
    weight: Formula
    ends: Formula


NARROWEST_GROUP = 4  # channels, below which a grouped convolution is better as a loop than as a GEMM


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
class WeightGradient(Operation):
    """The gradient of a Convolution's weight, from its `x` and the `gradient` of its result."""

    x: Formula
    gradient: Formula
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


@dataclass(frozen=True, eq=False)
class Attend(Operation):
    """`softmax(score) @ value`, with operands of shape [batch, heads, length, size].

    `score` [batch, heads, queries, keys] is a formula of the Slot `product`, query dot key. A row whose scores
    are all minus infinity gives zeros if `variant` is `zeros`, and NaN if it is `plain`. With `statistics`, a row's two
    columns are its largest score and its softmax's denominator.
    """

    query: Formula
    key: Formula
    value: Formula
    score: Formula
    variant: AttentionVariant


@dataclass(frozen=True, eq=False)
class PagedAttend(Operation):
    """Adds new tokens' keys and values to a paged KV cache, and attends causally to what their sequences hold there.

    Operands are [batch, heads, tokens, size], with `key_heads` heads for keys and values. `starts` [batch] is each
    sequence's length so far, and `table` [batch, width] lists its pages. `cache` reads the input [pages, elements];
    from `offset` on, a page has this layer's keys and then its values, each [key_heads, PAGE, size].
    `score` [batch, heads, tokens, width * PAGE] reads the Slot `product`. A query sees the last `window` keys, or those
    of its `chunk`, where one is set. `sinks` [heads] are scores that join the softmax and have no value.

    Without `key` and `value` it is cross-attention: nothing is added, and each query sees all `starts` keys.
    """

    query: Formula
    key: Formula | None
    value: Formula | None
    cache: Formula
    table: Formula
    starts: Formula
    score: Formula
    sinks: Formula | None
    key_heads: int
    offset: int
    window: int
    chunk: int


@dataclass(frozen=True, eq=False)
class AttendBackward(Operation):
    """One gradient of attention: `weight @ value`, with operands of shape [batch, heads, length, size].

    `weight` [batch, heads, rows, keys] is a formula of PAIR_SLOTS, the dot products of each pair's rows. Without a
    value, the result is `weight`, summed over equal runs of the batch or heads where the node has fewer.
    """

    pairs: tuple[tuple[Formula, ...], ...]
    weight: Formula
    value: Formula | None


@dataclass(frozen=True)
class Node:
    name: str
    dtype: str
    shape: Shape
    operation: Operation
    origin: Origin = Origin()
    keeps_precision: bool = False  # a statistic, which 16 bits would spoil and which is small anyway
    precision: FloatPrecision = "fp32"
    quantised: Quantisation = ""  # only a linear layer can be, or a convolution with calibrated inputs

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
class When:
    """The sizes for which a function is its entry point's graph: `holds` is 1 there, and 0 elsewhere."""

    entry: str
    holds: Index
    example: tuple[tuple[str, int], ...]
    fixed: tuple[tuple[str, int], ...]  # the dims that have only one size there


@dataclass(frozen=True)
class Function:
    """An entry point, or one of its graphs. A node reads only those before it."""

    name: str
    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Result, ...]
    mutations: tuple[Result, ...] = ()
    watches: tuple[Result, ...] = ()  # for the debugger: eager's intermediate values, which keep no node alive
    when: When | None = None

    @property
    def entry(self) -> str:
        return self.when.entry if self.when else self.name


def every_node(nodes: Sequence[Node]) -> Iterator[Node]:
    """The nodes in order, with those of each Region before it."""
    for node in nodes:
        if isinstance(node.operation, Region):
            yield from every_node(node.operation.nodes)
        yield node


@dataclass(frozen=True)
class Layer:
    """One of the model's modules, with its features or channels where it has them."""

    name: str
    types: tuple[str, ...]  # its class, and those that it inherits from
    inputs: int | None = None
    outputs: int | None = None


@dataclass(frozen=True)
class Generation:
    """What the runtime's generator needs to know, besides the signatures of its entry points."""

    max_length: int
    token_limit: int  # the ids below it have an embedding
    stop: tuple[int, ...]
    refused: int | None = None  # a padding token to which the model gives no position
    start: int | None = None  # an encoder-decoder's first token
    encoder_shape: tuple[int, ...] = ()  # of its encoder's largest input, without the batch
    encoder_token_limit: int = 0  # 0 where that input is not tokens
    encoder_length: int = 0  # the keys that it gives


@dataclass(frozen=True)
class Graph:
    dims: tuple[Symbol, ...]
    functions: tuple[Function, ...]
    layers: tuple[Layer, ...] = ()
    zeroed: tuple[str, ...] = ()  # the state that starts as zeros, and so needs no raw weight
    generation: Generation | None = None
