"""Triton for pointwise kernels."""

from __future__ import annotations

from buildtool.compiler.backends.gpu.codegen.values import LoopValues, Values, independent_groups, is_window, over
from buildtool.compiler.backends.gpu.codegen.writer import Writer
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, ceil_divide, power_of_two, product, unflatten
from buildtool.compiler.ir.kernel import Loop
from buildtool.compiler.ir.ranges import points, typical
from buildtool.compiler.ir.term import find, substitute
from buildtool.compiler.ir.value import Load, Reduce

_FEWEST_TRANSPOSED, _TILE_SIDE, _SECTOR = 1 << 16, 32, 8  # elements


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
        stores = [substitute(store, over(position, body.axes)) for store in body.stores]
        long = [each for each in find(Reduce, *stores) if each.free_axes <= {position} and not is_window(each)]
        for group in independent_groups(long):
            if len(group) > 1 and len({each.axes for each in group}) == 1:
                self.values.reduce_together(group, False)
        self.values.store_all(stores, [position])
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
