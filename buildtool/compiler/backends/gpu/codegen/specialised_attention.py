"""Warp-specialised attention. A consumer's softmax of one block of keys overlaps its wgmma of the block before."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from buildtool.compiler.backends.gpu.codegen.attention import AttentionWriter, Box, as_box
from buildtool.compiler.backends.gpu.codegen.gluon import WGMMA_ROWS, Tile
from buildtool.compiler.backends.gpu.codegen.specialised import (
    CONSUMERS,
    COOPERATIVE,
    SpecialisedWriter,
    can_specialise,
)
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import Axis, Index, ceil_divide, maximum
from buildtool.compiler.ir.kernel import Attention, Kernel
from buildtool.compiler.ir.value import Value
from buildtool.targets import GpuTarget


def _boxes(kernel: Kernel, body: Attention, keys: int) -> list[Box]:
    found = (
        as_box(kernel, body.query, body.row, body.depth, WGMMA_ROWS),
        as_box(kernel, body.key, body.key_axis, body.depth, keys),
        as_box(kernel, body.value, body.key_axis, body.column, keys),
    )
    return list(filter(None, found))


class SpecialisedAttentionWriter(SpecialisedWriter[Attention], AttentionWriter):
    """A block stays for many tiles. It takes a tile's keys from last to first, so only the first steps need masks."""

    heights: ClassVar = {COOPERATIVE: (CONSUMERS * WGMMA_ROWS,)}
    width_setting = "block_keys"

    @staticmethod
    def suits(kernel: Kernel, body: Attention, target: GpuTarget) -> bool:
        return (
            can_specialise(kernel, target)
            and body.variant != "statistics"
            and body.key_axis.extent.bounds[0] > 0
            and {body.depth.extent.constant, body.column.extent.constant} <= {32, 64, 128}
            and all(kernel.dtypes[operand.buffer] in dtypes.HALVES for operand in body.operands)
            and len(_boxes(kernel, body, WGMMA_ROWS)) == len(body.operands)
        )

    def write(self) -> Index:
        body, stages = self.body, self.settings["stages"]
        self.height, self.width = self.settings["block_rows"], self.settings["block_keys"]
        self.tile_axis = Axis("tile", self._tile_count())
        self.boxes = _boxes(self.kernel, body, self.width)
        queries, keys, self.attended = (self.takes(box.matrix) for box in self.boxes)
        self.shared = {
            "query_ring": f"ws.ring([{queries}], {2 * CONSUMERS}, 1)",
            "key_ring": f"ws.ring([{keys}], {stages}, {CONSUMERS})",
            "value_ring": f"ws.ring([{self.attended}], {stages}, {CONSUMERS})",
        }
        with self.partition("produce"), self._each_tile():
            self._produce()
        with self.partition("consume"), self._each_tile() as masked_blocks:
            self._consume(masked_blocks)
        self.specialise_warps()
        return self.tile_axis.extent

    @contextmanager
    def _each_tile(self) -> Iterator[Index]:
        """Yields how many of the tile's blocks of keys some row does not see whole."""
        values, tile, grid = self.values, self.tile_axis, self.persist(1)
        # Dealing forwards and backwards in turn evens out the tiles that a causal mask shortens.
        dealt = f"turn * {grid} + tl.where(turn % 2 == 0, block, {grid} - 1 - block)"
        values.line("tile, turn, taken = block, block * 0, block * 0")
        opening, closing = f"while tile < {values.index(tile.extent)}:", ("    turn += 1", f"    tile = {dealt}")
        with values.block([opening], [tile, *self.body.axes], closing):
            end, seen_by_all = self._locate(tile)
            blocks = maximum(ceil_divide(end, self.width), 1)
            values.line(f"blocks = {values.index(blocks)}")
            yield blocks - seen_by_all // self.width
            values.line("taken += blocks")

    def _produce(self) -> None:
        def fill(ring: str, number: str, box: Box, first: str) -> None:
            self.values.line(f"ws.fill({ring}, {number}, [{box.matrix.name}], [{self._corner(box, first)}])")

        for consumer in range(CONSUMERS):
            fill(
                "query_ring", f"turn * {CONSUMERS} + {consumer}", self.boxes[0], f"first_row + {consumer * WGMMA_ROWS}"
            )
        with self.values.block(["for step in range(blocks):"], []):
            for ring, box in zip(("key_ring", "value_ring"), self.boxes[1:], strict=True):
                fill(ring, "taken + step", box, f"(blocks - 1 - step) * {self.width}")

    def _consume(self, masked_blocks: Index) -> None:
        values, body, width = self.values, self.body, self.width
        keys, columns = body.key_axis.extent, body.column.extent.at({})
        own_queries = f"query_ring, turn * {CONSUMERS} + consumer"
        values.line(
            f"first_row += consumer * {WGMMA_ROWS}",
            f"queries = ws.take({own_queries})[0]",
            f'largest = tl.full(({WGMMA_ROWS}, 1), float("-inf"), tl.float32, ws.accumulator_layout({width}))',
            f"total = tl.full(({WGMMA_ROWS}, 1), 0, tl.float32, ws.accumulator_layout({width}))",
            f"sums = ws.zeros({WGMMA_ROWS}, {columns}, {body.value.buffer})",
        )
        self._start_scores("0")
        values.line("qk = ws.wgmma_wait(0, [started_0])")
        self._softmax_block("0", body.score, inside=False)
        values.line(f"weights = ws.as_left(probabilities, {self.attended})")
        if keys.divisor % width:
            # What follows the last key may be no number, and would then spoil the sums despite its weight of zero.
            values.line(f"if blocks * {width} > {values.index(keys)}:")
            values.line(f"    ws.clear_rows(ws.take(value_ring, taken)[0], {values.index(keys % width)})")
        first_plain = "1"
        if self._causal_masks() and masked_blocks.bounds[1] > 1:
            first_plain = values.index(maximum(masked_blocks, 1))
            self._steps("1", first_plain, body.score)
        self._steps(first_plain, "blocks", self._without_causal_mask())
        values.line(
            f"ws.release({own_queries})",
            "applied = ws.wgmma(weights, ws.take(value_ring, taken + blocks - 1)[0], sums)",
            "sums, weights = ws.wgmma_wait(0, [applied, weights])",
            "ws.release(value_ring, taken + blocks - 1)",
            "total = ws.like(total, sums)",
        )
        self._result("sums * (1.0 / total)")
        tile = Tile((body.row, body.column), ("first_row", "0"), (WGMMA_ROWS, columns))
        self.store_tile(tile, "sums", dict.fromkeys(body.tile_stores), {})
        kept = [self.row_store(x.buffer, x.index[0], f"ws.like({value}, sums)") for x, value in self._statistics()]
        self.store_rows(tile, kept)

    def _start_scores(self, step: str) -> None:
        zeros = f"ws.zeros({WGMMA_ROWS}, {self.width}, {self.body.key.buffer})"
        self.values.line(f"keys = ws.take(key_ring, taken + {step})[0].permute((1, 0))")
        self.values.line(f"started_{step} = ws.wgmma(queries, keys, {zeros}, False)")

    def _softmax_block(self, step: str, score: Value, inside: bool) -> None:
        values, body = self.values, self.body
        values.line(f"ws.release(key_ring, taken + {step})", f"first_key = (blocks - 1 - {step}) * {self.width}")
        with self.within(Tile((body.row, body.key_axis), ("first_row", "first_key"), (WGMMA_ROWS, self.width))):
            if inside:
                values.masks.pop(body.key_axis, None)
            self._softmax(score, "tl.broadcast({}, qk)[0]")

    def _steps(self, start: str, end: str, score: Value) -> None:
        values = self.values
        with values.block([f"for step in range({start}, {end}):"], []):
            self._start_scores("step")
            values.line("applied = ws.wgmma(weights, ws.take(value_ring, taken + step - 1)[0], sums)")
            values.line("qk = ws.wgmma_wait(1, [started_step])")
            self._softmax_block("step", score, inside=True)
            values.line(
                # A wait ends a basic block. Without this one, the assembler awaits the wgmma before the softmax.
                "ws.take(value_ring, taken + step - 1)",
                "sums, weights, probabilities = ws.wgmma_wait(0, [applied, weights, probabilities])",
                "ws.release(value_ring, taken + step - 1)",
                f"sums, weights = sums * ws.like(carried, sums), ws.as_left(probabilities, {self.attended})",
            )
