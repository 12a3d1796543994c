"""Kernels: loop nests over buffers, whose order and tiling are left to a back end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from buildtool.compiler.ir.graph import AttentionVariant, Combine
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, Shape, Symbol, maximum, minimum, product, total
from buildtool.compiler.ir.term import T, Term, find, rewrite
from buildtool.compiler.ir.value import (
    PAIR_SLOTS,
    STATISTICS_SLOTS,
    Apply,
    Const,
    Load,
    NonNegative,
    Reduce,
    Slot,
    SlotName,
    Value,
    apply,
    cast,
    inside,
    where,
)
from buildtool.compiler.ir.weight_formats import Dequantised

Arithmetic = Literal["float32", "tf32", "bfloat16", "float16", "int8", "fp8"]  # how a matmul multiplies

RUN = 32  # columns of a GEMM, for which it can store one sum
LONGEST_HELD_ROW = 8192  # that a GPU's block keeps in its registers from one pass to the next


@dataclass(frozen=True, eq=False)
class Store(Term):
    """Where `guard` holds, puts `value` at `index`."""

    buffer: str
    index: Shape
    value: Value
    guard: Value
    combine: Combine


class OperandLayout(NamedTuple):
    operand: Load
    strided: Axis | None  # along which it must have one stride
    contiguous: Axis


class Body(Term):
    """Makes its `stores` at each point of its `axes`.

    A new kind overrides what is here, and gets an entry in `kinds.py` of each back end.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    arithmetic: Arithmetic
    is_tiled = False  # whether it multiplies matrices, in tiles whose sizes a configuration gives

    @property
    def is_scatter(self) -> bool:
        """Whether two points may store to one element."""
        return False

    @property
    def depends_on_data(self) -> bool:
        """Whether its inputs' values decide how long it takes, so that synthetic ones cannot time it."""
        return self.is_scatter

    @property
    def is_parallel_loop(self) -> bool:
        """Whether it is nothing but its stores, at points that are independent."""
        return False

    @property
    def operands(self) -> tuple[Load, ...]:
        """The loads that must stay plain loads, because the back end reads them a tile at a time."""
        return ()

    @property
    def operand_layouts(self) -> tuple[OperandLayout, ...]:
        """What the back ends assume of them."""
        return ()

    @property
    def inner_values(self) -> tuple[tuple[Value, tuple[Axis, ...]], ...]:
        """What it computes besides its stores, each with the loops around it."""
        return ()

    @property
    def slot_values(self) -> dict[SlotName, Value]:
        """What each slot means. Candidates are checked against this, and the printer shows it."""
        return {}

    @property
    def flops(self) -> Index:
        """Only those of matmuls, since other arithmetic is never the limit."""
        return ZERO

    @cached_property
    def buffers_written(self) -> frozenset[str]:
        return frozenset(store.buffer for store in self.stores)

    @property
    def buffers_touched(self) -> frozenset[str]:
        return self.buffers_read | self.buffers_written

    def with_stores(self, stores: tuple[Store, ...]) -> Body:
        return self.with_field("stores", stores)


@dataclass(frozen=True, eq=False)
class Loop(Body):
    """`axes` run from outermost to innermost. Where `collides`, two points may store to one element."""

    axes: tuple[Axis, ...]
    collides: bool
    stores: tuple[Store, ...]
    arithmetic = "float32"

    @property
    def is_scatter(self) -> bool:
        return self.collides

    @property
    def depends_on_data(self) -> bool:
        return self.collides or any(part.limits for part in find(Reduce, self))

    @property
    def is_parallel_loop(self) -> bool:
        return not self.collides


@dataclass(frozen=True, eq=False)
class Gemm(Body):
    """A batched matmul, or a convolution as an implicit GEMM: the sum of `left * right` over `tap` and `depth`.

    The stores are its epilogue. `row`, `column` and `depth` are BLAS's M, N and K, and `tap` is a place in the window.
    `left` depends on (group, row, tap, depth). On a CPU it is contiguous along `depth`, which its guard ignores.
    `right` depends on (group, column, tap, depth), in the layout that the target wants. Where it is dequantised,
    `left` holds floats, and an `arithmetic` of int8 says that the kernel rounds them by block.

    For a layer norm, a GPU's epilogue can also reduce a short row of numbers, store a value for each row, and store
    the `sum` of each RUN of columns.
    """

    group: Axis
    row: Axis
    column: Axis
    tap: Axis
    depth: Axis
    left: Load
    right: Load | Dequantised
    arithmetic: Arithmetic
    stores: tuple[Store, ...]
    is_tiled = True

    @property
    def axes(self) -> tuple[Axis, ...]:  # type: ignore[override]
        return self.group, self.row, self.column

    @property
    def operands(self) -> tuple[Load, ...]:
        return self.left, *(self.right.loads if isinstance(self.right, Dequantised) else [self.right])

    @property
    def tile_stores(self) -> tuple[Store, ...]:
        return tuple(store for store in self.stores if store not in (*self.run_stores, *self.row_stores))

    @property
    def run_stores(self) -> tuple[Store, ...]:
        return tuple(store for store in self.stores if store.combine == "sum")

    @property
    def row_stores(self) -> tuple[Store, ...]:
        return tuple(store for store in self.stores if self.column not in store.free_axes and find(Reduce, store))

    @property
    def stored_right(self) -> Load:
        """The right operand, or the words that hold it."""
        return self.operands[1]

    @property
    def operand_layouts(self) -> tuple[OperandLayout, ...]:
        return (OperandLayout(self.left, None, self.depth),)

    @property
    def slot_values(self) -> dict[SlotName, Value]:
        return {
            "result": Reduce("add", (self.tap, self.depth), cast(self.left, "float32") * cast(self.right, "float32"))
        }

    @property
    def flops(self) -> Index:
        return 2 * _points(*self.axes, self.tap, self.depth)


@dataclass(frozen=True, eq=False)
class GroupedGemm(Gemm):
    """A GEMM whose groups read from data which rows and which matrix they take, as in MegaBlocks.

    A group has `rows_end` rows, perhaps none. The guards of `left` and of the stores hide the others, so a back end
    may skip them. `typical_rows` is what it should plan for. `matrix` says which of the `matrices` in `right` it takes.
    """

    rows_end: Index
    typical_rows: Index
    matrix: Index
    matrices: Index
    depends_on_data = True

    @property
    def flops(self) -> Index:
        """For an even spread of the rows over the matrices."""
        used = minimum(self.group.extent, self.matrices)
        rows = maximum(used * self.typical_rows, (self.group.extent - self.matrices - 1) * self.row.extent)
        return 2 * rows * _points(self.column, self.depth)


@dataclass(frozen=True, eq=False)
class Attention(Body):
    """Fused attention: the softmax of `score` over `key_axis`, times `value`; then an epilogue.

    `query` and `key` are contiguous along `depth`, and `value` along `column`. Each has one stride along its sequence.
    `score` reads the Slot `product`, the dot product of a query and a key. From `keys_end` on, which grows with `row`,
    a row's scores are minus infinity. On a GPU it can also store each row's STATISTICS_SLOTS, for the backward pass.
    """

    batch: Axis
    head: Axis
    row: Axis
    column: Axis
    key_axis: Axis
    depth: Axis
    query: Load
    key: Load
    value: Load
    score: Value
    keys_end: Index
    variant: AttentionVariant
    arithmetic: Arithmetic
    stores: tuple[Store, ...]
    is_tiled = True

    @property
    def axes(self) -> tuple[Axis, ...]:  # type: ignore[override]
        return self.batch, self.head, self.row, self.column

    @property
    def operands(self) -> tuple[Load, ...]:
        return self.query, self.key, self.value

    @property
    def inner_values(self) -> tuple[tuple[Value, tuple[Axis, ...]], ...]:
        return ((self.score, (self.batch, self.head, self.row, self.key_axis)),)

    @property
    def row_stores(self) -> tuple[Store, ...]:
        return tuple(x for x in self.stores if isinstance(x.value, Slot) and x.value.name in STATISTICS_SLOTS)

    @property
    def tile_stores(self) -> tuple[Store, ...]:
        return tuple(store for store in self.stores if store not in self.row_stores)

    @property
    def operand_layouts(self) -> tuple[OperandLayout, ...]:
        strided, contiguous = (self.row, self.key_axis, self.key_axis), (self.depth, self.depth, self.column)
        return tuple(map(OperandLayout, self.operands, strided, contiguous))

    @property
    def slot_values(self) -> dict[SlotName, Value]:
        largest = Reduce("max", (self.key_axis,), self.score)
        weight, is_masked = apply("exp", self.score - largest), apply("eq", largest, -math.inf)
        denominator = Reduce("add", (self.key_axis,), weight)
        result = Reduce("add", (self.key_axis,), weight * self.value) / denominator
        statistics = largest, where(is_masked, 0, denominator)
        results = {
            "plain": result,
            "zeros": where(is_masked, 0, result),
            "statistics": where(inside(self.column, 1), *statistics),
        }
        kept = dict(zip(STATISTICS_SLOTS, statistics, strict=True)) if self.row_stores else {}
        return {"product": Reduce("add", (self.depth,), self.query * self.key), "result": results[self.variant], **kept}

    @property
    def flops(self) -> Index:
        scores = _points(self.batch, self.head, self.row, self.key_axis)
        return (1 if self.keys_end.free_axes else 2) * scores * (self.depth.extent + self.column.extent)


@dataclass(frozen=True, eq=False)
class PagedAttention(Attention):
    """Attention over a paged KV cache, as in vLLM. `key` and `value` have one stride only within a page.

    A row sees the keys from `keys_start` to `keys_end`. Both are read from data for each batch, and grow with `row`.
    `sink` is one more score of a row, without a value.
    """

    keys_start: Index
    sink: Value | None
    depends_on_data = True

    @property
    def inner_values(self) -> tuple[tuple[Value, tuple[Axis, ...]], ...]:
        return *super().inner_values, *([(self.sink, (self.batch, self.head, self.row))] if self.sink else [])

    @property
    def operand_layouts(self) -> tuple[OperandLayout, ...]:
        return tuple(map(OperandLayout, self.operands, (self.row, None, None), (self.depth, self.depth, self.column)))

    @property
    def slot_values(self) -> dict[SlotName, Value]:
        largest = Reduce("max", (self.key_axis,), self.score)
        weight = apply("exp", self.score - largest)
        total: Value = Reduce("add", (self.key_axis,), weight)
        total = total + apply("exp", self.sink - largest) if self.sink else total
        return super().slot_values | {"result": Reduce("add", (self.key_axis,), weight * self.value) / total}


@dataclass(frozen=True, eq=False)
class PagedDecode(PagedAttention):
    """The same for one new token of each sequence, with rows that share their keys, all in one launch.

    It first makes the stores `appended`: the token's key along `depth`, and its value along `column`. Cross-attention
    has none. Those, and `query`, may be any values. No other kernel of the call writes what `key` and `value` read.
    """

    query: Value  # type: ignore[assignment]
    appended: tuple[Store, ...]

    @cached_property
    def buffers_written(self) -> frozenset[str]:
        return frozenset(store.buffer for store in (*self.stores, *self.appended))

    @property
    def operands(self) -> tuple[Load, ...]:
        return self.key, self.value

    @property
    def inner_values(self) -> tuple[tuple[Value, tuple[Axis, ...]], ...]:
        along = zip(self.appended, (self.depth, self.column), strict=False)
        new = ((store.value, (self.batch, self.head, axis)) for store, axis in along)
        return *super().inner_values, (self.query, (self.batch, self.head, self.row, self.depth)), *new

    @property
    def operand_layouts(self) -> tuple[OperandLayout, ...]:
        return OperandLayout(self.key, None, self.depth), OperandLayout(self.value, None, self.column)


@dataclass(frozen=True, eq=False)
class AttentionBackward(Body):
    """One gradient of attention, which recomputes the scores and never stores them. Then an epilogue.

    It is the sum of `weight * value` over `key_axis`; or, for a bias, which has no value, of `weight` over `fold`.
    `weight` reads PAIR_SLOTS: the dot product of a pair's first at `row` and its second at `key_axis`.
    Operands are laid out as Attention's are. Without a value, `column` is `key_axis`.
    """

    group: Axis
    fold: Axis
    row: Axis
    column: Axis
    key_axis: Axis
    depths: tuple[Axis, ...]
    pairs: tuple[tuple[Load, Load], ...]
    value: Load | None
    weight: Value
    arithmetic: Arithmetic
    stores: tuple[Store, ...]
    is_tiled = True

    @property
    def axes(self) -> tuple[Axis, ...]:  # type: ignore[override]
        return self.group, self.row, self.column

    @property
    def operands(self) -> tuple[Load, ...]:
        return *(operand for pair in self.pairs for operand in pair), *([self.value] if self.value else [])

    @property
    def inner_values(self) -> tuple[tuple[Value, tuple[Axis, ...]], ...]:
        return ((self.weight, (self.group, self.fold, self.row, self.key_axis)),)

    @property
    def operand_layouts(self) -> tuple[OperandLayout, ...]:
        strided = *(self.row, self.key_axis) * len(self.pairs), self.key_axis
        contiguous = *(depth for depth in self.depths for _ in range(2)), self.column
        return tuple(map(OperandLayout, self.operands, strided, contiguous))

    @property
    def slot_values(self) -> dict[SlotName, Value]:
        pairs = zip(PAIR_SLOTS, self.pairs, self.depths, strict=False)
        values: dict[SlotName, Value] = {name: Reduce("add", (depth,), a * b) for name, (a, b), depth in pairs}
        along, term = (self.key_axis, self.weight * self.value) if self.value else (self.fold, self.weight)
        return values | {"result": Reduce("add", (along,), term)}

    @property
    def band(self) -> tuple[Index, Index]:
        """How many keys before a row's own, and how many from it on, may have a weight under a causal mask."""
        before, after = self.row.extent, self.key_axis.extent
        match self.weight:
            case Apply("where", (NonNegative(margin), _, Const(0))):
                before = ZERO if margin is self.key_axis.index - self.row else before
                after = ONE if margin is self.row.index - self.key_axis else after
        return before, after

    @property
    def flops(self) -> Index:
        depths = total(axis.extent for axis in (*self.depths, *[self.column] * bool(self.value)))
        return 2 * _points(self.group, self.fold, self.row, self.key_axis) * depths


@dataclass(frozen=True, eq=False)
class UserKernel(Body):
    """A model's own Triton kernel. Its loads and stores stand for whole buffers, and its grid is the first 3 sizes.

    `call` is Triton that reads the tuples `tensors`, `sizes` and `place_in_grid`, and calls what `source` defines.
    """

    call: str
    source: str
    tensors: tuple[Load, ...]
    sizes: Shape
    warps: int
    stages: int
    contracts: bool  # `a * b + c` to one instruction, as Triton does by default
    needs_cache: bool  # all of L1, which a kernel that starts beside the one before it may not get
    stores: tuple[Store, ...]
    arithmetic = "float32"

    @property
    def axes(self) -> tuple[Axis, ...]:  # type: ignore[override]
        return ()

    @property
    def operands(self) -> tuple[Load, ...]:
        return self.tensors


@dataclass(frozen=True, eq=False)
class Routine(Body):
    """A hand-written function of a CPU's support code. It takes where its loads and stores start, and then `sizes`."""

    name: str
    tensors: tuple[Load, ...]
    sizes: Shape
    stores: tuple[Store, ...]
    arithmetic = "float32"
    depends_on_data = True

    @property
    def axes(self) -> tuple[Axis, ...]:  # type: ignore[override]
        return ()

    @property
    def operands(self) -> tuple[Load, ...]:
        return self.tensors


def _points(*axes: Axis) -> Index:
    return product(axis.extent for axis in axes)


def result_slot(*axes: Axis) -> Slot:
    """What a GEMM or an attention hands to its epilogue."""
    return Slot("result", axes)


@dataclass(frozen=True, eq=False)
class Parameter(Term):
    name: str
    dtype: str
    elements: Index
    written: bool
    constant: bool  # a weight: no earlier kernel writes it, and it is seldom in a cache
    alignment: int  # the bytes that a GPU kernel takes its address to be a multiple of


@dataclass(frozen=True, eq=False)
class Kernel(Term):
    """A body over its own parameters, with every index a flat offset. Equal layers give one and the same kernel.

    The caller and the kernel both take their arguments from here: the parameters, and then `sizes`.
    """

    parameters: tuple[Parameter, ...]
    body: Body

    @cached_property
    def sizes(self) -> tuple[Symbol, ...]:
        return tuple(sorted(self.body.symbols, key=lambda symbol: symbol.name))

    @cached_property
    def dtypes(self) -> dict[str, str]:
        return {parameter.name: parameter.dtype for parameter in self.parameters}


def rename_buffers(body: T, names: Mapping[str, str]) -> T:
    def renamed(part: Term) -> Term:
        if isinstance(part, Load | Store) and part.buffer in names:
            return type(part)(names[part.buffer], *part.fields[1:])
        return part

    return rewrite(body, renamed, lambda part: part.buffers_read or isinstance(part, Body | Store))


def enclosing(loops: tuple[Axis, ...], term: Term) -> tuple[Axis, ...]:
    """The loops that a term stays inside once it is hoisted as far as it can be."""
    return loops[: max((depth + 1 for depth, axis in enumerate(loops) if axis in term.free_axes), default=0)]


def row_depths(body: Body) -> set[int]:
    return {len(enclosing(body.axes, part)) for part in find(Reduce, body) if part.free_axes <= set(body.axes)}


def row_depth(body: Body) -> int:
    """How many of the axes pick a row. The others all share that row's reductions."""
    return max(row_depths(body), default=len(body.axes))
