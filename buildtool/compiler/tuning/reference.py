"""What a kernel should write, worked out with NumPy at a sample of its points. It shares no code with a back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import Atom, Axis, Binary, Index, Indirect, Symbol, product
from buildtool.compiler.ir.kernel import Attention, Contraction, Kernel
from buildtool.compiler.ir.term import Term, find
from buildtool.compiler.ir.value import Apply, Const, FromIndex, Load, NonNegative, Reduce, Slot, Value, cast

_MOST_POINTS, _MOST_WORK = 96, 1 << 19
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


def narrowed(values: Any, dtype: str) -> np.ndarray:
    """Values as a buffer holds them. NumPy has no bfloat16, so that is its bits."""
    if dtype != "bfloat16":
        return np.asarray(values).astype(dtype)
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def widened(stored: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        stored = (np.asarray(stored).astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float64) if dtypes.is_float(dtype) else stored


def make_arrays(kernel: Kernel, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Every array's length comes from the one choice of sizes that the kernel's indices will use too."""
    generator = np.random.default_rng(0)
    body, arrays = kernel.body, {}
    for parameter in kernel.parameters:
        count = parameter.elements.at(sizes)
        pattern = min(count, 65521)  # a prime, so that no stride meets the same values again
        values: np.ndarray
        if parameter.dtype in ("int8", "uint8", "int16"):  # a quantised operand
            values = generator.integers(0 if parameter.dtype == "uint8" else -127, 128, pattern)
        elif not dtypes.is_float(parameter.dtype):
            values = generator.random(pattern) < 0.9
        elif parameter.written:
            values = np.full(pattern, np.nan)
        elif isinstance(body, Contraction) and parameter.name == body.right.buffer:
            values = generator.standard_normal(pattern) / math.sqrt((body.tap.extent * body.depth.extent).at(sizes))
        else:
            values = generator.standard_normal(pattern)
        arrays[parameter.name] = np.resize(narrowed(values, parameter.dtype), count)
    return arrays


class Reference:
    def __init__(self, kernel: Kernel, sizes: Mapping[str, int], arrays: Mapping[str, np.ndarray]) -> None:
        self._kernel, self._sizes, self._arrays = kernel, sizes, arrays
        body, generator = kernel.body, np.random.default_rng(1)
        inner = {axis for axis in find(Axis, body) if axis not in body.axes}
        loops = [part.axes for part in find(Reduce, body)] or [tuple(inner)]
        work = max(product(axis.extent for axis in axes).at(sizes) for axes in loops)
        count = max(min(_MOST_POINTS, _MOST_WORK // max(work, 1)), 2)
        points: dict[Term, Any] = {}
        for axis in body.axes:
            extent = axis.extent.at(sizes)
            points[axis] = np.r_[0, extent - 1, generator.integers(0, extent, count - 2)]
        self._expected = []
        with np.errstate(all="ignore"):
            for store in body.stores:
                parts = (self._evaluate(part, points, 1) for part in (store.index[0], store.value, store.guard))
                offsets, values, made, _ = np.broadcast_arrays(*parts, np.empty(count))
                self._expected.append((store.buffer, offsets[made], values[made]))
        rounds = not set(dtypes.HALVES).isdisjoint(kernel.dtypes.values()) or getattr(body, "arithmetic", "") == "tf32"
        self._tolerance = 3e-2 if rounds else 1e-3

    def disagreement(self, written: Mapping[str, np.ndarray]) -> str | None:
        for name, offsets, expected in self._expected:
            found = widened(written[name][offsets], self._kernel.dtypes[name]).astype(float)
            finite = np.abs(expected[np.isfinite(expected)].astype(float))
            slack = self._tolerance * (finite.mean() if finite.size else 0)
            close = np.isclose(found, expected, self._tolerance, slack, equal_nan=True)
            if not close.all():
                at = int(np.argmin(close))
                return f"{name}[{offsets[at]}] is {found[at]:.6g} and should be {expected[at]:.6g}"
        return None

    def _evaluate(self, term: Term, known: dict[Term, Any], rank: int) -> Any:
        """`known` starts with the axes' positions. Each enclosing loop has one of the `rank` array dimensions."""
        if term not in known:
            known[term] = self._compute(term, known, rank)
        return known[term]

    def _compute(self, term: Term, known: dict[Term, Any], rank: int) -> Any:
        def of(part: Term) -> Any:
            return self._evaluate(part, known, rank)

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
                found = widened(self._arrays[buffer][np.where(of(guard), of(offset), 0)], self._kernel.dtypes[buffer])
                return np.where(of(guard), found, np.zeros((), found.dtype))
            case Apply(op, arguments, dtype):
                result = (_FUNCTIONS.get(op) or getattr(np, op))(*map(of, arguments))
                return np.asarray(result).astype(float if dtypes.is_float(dtype) else dtype)
            case Reduce(op, axes, body):
                (values,) = self._over(axes, known, rank, body)
                combine: Any = _FUNCTIONS.get(op, np.add)
                return combine.reduce(values, tuple(range(len(axes))), values.dtype, initial=term.neutral.value)
        assert isinstance(term, Slot), f"{term} has no position"
        return self._slot(term, known, rank)

    def _over(self, axes: tuple[Axis, ...], known: dict[Term, Any], rank: int, *values: Value) -> list[Any]:
        """Values at every point of some more axes, which become the leading dimensions."""
        inner: dict[Term, Any] = {
            term: at for term, at in known.items() if isinstance(term, Atom) and term.free_axes.isdisjoint(axes)
        }
        for number, axis in enumerate(reversed(axes)):
            inner[axis] = np.arange(axis.extent.at(self._sizes)).reshape(-1, *[1] * (rank + number))
        results = [self._evaluate(value, inner, rank + len(axes)) for value in values]
        return list(np.broadcast_arrays(*results, *(inner[axis] for axis in axes))[: len(values)])

    def _slot(self, slot: Slot, known: dict[Term, Any], rank: int) -> Any:
        body = self._kernel.body
        if isinstance(body, Contraction):
            term = cast(body.left, "float32") * cast(body.right, "float32")
            return self._evaluate(Reduce("add", (body.tap, body.depth), term), known, rank)
        assert isinstance(body, Attention)
        if slot.name == "product":
            return self._evaluate(Reduce("add", (body.depth,), body.query * body.key), known, rank)
        scores, values = self._over((body.key_axis,), known, rank, body.score, body.value)
        shares = np.exp(scores - scores.max(0))
        result = (shares * values).sum(0) / shares.sum(0)
        return np.where(np.isneginf(scores.max(0)), 0, result) if body.zero_masked_rows else result
