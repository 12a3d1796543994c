"""C for a loop nest: which axes tasks share, which one the vectors run along, and how that one is blocked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from buildtool.compiler.backends.c_text import c_index
from buildtool.compiler.backends.cpu.values import FLOATS, Values
from buildtool.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Indirect,
    as_index,
    ceil_divide,
    flatten,
    lies_below,
    maximum,
    product,
    total,
    unflatten,
)
from buildtool.compiler.ir.kernel import Loop, Store, row_depth
from buildtool.compiler.ir.ranges import points
from buildtool.compiler.ir.term import Term, find, rewrite, substitute, walk
from buildtool.compiler.ir.value import COSTLY, TRUE, Apply, Load, Reduce

_TASK_WORK = 1 << 14  # elements times a rough cost: a few microseconds
_SEGMENT_VECTORS = 144  # a multiple of every width of a jam
_FEWEST_JAMMED_TERMS, _LARGEST_JAMMED_BODY = 8, 250
_FEWEST_TERMS_FOR_ROWS = 64
_SHORTEST_TRANSPOSED = 8


class LoopWriter:
    def __init__(self, values: Values, body: Loop) -> None:
        self.values, self.lanes = values, values.lanes
        self.body = body = self._with_short_rows_joined(body)
        self.is_vectorised = bool(body.axes) and values.vectorises(body.axes[-1], body)
        if body.collides and any(store.index[0].stride(body.axes[-1]) is not ONE for store in body.stores if body.axes):
            # Lanes that may meet are stored one by one, so vectors pay only where there is much to compute.
            self.is_vectorised &= _cost(body, 0).bounds[1] > 3 and not body.buffers_read & body.buffers_written
        self.body = self._with_rows_jammed()

    def write(self) -> str:
        """Writes the body of a task, and returns how many there are."""
        if transposed := self._transposed_loads():
            return self._write_in_squares(*transposed)
        values, body, axes = self.values, self.body, self.body.axes
        depth = min(row_depth(body), len(axes) - self.is_vectorised)
        depth = min(depth, _private_depth(body)) if body.collides else depth
        rows, inner, width = axes[:depth], axes[depth:], self._jam_width()
        cost = _cost(body, len(inner))
        # A long last axis is cut into segments, unless each would repeat a reduction.
        length = width * max(_SEGMENT_VECTORS // (width * min(cost.bounds[1] // 16 + 1, _SEGMENT_VECTORS)), 1)
        segment = Axis("segment", ceil_divide(axes[-1].extent, length * self.lanes) if axes else ONE)
        is_cut = self.is_vectorised and row_depth(body) == len(axes) and not body.collides
        is_cut = is_cut and segment.extent.bounds[1] > 1
        work = as_index(length * self.lanes) if is_cut else product(axis.extent for axis in inner)
        with self._tasks([*rows, *[segment] * is_cut], maximum(work, self.lanes) * cost + _row_cost(body)) as tasks:
            of_row = [x for x in body.stores if inner and x.free_axes.isdisjoint(inner) and x.combine == "set"]
            values.store_all(of_row, {})
            with ExitStack() as loops:
                for axis in inner[: -1 if self.is_vectorised else None]:
                    loops.enter_context(values.loop(axis))
                bindings: list[dict[Axis, Index]] = [{}]
                if self.is_vectorised:
                    limits = self._segment(axes[-1], length) if is_cut else ()
                    bindings = loops.enter_context(values.jammed_loop(axes[-1], width, *limits))
                values.store_all([store for store in body.stores if store not in of_row], *bindings)
        return tasks

    def _segment(self, axis: Axis, length: int) -> tuple[str, str]:
        start = f"segment * {length}"
        return start, f"bt_min({start} + {length}, {c_index(ceil_divide(axis.extent, self.lanes))})"

    @contextmanager
    def _tasks(self, shared: Sequence[Axis], work: Index) -> Iterator[str]:
        """Each task takes some points of the `shared` axes, which cost `work` each."""
        values, extents = self.values, [axis.extent for axis in shared]
        position, step = Axis("position", product(extents)), c_index(maximum(as_index(_TASK_WORK) // work, 1))
        values.line(f"const int64_t step = {step}, end = bt_min((task + 1) * step, {c_index(position.extent)});")
        with values.block(["for (int64_t position = task * step; position < end; position++) {"], shared, ["}"]):
            for axis, at in zip(shared, unflatten(position, extents), strict=True):
                values.line(f"const int64_t {axis.name} = {values.index(at)};")
            yield f"bt_ceil_div({c_index(position.extent)}, {step})"

    def _is_repeatable(self) -> bool:
        body = self.body
        return all(x.combine == "set" for x in body.stores) and not body.buffers_read & body.buffers_written

    def _jam_width(self) -> int:
        """How many vectors take their sums together: unroll-and-jam, which hides the latency of an addition."""
        if not self.is_vectorised or self.body.collides or sum(1 for _ in walk(self.body)) > _LARGEST_JAMMED_BODY:
            return 1
        last = self.body.axes[-1]
        terms = (product(axis.extent for axis in x.axes) for x in find(Reduce, self.body) if last in x.free_axes)
        vectors = ceil_divide(last.extent, self.lanes)
        if max((each.bounds[1] for each in terms), default=0) < _FEWEST_JAMMED_TERMS or not self._is_repeatable():
            return 1
        if vectors.constant is None:
            return 4 if vectors.bounds[0] >= 8 else 1
        return min((4, 3, 2, 1), key=lambda width: -(-vectors.bounds[1] // width) * (width + 2))

    def _with_rows_jammed(self) -> Loop:
        """Where a row is a single vector, neighbouring rows take their long sums together instead."""
        body = self.body
        if not self.is_vectorised or len(body.axes) < 2 or body.collides or not self._is_repeatable():
            return body
        *others, row, last = body.axes
        reductions = find(Reduce, body)
        is_long = len(reductions) == 1 and points(reductions[0].axes) >= _FEWEST_TERMS_FOR_ROWS
        if not is_long or last.extent.bounds[1] > self.lanes or not reductions[0].free_axes >= {row, last}:
            return body
        count = next(count for count in (4, 3, 2, 1) if row.extent.divisor % count == 0)
        if count == 1 or reductions[0].limits or count * sum(1 for _ in walk(body)) > _LARGEST_JAMMED_BODY:
            return body
        first = Axis(row.name, row.extent // count)
        stores = (substitute(store, {row: first.index * count + at}) for at in range(count) for store in body.stores)
        return Loop((*others, first, last), False, tuple(stores))

    def _with_short_rows_joined(self, body: Loop) -> Loop:
        """Rows of a few elements would leave most lanes idle, so vectors run on from one into the next."""
        if len(body.axes) < 2 or body.collides or row_depth(body) < len(body.axes) or not self._reads_floats(body):
            return body
        *others, outer, inner = body.axes
        if not inner.extent.constant or inner.extent.constant > self.lanes // 2:
            return body
        if any((x.index[0].stride(outer), x.index[0].stride(inner)) != (inner.extent, ONE) for x in body.stores):
            return body
        if any(inner in part.free_axes for part in find(Reduce, body) if part.axes[-1].extent.bounds[1] > self.lanes):
            return body
        both = Axis(inner.name, outer.extent * inner.extent)
        bindings = {outer: both.index // inner.extent, inner: both.index % inner.extent}
        stores = tuple(rewrite(substitute(store, bindings), _recombined) for store in body.stores)
        return self._with_short_rows_joined(Loop((*others, both), False, stores))

    def _reads_floats(self, body: Loop) -> bool:
        loads = (load for load in find(Load, body) if load.free_axes & set(body.axes[-2:]))
        return all(self.values.kernel.dtypes[load.buffer] in FLOATS for load in loads)

    def _transposed_loads(self) -> tuple[Axis, list[Load]] | None:
        """Loads that step far along the vectors' axis, and the axis along which they are contiguous."""
        body = self.body
        if not self.is_vectorised or body.collides or find(Reduce, body) or not self._is_repeatable():
            return None
        *others, last = body.axes
        loads = [x for x in find(Load, body) if x.guard is TRUE and self.values.kernel.dtypes[x.buffer] in FLOATS]
        loads = [x for x in loads if x.index[0].stride(last) not in (None, ZERO, ONE) and not find(Indirect, x)]
        for axis in others if last.extent.bounds[1] >= _SHORTEST_TRANSPOSED else ():
            own = [x for x in loads if x.index[0].stride(axis) is ONE]
            if own and axis.extent.bounds[1] >= _SHORTEST_TRANSPOSED:
                return axis, own
        return None

    def _write_in_squares(self, down: Axis, loads: Sequence[Load]) -> str:
        """Those loads take a square at a time, and transpose it in registers."""
        values, body, last = self.values, self.body, self.body.axes[-1]
        band, row = Axis("band", ceil_divide(down.extent, self.lanes)), Axis("row", as_index(self.lanes))
        length = _SEGMENT_VECTORS // 8
        segment = Axis("segment", ceil_divide(last.extent, length * self.lanes))
        shared = [*(axis for axis in body.axes[:-1] if axis is not down), segment, band]
        work = as_index(min(length * self.lanes, last.extent.bounds[1]) * self.lanes) * _cost(body, 1)
        with self._tasks(shared, work) as tasks:
            values.line(f"const int rows = bt_min({values.index(down.extent - band.index * self.lanes)}, BT_LANES);")
            with values.vector_loop(last, *self._segment(last, length)) as bindings:
                lane = values.lane_of(bindings[last])
                assert lane
                corner, squares = {last: bindings[last].split(lane)[1], down: band.index * self.lanes}, {}
                bindings = bindings | {down: corner[down] + row}
                for load in loads:
                    start, step = substitute(load.index[0], corner), load.index[0].stride(last) or ZERO
                    source = f"{values.address(load.buffer, start)}, {values.index(step)}, {values.count_of(lane)}"
                    squares[substitute(load, bindings)] = f"{(square := values.fresh('square'))}[row]"
                    values.line(f"vfloat {square}[BT_LANES];")
                    values.line(f"v_load_transposed_{values.kernel.dtypes[load.buffer]}({square}, {source}, rows);")
                with values.loop(row, "0", "rows"):
                    values.scopes[-1].names.update(squares.items())
                    values.store_all(body.stores, bindings)
        return tasks


def _recombined(part: Term) -> Term:
    return part.with_field("index", (flatten(part.index, [ONE]),)) if isinstance(part, Load | Store) else part


def _private_depth(body: Loop) -> int:
    """How many of a scatter's outer axes keep their points apart, as a batch does, so that tasks can share them."""
    if len({store.buffer for store in body.stores}) < len(body.stores):
        return 0
    offsets = [store.index[0] for store in body.stores]
    for depth, axis in enumerate(body.axes):
        steps, offsets = zip(*(offset.split(axis) for offset in offsets), strict=True)  # type: ignore[assignment]
        if any(step.free_axes or not lies_below(rest, step) for step, rest in zip(steps, offsets, strict=True)):
            return depth
    return len(body.axes)


def _cost(body: Loop, inner_axes: int) -> Index:
    """Roughly what one point costs, in simple operations."""
    inner = set(body.axes[len(body.axes) - inner_axes :])
    operations = find(Apply, body)
    repeated = [part for part in find(Reduce, body) if part.free_axes & inner]
    own = 1 + len(operations) // 4 + 3 * sum(part.op in COSTLY for part in operations)
    return total(product(axis.extent for axis in part.axes) for part in repeated) + own


def _row_cost(body: Loop) -> Index:
    return total(product(axis.extent for axis in part.axes) for part in find(Reduce, body))
