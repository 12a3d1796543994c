"""Writes values as statements, with common subexpressions shared and loop invariants hoisted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from buildtool.compiler.ir.index import Axis
from buildtool.compiler.ir.term import Term
from buildtool.compiler.ir.value import Value
from buildtool.compiler.ir.weight_formats import Dequantised


@dataclass
class Scope:
    axes: frozenset[Axis]
    lines: list[str] = field(default_factory=list)
    names: dict[Term, str] = field(default_factory=dict)


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Emitter:
    """A back end says how one value is spelled, in `define`."""

    def __init__(self) -> None:
        self.scopes = [Scope(frozenset())]
        self._variables = 0

    def define(self, value: Value) -> str:
        raise NotImplementedError

    def line(self, *lines: str) -> None:
        self.scopes[-1].lines.extend(lines)

    def fresh(self, stem: str = "v") -> str:
        self._variables += 1
        return f"{stem}{self._variables}"

    def value(self, value: Value) -> str:
        """The name of a variable, or a literal, that holds the value."""
        with self.hoisted(value) as scope:
            if value not in scope.names:
                scope.names[value] = self.value(value.plain) if isinstance(value, Dequantised) else self.define(value)
            return scope.names[value]

    @contextmanager
    def hoisted(self, term: Term) -> Iterator[Scope]:
        """Steps out of the loops that `term` does not depend on. Their text is not placed until they close."""
        scopes = self.scopes
        depth = max((n for n, scope in enumerate(scopes) if not scope.axes.isdisjoint(term.free_axes)), default=0)
        self.scopes = scopes[: depth + 1]
        try:
            yield scopes[depth]
        finally:
            self.scopes = scopes

    @contextmanager
    def block(self, opening: Iterable[str], axes: Iterable[Axis], closing: Iterable[str] = ()) -> Iterator[None]:
        scope = Scope(frozenset(axes))
        self.scopes.append(scope)
        yield
        self.scopes.pop()
        self.line(*opening, *indented(scope.lines), *closing)
