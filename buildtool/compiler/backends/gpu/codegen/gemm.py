"""Triton for GEMMs, and for convolutions as implicit GEMMs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from buildtool.compiler.backends.gpu.codegen.signature import TensorMap
from buildtool.compiler.backends.gpu.codegen.writer import Writer, tma_supports
from buildtool.compiler.backends.gpu.compiling.clusters import ROOM_ALIGNMENT
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, as_index, ceil_divide, minimum, power_of_two, unflatten
from buildtool.compiler.ir.kernel import RUN, Gemm, Kernel, Store
from buildtool.compiler.ir.term import find, substitute
from buildtool.compiler.ir.value import TRUE, Load, Reduce, Slot
from buildtool.compiler.ir.weight_formats import Dequantised
from buildtool.targets import GpuTarget

_MOST_READ_AHEAD = 64  # elements of a tile, for each thread
_PREFETCHED_BYTES = 1024  # of each column, where the weights are too large to prefetch whole


def as_tensor_map(
    kernel: Kernel, access: Load | Store, row: Axis, column: Axis, box: tuple[int, int]
) -> TensorMap | None:
    """The tensor map for the access, if TMA can make it."""
    offset, body, columns = access.index[0], kernel.body, column.extent
    if isinstance(body, Gemm) and access is body.right and offset.stride(body.tap) is columns:
        offset, columns = offset.split(body.tap)[1], columns * body.tap.extent
    stride, start = offset.stride(row), offset.split(row)[1].split(column)[1]
    if access.guard is not TRUE or offset.stride(column) is not ONE or not stride:
        return None
    name = f"{access.buffer}_{offset.digest[:4]}_{box[0]}_by_{box[1]}"
    matrix = TensorMap(name, access.buffer, kernel.dtypes[access.buffer], start, row.extent, columns, stride, box)
    return matrix if tma_supports(matrix) else None


def lies_across(kernel: Kernel, operand: Load, side: Axis) -> bool:
    """Whether the operand is contiguous along its `side` and not its depth, as in a weight's gradient.

    wgmma reads such a tile from shared memory as it is, if it has 16 bits.
    """
    is_half = dtypes.BYTES[kernel.dtypes[operand.buffer]] == 2
    return (
        is_half
        and operand.index[0].stride(side) is ONE
        and isinstance(kernel.body, Gemm)
        and kernel.body.tap.extent is ONE
    )


def operand_map(kernel: Kernel, operand: Load, side: Axis, depth: Axis, box: tuple[int, int]) -> TensorMap | None:
    if lies_across(kernel, operand, side):
        return as_tensor_map(kernel, operand, depth, side, (box[1], box[0]))
    return as_tensor_map(kernel, operand, side, depth, box)


def has_weights_in_rows(kernel: Kernel, body: Gemm) -> bool:
    """Whether the right operand is a weight with an aligned row for each column, as a linear layer's is."""
    is_weight = any(
        parameter.constant and parameter.name == body.stored_right.buffer for parameter in kernel.parameters
    )
    return (
        is_weight
        and body.tap.extent is ONE
        and bool(as_tensor_map(kernel, body.stored_right, body.column, body.depth, (0, 0)))
    )


def splits_in_cluster(body: Gemm, settings: Mapping[str, int], target: GpuTarget) -> bool:
    """It needs sums as wgmma leaves them. Other tiles ignore `cluster`, which a candidate may have inherited."""
    has_layout = 64 <= 16 * settings["warps"] <= settings["block_rows"] and not isinstance(body.right, Dequantised)
    return bool(settings.get("cluster")) and settings["split_k"] in (2, 4, 8) and has_layout and target.capability == 90


def room_bytes(height: int, width: int) -> int:
    """For a tile of sums and an mbarrier."""
    return 4 * height * width + ROOM_ALIGNMENT


@dataclass(frozen=True)
class Part:
    """Some of a tile's columns, with the variable that holds their sums."""

    sums: str
    offset: int
    width: int

    @property
    def start(self) -> str:
        return f"first_column + {self.offset}" if self.offset else "first_column"


@dataclass(frozen=True)
class Box:
    """A tile of an operand, as TMA loads it."""

    matrix: str
    corner: str
    has_depth_first: bool


class GemmWriter(Writer[Gemm]):
    """`tma` is 1 for loads and 2 for stores as well. `split_k` blocks share the depth of one tile.

    The last of them finishes the tile, or with `cluster` each finishes some of its rows.
    `prefetch` is 1 for all the weights, and 2 for those that a block reads first.
    """

    def write(self) -> Index:
        values, body = self.values, self.body
        tile = self._divide(body)
        if resident := self.settings["persistent"]:
            grid = self.persist(resident)
            opening = f"for tile in tl.range(block, {values.index(tile.extent)}, {grid}, flatten=True):"
            with values.block([opening], [tile, *body.axes]):
                self._locate(tile)
                values.bind_block(body.row, "first_row", self.height, "[:, None]")
                self._load_row_sums(at_once=True)
                self._main_loop()
                self._epilogue()
            return tile.extent
        with values.early():
            splits = self._share(tile)
            self._bind_own_rows()
            if self.settings["prefetch"] == 2 and self.uses_pdl and self._has_weights_in_rows():
                self._prefetch_first_steps()
        self._load_row_sums(at_once=self.own_height > 16 * self.settings["warps"])
        self._preload_epilogue_operands()
        if self.cluster > 1:
            with self.rebinding([body.row]):
                values.bind_block(body.row, "first_row", self.height, "[:, None]", "shared_row")
                self._main_loop()
            values.line(f"sums = {self._reduce_scatter('', '')}")
            self._bind_own_rows()
        else:
            self._main_loop()
        if self.joining:
            values.line(f"sums, is_last = bt.reduce_split_k(sums, {self.joining})")
        with values.block(["if is_last:"], [body.column]) if self.joining else nullcontext():
            self._epilogue()
        return tile.extent * splits

    def _share(self, tile: Axis) -> Index:
        """Finds the block's tile, and returns how many blocks share it."""
        values, count = self.values, self.settings["split_k"]
        if not splits_in_cluster(self.body, self.settings, self.target):
            splits = self.split_tiles(tile.extent, count, self.height * self.width)
            self._locate(tile)
            return splits
        self.cluster, self.splits, self.room_bytes = count, str(count), room_bytes(self.height, self.width)
        self.own_height, self.own_start = self.height // count, "first_own_row"
        values.line(f"tile, split = block // {count}, block % {count}")
        self._locate(tile)
        values.line(f"first_own_row = first_row + split * {self.own_height}")
        values.line(f"barrier = cl.open_room({4 * self.height * self.width})")
        return as_index(count)

    def _bind_own_rows(self) -> None:
        values, row = self.values, self.body.row
        values.bind_block(row, self.own_start, self.own_height, "[:, None]")
        if row not in values.masks and row.extent.divisor % self.height:  # all of them may lie outside
            values.masks[row] = f"({row.name} < {values.index(row.extent)})"

    def _reduce_scatter(self, layout: str, own_layout: str) -> str:
        """The layouts are Gluon's."""
        positions = [
            f"tl.arange(0, {size}{each and f', tl.SliceLayout({other}, {each})'}){turned}"
            for height, each in ((self.height, layout), (self.own_height, own_layout))
            for size, other, turned in ((height, 1, "[:, None]"), (self.width, 0, "[None, :]"))
        ]
        return f"cl.reduce_scatter(sums, {', '.join(positions)}, split, barrier, {self.room_bytes})"

    def _divide(self, body: Gemm) -> Axis:
        """The axis that counts the tiles."""
        self.height, self.width = self.settings["block_rows"], self.settings["block_columns"]
        self.own_height, self.own_start = self.height, "first_row"  # of the rows that go through this block's epilogue
        # Triton's blocks are powers of two, but a width such as 192 may divide the work more evenly.
        first = 1 << self.width.bit_length() - 1
        parts = Part("sums", 0, first), Part("more_sums", first, self.width - first)
        self.parts = [part for part in parts if part.width]
        self.down, self.across = ceil_divide(body.row.extent, self.height), ceil_divide(body.column.extent, self.width)
        return Axis("tile", body.group.extent * self.down * self.across)

    def _locate(self, tile: Axis) -> None:
        values, index = self.values, self.values.index
        group, row_tile, column_tile = unflatten(tile, [self.body.group.extent, self.down, self.across])
        row_tile, column_tile = self._grouped(row_tile, column_tile)
        values.line(f"group = {index(group)}", f"first_row = {index(row_tile * self.height)}")
        values.line(f"first_column = {index(column_tile * self.width)}")

    def _grouped(self, row: Index, column: Index) -> tuple[Index, Index]:
        """Tile rasterisation: walks `group_rows` rows of tiles a column at a time, for reuse in the L2 cache."""
        if (count := self.settings["group_rows"]) == 1:
            return row, column
        first, within = row // count * count, row % count * self.across + column
        height = minimum(self.down - first, count)
        return first + within % height, within // height

    def _matrix(self, access: Load | Store, row: Axis, column: Axis, box: tuple[int, int]) -> str | None:
        wanted = self.settings["tma"] >= (2 if isinstance(access, Store) else 1)
        matrix = as_tensor_map(self.kernel, access, row, column, box) if wanted else None
        return self.takes(matrix) if matrix else None

    def _box(self, operand: Load, side: Axis, size: int, start: str, first_depth: str) -> Box | None:
        shape = size, self.settings["block_depth"]
        if not self.settings["tma"] or not (matrix := operand_map(self.kernel, operand, side, self.body.depth, shape)):
            return None
        is_across = lies_across(self.kernel, operand, side)
        return Box(self.takes(matrix), self.corner(*(start, first_depth)[:: -1 if is_across else 1]), is_across)

    def _has_weights_in_rows(self) -> bool:
        return has_weights_in_rows(self.kernel, self.body)

    def _prefetch_first_steps(self) -> None:
        """Each thread asks for a piece of one of the tile's columns, from where this block starts to read it."""
        values, body, depth = self.values, self.body, self.settings["block_depth"]
        lanes = max(32 * self.settings["warps"], power_of_two(self.width))
        size = _PREFETCHED_BYTES // power_of_two(lanes // self.width)
        piece = size // dtypes.BYTES[self.kernel.dtypes[body.stored_right.buffer]]
        steps = values.index(ceil_divide(body.depth.extent, depth))
        start, end = (f"(split + {n}) * {steps} // {self.splits} * {depth}" for n in (0, 1))
        start, end = (start, end) if self.splits else ("0", values.index(body.depth.extent))
        with self.rebinding([body.column, body.depth]):
            values.line(f"lane = {values.wide(f'tl.arange(0, {lanes})')}")
            values.line(
                f"own_column, own_depth = first_column + lane % {self.width}, {start} + lane // {self.width} * {piece}"
            )
            values.names |= {body.column: "own_column", body.depth: "own_depth"}
            address = values.address(body.stored_right.buffer, substitute(body.stored_right.index[0], {body.tap: ZERO}))
            mask = f"(own_column < {values.index(body.column.extent)}) & (own_depth + {piece} <= {end})"
            values.line(f"bt.prefetch_runs({address}, {size}, {mask})")

    def _load_row_sums(self, at_once: bool) -> None:
        """Where there are registers for them, their terms are added only after the main loop, which hides the loads."""
        values = self.values
        for reduction in find(Reduce, *self.body.stores):
            with self.rebinding(reduction.axes):
                values.bind_block(along := reduction.axes[0], "0", power_of_two(along.extent.at({})), "[None, :]")
                values.row_sums[reduction] = f"bt.across_add({values.value(reduction.body)})"
        for reduction in values.row_sums if at_once else ():
            values.value(reduction)

    def _store_rows(self) -> None:
        values = self.values
        for store in self.body.row_stores:
            mask = " & ".join(filter(None, [values.mask([self.body.row]), "(first_column == 0)"]))
            values.line(f"bt.store({values.address(store.buffer, store.index[0])}, {values.stored(store)}, {mask})")

    def _store_run_sums(self, part: Part) -> None:
        values, body, run = self.values, self.body, Axis("own_run", self.body.column.extent // RUN)
        for store in body.run_stores:
            tile = f"tl.broadcast_to({values.value(store.value)}, {(self.own_height, part.width)})"
            with self.rebinding([run]):
                values.bind_block(run, f"({part.start}) // {RUN}", part.width // RUN, "[None, :]")
                mask = " & ".join(filter(None, [values.mask([body.row]), f"({run.name} < {run.extent})"]))
                address = values.address(store.buffer, substitute(store.index[0], {body.column: run.index * RUN}))
                values.line(f"bt.store({address}, bt.run_sums({tile}, {RUN}), {mask})")

    def _preload_epilogue_operands(self) -> None:
        """The epilogue's loads would each add their latency to a short kernel. A small tile has registers for them."""
        values, (part, *others) = self.values, self.parts
        each_thread = self.own_height * self.width // (32 * self.settings["warps"])
        if others or self.settings["epilogue_subtile"] or each_thread > _MOST_READ_AHEAD:
            return
        loads = [x for x in find(Load, *self.body.stores) if x.free_axes <= set(self.body.axes) and not find(Slot, x)]
        for is_early in (True, False):
            with values.early() if is_early else nullcontext(), self._columns(part, "column"):
                for load in (load for load in loads if values.needs_only_weights(load) == is_early):
                    values.line(f"{(name := values.fresh('ahead'))} = {values.read(load)}")
                    values.read_ahead[load] = name

    def _main_loop(self) -> None:
        values, index, body, depth = self.values, self.values.index, self.body, self.settings["block_depth"]
        stretches = ceil_divide(body.depth.extent, depth)
        step = Axis("step", body.tap.extent * stretches)
        tap, stretch = unflatten(step, [body.tap.extent, stretches])
        # The depth runs across the left operand and down the right, so each has an axis of its own.
        downward = Axis("depth_down", body.depth.extent)
        left = (
            self._box(body.left, body.row, self.height, "first_row", "first_depth") if body.tap.extent is ONE else None
        )
        limits, kind = self._own_steps(step.extent), "int32" if body.arithmetic == "int8" else "float32"
        values.line(*(f"{part.sums} = tl.zeros(({self.height}, {part.width}), tl.{kind})" for part in self.parts))
        with values.block([f"for step in range({limits}):"], [step, body.tap, body.depth, downward]):
            values.line(f"tap = {values.wide(index(tap))}", f"first_depth = {index(stretch * depth)}")
            if left:
                values.line(f"left = {left.matrix}.load({left.corner}){'.T' * left.has_depth_first}")
            else:
                values.bind_block(body.depth, "first_depth", depth, "[None, :]")
                values.line(f"left = {self.tile(body.left, (body.row, body.depth), (self.height, depth))}")
            for part in self.parts:
                values.line(f"right_for_{part.sums} = {self._right(part, downward, depth)}")
            for part in self.parts:
                precision = self.dot_precision(body.arithmetic)
                values.line(f"{part.sums} = bt.dot(left, right_for_{part.sums}, {part.sums}, {precision!r})")

    def _own_steps(self, count: Index) -> str:
        """The arguments of `range`."""
        steps = self.values.index(count)
        return f"split * ({steps}) // {self.splits}, (split + 1) * ({steps}) // {self.splits}" if self.splits else steps

    def _right(self, part: Part, downward: Axis, depth: int) -> str:
        values, body = self.values, self.body
        start = f"{values.index(body.tap.index * body.depth.extent)} + first_depth"
        if box := self._box(body.stored_right, body.column, part.width, part.start, start):
            return f"{box.matrix}.load({box.corner}){'.T' * (not box.has_depth_first)}"
        values.bind_block(downward, "first_depth", depth, "[:, None]")
        with self._columns(part, f"column_of_{part.sums}"):
            operand = substitute(body.stored_right, {body.depth: downward.index})
            return self.tile(operand, (downward, body.column), (depth, part.width))

    @contextmanager
    def _columns(self, part: Part, name: str) -> Iterator[None]:
        values, column = self.values, self.body.column
        with self.rebinding([column]):
            values.bind_block(column, part.start, part.width, "[None, :]", name)
            if part.offset and column.extent.divisor % self.width:  # the whole part may lie outside
                values.masks[column] = f"({name} < {values.index(column.extent)})"
            yield

    def _epilogue(self) -> None:
        """With `epilogue_subtile` it takes a tile in halves, which needs half the registers and shared memory."""
        values, body, parts = self.values, self.body, self.parts
        if self.settings["epilogue_subtile"]:
            half = parts[0].width // 2
            parts = [Part("first_half", 0, half), Part("second_half", half, half), *parts[1:]]
            values.line("first_half, second_half = bt.halves(sums)")
        for part in parts:
            box, plain = (self.own_height, part.width), []
            with self._columns(part, "column"):
                values.slots["result"] = f"{part.sums}.to(tl.float32)" if body.arithmetic == "int8" else part.sums
                for store in body.tile_stores:
                    if body.group.extent is ONE and (matrix := self._matrix(store, body.row, body.column, box)):
                        tile = f"tl.broadcast_to({values.stored(store)}, {box})"
                        values.line(f"{matrix}.store({self.corner(self.own_start, part.start)}, {tile})")
                    else:
                        plain.append(store)
                values.store_all(plain, body.axes)
                self._store_run_sums(part)
        self._store_rows()
