"""How large an index can be before the sizes that depend on data are known, and how large it typically is."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from buildtool.compiler.ir.index import ZERO, Atom, Axis, Binary, Index, Symbol, as_index, maximum, minimum, product

Range = tuple[Index, Index]

_TYPICAL_SIZE = 61


def typical(size: Index) -> int:
    """A size to weigh choices by. It comes from the declared bounds alone, so the program depends on nothing else."""
    return size.at({symbol.name: min(max(_TYPICAL_SIZE, symbol.low, 1), symbol.high) for symbol in size.symbols})


def points(axes: Sequence[Axis]) -> int:
    return typical(product(axis.extent for axis in axes))


def largest(index: Index, limits: Mapping[Symbol, Index]) -> Index:
    """An upper bound without the symbols in `limits`. It is not the index at their limits: think of `n - count`."""
    return _range(index, limits)[1]


def _range(index: Index, limits: Mapping[Symbol, Index]) -> Range:
    if index.symbols.isdisjoint(limits):
        return index, index
    total_low = total_high = ZERO
    for monomial, coefficient in index.terms:
        low = high = as_index(coefficient)
        for atom in monomial:
            low, high = _span(mine * theirs for mine in (low, high) for theirs in _atom_range(atom, limits))
        total_low, total_high = total_low + low, total_high + high
    return total_low, total_high


def _atom_range(atom: Atom, limits: Mapping[Symbol, Index]) -> Range:
    if atom.symbols.isdisjoint(limits):
        return atom.index, atom.index
    if isinstance(atom, Symbol):
        return as_index(atom.low), largest(limits[atom], limits)
    assert isinstance(atom, Binary)
    left, right = _range(atom.left, limits), _range(atom.right, limits)
    if atom.op == "mod":
        return ZERO, maximum(right[1] - 1, 0)
    if atom.op == "div":
        return _span(top // maximum(bottom, 1) for top in left for bottom in right)
    pick = minimum if atom.op == "min" else maximum
    return pick(left[0], right[0]), pick(left[1], right[1])


def _span(corners: Iterable[Index]) -> Range:
    distinct = list(dict.fromkeys(corners))
    return functools.reduce(minimum, distinct), functools.reduce(maximum, distinct)
