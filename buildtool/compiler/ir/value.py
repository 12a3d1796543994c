"""Scalar expressions: what one element of a tensor is. Build them with the functions here, which simplify."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    IndexLike,
    Indirect,
    Shape,
    as_index,
    lies_below,
    maximum,
    minimum,
    never_negative,
)
from buildtool.compiler.ir.term import Mapper, T, Term, rewrite, substitute

COMPARISONS = ("eq", "ne", "lt", "le")
# Functions of floats that cost far more than a load. Those without a form of their own take libm's or libdevice's.
COSTLY = frozenset(
    [
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atan2",
        "atanh",
        "cos",
        "cosh",
        "erf",
        "erfc",
        "exp",
        "exp2",
        "expm1",
        "fmod",
        "gelu",
        "hypot",
        "lgamma",
        "log",
        "log10",
        "log1p",
        "log2",
        "nextafter",
        "pow",
        "sigmoid",
        "sin",
        "sinh",
        "tan",
        "tanh",
    ]
)
# `div` is for floats. `quotient` and `rest` are for integers: they truncate, and never trap.
CHEAP = frozenset(
    [
        "abs",
        "add",
        "and",
        "cast",
        "ceil",
        "copysign",
        "div",
        "floor",
        "max",
        "min",
        "mul",
        "neg",
        "not",
        "or",
        "quotient",
        "rest",
        "rint",
        "round_bfloat16",
        "round_float16",
        "rsqrt",
        "shift_left",
        "shift_right",
        "sqrt",
        "sub",
        "trunc",
        "where",
        "xor",
    ]
) | frozenset(COMPARISONS)

Number = bool | int | float
ReduceOp = Literal["add", "mul", "max", "min"]
# A kernel's result before its epilogue; attention's dot product of a query and a key; its backward pass's two; and
# the softmax's largest score and denominator.
SlotName = Literal["result", "product", "product0", "product1", "largest", "total"]
STATISTICS_SLOTS: tuple[SlotName, ...] = ("largest", "total")
PAIR_SLOTS: tuple[SlotName, ...] = ("product0", "product1")


class Value(Term):
    """Arithmetic operators take values of one dtype, or a Python number."""

    dtype: str

    def __add__(self, other: Value | Number) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Value | Number) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Value | Number) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Value | Number) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __and__(self, other: Value | Number) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Value | Number) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Value | Number) -> Value:
        return apply("xor", self, other)

    def __rshift__(self, other: Value | Number) -> Value:
        return apply("shift_right", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)

    def __lt__(self, other: Value | Number) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Value | Number) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Value | Number) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Value | Number) -> Value:
        return apply("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass(frozen=True, eq=False)
class Const(Value):
    value: Number
    dtype: str

    @staticmethod
    def identity(fields: tuple[Any, ...]) -> tuple[Any, ...]:
        return repr(fields[0]), fields[1]  # as text, 0.0 is not -0.0 and NaN is itself


@dataclass(frozen=True, eq=False)
class FromIndex(Value):
    index: Index
    dtype = "int64"

    def map(self, change: Mapper) -> Value:
        return from_index(change(self.index))


@dataclass(frozen=True, eq=False)
class NonNegative(Value):
    """Whether `index >= 0`."""

    index: Index
    dtype = "bool"

    def map(self, change: Mapper) -> Value:
        return non_negative(change(self.index))


@dataclass(frozen=True, eq=False)
class Load(Value):
    """An element of a buffer. Where `guard` is false it is zero, and memory is not touched."""

    buffer: str
    dtype: str
    index: Shape
    guard: Value

    @cached_property
    def buffers_read(self) -> frozenset[str]:
        return frozenset((self.buffer,)).union(*(child.buffers_read for child in self.children))

    def map(self, change: Mapper) -> Value:
        return load(self.buffer, self.dtype, [change(index) for index in self.index], change(self.guard))


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """A scalar function. `where` evaluates both sides; `max` and `min` propagate NaN."""

    op: str
    arguments: tuple[Value, ...]
    dtype: str

    def map(self, change: Mapper) -> Value:
        arguments = [change(argument) for argument in self.arguments]
        if self.op in ("cast", "reinterpret"):
            return (cast if self.op == "cast" else reinterpret)(arguments[0], self.dtype)
        return apply(self.op, *arguments)


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    """`body` combined over `axes` with `op`."""

    op: ReduceOp
    axes: tuple[Axis, ...]
    body: Value

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.body.dtype

    @property
    def binds(self) -> tuple[Axis, ...]:
        return self.axes

    @property
    def neutral(self) -> Const:
        low, high = dtypes.limits(self.dtype)
        return const({"add": 0, "mul": 1, "max": low, "min": high}[self.op], self.dtype)

    @cached_property
    def limits(self) -> dict[Axis, Value]:
        """Values read from data, from which on an axis adds only neutral terms, so that its loop may end there."""
        match self.body:
            case Apply("where", (condition, _, otherwise)) if otherwise is self.neutral:
                tests = [part.arguments for part in conjuncts(condition) if isinstance(part, Apply) and part.op == "lt"]
                own = {from_index(axis): axis for axis in self.axes}
                return {own[at]: end for at, end in tests if at in own and end.free_axes.isdisjoint(self.axes)}
        return {}

    def substitute_inside(self, bindings: Mapping[Axis, Index]) -> Value:
        inner = {axis: index for axis, index in bindings.items() if axis in self.free_axes}
        taken = self.free_axes.union(*(index.free_axes for index in inner.values()))
        axes = []
        for axis in self.axes:
            renamed = axis
            while renamed in taken:
                renamed = Axis(renamed.name + "_", axis.extent)
            inner[axis] = renamed.index
            taken |= {renamed}
            axes.append(renamed)
        return Reduce(self.op, tuple(axes), substitute(self.body, inner))


@dataclass(frozen=True, eq=False)
class Slot(Value):
    """A value that the kernel holds in registers at `at`, such as a GEMM's accumulator in its epilogue."""

    name: SlotName
    at: tuple[Axis | Index, ...]  # axes, even those of one element, until a back end substitutes for them
    dtype = "float32"


@dataclass(frozen=True, eq=False)
class Formula(Term):
    """A tensor, given by its element at `axes`."""

    axes: tuple[Axis, ...]
    value: Value

    @property
    def binds(self) -> tuple[Axis, ...]:
        return self.axes

    @property
    def shape(self) -> Shape:
        return tuple(axis.extent for axis in self.axes)

    def __call__(self, *index: IndexLike) -> Value:
        return substitute(self.value, dict(zip(self.axes, map(as_index, index), strict=True)))


TRUE = Const(True, "bool")
FALSE = Const(False, "bool")


def axes_of(shape: Sequence[IndexLike], stem: str = "i") -> tuple[Axis, ...]:
    return tuple(Axis(f"{stem}{number}", as_index(extent)) for number, extent in enumerate(shape))


def const(value: Number, dtype: str) -> Const:
    if dtype == "bool":
        return Const(bool(value), dtype)
    if dtypes.is_integer(dtype):
        low, high = map(int, dtypes.limits(dtype))
        return Const((int(value) - low) % (high - low + 1) + low, dtype)
    value = float(value)
    if dtype == "float32":
        try:
            value = struct.unpack("f", struct.pack("f", value))[0]
        except OverflowError:
            value = math.copysign(math.inf, value)
    return Const(value, dtype)


def from_index(index: IndexLike) -> Value:
    index = as_index(index)
    if index.constant is None:
        return FromIndex(index)
    return const(index.constant, "int64")


def non_negative(index: Index) -> Value:
    if never_negative(index):
        return TRUE
    if never_negative(-1 - index):
        return FALSE
    # Dividing by a coefficient keeps the sign, and may drop the finer axes: 16*i + lane >= 32 is i >= 2.
    for scale in sorted({abs(c) for monomial, c in index.terms if monomial} - {1}, reverse=True):
        for coarse in (index // scale, -1 - (-1 - index) // scale):
            if set(coarse.atoms) < set(index.atoms):
                return non_negative(coarse)
    return NonNegative(index)


def inside(index: IndexLike, extent: IndexLike) -> Value:
    """Whether `0 <= index < extent`."""
    return non_negative(as_index(index)) & non_negative(as_index(extent) - 1 - index)


def load(buffer: str, dtype: str, index: Sequence[IndexLike], guard: Value = TRUE) -> Value:
    dtype = dtypes.computed_as(dtype)
    return const(0, dtype) if guard is FALSE else Load(buffer, dtype, tuple(map(as_index, index)), guard)


def indirect(value: Value, extent: Index) -> Index:
    known = _as_index(value)
    if known is None:
        return ZERO if extent is ONE else Indirect(value, extent).index
    return known if lies_below(known, extent) else maximum(minimum(known, extent - 1), 0)


def reduce(op: ReduceOp, axes: Sequence[Axis], body: Value) -> Value:
    looped = tuple(axis for axis in axes if axis.extent is not ONE)
    if any(axis.extent is ZERO for axis in looped):
        return Reduce(op, looped, body).neutral
    return Reduce(op, looped, body) if looped else body


def cast(value: Value, dtype: str) -> Value:
    """Converts as C does. A 16-bit float dtype gives a float32 that has been rounded to it."""
    if dtype in dtypes.HALVES:
        return apply(f"round_{dtype}", cast(value, "float32"))
    if value.dtype == dtype:
        return value
    if dtype == "bool":
        return apply("ne", value, 0)
    if isinstance(value, Const) and (dtypes.is_float(dtype) or abs(value.value) < 2**63):
        return const(value.value, dtype)
    return Apply("cast", (value,), dtype)


def reinterpret(value: Value, dtype: str) -> Value:
    """The same bits as another dtype of 32 or 64 bits."""
    assert dtypes.BYTES[dtype] == dtypes.BYTES[value.dtype] >= 4
    return value if value.dtype == dtype else Apply("reinterpret", (value,), dtype)


def where(condition: Value, chosen: Value | Number, otherwise: Value | Number) -> Value:
    return apply("where", condition, chosen, otherwise)


def guarded(term: T, condition: Value) -> T:
    """`term`, loading nothing where `condition` is false."""
    if condition is TRUE:
        return term

    def add_guard(part: Term) -> Term:
        return load(part.buffer, part.dtype, part.index, part.guard & condition) if isinstance(part, Load) else part

    return rewrite(term, add_guard, lambda part: part.buffers_read)


def conjuncts(condition: Value) -> list[Value]:
    if isinstance(condition, Apply) and condition.op == "and":
        return [part for argument in condition.arguments for part in conjuncts(argument)]
    return [] if condition is TRUE else [condition]


def apply(op: str, *operands: Value | Number) -> Value:
    typed = operands[1:] if op == "where" else operands
    dtype = next(operand.dtype for operand in typed if isinstance(operand, Value))
    arguments = tuple(operand if isinstance(operand, Value) else const(operand, dtype) for operand in operands)
    assert op in CHEAP or op in COSTLY, f"there is no scalar function {op}"
    assert all(argument.dtype == dtype for argument in arguments[op == "where" :]), f"{op} mixes dtypes"
    if dtype == "bool" and op in ("lt", "le"):
        return apply("and" if op == "lt" else "or", ~arguments[0], arguments[1])
    if dtype == "bool":
        op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
    simpler = _simplify(op, arguments, dtype)
    return Apply(op, arguments, "bool" if op in COMPARISONS else dtype) if simpler is None else simpler


def _simplify(op: str, arguments: tuple[Value, ...], dtype: str) -> Value | None:
    first, last = arguments[0], arguments[-1]
    if op == "where":
        if isinstance(first, Const) or arguments[1] is last:
            return last if first is FALSE else arguments[1]
        chosen = arguments[1]
        return chosen if isinstance(chosen, Load) and chosen.guard is first and last is const(0, dtype) else None
    if dtype == "bool":
        return _simplify_logic(op, first, last)
    if op.startswith("round_") and isinstance(first, Apply) and first.op == op:
        return first
    if dtype == "int64" and (left := _as_index(first)) is not None and (right := _as_index(last)) is not None:
        return _simplify_indices(op, left, right)
    if op in ("mul", "div") and last is const(1, dtype):
        return first
    if op in ("add", "sub") and dtypes.is_integer(dtype) and last is const(0, dtype):
        return first
    if dtypes.is_float(dtype) and op in ("add", "sub", "mul") and isinstance(first, Const) and isinstance(last, Const):
        a, b = first.value, last.value
        return const(a + b if op == "add" else a - b if op == "sub" else a * b, dtype)
    return None


def _simplify_logic(op: str, first: Value, last: Value) -> Value | None:
    if op == "not":
        if isinstance(first, Const):
            return const(not first.value, "bool")
        if isinstance(first, NonNegative):
            return NonNegative(-1 - first.index)
        return first.arguments[0] if isinstance(first, Apply) and first.op == "not" else None
    if op in ("and", "or"):
        deciding, neutral = (FALSE, TRUE) if op == "and" else (TRUE, FALSE)
        if first is deciding or last is neutral or first is last or (op == "and" and last in conjuncts(first)):
            return first
        if last is deciding or first is neutral:
            return last
    if op == "xor" and FALSE in (first, last):
        return last if first is FALSE else first
    return None


def _as_index(value: Value) -> Index | None:
    """The value as an index, if it is one and is too small to overflow on the way."""
    if isinstance(value, Const) and dtypes.is_integer(value.dtype):
        index = as_index(int(value.value))
    elif isinstance(value, FromIndex):
        index = value.index
    else:
        return None
    return index if max(map(abs, index.bounds)) < 2**31 else None


def _simplify_indices(op: str, left: Index, right: Index) -> Value | None:
    if op in ("lt", "le"):
        return non_negative(right - left - int(op == "lt"))
    if op in ("eq", "ne"):
        equal = inside(left - right, 1)
        return equal if op == "eq" else ~equal
    if op in ("add", "sub", "mul", "neg"):
        return from_index({"add": left + right, "sub": left - right, "mul": left * right, "neg": -left}[op])
    if op in ("min", "max"):
        return from_index(minimum(left, right) if op == "min" else maximum(left, right))
    if op in ("quotient", "rest") and never_negative(left) and not right.free_axes and right.bounds[0] > 0:
        return from_index(left // right if op == "quotient" else left % right)
    return None


def inline(term: T, formulas: Mapping[str, Formula]) -> T:
    """Computes the elements of the named buffers where they were loaded."""

    def computed(part: Term) -> Term:
        if not isinstance(part, Load) or part.buffer not in formulas:
            return part
        return where(part.guard, guarded(formulas[part.buffer](*part.index), part.guard), 0)

    return rewrite(term, computed, lambda part: any(name in formulas for name in part.buffers_read))


def replace_terms(term: T, replacements: Mapping[Any, Term]) -> T:
    """A part is matched before it is rebuilt too, since rebuilding may simplify it further."""
    return rewrite(term, lambda part: replacements.get(part, part), known=replacements)
