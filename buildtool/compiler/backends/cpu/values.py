"""C for a kernel's values and stores.

A vectorised axis becomes `first + lane`. What depends on the lane is a vector if it is float32 or bool, and an array
otherwise. Anything without a vector form is computed in a loop over the lanes, so every value has some form.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from buildtool.compiler.backends.c_text import c_index, c_type
from buildtool.compiler.backends.cpu.scalars import INFIX, VECTOR_FUNCTIONS, literal, scalar_type, spell
from buildtool.compiler.backends.emitter import Emitter
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ONE, ZERO, Atom, Axis, Index, Indirect, as_index, ceil_divide, product
from buildtool.compiler.ir.kernel import Kernel, Store
from buildtool.compiler.ir.term import Term, find, substitute
from buildtool.compiler.ir.value import TRUE, Apply, Const, FromIndex, Load, NonNegative, Reduce, Slot, Value

_VECTORS = {"float32": "vfloat", "bool": "vmask"}
_LONG_SUM = 128  # additions to one float32, from which on it is kept in double
_UNROLLED = 7
_QUANTISED = ("int8", "uint8", "int16")


class Values(Emitter):
    def __init__(self, kernel: Kernel, lanes: int) -> None:
        super().__init__()
        self.kernel, self.lanes = kernel, lanes
        self.slot_address = ""  # of the current lane 0, in a block of results
        self._counts: dict[Axis, str] = {}  # for each lane axis, how many of its lanes are in use

    # ---- loops ----

    @contextmanager
    def loop(self, axis: Axis, start: str = "0", end: str | None = None, unroll: bool = False) -> Iterator[None]:
        count = axis.extent.constant
        opening = [f"#pragma GCC unroll {count}"] if unroll and count and count <= _UNROLLED else []
        opening.append(
            f"for (int64_t {axis.name} = {start}; {axis.name} < {end or self.index(axis.extent)}; {axis.name}++) {{"
        )
        with self.block(opening, [axis], ["}"]):
            yield

    @contextmanager
    def vector_loop(self, axis: Axis, start: str = "0", end: str | None = None) -> Iterator[dict[Axis, Index]]:
        """Loops over whole vectors from `start` to `end`. Yields what to substitute for the axis."""
        vector = Axis(f"{axis.name}_vector", ceil_divide(axis.extent, self.lanes))
        lane = Axis(f"{axis.name}_lane", as_index(self.lanes))
        name, even = vector.name, axis.extent.divisor % self.lanes == 0
        self._counts[lane] = "BT_LANES" if even else f"{axis.name}_count"
        opening = f"for (int64_t {name} = {start}; {name} < {end or self.index(vector.extent)}; {name}++) {{"
        with self.block([opening], [vector, lane], ["}"]):
            if not even:
                left = self.index(axis.extent - vector.index * self.lanes)
                self.line(f"const int {axis.name}_count = bt_min({left}, BT_LANES);")
            yield {axis: vector.index * self.lanes + lane}

    def vectorises(self, axis: Axis, *terms: Term) -> bool:
        """Not if a reduction inside reads contiguously along its own axis and with a stride along this one."""
        for reduction in find(Reduce, *terms):
            loads = [part.index[0] for part in find(Load, reduction) if axis in part.free_axes]
            along = reduction.axes[-1]
            if along.extent.bounds[1] > _UNROLLED and any(
                at.stride(along) is ONE is not at.stride(axis) for at in loads
            ):
                return False
        return axis.extent.bounds[1] > 1

    # ---- spelling ----

    def lane_of(self, term: Term) -> Axis | None:
        return next((axis for axis in term.free_axes if axis in self._counts), None)

    def index(self, index: Index) -> str:
        """Inside a loop over the lanes, if it depends on one."""

        def spell_atom(atom: Atom) -> str:
            if isinstance(atom, Indirect):
                assert isinstance(atom.value, Value)
                return f"bt_clamp({self.element(atom.value)}, {self.index(atom.extent)})"
            assert isinstance(atom, Axis)
            # Sizes and loop variables have 64 bits. A lane has 32, which the C compiler vectorises better.
            return atom.name if atom not in self._counts else "lane" if index.reach < 2**31 else "(int64_t)lane"

        return c_index(index, spell_atom, lambda part: self.element(FromIndex(part)))

    def address(self, buffer: str, offset: Index) -> str:
        """Adds the offset a loop at a time, so that divisions stay outside the loops that do not need them."""
        inner = self.scopes[-1].axes
        outer = Index(tuple(term for term in offset.terms if not any(atom.free_axes & inner for atom in term[0])))
        if len(self.scopes) > 1 and len(outer.terms) > 1 and outer is not offset:
            return f"{buffer} + {self.value(FromIndex(outer))} + {self.index(offset - outer)}"
        return buffer if offset is ZERO else f"{buffer} + ({self.index(offset)})"

    def element(self, value: Value) -> str:
        """The value as a scalar: inside a loop over the lanes, if it depends on one."""
        name = self.value(value)
        if not self.lane_of(value):
            return name
        return f"({name}[lane] != 0)" if value.dtype == "bool" else f"{name}[lane]"

    def vector(self, value: Value) -> str:
        name = self.value(value)
        return name if self.lane_of(value) else f"{'v_all' if value.dtype == 'bool' else 'v_splat'}({name})"

    def _assign(self, kind: str, expression: str) -> str:
        name = self.fresh()
        self.line(f"const {kind} {name} = {expression};")
        return name

    def _declare_lanes(self, dtype: str) -> str:
        name = self.fresh()
        self.line(f"{_VECTORS[dtype]} {name} = {{0}};" if dtype in _VECTORS else f"{c_type(dtype)} {name}[BT_LANES];")
        return name

    def _set_lanes(self, name: str, dtype: str, expression: str) -> None:
        self.line(f"BT_EACH_LANE(lane) {name}[lane] = {f'-({expression})' if dtype == 'bool' else expression};")

    def define(self, value: Value) -> str:
        if isinstance(value, Const):
            return literal(value)
        if isinstance(value, Reduce):
            return self._reduce(value)
        lane = self.lane_of(value)
        if lane is None:
            return self._assign(scalar_type(value.dtype), self._scalar(value, ""))
        if whole := self._whole_vector(value, lane):
            return self._assign(_VECTORS[value.dtype], whole)
        expression = self._scalar(value, f"lane < {self._counts[lane]}")
        name = self._declare_lanes(value.dtype)
        self._set_lanes(name, value.dtype, expression)
        return name

    def _scalar(self, value: Value, in_use: str) -> str:
        if isinstance(value, FromIndex):
            return self.index(value.index)
        if isinstance(value, NonNegative):
            return f"{self.index(value.index)} >= 0"
        if isinstance(value, Apply):
            return spell(value, [self.element(argument) for argument in value.arguments])
        assert isinstance(value, Load)
        stored, read = self.kernel.dtypes[value.buffer], f"{value.buffer}[{self.index(value.index[0])}]"
        read = f"bt_widen_{stored}({read})" if stored in dtypes.NARROW else f"{read} != 0" if stored == "bool" else read
        condition = self._condition(value.guard, in_use)
        return f"{condition} ? {read} : 0" if condition else read

    def _condition(self, guard: Value, in_use: str) -> str:
        parts = ["" if in_use.endswith("BT_LANES") else in_use, "" if guard is TRUE else self.element(guard)]
        return " && ".join(part for part in parts if part)

    def _whole_vector(self, value: Value, lane: Axis) -> str | None:
        if isinstance(value, Slot):
            return f"v_load_float32({self.slot_address}{' + b.stride / 2' * (value.name == 'product1')}, BT_LANES)"
        if isinstance(value, NonNegative):
            step, start = value.index.stride(lane), value.index.split(lane)[1]
            if step is ONE:
                return f"~v_first({self.index(-start)})"
            return f"v_first({self.index(start + 1)})" if step is -ONE else None
        if isinstance(value, Load):
            return self._vector_load(value, lane)
        if not isinstance(value, Apply) or any(part.dtype not in _VECTORS for part in (value, *value.arguments)):
            return None
        op, floats = value.op, value.arguments[-1].dtype == "float32"
        if op == "cast":
            return f"(vfloat)({self.vector(value.arguments[0])} & (vint)v_splat(1))"
        if op not in (*INFIX, *VECTOR_FUNCTIONS, "neg", "not", "where") or (op in ("lt", "le") and not floats):
            return None
        arguments = [self.vector(argument) for argument in value.arguments]
        if op in INFIX:
            return f" {INFIX[op]} ".join(arguments)
        if op in ("neg", "not"):
            return f"{'-' if floats else '~'}{arguments[0]}"
        return f"v_{op}({', '.join(arguments)})" if floats else "({0} & {1}) | (~{0} & {2})".format(*arguments)

    def _vector_load(self, load: Load, lane: Axis) -> str | None:
        stored, offset, count = self.kernel.dtypes[load.buffer], load.index[0], self._counts[lane]
        step, start = offset.stride(lane), offset.split(lane)[1]
        if load.dtype not in _VECTORS or stored in dtypes.FP8 or step is None or self.lane_of(load.guard):
            return None
        if step is ONE:
            read = f"v_load_{stored}({self.address(load.buffer, start)}, {count})"
        elif stored == "float32" and max(map(abs, step.bounds)) * self.lanes < 2**29:
            read = f"v_gather({self.address(load.buffer, start)}, {self.index(step)}, {count})"
        else:
            return None
        return read if load.guard is TRUE else f"{self.value(load.guard)} ? {read} : ({_VECTORS[load.dtype]}){{0}}"

    # ---- reductions ----

    def _reduce(self, reduction: Reduce) -> str:
        op, dtype, along = reduction.op, reduction.dtype, reduction.axes[-1]
        across = not self.lane_of(reduction) and along.extent.bounds[1] > 3 and self.vectorises(along, reduction.body)
        in_lanes = across or bool(self.lane_of(reduction))
        additions = product(axis.extent for axis in reduction.axes).bounds[1] // (self.lanes if across else 1)
        wide = op == "add" and dtype == "float32" and additions >= _LONG_SUM
        neutral, total = literal(reduction.neutral), self.fresh()
        if not in_lanes:
            self.line(f"{'double' if wide else scalar_type(dtype)} {total} = {neutral};")
        elif dtype == "float32":
            self.line(f"vdouble {total} = {{0}};" if wide else f"vfloat {total} = v_splat({neutral});")
        else:
            total = self._declare_lanes(dtype)
            self._set_lanes(total, dtype, neutral)

        with ExitStack() as loops:
            for axis in reduction.axes[: -1 if across else None]:
                loops.enter_context(self.loop(axis, unroll=not across))
            body, count = reduction.body, "BT_LANES"
            if across:
                bindings = loops.enter_context(self.vector_loop(along))
                body, count = substitute(body, bindings), self._counts[self.lane_of(bindings[along])]  # type: ignore[index]
            if not in_lanes:
                self.line(f"{total} = {self._combined(op, dtype, total, self.value(body))};")
            elif dtype == "float32":
                self._accumulate_vector(reduction, total, self.vector(body), count, wide)
            else:
                combined = self._combined(
                    op, dtype, f"({total}[lane] != 0)" if dtype == "bool" else f"{total}[lane]", self.element(body)
                )
                self._set_lanes(
                    total, dtype, f"lane < {count} ? ({combined}) : {total}[lane]{' != 0' * (dtype == 'bool')}"
                )
        return self._finish_reduction(reduction, total, across, wide)

    def _accumulate_vector(self, reduction: Reduce, total: str, part: str, count: str, wide: bool) -> None:
        if count != "BT_LANES":
            part = f"v_where(v_first({count}), {part}, v_splat({literal(reduction.neutral)}))"
        update = f"{total} + __builtin_convertvector({part}, vdouble)" if wide else f"v_{reduction.op}({total}, {part})"
        self.line(f"{total} = {update};")

    def _finish_reduction(self, reduction: Reduce, total: str, across: bool, wide: bool) -> str:
        dtype = reduction.dtype
        if wide:
            in_lanes = across or self.lane_of(reduction)
            total = (
                self._assign("vfloat", f"__builtin_convertvector({total}, vfloat)")
                if in_lanes
                else self._assign("float", total)
            )
        if not across:
            return total
        if dtype == "float32":
            return self._assign("float", f"v_across_{reduction.op}({total})")
        result, part = self.fresh(), f"({total}[lane] != 0)" if dtype == "bool" else f"{total}[lane]"
        self.line(f"{scalar_type(dtype)} {result} = {literal(reduction.neutral)};")
        self.line(f"BT_EACH_LANE(lane) {result} = {self._combined(reduction.op, dtype, result, part)};")
        return result

    @staticmethod
    def _combined(op: str, dtype: str, total: str, part: str) -> str:
        return spell(Apply(op, (Const(0, dtype),) * 2, dtype), [total, part])

    # ---- stores ----

    def store_all(self, stores: Sequence[Store], bindings: dict[Axis, Index]) -> None:
        lane = next((self.lane_of(index) for index in bindings.values()), None)
        stores = [substitute(store, bindings) for store in stores]
        for store in stores:  # a later value may read what an earlier store replaces
            self.value(self._as_vector(store, lane) or store.value)
        for store in stores:
            self._store(store, lane)

    def _as_vector(self, store: Store, lane: Axis | None) -> Value | None:
        """The float32 that a whole vector is stored from, if the store has such a form."""
        if not lane or store.index[0].stride(lane) is not ONE or self.lane_of(store.guard):
            return None
        if self.kernel.dtypes[store.buffer] in dtypes.FP8:
            return None
        match store.value:
            case Apply("cast", (Apply("min", (Apply("max", (_, Const(low))), Const(high)), "float32") as clamped,), to):
                least, most = dtypes.limits(to)
                fits = to in _QUANTISED and least <= low <= high <= most
                return clamped if fits and store.combine == "set" else None
        return store.value if store.value.dtype == "float32" else None

    def _store(self, store: Store, lane: Axis | None) -> None:
        stored, offset = self.kernel.dtypes[store.buffer], store.index[0]
        count = self._counts[lane] if lane else ""
        if lane and (whole := self._as_vector(store, lane)):
            address, vector = self.address(store.buffer, offset.split(lane)[1]), self.vector(whole)
            if store.combine == "add":
                vector = f"v_load_{stored}({address}, {count}) + {vector}"
            statement, each = f"v_store_{stored}({address}, {vector}, {count});", ""
            condition = self._condition(store.guard, "")
        else:
            place, element = f"{store.buffer}[{self.index(offset)}]", self.element(store.value)
            if store.combine == "add":
                before = f"bt_widen_{stored}({place})" if stored in dtypes.HALVES else place
                element = f"{before} {'|' if stored == 'bool' else '+'} {element}"
            elif store.combine == "max":
                element = f"bt_max({place}, {element})"
            statement = f"{place} = {f'bt_narrow_{stored}({element})' if stored in dtypes.NARROW else element};"
            condition, each = (
                self._condition(store.guard, (lane and f"lane < {count}") or ""),
                "BT_EACH_LANE(lane) " * bool(lane),
            )
        self.line(f"{each}if ({condition}) {statement}" if condition else f"{each}{statement}")
