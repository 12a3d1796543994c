"""Translates torch's symbolic sizes (sympy expressions) to the compiler's indices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from buildtool.compiler.frontend.capture.size_search import symbol_of
from buildtool.compiler.frontend.torch_internals import bounds_of, expression_of, expressions_of, range_of
from buildtool.compiler.frontend.translation.builder import UNBOUNDED, Builder, Scalar, Unsupported, element_as
from buildtool.compiler.frontend.translation.float_sizes import exact_rounding
from buildtool.compiler.ir.index import Index, Symbol, as_index, ceil_divide, maximum, minimum, product, total
from buildtool.compiler.ir.value import Value, apply, cast, const, from_index, where
from buildtool.compiler.options import Extent

_RELATIONS = {"Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le"}
_MIRRORED = {"StrictGreaterThan": "lt", "GreaterThan": "le"}
_TO_INTEGER = {"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "rint"}


class UnknownSize(Unsupported):
    """An expression has a symbol that no operator has given a value yet."""


class SizeTranslator:
    def __init__(self, dims: Sequence[Symbol], b: Builder) -> None:
        self._dims, self._b = {dim.name: as_index(dim.low if dim.low == dim.high else dim) for dim in dims}, b
        self._known: dict[Any, Index] = {symbol_of(name): dim for name, dim in self._dims.items()}
        self._floats: dict[Any, Value] = {}

    def declared(self, extent: Extent, fixed: Mapping[str, int]) -> Index:
        return as_index(extent.at({**self._dims, **fixed}))

    def truth(self, condition: Any) -> Index:
        """1 where a condition on sizes holds, and 0 elsewhere."""
        return maximum(minimum(self._margin(condition) + 1, 1), 0)

    def _margin(self, condition: Any) -> Index:
        """It is negative just where the condition is false."""
        kind = type(condition).__name__
        if kind in ("And", "Or", "Not"):
            margins = list(map(self._margin, condition.args))
            return (
                -1 - margins[0] if kind == "Not" else functools.reduce(minimum if kind == "And" else maximum, margins)
            )
        if not isinstance(condition, sympy.Rel):
            return as_index(bool(condition) - 1)
        (left, below_left), (right, below_right) = map(self._ratio, condition.args)
        gap = right * below_left - left * below_right
        if any(symbol.from_data for symbol in gap.symbols):
            raise Unsupported(f"a branch on {condition}; compute the size with integers")
        equal = minimum(gap, -gap)
        return {"==": equal, "!=": -1 - equal, "<": gap - 1, "<=": gap, ">": -gap - 1, ">=": -gap}[condition.rel_op]

    def learn(self, traced: int | torch.SymInt, declared: Index) -> None:
        """Binds the backed symbol in an input's traced size to the recipe's dims."""
        if isinstance(traced, torch.SymInt):
            for expression in expressions_of(traced):
                if len(expression.free_symbols) == 1 and expression.is_polynomial() and sympy.degree(expression) == 1:
                    (symbol,) = expression.free_symbols
                    offset, scale = int(expression.subs(symbol, 0)), int(expression.coeff(symbol))
                    self._known.setdefault(symbol, (declared - offset) // scale)

    def learn_from_data(self, traced: Any, found: Scalar) -> None:
        """Binds the unbacked symbol of an operator's result to the value that its translation found."""
        if not isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool):
            return
        if isinstance(traced, torch.SymFloat):
            self._floats.setdefault(expression_of(traced), element_as(found, "float64"))
        elif isinstance(found, Index | int):
            for expression in expressions_of(traced):
                is_flag = isinstance(expression, sympy.Eq) and expression.rhs == 1
                if (symbol := expression.lhs if is_flag else expression).is_Symbol:
                    self._known.setdefault(symbol, as_index(found))

    def rename(self, old: Symbol, new: Index) -> None:
        """Replaces a symbol, in later translations, with another that has the same value."""
        self._known = {traced: new if index is old.index else index for traced, index in self._known.items()}

    @contextmanager
    def region(self) -> Iterator[None]:
        """Symbols that are bound in a branch or a loop go out of scope after it."""
        before = dict(self._known)
        yield
        self._known = before

    def index_or_range(self, traced: Any) -> Index | tuple[int, int]:
        if isinstance(traced, torch.SymBool):
            return 0, 1
        try:
            return self.index(traced)
        except UnknownSize:
            if not expression_of(traced).is_Symbol:
                raise
            bounds = bounds_of(traced)
            return int(max(bounds.lower, -UNBOUNDED)), int(min(bounds.upper, UNBOUNDED))

    def index(self, size: int | torch.SymInt) -> Index:
        return self._index(expression_of(size)) if isinstance(size, torch.SymInt) else as_index(size)

    def scalar(self, number: Any) -> Scalar:
        """A Python number where it is known now, an Index for a size, and a Value for anything else."""
        if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
            return number  # type: ignore[no-any-return]
        if isinstance(number, torch.SymInt):
            try:
                index = self.index(number)
            except Unsupported:
                return self.value(expression_of(number))
            return index if index.constant is None else index.constant
        return self.value(expression_of(number))

    def _index(self, expression: Any) -> Index:
        if expression in self._known:
            return self._known[expression]
        if expression.is_Integer:
            return as_index(int(expression))
        kind = type(expression).__name__
        if kind in _TO_INTEGER or kind in ("floor", "ceiling"):
            try:
                return self._rounded(kind, expression.args[0])
            except UnknownSize:
                raise
            except Unsupported:
                return self._known.setdefault(expression, self._as_python_rounds(kind, expression))
        if kind == "Symbol":
            raise UnknownSize("a size that depends on data")
        parts = [self._index(argument) for argument in expression.args]
        if kind in ("Add", "Mul"):
            return total(parts) if kind == "Add" else product(parts)
        if kind in ("Max", "Min"):
            return functools.reduce(maximum if kind == "Max" else minimum, parts)
        if kind in ("Pow", "PowByNatural") and (power := parts[1].constant) is not None and power >= 0:
            return product([parts[0]] * power)
        if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            top, bottom = parts
            sign = -1 if bottom.bounds[1] < 0 else 1
            return (top * sign) // (bottom * sign) if "Div" in kind else (top * sign) % (bottom * sign) * sign
        if kind == "Identity":
            return parts[0]
        raise Unsupported(f"the size {expression}")

    def _rounded(self, kind: str, inner: Any) -> Index:
        top, bottom = self._ratio(inner)
        if kind in ("CeilToInt", "ceiling"):
            return ceil_divide(top, bottom)
        if kind == "RoundToInt" or (kind == "TruncToInt" and top.bounds[0] < 0):
            raise Unsupported(f"the size {kind}({inner})")
        return top // bottom

    def _as_python_rounds(self, kind: str, expression: Any) -> Index:
        """An exact formula in integers where one is found. Otherwise the device computes it, and the host waits."""
        floats = (part for part in sympy.preorder_traversal(expression.args[0]) if not part.is_integer)
        leaves = {leaf for part in floats for leaf in part.args if leaf.is_integer and leaf.free_symbols}
        if any(not symbol.is_integer for symbol in expression.free_symbols):
            raise Unsupported("a size from a float in a tensor; round it there, as with .long().item()")
        sizes = {leaf: self._index(leaf) for leaf in leaves}
        if len(sizes) == 1 and (found := exact_rounding(expression, *next(iter(sizes.items())))):
            return found
        low, high = range_of(expression, {leaf: size.bounds for leaf, size in sizes.items()})
        value = apply(_TO_INTEGER.get(kind, "floor" if kind == "floor" else "ceil"), self.value(expression.args[0]))
        return self._b.measure(value, int(max(low, -UNBOUNDED)), int(min(high, UNBOUNDED)), "a size is out of range")

    def _ratio(self, expression: Any) -> tuple[Index, Index]:
        """A float expression as a quotient of indices, where double arithmetic rounds to the same integer."""
        kind = type(expression).__name__
        if kind == "ToFloat":
            return self._index(expression.args[0]), as_index(1)
        if expression.is_Number:
            top, bottom = (
                (expression.p, expression.q) if expression.is_Rational else float(expression).as_integer_ratio()
            )
            if bottom <= 1 << 16:
                return as_index(top), as_index(bottom)
        elif kind in ("Mul", "IntTrueDiv", "FloatTrueDiv", "Add"):
            (top, bottom), *others = (self._ratio(argument) for argument in expression.args)
            for above, below in others:
                if kind == "Add":
                    top, bottom = top * below + above * bottom, bottom * below
                else:
                    top, bottom = (top * above, bottom * below) if kind == "Mul" else (top * below, bottom * above)
            if bottom.bounds[0] > 0:
                return top, bottom
        elif expression.is_integer:
            return self._index(expression), as_index(1)
        raise Unsupported(f"a size computed in floating point from {expression}")

    def value(self, expression: Any) -> Value:
        kind = type(expression).__name__
        if expression in self._floats:
            return self._floats[expression]
        if kind == "Symbol" and not expression.is_integer:
            raise UnknownSize("a number that depends on data")
        if kind in ("BooleanTrue", "BooleanFalse"):
            return const(bool(expression), "bool")
        if kind == "Piecewise" and len(expression.args) == 2:  # a truth value as an integer
            (chosen, condition), (otherwise, _) = expression.args
            return where(self.value(condition), self.value(chosen), self.value(otherwise))
        if getattr(expression, "is_integer", False):
            try:
                return from_index(self._index(expression))
            except Unsupported:
                if kind in _TO_INTEGER:
                    return cast(apply(_TO_INTEGER[kind], cast(self.value(expression.args[0]), "float64")), "int64")
                raise
        if expression.is_Number:
            return const(float(expression), "float64")
        parts = [self.value(argument) for argument in expression.args]
        if kind in ("And", "Or", "Not"):
            return ~parts[0] if kind == "Not" else functools.reduce(getattr(operator, f"{kind.lower()}_"), parts)
        if not all(part.dtype == "int64" for part in parts) or not isinstance(expression, sympy.Rel):
            parts = [cast(part, "float64") for part in parts]
        if kind in _RELATIONS or kind in _MIRRORED:
            return apply(_RELATIONS[kind], *parts) if kind in _RELATIONS else apply(_MIRRORED[kind], *parts[::-1])
        if kind == "ToFloat":
            return parts[0]
        folded = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "Pow": "pow", "FloatPow": "pow"}
        if op := (folded | {"IntTrueDiv": "div", "FloatTrueDiv": "div"}).get(kind):
            return functools.reduce(lambda left, right: apply(op, left, right), parts)
        if kind.startswith("OpaqueUnaryFn_"):
            return apply(kind.removeprefix("OpaqueUnaryFn_"), parts[0])
        raise Unsupported(f"the scalar {expression}")
