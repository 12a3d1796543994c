"""Weights in small numbers: a step of 4 or 8 bits for each element, and a scale for each group along the depth."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from buildtool.compiler.ir.index import Index, Shape, as_index, ceil_divide
from buildtool.compiler.ir.panels import PANEL
from buildtool.compiler.ir.term import Term
from buildtool.compiler.ir.value import Load, Value, apply, cast, from_index, reinterpret

WeightKind = Literal["int4", "int8", "fp8"]  # the last is e4m3fn, and its steps are the numbers' bits

BLOCK = 32  # elements of the depth that are packed together. A group is whole blocks


@dataclass(frozen=True, eq=False)
class WeightFormat(Term):
    """An integer weight is `(step - zero) * scale`. Without `zeros`, the zero point is the middle of the range."""

    kind: WeightKind
    group: int
    scales: str  # their dtype
    zeros: str | None

    @property
    def bits(self) -> int:
        return 4 if self.kind == "int4" else 8

    @property
    def middle(self) -> int:
        return 0 if self.kind == "fp8" else 1 << self.bits - 1

    def decoded(self, step: Value, scale: Value, zero: Value | None) -> Value:
        if self.kind == "fp8":
            code = cast(step, "int32")
            bits = apply("shift_left", code & 0x7F, 20) | apply("shift_left", code & 0x80, 24)
            return reinterpret(bits, "float32") * 2.0**120 * scale
        return (cast(step, "float32") - (self.middle if zero is None else cast(zero, "float32"))) * scale


@dataclass(frozen=True, eq=False)
class Dequantised(Value):
    """A weight whose step lies `shift` bits up in `word`. GEMMs and GEMVs decode whole blocks, and others `plain`."""

    word: Load
    shift: Index
    scale: Load
    zero: Load | None
    format: WeightFormat
    dtype = "float32"

    @property
    def loads(self) -> tuple[Load, ...]:
        return self.word, self.scale, *([self.zero] if self.zero else [])

    @property
    def plain(self) -> Value:
        step = self.word >> cast(from_index(self.shift), "int32") & (1 << self.format.bits) - 1
        return self.format.decoded(step, self.scale, self.zero)


@dataclass(frozen=True)
class Packing:
    """Where the elements of [matrices, columns, depth] lie in 32-bit words.

    On a CPU, panels hold 16 columns side by side. A byte's low nibble is 4 elements before its high one, so that a
    mask or a shift gives the four bytes that one instruction sums. On a GPU each column is a row of words, in
    Marlin's manner: one mask gives two neighbours, and a thread's words hold just what the tensor cores want of it.
    """

    bits: int
    in_panels: bool

    def shape(self, matrices: Index, columns: Index, length: Index) -> Shape:
        """Of the words, or of the scales: `length` is how many one column has."""
        if self.in_panels:
            return matrices, ceil_divide(columns, PANEL), length, as_index(PANEL)
        return matrices, columns, length

    def place(self, matrix: Index, column: Index, at: Index) -> Shape:
        return (matrix, column // PANEL, at, column % PANEL) if self.in_panels else (matrix, column, at)

    def source(self, place: Shape) -> Shape:
        """The inverse of `place`."""
        return (place[0], place[1] * PANEL + place[3], place[2]) if self.in_panels else place

    def words(self, depth: Index) -> Index:
        return ceil_divide(depth, BLOCK) * self.bits

    def word_and_shift(self, depth: Index) -> tuple[Index, Index]:
        if self.in_panels:
            count = 32 // self.bits
            return depth // count, depth % 4 * 8 + depth % count // 4 * 4
        run = 2 * self.bits
        return depth // BLOCK * self.bits + depth % run // 2, depth % 2 * 16 + depth % BLOCK // run * self.bits

    def depth_at(self, word: Index, field: int) -> Index:
        """Which element a word holds `field * bits` bits up."""
        if self.in_panels:
            byte, nibble = divmod(field, 8 // self.bits)
            return word * (32 // self.bits) + 4 * nibble + byte
        half, plane = divmod(field, 16 // self.bits)
        return word // self.bits * BLOCK + word % self.bits * 2 + plane * 2 * self.bits + half
