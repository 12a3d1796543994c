"""Finds the sizes within `dims` at which a condition holds, or shows that there are none."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import sympy

from buildtool.compiler.frontend.eager.examples import Sizes
from buildtool.compiler.frontend.torch_internals import may_hold
from buildtool.compiler.options import Dim

_BOX = 1 << 18  # points that are evaluated at once
_MOST_STEPS = 3000

_FOLDS: dict[str, Any] = {"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
_FOLDS |= {"And": np.logical_and, "Or": np.logical_or}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "StrictLessThan": np.less,
    "LessThan": np.less_equal,
    "StrictGreaterThan": np.greater,
    "GreaterThan": np.greater_equal,
    "Not": np.logical_not,
    "Abs": np.abs,
    "Where": np.where,
    "BitwiseFn_bitwise_and": np.bitwise_and,
    "BitwiseFn_bitwise_or": np.bitwise_or,
    "BitwiseFn_bitwise_xor": np.bitwise_xor,
    "Identity": lambda x: x,
    "ToFloat": lambda x: x * 1.0,
    "Pow": lambda x, y: np.power(x * 1.0 if np.any(y < 0) else x, y),
    "ModularIndexing": lambda x, y, z: x // y % z,
    "CeilDiv": lambda x, y: -(-x // y),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.true_divide),
    **dict.fromkeys(("PowByNatural", "FloatPow"), np.power),
    **dict.fromkeys(("floor", "FloorToInt"), np.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), np.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), np.trunc),
    "RoundToInt": np.rint,
    **{f"OpaqueUnaryFn_{name}": getattr(np, name) for name in ("sqrt", "log", "log2", "exp", "sin", "cos", "tanh")},
}


class Undecided(Exception):
    """The search could not cover all of `dims`."""


def symbol_of(dim: str) -> Any:
    return sympy.Symbol(dim, integer=True, nonnegative=True)


def holds_at(condition: Any, sizes: Sizes) -> bool:
    return bool(evaluate(condition, {symbol_of(name): np.int64(size) for name, size in sizes.items()}))


def sizes_where(condition: Any, dims: Sequence[Dim], descending: str | None = None) -> Iterator[Sizes]:
    """Sizes of the dims that the condition mentions, small ones first but for the dim `descending`.

    Branch and bound: interval arithmetic rules out whole boxes of sizes, and every point of the others is evaluated.
    """
    involved = sorted(
        (dim for dim in dims if symbol_of(dim.name) in condition.free_symbols), key=lambda dim: dim.name != descending
    )
    symbols = [symbol_of(dim.name) for dim in involved]
    whole = [range(dim.min, dim.max + 1, dim.multiple_of)[:: -1 if dim.name == descending else 1] for dim in involved]
    pending = [whole]
    for _ in range(_MOST_STEPS):
        if not pending:
            return
        box = pending.pop()
        if math.prod(map(len, box)) <= _BOX:
            grids = np.meshgrid(*(np.arange(r.start, r.stop, r.step) for r in box), indexing="ij", sparse=True)
            holds = evaluate(condition, dict(zip(symbols, grids, strict=True)))
            for point in np.argwhere(np.broadcast_to(holds, tuple(map(len, box)))):
                yield {dim.name: sizes[at] for dim, sizes, at in zip(involved, box, point, strict=True)}
        elif may_hold(condition, {s: (min(r[0], r[-1]), max(r[0], r[-1])) for s, r in zip(symbols, box, strict=True)}):
            at = max(range(len(box)), key=lambda at: len(box[at]))
            half = len(box[at]) // 2
            pending += ([*box[:at], part, *box[at + 1 :]] for part in (box[at][half:], box[at][:half]))
    raise Undecided


def evaluate(expression: Any, values: dict[Any, Any]) -> Any:
    if expression.is_Symbol:
        return values[expression]
    if expression in (sympy.true, sympy.false):
        return np.bool_(bool(expression))
    if expression.is_Number:
        return np.int64(int(expression)) if expression.is_Integer else np.float64(float(expression))
    kind = type(expression).__name__
    if kind == "Piecewise":
        choices, conditions = zip(*([evaluate(part, values) for part in p.args] for p in expression.args), strict=True)
        return np.select(conditions, choices)
    if kind not in _FOLDS and kind not in _FUNCTIONS:
        raise Undecided
    arguments = [evaluate(argument, values) for argument in expression.args]
    with np.errstate(all="ignore"):
        return functools.reduce(_FOLDS[kind], arguments) if kind in _FOLDS else _FUNCTIONS[kind](*arguments)
