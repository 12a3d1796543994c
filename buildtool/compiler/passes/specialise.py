"""A copy of an entry point for one size of a dim."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from buildtool.compiler.ir.graph import Function, Result
from buildtool.compiler.ir.index import Axis, Symbol, as_index
from buildtool.compiler.ir.term import Term


def specialised(function: Function, name: str, dim: Symbol, size: int) -> Function:
    @cache
    def fixed(term: Term) -> Any:
        if term is dim:
            return as_index(size)
        if dim not in term.symbols:
            return term
        return Axis(term.name, fixed(term.extent)) if isinstance(term, Axis) else term.map(fixed)

    def results(found: tuple[Result, ...]) -> tuple[Result, ...]:
        return tuple(replace(result, formula=fixed(result.formula)) for result in found)

    nodes = tuple(
        replace(node, shape=tuple(map(fixed, node.shape)), operation=fixed(node.operation)) for node in function.nodes
    )
    return Function(name, function.inputs, nodes, results(function.outputs), results(function.mutations))
