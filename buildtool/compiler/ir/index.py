"""Integer polynomials over sizes and loop axes. Division and remainder round down, as in Python."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

from buildtool.compiler.ir.term import Mapper, Term, substitute
from buildtool.formats.aliases import released_name


class Atom(Term):
    """A factor of a polynomial's term."""

    @cached_property
    def index(self) -> Index:
        return Index((((self,), 1),))

    @cached_property
    def order(self) -> tuple[str, str, str]:
        return released_name(type(self).__name__), getattr(self, "name", ""), self.digest

    @property
    def bounds(self) -> tuple[int, int]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Symbol(Atom):
    """A size known only at run time: a dim, which the inputs' shapes give."""

    name: str
    low: int
    high: int
    multiple_of: int
    from_data = False

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset((self,))

    @property
    def bounds(self) -> tuple[int, int]:
        return self.low, self.high


@dataclass(frozen=True, eq=False)
class DataSymbol(Symbol):
    """A size that the run computes from data, as `nonzero` does. torch calls it an unbacked size."""

    from_data = True


@dataclass(frozen=True, eq=False)
class Axis(Atom):
    """A loop variable, from 0 to `extent - 1`."""

    name: str
    extent: Index

    @cached_property
    def index(self) -> Index:
        return ZERO if self.extent is ONE else Index((((self,), 1),))

    @cached_property
    def free_axes(self) -> frozenset[Axis]:
        return frozenset((self,))

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, max(self.extent.bounds[1] - 1, 0)

    def map(self, change: Mapper) -> Axis:
        return self


@dataclass(frozen=True, eq=False)
class Binary(Atom):
    """A divisor is positive wherever the result is used."""

    op: Literal["div", "mod", "min", "max"]
    left: Index
    right: Index

    @cached_property
    def bounds(self) -> tuple[int, int]:
        (low, high), (right_low, right_high) = self.left.bounds, self.right.bounds
        if self.op == "mod":
            return 0, max(min(right_high - 1, high) if low >= 0 else right_high - 1, 0)
        if self.op == "div":
            corners = [top // max(bottom, 1) for top in (low, high) for bottom in (right_low, right_high)]
            return min(corners), max(corners)
        pick = min if self.op == "min" else max
        return pick(low, right_low), pick(high, right_high)

    def map(self, change: Mapper) -> Index:
        left, right = change(self.left), change(self.right)
        if self.op in ("min", "max"):
            return _extreme(self.op, left, right)
        return floor_divide(left, right) if self.op == "div" else modulo(left, right)


@dataclass(frozen=True, eq=False)
class Indirect(Atom):
    """An integer read from data, clamped below `extent` so that no access can stray. A Check reports bad ones."""

    value: Term
    extent: Index

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, max(self.extent.bounds[1] - 1, 0)


Monomial = tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class Index(Term):
    """A sum of products of atoms, each with its coefficient, in a fixed order."""

    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def constant(self) -> int | None:
        if not self.terms:
            return 0
        return self.terms[0][1] if len(self.terms) == 1 and not self.terms[0][0] else None

    @property
    def atom(self) -> Atom | None:
        """The atom, if this is nothing else."""
        if len(self.terms) == 1 and self.terms[0][1] == 1 and len(self.terms[0][0]) == 1:
            return self.terms[0][0][0]
        return None

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """Inclusive, and not always tight."""
        total_low = total_high = 0
        for monomial, coefficient in self.terms:
            low = high = coefficient
            for atom in monomial:
                corners = [mine * theirs for mine in (low, high) for theirs in atom.bounds]
                low, high = min(corners), max(corners)
            total_low, total_high = total_low + low, total_high + high
        return total_low, total_high

    @cached_property
    def reach(self) -> int:
        """No part of this sum, in any order, is larger in size. A back end chooses its integers' width by it."""
        sides = (side for atom in self.atoms if isinstance(atom, Binary) for side in (atom.left, atom.right))
        terms = (abs(c) * math.prod(max(1, *map(abs, atom.bounds)) for atom in m) for m, c in self.terms)
        return max([sum(terms), *(side.reach for side in sides)])

    @cached_property
    def length(self) -> int:
        """How many atoms it has when it is written out, with shared parts repeated."""
        atoms = (atom for monomial, _ in self.terms for atom in monomial)
        return sum(1 + atom.left.length + atom.right.length if isinstance(atom, Binary) else 1 for atom in atoms)

    @cached_property
    def divisor(self) -> int:
        """A number that always divides this one; 0 for zero itself."""
        return math.gcd(*(c * math.prod(getattr(atom, "multiple_of", 1) for atom in m) for m, c in self.terms))

    def split(self, atom: Atom) -> tuple[Index, Index]:
        """`(factor, rest)` such that this is `factor * atom + rest`."""
        factor = [(_without(monomial, (atom,)), c) for monomial, c in self.terms if atom in monomial]
        return _collect(factor), Index(tuple(term for term in self.terms if atom not in term[0]))  # type: ignore[arg-type]

    def stride(self, axis: Axis) -> Index | None:
        """How much this grows with each step of `axis`, or None if that varies."""
        factor, rest = self.split(axis)
        return None if axis in factor.free_axes | rest.free_axes else factor

    def at(self, sizes: Mapping[str, int]) -> int:
        """The value of an index that has no axes."""
        return sum(c * math.prod(_atom_at(atom, sizes) for atom in monomial) for monomial, c in self.terms)

    def map(self, change: Mapper) -> Index:
        changed = {atom: change(atom) for atom in self.atoms}
        if all(new is old for old, new in changed.items()):
            return self
        return total(product([c, *(changed[atom] for atom in monomial)]) for monomial, c in self.terms)

    def __add__(self, other: IndexLike) -> Index:
        return _collect(self.terms + as_index(other).terms)

    def __mul__(self, other: IndexLike) -> Index:
        return _multiply(self, as_index(other))

    def __neg__(self) -> Index:
        return Index(tuple((monomial, -c) for monomial, c in self.terms))

    def __sub__(self, other: IndexLike) -> Index:
        return self + -as_index(other)

    def __rsub__(self, other: IndexLike) -> Index:
        return -self + other

    def __floordiv__(self, other: IndexLike) -> Index:
        return floor_divide(self, as_index(other))

    def __mod__(self, other: IndexLike) -> Index:
        return modulo(self, as_index(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return spell_index(self, _spell_atom, "*").replace(" + ", "+").replace(" - ", "-")


IndexLike = Index | Atom | int
Shape = tuple[Index, ...]
ZERO = Index(())
ONE = Index((((), 1),))


def as_index(value: IndexLike) -> Index:
    if isinstance(value, Index):
        return value
    if isinstance(value, Atom):
        return value.index
    return Index((((), int(value)),)) if value else ZERO


def total(parts: Iterable[IndexLike]) -> Index:
    return _collect([term for part in parts for term in as_index(part).terms])


def product(parts: Iterable[IndexLike]) -> Index:
    result = ONE
    for part in parts:
        result = _multiply(result, as_index(part))
    return result


def power_of_two(size: int) -> int:
    return 1 << (max(size, 1) - 1).bit_length()


def ceil_divide(top: IndexLike, bottom: IndexLike) -> Index:
    return (as_index(top) + bottom - 1) // bottom


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless layout. `order` lists dimensions from outermost to innermost; row-major by default."""
    strides, step = [ZERO] * len(shape), ONE
    for dimension in reversed(range(len(shape)) if order is None else order):
        strides[dimension], step = step, step * shape[dimension]
    return tuple(strides)


def flatten(indices: Sequence[IndexLike], strides: Sequence[Index]) -> Index:
    return _recombine(total(stride * index for index, stride in zip(indices, strides, strict=True)))


def unflatten(position: IndexLike, shape: Sequence[Index]) -> Shape:
    """The row-major coordinates of a position that lies inside `shape`."""
    steps = [as_index(position) // stride for stride in dense_strides(shape)]
    return tuple(
        ZERO if extent is ONE else step % extent if dimension else step
        for dimension, (step, extent) in enumerate(zip(steps, shape, strict=True))
    )


def first_step(offset: Index, axis: Axis) -> Index:
    """Also where the axis is several dimensions in one, and so has no stride."""
    return offset.stride(axis) or substitute(offset, {axis: ONE}) - substitute(offset, {axis: ZERO})


@lru_cache(maxsize=1 << 16)
def floor_divide(top: Index, bottom: Index) -> Index:
    if bottom is ONE:
        return top
    if bottom is ZERO:
        return ZERO
    if top.constant is not None and bottom.constant is not None:
        return as_index(top.constant // bottom.constant)
    whole, rest = _divide_exactly(top, bottom)
    if lies_below(rest, bottom):
        return whole
    if lies_below(rest + bottom, bottom):
        return whole - 1
    if common := _common_factor(rest, bottom):
        return whole + floor_divide(common.top, common.bottom)
    inner = rest.atom
    if isinstance(inner, Binary) and inner.op == "div":
        return whole + floor_divide(inner.left, inner.right * bottom)
    if isinstance(inner, Binary) and inner.op == "mod":
        count, left_over = _divide_exactly(inner.right, bottom)
        if left_over is ZERO:
            return whole + modulo(floor_divide(inner.left, bottom), count)
    return whole + Binary("div", rest, bottom)


@lru_cache(maxsize=1 << 16)
def modulo(top: Index, bottom: Index) -> Index:
    if bottom is ZERO or (bottom.constant and top.divisor % bottom.constant == 0):
        return ZERO
    if top.constant is not None and bottom.constant is not None:
        return as_index(top.constant % bottom.constant)
    _, rest = _divide_exactly(top, bottom)
    if lies_below(rest, bottom):
        return rest
    if lies_below(rest + bottom, bottom):
        return rest + bottom
    if common := _common_factor(rest, bottom):
        return modulo(common.top, common.bottom) * common.factor + common.small
    inner = rest.atom
    if isinstance(inner, Binary) and inner.op == "mod" and _divide_exactly(inner.right, bottom)[1] is ZERO:
        return modulo(inner.left, bottom)
    return Binary("mod", rest, bottom).index


def minimum(left: IndexLike, right: IndexLike) -> Index:
    return _extreme("min", as_index(left), as_index(right))


def maximum(left: IndexLike, right: IndexLike) -> Index:
    return _extreme("max", as_index(left), as_index(right))


def _extreme(op: Literal["min", "max"], left: Index, right: Index) -> Index:
    for smaller, larger in ((left, right), (right, left)):
        if never_negative(larger - smaller):
            return smaller if op == "min" else larger
    return Binary(op, *sorted((left, right), key=lambda side: side.digest)).index


def lies_below(index: Index, limit: Index) -> bool:
    """Whether `0 <= index < limit` can be proved."""
    return never_negative(index) and never_negative(limit - 1 - index)


@lru_cache(maxsize=1 << 16)
def never_negative(index: Index, patience: int = 12) -> bool:
    """Tries to prove `index >= 0` by moving one atom at a time to its worst value. False means only "not proved"."""
    low, high = index.bounds
    if low >= 0 or high < 0 or not patience:
        return low >= 0
    # Compound atoms go first, since what replaces them may cancel against the plain ones.
    for atom in sorted(index.atoms, key=lambda atom: (isinstance(atom, Symbol), not isinstance(atom, Binary))):
        factor, rest = index.split(atom)
        rising = never_negative(factor, patience - 1)
        if atom in factor.atoms or not (rising or never_negative(-factor, patience - 1)):
            continue
        return _worst_case_holds(atom, factor, rest, rising, patience - 1)
    return False


def _worst_case_holds(atom: Atom, factor: Index, rest: Index, rising: bool, patience: int) -> bool:
    def holds_at(value: IndexLike) -> bool:
        return never_negative(factor * value + rest, patience)

    if isinstance(atom, Symbol):
        return holds_at(atom.low if rising else atom.high)
    if isinstance(atom, Axis | Indirect):
        return holds_at(0 if rising else atom.extent - 1)
    assert isinstance(atom, Binary)
    if atom.op in ("min", "max"):
        sides = (holds_at(side) for side in (atom.left, atom.right))
        return all(sides) if rising == (atom.op == "min") else any(sides)
    if holds_at(atom.bounds[0 if rising else 1]):
        return True
    if atom.op == "mod":
        return not rising and holds_at(atom.right - 1)
    if rising and never_negative(atom.left, patience) and holds_at(0):
        return True
    if not rising and (ceiling := _largest_quotient(atom)) is not None and holds_at(ceiling):
        return True
    # Scaled by the divisor, the quotient lies between `left - right + 1` and `left`.
    scaled = atom.left - atom.right + 1 if rising else atom.left
    return atom.right.bounds[0] > 0 and never_negative(factor * scaled + (rest + 1) * atom.right - 1, patience)


def _largest_quotient(quotient: Binary) -> Index | None:
    axis = quotient.left.atom
    if not isinstance(axis, Axis):
        return None
    count, left_over = _divide_exactly(axis.extent, quotient.right)
    return count - 1 if left_over is ZERO else None


def _divide_exactly(top: Index, bottom: Index) -> tuple[Index, Index]:
    """`(whole, rest)` such that `top` is `whole * bottom + rest`."""
    if bottom is ZERO:
        return ZERO, top
    lead, scale = max(bottom.terms, key=lambda term: len(term[0]))
    parts = [(_without(monomial, lead), c // scale) for monomial, c in top.terms if c % scale == 0]
    whole = _collect([(monomial, c) for monomial, c in parts if monomial is not None])
    return whole, top - whole * bottom


@dataclass(frozen=True)
class _Common:
    """The dividend is `factor * top + small` with `0 <= small < factor`, and the divisor is `factor * bottom`."""

    factor: Index
    top: Index
    small: Index
    bottom: Index


def _common_factor(top: Index, bottom: Index) -> _Common | None:
    scale = math.gcd(*(c for _, c in bottom.terms))
    shared = [atom for atom in bottom.atoms if all(atom in monomial for monomial, _ in bottom.terms)]
    factors = [product([math.gcd(c, scale), *(atom for atom in shared if atom in m)]) for m, c in top.terms]
    for factor in sorted(dict.fromkeys(factors), key=lambda factor: -factor.bounds[1]):
        if factor is not ONE:
            large, small = _divide_exactly(top, factor)
            if lies_below(small, factor):
                return _Common(factor, large, small, _divide_exactly(bottom, factor)[0])
    return None


def _recombine(index: Index) -> Index:
    """Undoes `unflatten`: `x % d + d * (x // d)` is `x`."""
    remainders = [atom for atom in index.atoms if isinstance(atom, Binary) and atom.op == "mod"]
    for low in remainders:
        factor, rest = index.split(low)
        quotient = low.left // low.right
        merges = [(quotient, low.left)]
        merges += [(high.index, low.left % (low.right * high.right)) for high in remainders if high.left is quotient]
        for upper, merged in merges:
            wanted = factor * low.right * upper
            if wanted.terms and all(term in rest.terms for term in wanted.terms if term[0]):
                return _recombine(rest - wanted + factor * merged)
    return index


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in atoms:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _collect(terms: Iterable[tuple[Any, int]]) -> Index:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (not term[0], [atom.order for atom in term[0]]))
    return Index(tuple(kept))


@lru_cache(maxsize=1 << 16)
def _multiply(left: Index, right: Index) -> Index:
    result = _collect(
        (tuple(sorted(mine + theirs, key=lambda atom: atom.order)), a * b)
        for mine, a in left.terms
        for theirs, b in right.terms
    )
    # A size that is a multiple of d equals d * (size // d).
    for atom in result.atoms:
        if isinstance(atom, Binary) and atom.op == "div" and (divisor := atom.right.constant):
            factor, rest = result.split(atom)
            if atom.left.divisor % divisor == 0 and all(c % divisor == 0 for _, c in factor.terms):
                return Index(tuple((monomial, c // divisor) for monomial, c in factor.terms)) * atom.left + rest
    return result


def _atom_at(atom: Atom, sizes: Mapping[str, int]) -> int:
    if isinstance(atom, Symbol):
        return sizes[atom.name]
    assert isinstance(atom, Binary), f"{atom} is not a size"
    left, right = atom.left.at(sizes), atom.right.at(sizes)
    if atom.op in ("min", "max"):
        return min(left, right) if atom.op == "min" else max(left, right)
    return divmod(left, max(right, 1))[atom.op == "mod"]


def spell_index(index: Index, spell_atom: Mapper, times: str = " * ") -> str:
    """The polynomial in the notation that C and Python share."""
    text = ""
    for monomial, coefficient in sorted(index.terms, key=lambda term: (term[1] < 0, not term[0], -abs(term[1]))):
        factors = [spell_atom(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + times.join(factors)
    return text or "0"


def _spell_atom(atom: Atom) -> str:
    if isinstance(atom, Binary):
        if atom.op in ("min", "max"):
            return f"{atom.op}({atom.left}, {atom.right})"
        left, right = (f"{s}" if s.atom or s.constant is not None else f"({s})" for s in (atom.left, atom.right))
        return f"({left}{'//' if atom.op == 'div' else '%'}{right})"
    return str(getattr(atom, "name", None) or f"[{atom.value}]")  # type: ignore[attr-defined]
