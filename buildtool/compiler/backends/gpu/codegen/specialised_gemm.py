"""Warp-specialised, persistent GEMMs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from buildtool.compiler.backends.gpu.codegen.gemm import GemmWriter, Part, as_tensor_map, operand_map
from buildtool.compiler.backends.gpu.codegen.gluon import WGMMA_ROWS, Tile
from buildtool.compiler.backends.gpu.codegen.specialised import (
    CONSUMERS,
    COOPERATIVE,
    PING_PONG,
    SpecialisedWriter,
    can_specialise,
)
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ONE, Index, ceil_divide
from buildtool.compiler.ir.kernel import Gemm, Kernel
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Load, Value
from buildtool.targets import GpuTarget

_TURNED = ".permute((1, 0))"
_READ_AHEAD_BYTES = 24 << 10  # for each consumer


def finished_width(halves: int) -> int:
    """How many columns go through the epilogue at once."""
    return 32 if halves else 64


def copied_reads(kernel: Kernel, body: Gemm) -> list[Load]:
    """The epilogue's loads of whole tiles, such as a residual, that the TMA can make."""
    loads = (load for load in find(Load, *body.stores) if load.dtype in ("float32", "int8"))
    return [load for load in loads if as_tensor_map(kernel, load, body.row, body.column, (0, 0))]


def pieces_read_ahead(piece_bytes: int, pieces: int) -> int:
    return piece_bytes and min(max(_READ_AHEAD_BYTES // piece_bytes, 1), pieces)


class SpecialisedGemmWriter(SpecialisedWriter[Gemm], GemmWriter):
    """Cooperative consumers share a tile's rows. In ping-pong, one's epilogue overlaps the other's main loop."""

    heights: ClassVar = {
        COOPERATIVE: (CONSUMERS * WGMMA_ROWS, 2 * CONSUMERS * WGMMA_ROWS),
        PING_PONG: (WGMMA_ROWS, 2 * WGMMA_ROWS),
    }
    width_setting = "block_columns"

    @staticmethod
    def suits(kernel: Kernel, body: Gemm, target: GpuTarget) -> bool:
        operands = (body.left, body.row), (body.stored_right, body.column)
        return (
            can_specialise(kernel, target)
            and body.tap.extent is ONE
            and body.depth.extent.bounds[0] > 0
            and dtypes.BYTES[kernel.dtypes[body.left.buffer]] <= 2
            and all(operand_map(kernel, load, axis, body.depth, (0, 0)) for load, axis in operands)
        )

    def write(self) -> Index:
        values, body, depth = self.values, self.body, self.settings["block_depth"]
        self.tile_axis = self._divide(body)
        self.is_ping_pong = self.settings["warp_specialise"] == PING_PONG
        self.sharers = 1 if self.is_ping_pong else CONSUMERS
        self.consumer_rows = rows = self.height // self.sharers
        boxes = [(body.left, body.row, rows, f"first_row + {consumer * rows}") for consumer in range(self.sharers)]
        boxes += [(body.stored_right, body.column, part.width, part.start) for part in self.parts]
        self.boxes = [box for each in boxes if (box := self._box(*each, f"step * {depth}"))]
        matrices, corners = ", ".join(box.matrix for box in self.boxes), ", ".join(box.corner for box in self.boxes)
        self.shared = {"ring": f"ws.ring([{matrices}], {self.settings['stages']}, {self.sharers})"}
        if self.is_ping_pong:
            self.shared["turns"] = f"ws.barriers({CONSUMERS}, 1)"
        self._plan_epilogue()
        with self.partition("produce"), self._each_tile(False), values.block([f"for step in range{self.steps}:"], []):
            values.line(f"ws.fill(ring, taken + step, [{matrices}], [{corners}])")
        with self.partition("consume"):
            with self._each_tile(self.is_ping_pong):
                self._consume()
            values.line("ws.tma_store_wait()")
        self.specialise_warps()
        return self.tile_axis.extent

    @property
    def steps(self) -> str:
        """Spelled where it is used, since each partition has names of its own."""
        return f"({self.values.index(ceil_divide(self.body.depth.extent, self.settings['block_depth']))})"

    def _plan_epilogue(self) -> None:
        """The epilogue runs a subtile at a time. Each consumer fills a ring of its own with what that reads."""
        body, width = self.body, finished_width(self.settings["epilogue_subtile"])
        self.pieces = [Part(f"piece_{offset}", offset, width) for offset in range(0, self.width, width)]
        loads = copied_reads(self.kernel, body) if self.settings["tma"] > 2 else []
        self.reads = {
            load: str(self._matrix(load, body.row, body.column, (self.consumer_rows, width))) for load in loads
        }
        column_bytes = self.consumer_rows * sum(dtypes.BYTES[self.kernel.dtypes[load.buffer]] for load in loads)
        self.pieces_ahead = pieces_read_ahead(column_bytes * width, len(self.pieces))
        if loads:
            ring = f"ws.ring([{', '.join(self.reads.values())}], {self.pieces_ahead}, 1)"
            self.shared["reads"] = f"[{', '.join([ring] * CONSUMERS)}]"

    @contextmanager
    def _each_tile(self, alternate: bool) -> Iterator[None]:
        grid = self.persist(1)
        turns = f"({self.values.index(self.tile_axis.extent)} + {grid} - 1 - block) // {grid}"
        opening = f"for turn in range({f'consumer, {turns}, {CONSUMERS}' if alternate else turns}):"
        with self.values.block([opening], [self.tile_axis, *self.body.axes]):
            self.values.line(f"tile, taken = block + turn * {grid}, turn * {self.steps}")
            self._locate(self.tile_axis)
            yield

    def _consume(self) -> None:
        values, parts, operand = self.values, self.parts, self.body.left.buffer
        sums, started = (", ".join(prefix + part.sums for part in parts) for prefix in ("", "started_"))
        values.line(*(f"{part.sums} = ws.zeros({self.consumer_rows}, {part.width}, {operand})" for part in parts))
        values.line(f"own_turn = turn // {CONSUMERS // self.sharers}", f"pieces_taken = own_turn * {len(self.pieces)}")
        if not self.is_ping_pong:
            values.line(f"first_row += consumer * {self.consumer_rows}")
        for number in range(self.pieces_ahead):
            self._read_ahead(number)
        vectors = self._load_vectors(0)
        if self.is_ping_pong:
            values.line("ws.await_turn(turns, consumer, own_turn)")
        with values.block([f"for step in range{self.steps}:"], []):
            values.line("operands = ws.take(ring, taken + step)")
            for number, part in enumerate(parts, self.sharers):
                left = f"operands[{'0' if self.is_ping_pong else 'consumer'}]" + _TURNED * self.boxes[0].has_depth_first
                right = f"operands[{number}]" + _TURNED * (not self.boxes[number].has_depth_first)
                values.line(f"started_{part.sums} = ws.wgmma({left}, {right}, {part.sums})")
            values.line(f"{sums} = ws.wgmma_wait({len(parts)}, [{started}])")
            values.line("ws.release(ring, taken + step - 1, step > 0)")
        if self.is_ping_pong:
            values.line("ws.end_turn(turns, consumer)")
        values.line(f"{sums} = ws.wgmma_wait(0, [{sums}])", f"ws.release(ring, taken + {self.steps} - 1)")
        for part in parts:
            self._cut(part)
        self._finish_pieces(vectors)

    def _cut(self, part: Part) -> None:
        """Into the variables of `pieces`."""
        if (half := part.width // 2) >= self.pieces[0].width:
            halves = [Part(f"piece_{at}_{half}", at, half) for at in (part.offset, part.offset + half)]
            self.values.line(f"{halves[0].sums}, {halves[1].sums} = bt.halves({part.sums})")
            for each in halves:
                self._cut(each)
        else:
            self.values.line(f"piece_{part.offset} = ws.as_result({part.sums})")

    def _read_ahead(self, number: int) -> None:
        if self.reads and number < len(self.pieces):
            corners = ", ".join([self.corner("first_row", self.pieces[number].start)] * len(self.reads))
            matrices = ", ".join(self.reads.values())
            self.values.line(f"ws.fill(reads[consumer], pieces_taken + {number}, [{matrices}], [{corners}])")

    def _tile_of(self, piece: Part) -> Tile:
        return Tile((self.body.row, self.body.column), ("first_row", piece.start), (self.consumer_rows, piece.width))

    def _load_vectors(self, number: int) -> dict[Value, str]:
        """Loads such as a bias, which go out a piece early. Nothing else would hide their latency."""
        loads = [load for load in find(Load, *self.body.stores) if load.free_axes == {self.body.column}]
        if not loads or number == len(self.pieces):
            return {}
        with self.within(self._tile_of(self.pieces[number])):
            return {load: self.values.value(load) for load in loads}

    def _finish_pieces(self, vectors: dict[Value, str]) -> None:
        values = self.values
        for number, piece in enumerate(self.pieces):
            known, vectors, tile = vectors, self._load_vectors(number + 1), self._tile_of(piece)
            if self.reads:
                values.line(f"boxes = ws.read(reads[consumer], pieces_taken + {number}, {piece.sums})")
                self._read_ahead(number + self.pieces_ahead)
            for at, load in enumerate(self.reads):
                known[load] = values.fresh("read")
                values.line(
                    f"{known[load]} = " + ("boxes[{}]" if load.dtype == "int8" else "bt.widen(boxes[{}])").format(at)
                )
            values.slots["result"] = piece.sums
            matrices = {store: self._matrix(store, *tile.axes, tile.shape) for store in self.body.stores}
            self.store_tile(tile, piece.sums, matrices, known)
