"""One Triton function for each kernel in each of its configurations."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack

from buildtool.compiler.backends.c_text import size_name
from buildtool.compiler.backends.gpu.signature import Argument, Matrix, Pointer, Size, Source, module_text
from buildtool.compiler.backends.gpu.values import Values, is_window, power_of_two
from buildtool.compiler.backends.interface import Variant
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, as_index, ceil_divide, minimum, product, unflatten
from buildtool.compiler.ir.kernel import Attention, Contraction, Kernel, Loop, Store, row_depth
from buildtool.compiler.ir.term import find, substitute
from buildtool.compiler.ir.value import TRUE, Load, Reduce
from buildtool.compiler.toolchain import digest_of
from buildtool.targets import GpuTarget

# Three TF32 products of split operands give float32's accuracy, several times as fast as the float32 units would.
_DOT_PRECISIONS = {"float32": "tf32x3"}
SMALLEST_DOT = 16


def has_rows(body: Loop) -> bool:
    """Whether the kernel reduces across a block's threads."""
    return any(part.free_axes <= set(body.axes) and not is_window(part) for part in find(Reduce, body))


def as_matrix(kernel: Kernel, access: Load | Store, row: Axis, column: Axis, box: tuple[int, int]) -> Matrix | None:
    """The access as the copy engine would make it, if that engine can."""
    offset, dtype = access.index[0], kernel.dtypes[access.buffer]
    body, columns = kernel.body, column.extent
    if isinstance(body, Contraction) and access is body.right and offset.stride(body.tap) is columns:
        offset, columns = offset.split(body.tap)[1], columns * body.tap.extent
    stride, start = offset.stride(row), offset.split(row)[1].split(column)[1]
    if access.guard is not TRUE or offset.stride(column) is not ONE or not stride or start.free_axes | stride.free_axes:
        return None
    size = dtypes.BYTES[dtype]
    aligned = all(part.divisor * size % 16 == 0 for part in (stride, start))
    if not aligned or not dtypes.is_float(dtype) or size > 4 or (stride - columns).bounds[0] < 0:
        return None
    if max(row.extent.bounds[1], columns.bounds[1]) >= 2**31 or start.buffers_read:
        return None
    return Matrix(f"{access.buffer}_{offset.digest[:4]}", access.buffer, dtype, start, row.extent, columns, stride, box)


def kernel_source(variant: Variant, target: GpuTarget) -> Source:
    kernel, settings = variant.kernel, dict(variant.configuration)
    writer, body = _Writer(kernel, settings, target), kernel.body
    if isinstance(body, Contraction):
        blocks = writer.contraction(body)
    elif isinstance(body, Attention):
        blocks = writer.attention(body)
    else:
        assert isinstance(body, Loop)
        blocks = writer.rows(body) if has_rows(body) else writer.pointwise(body)
    arguments: list[Argument] = [Pointer(parameter.name, parameter.dtype) for parameter in kernel.parameters]
    arguments += [Size(size_name(symbol), symbol.index, writer.values.bits) for symbol in kernel.sizes]
    arguments += writer.matrices
    name = f"{variant.name}_{digest_of(variant.configuration)[:4]}"
    lines = [f"# {', '.join(f'{key} {value}' for key, value in settings.items())}", *writer.values.scopes[0].lines]
    text = module_text(name, arguments, lines)
    return Source(
        name, text, tuple(arguments), blocks, settings["warps"], settings.get("stages", 1), writer.starts_early
    )


class _Writer:
    """Each method writes one kind of kernel, and returns how many blocks to launch."""

    def __init__(self, kernel: Kernel, settings: Mapping[str, int], target: GpuTarget) -> None:
        self.kernel, self.settings, self.target = kernel, settings, target
        self.matrices: list[Matrix] = []
        self.starts_early = target.capability >= 90
        in_rows = isinstance(kernel.body, Loop) and has_rows(kernel.body)
        self.values = Values(kernel, settings["block_rows"], settings["block_columns"]) if in_rows else Values(kernel)
        # No earlier kernel writes a weight, so fetching it need not wait.
        for parameter in kernel.parameters if settings.get("prefetch") else ():
            if parameter.constant:
                self.values.line(f"bt.prefetch({parameter.name}, {parameter.elements * dtypes.BYTES[parameter.dtype]})")
        if self.starts_early:
            self.values.line("bt.follow_predecessor()")
        self.values.line(f"block = {self.values.wide('tl.program_id(0)')}")

    def _positions(self, axes: tuple[Axis, ...], size: int, shape: str) -> tuple[Axis, dict[Axis, Index]]:
        extents = [axis.extent for axis in axes]
        position = Axis("position", product(extents))
        self.values.bind_block(position, f"block * {size}", size, shape)
        return position, dict(zip(axes, unflatten(position, extents), strict=True))

    def pointwise(self, body: Loop) -> Index:
        size = self.settings["block"]
        position, bindings = self._positions(body.axes, size, "")
        self.values.store_all([substitute(store, bindings) for store in body.stores], [position])
        return ceil_divide(position.extent, size)

    def rows(self, body: Loop) -> Index:
        values, size, depth = self.values, self.settings["block_rows"], row_depth(body)
        position, bindings = self._positions(body.axes[:depth], size, "[:, None]")
        stores, inner = [substitute(store, bindings) for store in body.stores], body.axes[depth:]
        for reduction in find(Reduce, *stores):
            if reduction.free_axes <= {position}:
                values.value(reduction)
        with ExitStack() as loop:
            axes = [position]
            if inner:
                extents = [axis.extent for axis in inner]
                axes.append(loop.enter_context(values.columns(product(extents))))
                bindings = dict(zip(inner, unflatten(axes[-1], extents), strict=True))
                stores = [substitute(store, bindings) for store in stores]
            values.store_all(stores, axes)
        return ceil_divide(position.extent, size)

    def _matrix(self, access: Load | Store, row: Axis, column: Axis, box: tuple[int, int], level: int) -> str | None:
        matrix = (
            as_matrix(self.kernel, access, row, column, box) if self.settings.get("copy_engine", 0) >= level else None
        )
        if matrix and matrix not in self.matrices:
            self.matrices.append(matrix)
        return matrix and matrix.name

    def contraction(self, body: Contraction) -> Index:
        values, index = self.values, self.values.index
        height, width, depth = (self.settings[f"block_{name}"] for name in ("rows", "columns", "depth"))
        down, across = ceil_divide(body.row.extent, height), ceil_divide(body.column.extent, width)
        tile = Axis("tile", body.group.extent * down * across)
        resident = self.settings.get("persistent", 0) * self.target.multiprocessors
        with ExitStack() as loop:
            if resident:
                opening = f"for tile in tl.range(block, {index(tile.extent)}, {resident}, flatten=True):"
                loop.enter_context(values.block([opening], [tile, *body.axes]))
            else:
                values.line("tile = block")
            group, row_tile, column_tile = unflatten(tile, [body.group.extent, down, across])
            values.line(f"group = {index(group)}", f"first_row = {index(row_tile * height)}")
            values.line(f"first_column = {index(column_tile * width)}")
            values.bind_block(body.row, "first_row", height, "[:, None]")
            values.bind_block(body.column, "first_column", width, "[None, :]")
            values.line(f"sums = tl.zeros(({height}, {width}), tl.float32)")
            self._multiply(body, height, width, depth)
            values.slots["result"] = "sums"
            self._epilogue(body, (height, width))
        return minimum(tile.extent, resident) if resident else tile.extent

    def _multiply(self, body: Contraction, height: int, width: int, depth: int) -> None:
        values, index = self.values, self.values.index
        stretches = ceil_divide(body.depth.extent, depth)
        step = Axis("step", body.tap.extent * stretches)
        tap, stretch = unflatten(step, [body.tap.extent, stretches])
        # The depth runs across the left operand and down the right, so each has an axis of its own.
        downward = Axis("depth_down", body.depth.extent)
        left_matrix = body.tap.extent is ONE and self._matrix(body.left, body.row, body.depth, (height, depth), 1)
        right_matrix = self._matrix(body.right, body.column, body.depth, (width, depth), 1)
        with values.block([f"for step in range({index(step.extent)}):"], [step, body.tap, body.depth, downward]):
            values.line(f"tap = {values.wide(index(tap))}", f"first_depth = {index(stretch * depth)}")
            if left_matrix:
                values.line(f"left = {left_matrix}.load([{self._corner('first_row', 'first_depth')}])")
            else:
                values.bind_block(body.depth, "first_depth", depth, "[None, :]")
                values.line(f"left = {self._tile(body.left, (body.row, body.depth), (height, depth))}")
            if right_matrix:
                start = f"{index(body.tap.index * body.depth.extent)} + first_depth"
                values.line(f"right = {right_matrix}.load([{self._corner('first_column', start)}]).T")
            else:
                values.bind_block(downward, "first_depth", depth, "[:, None]")
                right = substitute(body.right, {body.depth: downward.index})
                values.line(f"right = {self._tile(right, (downward, body.column), (depth, width))}")
            values.line(f"sums = bt.dot(left, right, sums, {_DOT_PRECISIONS.get(body.arithmetic, 'tf32')!r})")

    def _corner(self, *coordinates: str) -> str:
        return ", ".join(at if self.values.bits == 32 else f"tl.cast({at}, tl.int32)" for at in coordinates)

    def _tile(self, operand: Load, axes: tuple[Axis, Axis], shape: tuple[int, int]) -> str:
        """A whole tile, with zeros where it overhangs, even if the operand does not vary along one of its sides."""
        values = self.values
        address = f"tl.broadcast_to({values.address(operand.buffer, operand.index[0])}, {shape})"
        mask = values.mask(axes, operand.guard)
        return f"bt.load({address}, {mask})" if mask else f"tl.load({address})"

    def _epilogue(self, body: Contraction, box: tuple[int, int]) -> None:
        values, plain = self.values, []
        for store in body.stores:
            if body.group.extent is ONE and (matrix := self._matrix(store, body.row, body.column, box, 2)):
                values.line(
                    f"{matrix}.store([{self._corner('first_row', 'first_column')}], tl.broadcast_to({values.stored(store)}, {box}))"
                )
            else:
                plain.append(store)
        values.store_all(plain, body.axes)

    def attention(self, body: Attention) -> Index:
        values, index = self.values, self.values.index
        height, width = self.settings["block_rows"], self.settings["block_keys"]
        depth, columns = (max(power_of_two(axis.extent.bounds[1]), SMALLEST_DOT) for axis in (body.depth, body.column))
        down, precision = ceil_divide(body.row.extent, height), _DOT_PRECISIONS.get(body.arithmetic, "tf32")
        block = Axis("block", body.batch.extent * body.head.extent * down)
        batch, head, row_tile = unflatten(block, [body.batch.extent, body.head.extent, down])
        first_row = (
            down - 1 - row_tile
        ) * height  # under a causal mask the last rows are the longest, so they start first
        depth_down, key_down = Axis("depth_down", body.depth.extent), Axis("key_down", body.key_axis.extent)

        values.line(f"batch = {index(batch)}", f"head = {index(head)}", f"first_row = {index(first_row)}")
        values.bind_block(body.row, "first_row", height, "[:, None]")
        values.bind_block(body.depth, "0", depth, "[None, :]")
        values.bind_block(depth_down, "0", depth, "[:, None]")
        values.bind_block(body.column, "0", columns, "[None, :]")
        values.line(f"queries = {self._tile(body.query, (body.row, body.depth), (height, depth))}")
        values.line(f'largest = tl.full(({height}, 1), float("-inf"), tl.float32)')
        values.line(
            f"total = tl.zeros(({height}, 1), tl.float32)", f"sums = tl.zeros(({height}, {columns}), tl.float32)"
        )
        end = substitute(body.keys_end, {body.row: first_row + height - 1})
        with ExitStack() as loop:
            if body.key_axis.extent.bounds[1] > width:
                opening = f"for first_key in range(0, {index(minimum(end, body.key_axis.extent))}, {width}):"
                loop.enter_context(values.block([opening], [body.key_axis, key_down]))
            else:
                values.line("first_key = 0")
            values.bind_block(body.key_axis, "first_key", width, "[None, :]")
            values.bind_block(key_down, "first_key", width, "[:, None]")
            key = substitute(body.key, {body.depth: depth_down.index})
            value = substitute(body.value, {body.key_axis: key_down.index})
            values.line(f"keys = {self._tile(key, (depth_down, body.key_axis), (depth, width))}")
            values.line(f"attended = {self._tile(value, (key_down, body.column), (width, columns))}")
            values.line(f"products = bt.dot(queries, keys, tl.zeros(({height}, {width}), tl.float32), {precision!r})")
            values.slots["product"] = "products"
            scores, mask = (
                f"tl.broadcast_to({values.value(body.score)}, ({height}, {width}))",
                values.mask([body.key_axis]),
            )
            values.line(f'scores = tl.where({mask}, {scores}, float("-inf"))' if mask else f"scores = {scores}")
            values.line("shares, carried, largest, total = bt.weigh(scores, largest, total)")
            values.line(f"sums = bt.dot(bt.narrow(shares, attended.dtype), attended, sums * carried, {precision!r})")
        values.line(
            f"result = {'tl.where(total == 0, 0.0, sums * (1.0 / total))' if body.zero_masked_rows else 'sums * (1.0 / total)'}"
        )
        values.slots["result"] = "result"
        values.store_all(body.stores, body.axes)
        return block.extent


def gather_source(rank: int, block: int) -> Source:
    """The runtime's kernel for making a strided tensor dense."""
    extents, strides = ([f"{what}{number}" for number in range(rank)] for what in ("extent", "stride"))
    arguments: list[Argument] = [Pointer("source", "int8", 1), Pointer("destination", "int8", 1)]
    arguments += [Size(name, as_index(1), 64) for name in ("count", "element_bytes", *extents, *strides)]
    call = f"source, destination, count, element_bytes, ({', '.join(extents)}), ({', '.join(strides)}), {block}"
    return Source(
        "gather", module_text("gather", arguments, [f"bt.gather_bytes({call})"]), tuple(arguments), ZERO, 4, 1, False
    )
