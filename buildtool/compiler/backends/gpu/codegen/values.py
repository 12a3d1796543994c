"""Triton for a kernel's values and stores. An axis is a scalar or a block, and values broadcast over the blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from operator import mul

from buildtool.compiler.backends.c_text import size_name
from buildtool.compiler.backends.emitter import Emitter, Scope
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import (
    ZERO,
    Atom,
    Axis,
    Binary,
    Index,
    Indirect,
    Symbol,
    never_negative,
    power_of_two,
    product,
    spell_index,
    unflatten,
)
from buildtool.compiler.ir.kernel import Gemm, Kernel, Store
from buildtool.compiler.ir.term import Term, find, substitute
from buildtool.compiler.ir.value import TRUE, Apply, Const, FromIndex, Load, NonNegative, Reduce, Slot, Value
from buildtool.compiler.ir.weight_formats import BLOCK, Dequantised, Packing

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ANY_DTYPE = {"abs": "tl.abs", "max": "bt.maximum", "min": "bt.minimum", "where": "tl.where", "sigmoid": "bt.sigmoid"}
_ANY_DTYPE |= {op: f"bt.{op}" for op in ("quotient", "rest", "shift_left", "shift_right")}
_FLOAT32 = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn", "rsqrt": "tl.rsqrt", "exp": "tl.exp", "tanh": "bt.tanh"}
_FLOAT32 |= {op: f"bt.{op}" for op in ("gelu", "atan", "sinh", "asinh")}
_FOR_HALVES = {op: f"bt.{op}_for_halves" for op in ("erf", "exp", "gelu")} | {"sigmoid": "bt.quick_sigmoid"}
_TRITON_TYPES = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e4m3fnuz": "float8e4b8"}
_LONG_SUM = 128  # additions to one float32, beyond which it is kept in double
_LONGER_FOR_WINDOWS = 4
_UNROLLED = 9
_TILE_MARGIN = 1 << 24  # lanes past the end of a block still compute their indices


def triton_type(dtype: str) -> str:
    return f"tl.{_TRITON_TYPES.get(dtype, dtype)}"


def index_bits(kernel: Kernel) -> int:
    """32 only where the declared bounds prove that no index, nor any part of one, needs more."""
    indices = [*find(Index, kernel), product(axis.extent for axis in kernel.body.axes)]
    indices += [product(axis.extent for axis in part.axes) for part in find(Reduce, kernel)]
    return 32 if max(index.reach for index in indices) < 2**31 - _TILE_MARGIN else 64


def _is_quantised(kernel: Kernel) -> bool:
    return isinstance(kernel.body, Gemm) and kernel.body.arithmetic in ("int8", "fp8")


def has_coarse_results(kernel: Kernel) -> bool:
    """Whether all that it stores has 16 bits, or is rounded for the next 8-bit GEMM."""
    names = (
        {x.buffer for x in kernel.body.tile_stores} if isinstance(kernel.body, Gemm) else kernel.body.buffers_written
    )
    written = [kernel.dtypes[name] for name in names]
    return all(dtype in dtypes.HALVES or (_is_quantised(kernel) and dtypes.BYTES[dtype] == 1) for dtype in written)


def rounds_to_bytes(kernel: Kernel) -> bool:
    """Whether it is an 8-bit GEMM whose results all go to the next one. Its epilogue is then the limit."""
    written = (parameter.dtype for parameter in kernel.parameters if parameter.written)
    return _is_quantised(kernel) and all(dtype in ("int8", "float8_e4m3fn") for dtype in written)


def over(position: Axis, axes: tuple[Axis, ...]) -> dict[Axis, Index]:
    return dict(zip(axes, unflatten(position, [axis.extent for axis in axes]), strict=True))


def is_window(reduction: Reduce) -> bool:
    """A small reduction, such as a pooling window, which each thread is best left to loop over."""
    along, points = reduction.axes[-1], product(axis.extent for axis in reduction.axes).bounds[1]
    contiguous = any(part.index[0].stride(along) is product([]) for part in find(Load, reduction))
    return (
        points <= 4
        or bool(reduction.limits)
        or (points <= 128 and (len(reduction.axes) > 1 or (points <= 16 and not contiguous)))
    )


def independent_groups(reductions: Sequence[Reduce]) -> list[list[Reduce]]:
    """Those that can share a loop, and so their loads. A group comes after those whose results it needs."""
    groups: dict[tuple[tuple[Index, ...], frozenset[Reduce]], list[Reduce]] = {}
    for each in reductions:
        needed = frozenset(part for part in find(Reduce, each.body) if part.free_axes.isdisjoint(each.axes))
        groups.setdefault((tuple(axis.extent for axis in each.axes), needed), []).append(each)
    return [groups[key] for key in sorted(groups, key=lambda key: len(key[1]))]


def factors_of(value: Value) -> list[Value]:
    is_product = isinstance(value, Apply) and value.op == "mul"
    return [factor for part in value.arguments for factor in factors_of(part)] if is_product else [value]  # type: ignore[attr-defined]


def packed_product(reduction: Reduce) -> tuple[Dequantised, Value] | None:
    """The weight and the vector of a GEMV over whole rows in small numbers."""
    factors, depth = factors_of(reduction.body), reduction.axes[0]
    weights = [factor for factor in factors if isinstance(factor, Dequantised)]
    if reduction.op != "add" or len(reduction.axes) > 1 or len(weights) != 1 or depth.extent.divisor % BLOCK:
        return None
    (weight,), rest = weights, [factor for factor in factors if factor is not weights[0]]
    word, shift = Packing(weight.format.bits, False).word_and_shift(depth.index)
    row = weight.word.index[0] - word
    is_whole_row = weight.shift is shift and depth not in row.free_axes and row.free_axes and depth.extent.constant
    is_whole_row = is_whole_row and row.divisor % weight.format.bits == 0 and weight.word.guard is TRUE
    is_whole_row = is_whole_row and depth not in (weight.scale.index[0] - depth.index // weight.format.group).free_axes
    return (weight, functools.reduce(mul, rest)) if is_whole_row and any(depth in x.free_axes for x in rest) else None


class Values(Emitter):
    """In a kernel of rows, blocks are [rows, 1] or [1, columns], and a reduction runs across columns of its own."""

    def __init__(self, kernel: Kernel, rows: int = 0, most_columns: int = 0) -> None:
        super().__init__()
        self.kernel, self.bits = kernel, index_bits(kernel)
        self.slots: dict[str, str] = {}
        self.masks: dict[Axis, str] = {}  # for the axes whose blocks may overhang
        self.names: dict[Axis, str] = {}  # for those that go by another name for now
        self.early_lines: list[str] = []  # these may run before the previous kernel ends
        self.read_ahead: dict[Load, str] = {}
        self.row_sums: dict[Reduce, str] = {}  # in an epilogue
        self.streamed: set[str] = set()  # the weights of which each element is read once
        self._weights = {parameter.name for parameter in kernel.parameters if parameter.constant}
        self._rows, self._most_columns = rows, most_columns
        self._widths: dict[Axis, int] = {}
        self._is_coarse = is_coarse = has_coarse_results(kernel)
        self._float32 = _FLOAT32 | _FOR_HALVES if is_coarse else _FLOAT32
        self._rounds_to_bytes = rounds_to_bytes(kernel)
        self._contracts = isinstance(kernel.body, Gemm) and is_coarse
        self._float32 = self._float32 | {"gelu": "bt.gelu_for_bytes"} if self._rounds_to_bytes else self._float32

    # ---- PDL's prologue, which runs before the previous kernel ends ----

    def needs_only_weights(self, term: Term) -> bool:
        return term.buffers_read <= self._weights

    @contextmanager
    def early(self) -> Iterator[None]:
        """What is written here must touch no memory but weights, and use only names that were also made early."""
        top = self.scopes[0]
        later, top.lines = top.lines, self.early_lines
        yield
        top.lines = later

    # ---- axes ----

    def wide(self, expression: str) -> str:
        return expression if self.bits == 32 else f"tl.cast({expression}, tl.int64)"

    def bind_block(
        self, axis: Axis, start: str, size: int, shape: str = "", name: str | None = None, layout: str = ""
    ) -> None:
        """Gives an axis `size` consecutive positions. The subscript `shape` orients them. Gluon needs `layout`."""
        self.names[axis] = name = name or axis.name
        steps = self.wide(f"tl.arange(0, {size}{layout and f', {layout}'})")
        self.line(f"{name} = {'' if start == '0' else f'{start} + '}{steps}{shape}")
        self.masks.pop(axis, None)
        if axis.extent.divisor % size or axis.extent.bounds[0] == 0:
            self.masks[axis] = f"{name}_inside"
            self.line(f"{name}_inside = {name} < {self.index(axis.extent)}")

    @contextmanager
    def columns(self, extent: Index, splits: int = 1) -> Iterator[Axis]:
        """An axis across the columns. A row that fits one block needs no loop, so its passes share their loads.

        With `splits`, the block takes only the stretches that are its `split`'s turn.
        """
        axis = Axis(f"column_{extent.digest[:4]}", extent)
        width = min(power_of_two(extent.bounds[1]), self._most_columns)
        if width < extent.bounds[1] or splits > 1:
            self._widths[axis], first = width, f"split * {width}" if splits > 1 else "0"
            opening = f"for {axis.name}_start in range({first}, {self.index(extent)}, {splits * width}):"
            with self.block([opening], [axis]):
                self.bind_block(axis, f"{axis.name}_start", width, "[None, :]")
                yield axis
            return
        if axis not in self._widths:
            self._widths[axis] = width
            with self.hoisted(ZERO):
                self.bind_block(axis, "0", width, "[None, :]")
        yield axis

    @contextmanager
    def counting(self, axis: Axis, is_unrolled: bool, limit: Value | None = None) -> Iterator[None]:
        """A loop that each thread takes by itself, as far as the block's largest `limit`."""
        steps, end = "tl.static_range" if is_unrolled and axis.extent.constant else "range", self.index(axis.extent)
        if limit and steps == "range":
            end = self._named(Reduce("max", (axis,), limit), lambda: f"bt.largest({self.value(limit)}, {end})")
        with self.block([f"for {axis.name}_step in {steps}({end}):"], [axis]):
            self.line(f"{axis.name} = tl.cast({axis.name}_step, tl.int{self.bits})")
            yield

    def mask(self, axes: frozenset[Axis] | Sequence[Axis], guard: Value = TRUE) -> str:
        parts = sorted({self.masks[axis] for axis in axes if axis in self.masks})
        return " & ".join(parts if guard is TRUE else [*parts, self.value(guard)])

    # ---- spelling ----

    def index(self, index: Index) -> str:
        return spell_index(index, self._atom)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return size_name(atom)
        if isinstance(atom, Axis):
            return self.names.get(atom, atom.name)
        return self._named(atom, lambda: self._compound(atom))

    def _named(self, term: Term, spell: object) -> str:
        with self.hoisted(term) as scope:
            if term not in scope.names:
                scope.names[term] = self._assign(spell(), "at")  # type: ignore[operator]
            return scope.names[term]

    def _compound(self, atom: Atom) -> str:
        if isinstance(atom, Indirect):
            assert isinstance(atom.value, Value)
            clamped = f"tl.maximum(tl.minimum({self.value(atom.value)}, {self.index(atom.extent - 1)}), 0)"
            return f"{clamped}.to(tl.int{self.bits})"
        assert isinstance(atom, Binary)
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.op in ("min", "max"):
            return f"tl.{atom.op}imum({left}, {right})"
        right = right if never_negative(atom.right - 1) else f"tl.maximum({right}, 1)"
        if not never_negative(atom.left):
            return f"bt.floor_{atom.op}({left}, {right})"
        return f"({left}) {'//' if atom.op == 'div' else '%'} ({right})"

    def address(self, buffer: str, offset: Index) -> str:
        """What the innermost loop does not change is added outside it."""
        inner = self.scopes[-1].axes
        outer = Index(tuple(term for term in offset.terms if not any(atom.free_axes & inner for atom in term[0])))
        if len(self.scopes) > 1 and outer.free_axes and outer is not offset:
            return f"{buffer} + {self._named(outer, lambda: self.index(outer))} + ({self.index(offset - outer)})"
        return buffer if offset is ZERO else f"{buffer} + ({self.index(offset)})"

    def _assign(self, expression: str, stem: str = "v") -> str:
        name = self.fresh(stem)
        self.line(f"{name} = {expression}")
        return name

    def read(self, load: Load) -> str:
        """The load in the dtype that it is stored in."""
        if load in self.read_ahead:
            return self.read_ahead[load]
        address, mask = self.address(load.buffer, load.index[0]), self.mask(load.free_axes, load.guard)
        if load.buffer in self.streamed:
            return f"bt.load_once({address}, {mask or self.value(TRUE)})"
        return f"bt.load({address}, {mask})" if mask else f"tl.load({address})"

    def define(self, value: Value) -> str:
        if isinstance(value, Slot):
            return self.slots[value.name]
        if isinstance(value, Reduce) and value in self.row_sums:
            return self._assign(self.row_sums[value])
        if isinstance(value, Reduce):
            across = self._rows and not is_window(value) and value.free_axes.isdisjoint(self._widths)
            # A reduction that varies with a window's axis is inside that window's loop, where it stays serial too.
            across = bool(across) and len(self.scopes) == 1
            if across and self._most_columns >= BLOCK and (split := packed_product(value)):
                return self._sum_packed(value.axes[0], *split)
            return self._reduce([value], across)[0]
        return self._assign(self._expression(value))

    def _expression(self, value: Value) -> str:
        if isinstance(value, Const):
            return _full("()", value)
        if isinstance(value, FromIndex):
            return f"tl.cast({self.index(value.index)}, tl.int64)"
        if isinstance(value, NonNegative):
            return self._non_negative(value.index)
        if isinstance(value, Load):
            stored, read = self.kernel.dtypes[value.buffer], self.read(value)
            return f"bt.widen({read})" if stored in dtypes.NARROW else f"{read} != 0" if stored == "bool" else read
        assert isinstance(value, Apply)
        return self._apply(value)

    def _non_negative(self, index: Index) -> str:
        """Triton sees that `at < 32` is the same across a vector, but not that `31 - at >= 0` is."""
        for atom in (atoms[0] for atoms, coefficient in index.terms if coefficient == -1 and len(atoms) == 1):
            if (limit := index + atom.index + 1).divisor % 4 == 0:
                return f"{self._atom(atom)} < {self.index(limit)}"
        return f"{self.index(index)} >= 0"

    def _apply(self, operation: Apply) -> str:
        op, dtype = operation.op, operation.arguments[-1].dtype
        match operation:
            case Apply("add", (Apply("tanh" | "erf" as curve, (x,)), Const(1))) | Apply(
                "add", (Const(1), Apply("tanh" | "erf" as curve, (x,)))
            ) if self._is_coarse and dtype == "float32":  # as GELU is often spelled
                return f"bt.one_plus_{curve}({self.value(x)})"
        if self._contracts and (op, dtype) == ("add", "float32") and find(Slot, operation):
            # No other kernel has these sums, so none could get other bits for them.
            for term, addend in (operation.arguments, operation.arguments[::-1]):
                if isinstance(term, Apply) and term.op == "mul":
                    return f"bt.fma({', '.join(map(self.value, (*term.arguments, addend)))})"
        if op in _INFIX:
            has_variable = not all(isinstance(argument, Const) for argument in operation.arguments)
            left, right = ((has_variable and _literal(each)) or self.value(each) for each in operation.arguments)
            return f"{left} {_INFIX[op]} {right}"
        arguments = [self.value(argument) for argument in operation.arguments]
        first, listed = arguments[0], ", ".join(arguments)
        if op == "cast":
            # As on a CPU, a float wraps around a narrow integer and does not saturate.
            through = ".to(tl.int64)" if dtypes.is_float(dtype) and dtypes.BYTES[operation.dtype] < 4 else ""
            return f"{first}{through}.to({triton_type(operation.dtype)})"
        if (
            op in ("max", "min")
            and dtypes.is_float(dtype)
            and _is_zero(operation.arguments[1])
            and not self._rounds_to_bytes
        ):
            # The instructions rank -0 below 0, where a clamp keeps the zero that it was given.
            return f"tl.where({first} {'<' if op == 'max' else '>'} {arguments[1]}, {arguments[1]}, {first})"
        if op == "reinterpret":
            return f"{first}.to({triton_type(operation.dtype)}, bitcast=True)"
        if op == "neg":  # Triton's minus subtracts from zero, which loses a zero's sign
            return f"{first} * -1.0" if dtypes.is_float(dtype) else f"-{first}"
        if op == "not":
            return (
                f"{first} == 0"
                if dtype == "bool"
                else f"{first} ^ {self.value(Const(255 if dtype == 'uint8' else -1, dtype))}"
            )
        if op.startswith("round_"):
            return f"bt.widen(bt.narrow({first}, tl.{op.removeprefix('round_')}))"
        if function := (dtype == "float32" and self._float32.get(op)) or _ANY_DTYPE.get(op):
            return f"{function}({listed})"
        if op == "gelu":
            return f"{first} * 0.5 * (1 + bt.libdevice.erf({first} * {self.value(Const(math.sqrt(0.5), dtype))}))"
        return f"{first} / {arguments[1]}" if op == "div" else f"bt.libdevice.{op}({listed})"

    # ---- reductions ----

    def reduce_together(self, reductions: Sequence[Reduce], across: bool, splits: int = 1) -> list[str]:
        """Names the results of independent reductions, from one loop."""
        names = self._reduce(reductions, across, splits)
        self.scopes[0].names.update(zip(reductions, names, strict=True))
        return names

    def _reduce(self, reductions: Sequence[Reduce], across: bool, splits: int = 1) -> list[str]:
        first = reductions[0]
        points = product(axis.extent for axis in first.axes)
        width = min(power_of_two(points.bounds[1]), self._most_columns) if across else 1
        is_long = points.bounds[1] > _LONG_SUM * (width * splits if across else _LONGER_FOR_WINDOWS)
        neutrals = [_neutral_as_kept(each, is_long and not first.limits) for each in reductions]
        spread = width if across else max((self._widths.get(axis, 1) for axis in first.free_axes), default=1)
        shape = f"({self._rows}, {spread})" if self._rows else "position.shape"
        totals = [self._assign(_full(shape, neutral), "total") for neutral in neutrals]

        with ExitStack() as loops:
            bodies, mask = [each.body for each in reductions], ""
            if across:
                column = loops.enter_context(self.columns(points, splits))
                bodies = [substitute(each.body, over(column, each.axes)) for each in reductions]
                mask = self.mask([column])
            for axis in () if across else first.axes:
                loops.enter_context(
                    self.counting(axis, 0 < (points.constant or 0) <= _UNROLLED, first.limits.get(axis))
                )
            for reduction, body, total, neutral in zip(reductions, bodies, totals, neutrals, strict=True):
                part, op = _converted(self.value(body), reduction.dtype, neutral.dtype), reduction.op
                part = f"tl.where({mask}, {part}, {self.value(neutral)})" if mask else part
                if across and width >= points.bounds[1] and splits == 1:
                    self.line(f"{total} = tl.broadcast_to({part}, {total}.shape)")
                elif op in _INFIX:
                    self.line(f"{total} = {total} {_INFIX[op]} {part}")
                else:
                    self.line(f"{total} = {_ANY_DTYPE[op]}({total}, {part})")
        return [
            self._assign(_converted(f"bt.across_{each.op}({total})" if across else total, neutral.dtype, each.dtype))
            for each, total, neutral in zip(reductions, totals, neutrals, strict=True)
        ]

    def _sum_packed(self, depth: Axis, weight: Dequantised, vector: Value) -> str:
        """A GEMV over weights in small numbers, with a partial sum for each block."""
        width = min(power_of_two(depth.extent.bounds[1]), self._most_columns)
        total = self._assign(f"tl.zeros(({self._rows}, {width // BLOCK}), tl.float32)", "total")
        with self.columns(depth.extent) as column:
            is_whole = len(self.scopes) == 1
            with self.early() if is_whole and self.needs_only_weights(weight) else nullcontext():
                packed = self.packed_tile(weight, depth, "0" if is_whole else f"{column.name}_start", width, "int32")
            x = self.value(substitute(vector, {depth: column.index}))
            x = f"tl.where({mask}, {x}, 0.0)" if (mask := self.mask([column])) else x
            self.line(f"{total} += wo.block_sums({packed}, {x})")
        return self._assign(f"bt.across_add({total})")

    def packed_tile(self, weight: Dequantised, depth: Axis, first: str, width: int, words: str) -> str:
        """Loads `width` elements of each row from `first` on, as arguments for `device/weight_only`."""
        form, rows = weight.format, self.mask(weight.free_axes - {depth})
        blocks, loaded = -(-depth.extent.at({}) // BLOCK), []

        def read(element: Load, pointer: str, at: str, limit: int) -> None:
            start = self.address(element.buffer, substitute(element.index[0], {depth: ZERO}))
            places = self._assign(at, "at")
            mask = " & ".join(filter(None, [rows, f"({places} < {limit})" * bool(blocks * BLOCK % width)])) or "True"
            load = "bt.load_once" if element.buffer in self.streamed else "bt.load"
            loaded.append(self._assign(f"{load}({pointer.format(start)} + {places}, tl.full((), 1, tl.int1) & {mask})"))

        each = 8 * dtypes.BYTES[words] // form.bits
        places = f"{first} // {width} * {width // each} + tl.arange(0, {width // each})[None, :]"
        read(weight.word, f"tl.cast({{}}, tl.pointer_type(tl.{words}))", places, blocks * BLOCK // each)
        if form.group >= depth.extent.at({}) or form.group % width == 0:
            places = f"{first} // {form.group} + tl.arange(0, 1)[None, :]"
        elif width % form.group == 0:
            places = f"{first} // {width} * {width // form.group} + tl.arange(0, {width // form.group})[None, :]"
        else:
            places = f"({first} + tl.arange(0, {width // BLOCK})[None, :] * {BLOCK}) // {form.group}"
        for element in weight.loads[1:]:
            read(element, "{}", places, -(-depth.extent.at({}) // form.group))
        return ", ".join([*loaded, *["None"] * (weight.zero is None), repr(form.kind)])

    # ---- stores ----

    def stored(self, store: Store) -> str:
        """The store's value in its buffer's dtype."""
        value, dtype = self.value(self._before_narrowing(store)), self.kernel.dtypes[store.buffer]
        if dtype in dtypes.NARROW:
            return f"bt.narrow({value}, {triton_type(dtype)})"
        return f"{value}.to(tl.int8)" if dtype == "bool" else value

    def _before_narrowing(self, store: Store) -> Value:
        """NVIDIA's conversion to fp8 saturates by itself."""
        match store.value, self.kernel.dtypes[store.buffer]:
            case Apply("min", (Apply("max", (unclamped, Const(-448))), Const(448))), "float8_e4m3fn":
                return unclamped  # type: ignore[no-any-return]
        return store.value

    def store_all(self, stores: Sequence[Store], axes: Sequence[Axis]) -> None:
        for store in stores:  # a later value may read what an earlier store replaces
            self.value(self._before_narrowing(store))
        for store in stores:
            address, mask = self.address(store.buffer, store.index[0]), self.mask(axes, store.guard)
            if store.combine == "add" and store.value.dtype == "bool":
                mask = self.mask(axes, store.guard & store.value)
            elif store.combine == "max":
                pointer, condition, value = self.fresh("at"), self.fresh(), self.fresh()
                self.line(
                    f"{pointer}, {condition} = tl.broadcast({address}, {mask or self.value(TRUE)})",
                    f"{pointer}, {value} = tl.broadcast({pointer}, {self.stored(store)})",
                    f'tl.atomic_max({pointer}, {value}, {condition}, sem="relaxed")',
                )
                continue
            elif store.combine == "add":
                # Every point must add, also along an axis that nothing here varies with.
                everywhere = " & ".join(f"({self._atom(axis)} >= 0)" for axis in axes)
                self.line(
                    f"bt.store_sum({address}, {self.stored(store)}, {' & '.join(filter(None, [mask, everywhere]))})"
                )
                continue
            self.line(f"bt.store({address}, {self.stored(store)}, {mask or self.value(TRUE)})")


class LoopValues(Values):
    """Whatever needs only weights is computed early."""

    @contextmanager
    def hoisted(self, term: Term) -> Iterator[Scope]:
        with super().hoisted(term) as scope, self.early() if self.needs_only_weights(term) else nullcontext():
            yield scope


def _neutral_as_kept(reduction: Reduce, is_long: bool) -> Const:
    """Booleans are counted in integers, and long sums in doubles."""
    if reduction.dtype == "bool":
        return Const(int(reduction.neutral.value), "int32")
    is_doubled = is_long and (reduction.op, reduction.dtype) == ("add", "float32")
    return Const(reduction.neutral.value, "float64" if is_doubled else reduction.dtype)


def _converted(name: str, dtype: str, to: str) -> str:
    return name if dtype == to else f"{name}.to({triton_type(to)})"


def _is_zero(value: Value) -> bool:
    return isinstance(value, Const) and value.value == 0


def _literal(value: Value) -> str | None:
    """A number as Python writes it, where Triton would give it the dtype of the other operand and lose nothing."""
    if isinstance(value, Const) and value.dtype == "float32" and 1e-30 < abs(value.value) < 1e30:
        return repr(float(f"{value.value:.9g}"))
    return None


def _full(shape: str, constant: Const) -> str:
    number, dtype = constant.value, triton_type(constant.dtype)
    if not dtypes.is_float(constant.dtype):
        return f"tl.full({shape}, {int(number)}, {dtype})"
    if number == 0 and math.copysign(1, number) < 0:
        return f"tl.full({shape}, 0, {dtype}) * -1.0"
    return f"tl.full({shape}, {number if math.isfinite(number) else f'float({str(number)!r})'}, {dtype})"
