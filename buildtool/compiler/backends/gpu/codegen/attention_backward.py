"""Triton for attention's backward pass."""

from __future__ import annotations

from contextlib import ExitStack

from buildtool.compiler.backends.gpu.codegen.attention import padded
from buildtool.compiler.backends.gpu.codegen.writer import Writer
from buildtool.compiler.ir.index import ONE, Axis, Index, ceil_divide, maximum, minimum, unflatten
from buildtool.compiler.ir.kernel import AttentionBackward
from buildtool.compiler.ir.term import substitute


class AttentionBackwardWriter(Writer[AttentionBackward]):
    """With a value, a block loops over the keys. Without, it has one tile of keys and loops over the folds."""

    def write(self) -> Index:
        values, index, body = self.values, self.values.index, self.body
        height, width, keys = self.settings["block_rows"], self.settings["block_keys"], body.key_axis
        counts = [
            body.group.extent,
            ceil_divide(body.row.extent, height),
            ONE if body.value else ceil_divide(keys.extent, width),
        ]
        block = Axis("block", counts[0] * counts[1] * counts[2])
        group, row_tile, key_tile = unflatten(block, counts)
        values.line(f"group = {index(group)}")
        values.bind_block(body.row, index(row_tile * height), height, "[:, None]")
        downward = [Axis(f"{depth.name}_down", depth.extent) for depth in body.depths]
        for depth, down in zip(body.depths, downward, strict=True):
            values.bind_block(depth, "0", padded(depth), "[None, :]")
            values.bind_block(down, "0", padded(depth), "[:, None]")
        key_down, columns = Axis("key_down", keys.extent), padded(body.column) if body.value else width
        values.bind_block(body.column, "0" if body.value else index(key_tile * width), columns, "[None, :]")
        values.line(f"sums = tl.zeros(({height}, {columns}), tl.float32)")
        precision = repr(self.dot_precision(body.arithmetic))

        with ExitStack() as loops:
            if not body.value:
                loops.enter_context(values.block([f"for fold_step in range({index(body.fold.extent)}):"], [body.fold]))
                values.line(f"fold = tl.cast(fold_step, tl.int{values.bits})")
            for number, ((left, _), depth) in enumerate(zip(body.pairs, body.depths, strict=True)):
                values.line(f"left{number} = {self.tile(left, (body.row, depth), (height, padded(depth)))}")
            if body.value:
                before, after = body.band
                first = maximum(row_tile * height - before, 0) // width * width
                end = minimum(row_tile * height + height - 1 + after, keys.extent)
                opening = f"for first_key in range({index(first)}, {index(end)}, {width}):"
                loops.enter_context(values.block([opening], [keys, key_down]))
                values.bind_block(keys, "first_key", width, "[None, :]")
                values.bind_block(key_down, "first_key", width, "[:, None]")
            for number, ((_, right), depth, down) in enumerate(zip(body.pairs, body.depths, downward, strict=True)):
                tile = self.tile(substitute(right, {depth: down.index}), (down, keys), (padded(depth), width))
                name = values.slots[f"product{number}"] = f"product{number}"
                values.line(
                    f"{name} = bt.dot(left{number}, {tile}, tl.zeros(({height}, {width}), tl.float32), {precision})"
                )
            weights, mask = f"tl.broadcast_to({values.value(body.weight)}, ({height}, {width}))", values.mask([keys])
            values.line(f"weights = tl.where({mask}, {weights}, 0.0)" if mask else f"weights = {weights}")
            if body.value:
                value = substitute(body.value, {keys: key_down.index})
                values.line(f"weighed = {self.tile(value, (key_down, body.column), (width, columns))}")
                values.line(f"sums = bt.dot(bt.narrow(weights, weighed.dtype), weighed, sums, {precision})")
            else:
                values.line("sums += weights")
        values.slots["result"] = "sums"
        values.store_all(body.stores, body.axes)
        return block.extent
