"""What the writers of Gluon share. In that lower-level dialect of Triton, every block names its layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from buildtool.compiler.backends.gpu.codegen.writer import B, Writer
from buildtool.compiler.ir.index import ONE, Axis, Index
from buildtool.compiler.ir.kernel import Store
from buildtool.compiler.ir.value import Value

WGMMA_ROWS = 64  # the fewest that the tensor cores take from a warpgroup


def _stored_at_once(store: Store, column: Axis) -> int:
    """A thread that held more neighbours than it can store together would scatter each of its warp's stores."""
    step, start = store.index[0].split(column)
    return math.gcd(8, start.divisor, column.extent.divisor) if step is ONE else 8


@dataclass(frozen=True)
class Tile:
    axes: tuple[Axis, Axis]
    starts: tuple[str, str]
    shape: tuple[int, int]
    in_rows: str = ""  # its layout, if that is one to store from and not the tensor cores'

    @property
    def layout(self) -> str:
        return self.in_rows or f"ws.accumulator_layout({self.shape[1]})"


@dataclass(frozen=True)
class RowStore:
    """One number for each of a tile's rows."""

    buffer: str
    offset: Index
    name: str
    condition: str


class GluonWriter(Writer[B]):
    is_gluon = True
    lane_layout = ", tl.BlockedLayout([1], [32], [4], [0])"

    def room_for(self, matrix: str) -> str:
        """The shared memory through which TMA stores a tile."""
        raise NotImplementedError

    @contextmanager
    def within(self, tile: Tile, layout: str | None = None) -> Iterator[None]:
        layout = layout or tile.layout
        values, wholes = self.values, (self.settings["block_rows"], self.settings.get("block_columns", tile.shape[1]))
        with self.rebinding(tile.axes):
            for side, (axis, turned) in enumerate(zip(tile.axes, ("[:, None]", "[None, :]"), strict=True)):
                line = f"tl.SliceLayout({1 - side}, {layout})"
                values.bind_block(axis, tile.starts[side], tile.shape[side], turned, layout=line)
                if axis.extent.divisor % wholes[side]:  # this part of the block's tile may lie outside altogether
                    values.masks[axis] = f"({axis.name} < {values.index(axis.extent)})"
            yield

    def store_tile(
        self, tile: Tile, sums: str, matrices: Mapping[Store, str | None], known: Mapping[Value, str]
    ) -> None:
        """Stores go through shared memory, since the tensor cores leave a thread only two neighbours in a row.

        `matrices` has each of the stores, with its tensor map if TMA is to make it.
        """
        values, by_rows = self.values, {}
        neighbours = min((_stored_at_once(store, tile.axes[1]) for store in matrices), default=8)
        layout = tile.in_rows or f"ws.rows_layout({tile.shape[1]}, {neighbours})"
        with self.within(tile):
            values.scopes[-1].names.update(known.items())
            for store, value in [(store, values.stored(store)) for store in matrices]:
                if matrix := matrices.get(store):
                    room = self.room_for(matrix)
                    values.line(f"ws.store({matrix}, {self.corner(*tile.starts)}, {value}, {sums}, {room})")
                else:
                    by_rows[store] = values.fresh("stored")
                    values.line(f"{by_rows[store]} = ws.in_layout({value}, {sums}, {layout})")
        with self.within(tile, layout) if by_rows else nullcontext():
            for store, value in by_rows.items():
                mask = values.mask(tile.axes, store.guard) or values.value(store.guard)
                values.line(f"bt.store({values.address(store.buffer, store.index[0])}, {value}, {mask})")

    def row_store(self, buffer: str, offset: Index, value: str, condition: str = "") -> RowStore:
        """Drops the axis of columns, for each of whose registers a thread would otherwise repeat the store."""
        self.values.line(f"{(name := self.values.fresh('of_row'))} = tl.max({value}, 1)")
        return RowStore(buffer, offset, name, condition)

    def store_rows(self, tile: Tile, stores: Sequence[RowStore]) -> None:
        values, row = self.values, tile.axes[0]
        layout = f"tl.SliceLayout(1, {tile.layout})"
        for store in stores:
            with self.rebinding([row]):
                values.bind_block(row, tile.starts[0], tile.shape[0], name="own_row", layout=layout)
                mask = " & ".join(filter(None, [f"(own_row < {values.index(row.extent)})", store.condition]))
                values.line(f"bt.store({values.address(store.buffer, store.offset)}, {store.name}, {mask})")
