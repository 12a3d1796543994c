"""Triton for pointwise kernels, and for kernels that reduce rows."""

from __future__ import annotations

from functools import reduce
from operator import mul

from buildtool.compiler.backends.gpu.codegen.values import LoopValues, Values, factors_of, is_window, over
from buildtool.compiler.backends.gpu.codegen.writer import Writer
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, ceil_divide, power_of_two, product, unflatten
from buildtool.compiler.ir.kernel import Kernel, Loop, row_depth
from buildtool.compiler.ir.ranges import points, typical
from buildtool.compiler.ir.term import Term, find, rewrite, substitute
from buildtool.compiler.ir.value import Load, Reduce

_MANY_RESULTS, _MOST_SERIAL_TERMS = 1 << 17, 512
_FEWEST_TRANSPOSED, _TILE_SIDE, _SECTOR = 1 << 16, 32, 8  # elements


def reduces_rows(body: Loop) -> bool:
    """Whether the kernel reduces across a block's threads."""
    reductions = (part for part in find(Reduce, body) if part.free_axes <= set(body.axes))
    return not all(is_window(part) or _suits_threads(body, part) for part in reductions)


def _suits_threads(body: Loop, reduction: Reduce) -> bool:
    """With many results whose neighbours read neighbours, as a long filter's do, each thread can take its own."""
    if points(body.axes) < _MANY_RESULTS or product(x.extent for x in reduction.axes).bounds[1] > _MOST_SERIAL_TERMS:
        return False
    steps = {load.index[0].stride(body.axes[-1]) for load in find(Load, reduction)}
    return ONE in steps and steps <= {ZERO, ONE}


def gemv_weights(kernel: Kernel) -> set[str]:
    """The weights that have a row for each point of a loop, which reduces it. A loop that has any is a GEMV."""
    constants = {parameter.name for parameter in kernel.parameters if parameter.constant}
    rows = {axis for axis in kernel.body.axes if axis.extent is not ONE}
    return {
        load.buffer
        for reduction in find(Reduce, kernel.body)
        for load in find(Load, reduction)
        if rows and load.buffer in constants and load.free_axes >= {*rows, *reduction.axes}
    }


def _scaled_afterwards(term: Term) -> Term:
    """Takes a norm's scale out of a GEMV's sum, so that the two reductions need not wait for each other."""
    if not isinstance(term, Reduce) or (term.op, term.dtype) != ("add", "float32") or not term.free_axes:
        return term
    factors = factors_of(term.body)
    scales = [factor for factor in factors if not factor.free_axes and find(Reduce, factor)]
    rest = sorted((factor for factor in factors if factor not in scales), key=lambda factor: len(factor.free_axes))
    return reduce(mul, scales, Reduce("add", term.axes, reduce(mul, rest))) if scales and rest else term


def _transposed_sides(body: Loop) -> tuple[tuple[Axis, ...], tuple[Axis, ...]] | None:
    """The axes along which a load is contiguous, if it steps far along the last one; and the axes after them."""
    if len(body.axes) < 2 or body.collides or find(Reduce, body) or points(body.axes) < _FEWEST_TRANSPOSED:
        return None
    *others, last = body.axes
    for offset in (load.index[0] for load in find(Load, body) if not load.index[0].buffers_read):
        inner = next((at for at, axis in enumerate(others) if offset.stride(axis) is ONE), None)
        if inner is None or typical(offset.stride(last) or ZERO) < _SECTOR or points(body.axes[inner + 1 :]) < _SECTOR:
            continue
        downward: tuple[Axis, ...] = (others[inner],)
        for axis in others[:inner][::-1]:
            if offset.stride(axis) is product(each.extent for each in downward):
                downward = (axis, *downward)
        if points(downward) >= _SECTOR:
            return downward, body.axes[inner + 1 :]
    return None


class PointwiseWriter(Writer[Loop]):
    def make_values(self) -> Values:
        return LoopValues(self.kernel)

    def write(self) -> Index:
        body, size = self.body, self.settings["block"]
        if sides := _transposed_sides(body):
            return self._write_in_tiles(*sides)
        position = Axis("position", product(axis.extent for axis in body.axes))
        with self.values.early():
            self.values.bind_block(position, f"block * {size}", size)
        self.values.store_all([substitute(store, over(position, body.axes)) for store in body.stores], [position])
        return ceil_divide(position.extent, size)

    def _write_in_tiles(self, downward: tuple[Axis, ...], across: tuple[Axis, ...]) -> Index:
        """Triton then transposes through shared memory, so that both loads and stores take whole sectors."""
        values, size = self.values, self.settings["block"]
        others = tuple(axis for axis in self.body.axes if axis not in (*downward, *across))
        outer, row, column = axes = [
            Axis(name, product(axis.extent for axis in part))
            for name, part in (("outer", others), ("row", downward), ("column", across))
        ]
        width = min(power_of_two(column.extent.bounds[1]), max(_TILE_SIDE, size // power_of_two(row.extent.bounds[1])))
        counts = outer.extent, ceil_divide(row.extent, size // width), ceil_divide(column.extent, width)
        block = Axis("block", product(counts))
        with values.early():
            number, first_row, first_column = map(values.index, unflatten(block, counts))
            values.line(f"outer = {number}")
            values.bind_block(row, f"({first_row}) * {size // width}", size // width, "[:, None]")
            values.bind_block(column, f"({first_column}) * {width}", width, "[None, :]")
        bindings = over(outer, others) | over(row, downward) | over(column, across)
        values.store_all([substitute(store, bindings) for store in self.body.stores], axes[1:])
        return block.extent


class ReductionWriter(Writer[Loop]):
    """Norms, softmax and GEMV: a block takes whole rows."""

    def make_values(self) -> Values:
        return LoopValues(self.kernel, self.settings["block_rows"], self.settings["block_columns"])

    def write(self) -> Index:
        values, body, size = self.values, self.body, self.settings["block_rows"]
        outer, inner = body.axes[: row_depth(body)], body.axes[row_depth(body) :]
        position = Axis("position", product(axis.extent for axis in outer))
        with values.early():
            values.bind_block(position, f"block * {size}", size, "[:, None]")
        stores = [substitute(store, over(position, outer)) for store in body.stores]
        if weights := gemv_weights(self.kernel):
            values.streamed = set() if self.target.is_amd else weights
            stores = [rewrite(store, _scaled_afterwards) for store in stores]
        for load in find(Load, *stores):  # after a reduction's barrier, each would add its own latency
            if load.free_axes <= {position} and not find(Reduce, load):
                values.value(load)
        for reduction in find(Reduce, *stores):
            if reduction.free_axes <= {position}:
                values.value(reduction)
        of_row = [
            store for store in stores if not inner or (store.free_axes.isdisjoint(inner) and store.combine == "set")
        ]
        if of_columns := [store for store in stores if store not in of_row]:
            with values.columns(product(axis.extent for axis in inner)) as column:
                values.store_all([substitute(store, over(column, inner)) for store in of_columns], [position, column])
        values.store_all(of_row, [position])
        return ceil_divide(position.extent, size)
