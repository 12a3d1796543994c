"""C for a kernel's values and stores.

A vectorised axis becomes `first + lane`. What depends on the lane is a vector if it is float32, int32 or bool, and an
array otherwise. Anything without a vector form is computed in a loop over the lanes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from buildtool.compiler.backends.c_text import c_index, c_type
from buildtool.compiler.backends.cpu.scalars import literal, scalar_type, spell, vector_form
from buildtool.compiler.backends.emitter import Emitter
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import (
    ONE,
    ZERO,
    Atom,
    Axis,
    Binary,
    Index,
    Indirect,
    as_index,
    ceil_divide,
    product,
    spell_index,
)
from buildtool.compiler.ir.kernel import Kernel, Loop, Store
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.term import Term, find, substitute
from buildtool.compiler.ir.value import TRUE, Apply, Const, FromIndex, Load, NonNegative, Reduce, Slot, Value

_VECTORS = {"float32": "vfloat", "bool": "vmask", "int32": "vint"}
_SPLATS = {"float32": "v_splat", "bool": "v_all", "int32": "v_int"}
_LONG_SUM = 128  # additions to one float32, from which on it is carried into a double now and then
_UNROLLED = 7
_UNCACHED, _PREFETCH_BYTES, _PREFETCH_TURNS = 1 << 20, 2048, 8
_QUANTISED = ("int8", "uint8", "int16")
_LANE_REACH = 2**31 - 2**24  # lanes past the end still compute their indices
FLOATS = ("float32", *dtypes.HALVES)  # the buffers that vectors can be gathered from


class Values(Emitter):
    def __init__(self, kernel: Kernel, lanes: int) -> None:
        super().__init__()
        self.kernel, self.lanes = kernel, lanes
        self._parameters = {each.name: each for each in kernel.parameters}
        self.slot_address = ""  # of the current lane 0, in a block of results
        self._counts: dict[Axis, str] = {}  # for each lane axis, how many of its lanes are in use
        self._siblings: list[Reduce] = []  # those of the stores at hand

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
        with self.jammed_loop(axis, 1, start, end) as (bindings,):
            yield bindings

    @contextmanager
    def jammed_loop(
        self, axis: Axis, width: int, start: str = "0", end: str | None = None
    ) -> Iterator[list[dict[Axis, Index]]]:
        """The same for `width` vectors at a time. Past the last vector, they repeat it."""
        count, even = ceil_divide(axis.extent, self.lanes), axis.extent.divisor % self.lanes == 0
        stems = [f"{axis.name}{f'_{number}' * (number > 0)}" for number in range(width)]
        vectors = [Axis(f"{stem}_vector", count) for stem in stems]
        lanes = [Axis(f"{stem}_lane", as_index(self.lanes)) for stem in stems]
        name, step = vectors[0].name, "++" if width == 1 else f" += {width}"
        opening = f"for (int64_t {name} = {start}; {name} < {end or self.index(count)}; {name}{step}) {{"
        with self.block([opening], [*vectors, *lanes], ["}"]):
            for number, (stem, vector, lane) in enumerate(zip(stems, vectors, lanes, strict=True)):
                self._counts[lane] = "BT_LANES" if even else f"{stem}_count"
                if number:
                    at = f"{name} + {number}"
                    at = f"bt_min({at}, {self.index(count - 1)})" if count.divisor % width else at
                    self.line(f"const int64_t {vector.name} = {at};")
                if not even:
                    left = self.index(axis.extent - vector.index * self.lanes)
                    self.line(f"const int {stem}_count = bt_min({left}, BT_LANES);")
            yield [{axis: vector.index * self.lanes + lane} for vector, lane in zip(vectors, lanes, strict=True)]

    def count_of(self, term: Term) -> str:
        """How many of its lanes are in use."""
        lane = self.lane_of(term)
        return self._counts[lane] if lane else "BT_LANES"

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

    def lane_indices(self, index: Index) -> str:
        """As a vector of 32-bit integers, if `_fits_lanes`."""
        varying = Index(tuple(term for term in index.terms if any(map(self.lane_of, term[0]))))

        def spell_atom(atom: Atom) -> str:
            if not self.lane_of(atom):
                return f"(int32_t)({self.index(atom.index)})"
            with self.hoisted(atom) as scope:
                if atom not in scope.names:
                    scope.names[atom] = self._lanes_of_atom(atom)
                return scope.names[atom]

        parts = [spell_index(varying, spell_atom)] * (varying is not ZERO)
        return " + ".join([*parts, *[f"v_int({self.index(index - varying)})"] * (varying is not index or not parts)])

    def _lanes_of_atom(self, atom: Atom) -> str:
        match atom:
            case Binary("min" | "max" as op, left, right):
                return self._assign("vint", f"v_int_{op}({self.lane_indices(left)}, {self.lane_indices(right)})")
            case Binary(op, left, right):
                return self._assign("vint", f"v_int_{op}({self.lane_indices(left)}, bt_max({self.index(right)}, 1))")
            case Indirect(Apply("cast", (Value(dtype="float32") as number,), "int64"), extent):
                return self._assign("vint", f"v_int_clamp_float({self.vector(number)}, {self.index(extent)})")
            case Indirect(Apply("cast", (Value(dtype="int32") as number,), "int64"), extent):
                below = f"v_int_min({self.vector(number)}, v_int({self.index(extent - 1)}))"
                return self._assign("vint", f"v_int_max({below}, v_int(0))")
            case Indirect():
                clamped, name = self.index(atom.index), self._declare_lanes("int32")
                self._set_lanes(name, "int32", clamped)
                return name
        return "BT_LANE_VECTOR"

    def _fits_lanes(self, index: Index) -> bool:
        divisions = (each for each in find(Binary, index) if each.op in ("div", "mod"))
        return index.reach < _LANE_REACH and not any(self.lane_of(each.right) for each in divisions)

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
        return name if self.lane_of(value) else f"{_SPLATS[value.dtype]}({name})"

    def _assign(self, kind: str, expression: str) -> str:
        name = self.fresh()
        self.line(f"const {kind} {name} = {expression};")
        return name

    def _declare_lanes(self, dtype: str) -> str:
        name = self.fresh()
        self.line(f"{_VECTORS[dtype]} {name} = {{0}};" if dtype in _VECTORS else f"{c_type(dtype)} {name}[BT_LANES];")
        return name

    def _set_lanes(self, name: str, dtype: str, expression: str, before: str = "") -> None:
        self.line(f"{before}BT_EACH_LANE(lane) {name}[lane] = {f'-({expression})' if dtype == 'bool' else expression};")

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
        count = self._counts[lane]
        full, part = self._scalar(value, ""), self._scalar(value, f"lane < {count}")
        name = self._declare_lanes(value.dtype)
        if full != part:  # the C compiler vectorises only a load without a condition
            self._set_lanes(name, value.dtype, full, f"if ({count} == BT_LANES) ")
        self._set_lanes(name, value.dtype, part, "else " * (full != part))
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
            if step is -ONE:
                return f"v_first({self.index(start + 1)})"
            return f"{self.lane_indices(value.index)} >= 0" if self._fits_lanes(value.index) else None
        if isinstance(value, Load):
            return self._vector_load(value, lane)
        if not isinstance(value, Apply) or value.dtype not in _VECTORS:
            return None
        match value:
            case Apply("cast", (FromIndex(index),), "float32" | "int32") if self._fits_lanes(index):
                return f"__builtin_convertvector({self.lane_indices(index)}, {_VECTORS[value.dtype]})"
            case Apply("cast", (Load(buffer, stored, (offset,), guard),), "float32" | "int32") if guard is TRUE:
                if stored in _QUANTISED and offset.stride(lane) is ONE:
                    read = f"v_load_{stored}({self.address(buffer, offset.split(lane)[1])}, {self._counts[lane]})"
                    return f"__builtin_convertvector({read}, {_VECTORS[value.dtype]})"
        if any(part.dtype not in _VECTORS for part in value.arguments) or not (form := vector_form(value)):
            return None
        return form.format(*map(self.vector, value.arguments))

    def _vector_load(self, load: Load, lane: Axis) -> str | None:
        if (stored := self.kernel.dtypes[load.buffer]) == "int32":  # moved as the bits of floats
            read = self._float_load(load, lane, "float32", "(const float *)")
            return read and f"(vint)({read})"
        return self._float_load(load, lane, stored, "")

    def _float_load(self, load: Load, lane: Axis, stored: str, pointer: str) -> str | None:
        offset, count = load.index[0], self._counts[lane]
        step, start = offset.stride(lane), offset.split(lane)[1]
        if step is ONE and stored in (*FLOATS, "bool") and not self.lane_of(load.guard):
            read = f"v_load_{stored}({pointer}{self.address(load.buffer, start)}, {count})"
            self._prefetch(load.buffer, start)
            return (
                read
                if load.guard is TRUE
                else f"{self.value(load.guard)} ? {read} : ({'vmask' if stored == 'bool' else 'vfloat'}){{0}}"
            )
        varying = Index(tuple(term for term in offset.terms if any(map(self.lane_of, term[0]))))
        if stored not in FLOATS or not self._fits_lanes(varying):
            return None
        mask = f"v_first({count})" + ("" if load.guard is TRUE else f" & {self.vector(load.guard)}")
        address, start = pointer + self.address(load.buffer, offset - varying), offset - varying
        if step is ONE:
            return f"v_load_{stored}_where({address}, {mask})"
        buffer = self._parameters[load.buffer]
        if stored == "float32" and (buffer.elements.constant or 0) in range(1, self.lanes + 1):
            table = f"v_load_float32({pointer}{load.buffer}, {buffer.elements.constant})"
            return f"(vfloat)({mask} & (vint)v_pick({table}, {table}, {self.lane_indices(offset)}))"
        is_spread = step is not None and (step.constant is None or abs(step.constant) > 2)
        if is_spread or buffer.written or not buffer.elements.symbols <= set(self.kernel.sizes):
            return f"v_gather_{stored}({address}, {self.lane_indices(varying)}, {mask})"
        ends = f"{self.index(-start)}, {self.index(buffer.elements - start)}"
        return f"v_gather_near_{stored}({address}, {self.lane_indices(varying)}, {mask}, {ends})"

    def _prefetch(self, buffer: str, start: Index) -> None:
        """For a later turn of the innermost loop, since a CPU's own prefetcher stops at the end of each page."""
        parameter = self._parameters[buffer]
        size, axes = dtypes.BYTES[parameter.dtype], self.scopes[-1].axes & start.free_axes
        if not isinstance(self.kernel.body, Loop) or typical(parameter.elements) * size < _UNCACHED or len(axes) != 1:
            return
        (axis,) = axes
        if step := (start.stride(axis) or ZERO).constant:
            turns = max(_PREFETCH_BYTES // abs(step * size), _PREFETCH_TURNS)
            if step == self.lanes or axis.extent.bounds[1] > _PREFETCH_TURNS:
                self.line(f"bt_prefetch_after({self.address(buffer, start)}, {turns * step * size});")

    # ---- reductions ----

    def _reduce(self, reduction: Reduce) -> str:
        """Sums for different lanes' worth of results share one loop, so that none waits for its last addition."""
        along, names = reduction.axes[-1], self.scopes[-1].names
        across = not self.lane_of(reduction) and along.extent.bounds[1] > 3 and self.vectorises(along, reduction.body)
        across, group = across and not reduction.limits, [reduction]
        if self.lane_of(reduction) and reduction in self._siblings:
            alike = (x for x in self._siblings if (x.axes, x.limits) == (reduction.axes, reduction.limits))
            group += [x for x in alike if x is not reduction and x not in names]
        ends = {axis: self._end(axis, limit) for axis, limit in reduction.limits.items()}
        additions = product(axis.extent for axis in reduction.axes).bounds[1] // (self.lanes if across else 1)
        wide = {x: (x.op, x.dtype) == ("add", "float32") and additions >= _LONG_SUM and not ends for x in group}
        in_lanes = across or bool(self.lane_of(reduction))
        totals = {each: self._start_reduction(each, in_lanes, wide[each]) for each in group}
        with ExitStack() as loops:
            for axis in reduction.axes[: -1 if across else None]:
                loops.enter_context(self.loop(axis, end=ends.get(axis), unroll=not across))
            bindings = loops.enter_context(self.vector_loop(along)) if across else {}
            count = self.count_of(bindings[along]) if across else "BT_LANES"
            for each, total in totals.items():
                op, dtype, body = each.op, each.dtype, substitute(each.body, bindings)
                if not in_lanes:
                    self.line(f"{total} = {self._combined(op, dtype, total, self.value(body))};")
                elif dtype in ("float32", "int32"):
                    self._accumulate_vector(each, total, body, count)
                else:
                    before = f"({total}[lane] != 0)" if dtype == "bool" else f"{total}[lane]"
                    combined = self._combined(op, dtype, before, self.element(body))
                    self._set_lanes(total, dtype, f"lane < {count} ? ({combined}) : {before}")
            if carried := [total for each, total in totals.items() if in_lanes and wide[each]]:
                carries = ", ".join(f"v_carry({total}_wide, &{total})" for total in carried)
                self.line(f"if (++{carried[0]}_terms % BT_CARRY_EVERY == 0) {carries};")
        for each, total in totals.items():
            names[each] = self._finish_reduction(each, total, across, wide[each])
        return names[reduction]

    def _end(self, axis: Axis, limit: Value) -> str:
        element, end = self.element(limit), self.fresh("end")
        self.line(
            f"int64_t {end} = 0;",
            f"{'BT_EACH_LANE(lane) ' * bool(self.lane_of(limit))}{end} = bt_max({end}, {element});",
        )
        return f"bt_min({end}, {self.index(axis.extent)})"

    def _start_reduction(self, reduction: Reduce, in_lanes: bool, wide: bool) -> str:
        dtype, neutral = reduction.dtype, literal(reduction.neutral)
        if in_lanes and dtype not in ("float32", "int32"):
            self._set_lanes(total := self._declare_lanes(dtype), dtype, neutral)
        elif in_lanes:
            self.line(f"{_VECTORS[dtype]} {(total := self.fresh())} = {_SPLATS[dtype]}({neutral});")
            self.line(*[f"double {total}_wide[BT_LANES] = {{0}};", f"unsigned {total}_terms = 0;"] * wide)
        else:
            self.line(f"{'double' if wide else scalar_type(dtype)} {(total := self.fresh())} = {neutral};")
        return total

    def _accumulate_vector(self, reduction: Reduce, total: str, body: Value, count: str) -> None:
        op, dtype = reduction.op, reduction.dtype
        is_product = isinstance(body, Apply) and body.op == "mul" and self.lane_of(reduction)
        if (op, dtype) == ("add", "float32") and is_product:
            self.line(f"{total} = v_fma({', '.join(map(self.vector, body.children))}, {total});")  # type: ignore[arg-type]
            return
        part, neutral = self.vector(body), f"{_SPLATS[dtype]}({literal(reduction.neutral)})"
        if count != "BT_LANES":
            part = f"({_VECTORS[dtype]})v_where(v_first({count}), (vfloat){part}, (vfloat){neutral})"
        self.line(f"{total} = {'v' if dtype == 'float32' else 'v_int'}_{op}({total}, {part});")

    def _finish_reduction(self, reduction: Reduce, total: str, across: bool, wide: bool) -> str:
        dtype = reduction.dtype
        if wide and (across or self.lane_of(reduction)):
            total = self._assign("vfloat", f"v_carried({total}_wide, {total})")
        elif wide:
            total = self._assign("float", total)
        if not across:
            return total
        if dtype in ("float32", "int32"):
            return self._assign(
                scalar_type(dtype), f"{'v' if dtype == 'float32' else 'v_int'}_across_{reduction.op}({total})"
            )
        result, part = self.fresh(), f"({total}[lane] != 0)" if dtype == "bool" else f"{total}[lane]"
        self.line(f"{scalar_type(dtype)} {result} = {literal(reduction.neutral)};")
        self.line(f"BT_EACH_LANE(lane) {result} = {self._combined(reduction.op, dtype, result, part)};")
        return result

    @staticmethod
    def _combined(op: str, dtype: str, total: str, part: str) -> str:
        return spell(Apply(op, (Const(0, dtype),) * 2, dtype), [total, part])

    # ---- stores ----

    def store_all(self, stores: Sequence[Store], *bindings: dict[Axis, Index]) -> None:
        """Makes the stores for each of the bindings, which may have a lane."""
        lanes = [next(filter(None, map(self.lane_of, each.values())), None) for each in bindings]
        bound = [(substitute(x, each), lane) for each, lane in zip(bindings, lanes, strict=True) for x in stores]
        reductions = find(Reduce, *(store for store, _ in bound))
        nested = set(find(Reduce, *(each.body for each in reductions)))
        self._siblings = [x for x in reductions if self.lane_of(x) and x not in nested and not find(Reduce, x.body)]
        for store, lane in bound:  # a later value may read what an earlier store replaces
            self.value(self._as_vector(store, lane) or store.value)
        for store, lane in bound:
            self._store(store, lane)

    def _as_vector(self, store: Store, lane: Axis | None) -> Value | None:
        """The float32 that a whole vector is stored from, if the store has such a form."""
        stored = self.kernel.dtypes[store.buffer]
        if not lane or store.index[0].stride(lane) is not ONE or stored in dtypes.FP8:
            return None
        if self.lane_of(store.guard) and (stored, store.combine) != ("float32", "set"):
            return None
        match store.value:
            case Apply("cast", (Apply("min", (Apply("max", (_, Const(low))), Const(high)), "float32") as clamped,), to):
                least, most = dtypes.limits(to)
                fits = to in _QUANTISED and least <= low <= high <= most
                return clamped if fits and store.combine == "set" else None
        return store.value if store.value.dtype == "float32" else None

    def _store(self, store: Store, lane: Axis | None) -> None:
        stored, offset = self.kernel.dtypes[store.buffer], store.index[0]
        count, is_masked = self._counts[lane] if lane else "", bool(self.lane_of(store.guard))
        if lane and (whole := self._as_vector(store, lane)):
            address, vector = self.address(store.buffer, offset.split(lane)[1]), self.vector(whole)
            self._prefetch(store.buffer, offset.split(lane)[1])
            if store.combine == "add":
                vector = f"v_load_{stored}({address}, {count}) + {vector}"
            statement = f"v_store_{stored}({address}, {vector}, {count});"
            if is_masked:
                statement = (
                    f"v_store_float32_where({address}, {vector}, v_first({count}) & {self.vector(store.guard)});"
                )
        else:
            place, element = f"{store.buffer}[{self.index(offset)}]", self.element(store.value)
            if store.combine == "add":
                before = f"bt_widen_{stored}({place})" if stored in dtypes.HALVES else place
                element = f"{before} {'|' if stored == 'bool' else '+'} {element}"
            elif store.combine == "max":
                element = f"{place} > {element} ? {place} : {element}"
            statement = f"{place} = {f'bt_narrow_{stored}({element})' if stored in dtypes.NARROW else element};"
            statement = f"if ({self.element(store.guard)}) {{ {statement} }}" if is_masked else statement
            if lane:  # the C compiler vectorises only a whole number of lanes
                rest = f" else for (int lane = 0; lane < {count}; lane++) {statement}"
                statement = f"BT_EACH_LANE(lane) {statement}"
                statement = statement if count == "BT_LANES" else f"if ({count} == BT_LANES) {{ {statement} }}{rest}"
            if is_masked:  # a check's guard is almost never true
                statement = f"if (v_is_any({self.vector(store.guard)})) {{ {statement} }}"
        is_guarded = store.guard is not TRUE and not is_masked
        self.line(f"if ({self.value(store.guard)}) {{ {statement} }}" if is_guarded else statement)
