"""The IR's values, worked out with NumPy. It shares no code with a back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from buildtool.compiler.backends.repeated import Elements
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import Atom, Axis, Binary, Index, Indirect, Symbol
from buildtool.compiler.ir.term import Term
from buildtool.compiler.ir.value import Apply, Const, FromIndex, Load, NonNegative, Reduce, Slot, Value
from buildtool.compiler.ir.weight_formats import Dequantised

_erf = np.vectorize(math.erf, otypes=[float])
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "neg": np.negative},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "max": np.maximum, "min": np.minimum},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power, "rest": np.fmod},
    **{"shift_left": np.left_shift, "shift_right": np.right_shift, "cast": np.asarray, "erf": _erf},
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "erfc": lambda x: 1 - _erf(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "lgamma": np.vectorize(lambda x: math.inf if x <= 0 and x == int(x) else math.lgamma(x), otypes=[float]),
    "round_bfloat16": lambda x: widened(narrowed(x, "bfloat16"), "bfloat16"),
    "round_float16": lambda x: np.asarray(x).astype(np.float16),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def _fp8_values(dtype: str) -> np.ndarray:
    codes, unsigned_zero = np.arange(256), dtype.endswith("uz")
    exponent, fraction = codes >> 3 & 15, codes & 7
    sizes = np.ldexp(fraction / 8 + (exponent > 0), np.maximum(exponent, 1) - 7 - unsigned_zero)
    return np.where(codes == 128 if unsigned_zero else codes & 127 == 127, np.nan, np.where(codes < 128, sizes, -sizes))


def narrowed(values: Any, dtype: str) -> np.ndarray:
    """Values as a buffer holds them. NumPy has no bfloat16, so that is its bits; likewise for fp8."""
    if dtype in dtypes.FP8:
        table = _fp8_values(dtype)
        codes = np.argsort(table, kind="stable")[: np.isfinite(table).sum()]
        nearest = codes[np.searchsorted((table[codes[1:]] + table[codes[:-1]]) / 2, np.nan_to_num(values))]
        return np.where(np.isnan(values), np.isnan(table).argmax(), nearest).astype(np.uint8)
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype)
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def widened(stored: np.ndarray, dtype: str) -> np.ndarray:
    if dtype in dtypes.FP8:
        return _fp8_values(dtype)[stored]
    if dtype == "bfloat16":
        stored = (np.asarray(stored).astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64) if dtypes.is_float(dtype) else stored


class Evaluator:
    def __init__(self, sizes: Mapping[str, int], arrays: Mapping[str, Elements], stored: Mapping[str, str]) -> None:
        self._sizes, self._arrays, self._stored = sizes, arrays, stored

    def evaluate(self, term: Term, known: dict[Term, Any], rank: int) -> Any:
        """`known` starts with the axes' positions. Each enclosing loop has one of the `rank` array dimensions."""
        if term not in known:
            known[term] = self._compute(term, known, rank)
        return known[term]

    def _compute(self, term: Term, known: dict[Term, Any], rank: int) -> Any:
        def of(part: Term) -> Any:
            return self.evaluate(part, known, rank)

        match term:
            case Symbol():
                return self._sizes[term.name]
            case Index():
                return np.asarray(sum(c * math.prod(map(of, monomial)) for monomial, c in term.terms), np.int64)
            case Binary(op, left, right):
                functions = {"div": np.floor_divide, "mod": np.mod, "min": np.minimum, "max": np.maximum}
                return functions[op](of(left), of(right))
            case Indirect(value, extent):
                return np.clip(of(value), 0, max(of(extent) - 1, 0))
            case FromIndex(index):
                return of(index)
            case NonNegative(index):
                return of(index) >= 0
            case Const(value, dtype):
                return np.asarray(value, float if dtypes.is_float(dtype) else dtype)
            case Load(buffer, _, (offset,), guard):
                places = np.where(of(guard), of(offset), 0)
                if places.size and places.min() < 0:  # NumPy refuses only those past the end
                    raise IndexError(f"a load reaches before {buffer}")
                found = widened(self._arrays[buffer][places], self._stored[buffer])
                return np.where(of(guard), found, np.zeros((), found.dtype))
            case Dequantised():
                return of(term.plain)
            case Apply("reinterpret", (argument,), dtype):
                return widened(np.asarray(of(argument)).astype(argument.dtype).view(dtype), dtype)
            case Apply(op, arguments, dtype):
                result = (_FUNCTIONS.get(op) or getattr(np, op))(*map(of, arguments))
                return np.asarray(result).astype(float if dtypes.is_float(dtype) else dtype)
            case Reduce(op, axes, body):
                (values,) = self.over(axes, known, rank, body)
                combine: Any = _FUNCTIONS.get(op, np.add)
                return combine.reduce(values, tuple(range(len(axes))), values.dtype, initial=term.neutral.value)
        assert isinstance(term, Slot), f"{term} has no position"
        return self._slot(term, known, rank)

    def over(self, axes: tuple[Axis, ...], known: dict[Term, Any], rank: int, *values: Value) -> list[Any]:
        """Values at every point of some more axes, which become the leading dimensions."""
        inner: dict[Term, Any] = {
            term: at for term, at in known.items() if isinstance(term, Atom) and term.free_axes.isdisjoint(axes)
        }
        for number, axis in enumerate(reversed(axes)):
            inner[axis] = np.arange(axis.extent.at(self._sizes)).reshape(-1, *[1] * (rank + number))
        results = [self.evaluate(value, inner, rank + len(axes)) for value in values]
        return list(np.broadcast_arrays(*results, *(inner[axis] for axis in axes))[: len(values)])

    def _slot(self, slot: Slot, known: dict[Term, Any], rank: int) -> Any:
        raise NotImplementedError
