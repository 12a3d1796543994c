"""Triton for GEMMs whose weights are in small numbers."""

from __future__ import annotations

from buildtool.compiler.backends.gpu.codegen.gemm import GemmWriter
from buildtool.compiler.backends.gpu.codegen.grouped_gemm import GroupedGemmWriter
from buildtool.compiler.backends.gpu.codegen.values import triton_type
from buildtool.compiler.ir.index import ZERO, Axis, ceil_divide, power_of_two
from buildtool.compiler.ir.term import substitute
from buildtool.compiler.ir.weight_formats import Dequantised, Packing

_PREFETCHED_BYTES = 1024  # of each column


class WeightOnlyGemmWriter(GemmWriter):
    """It computes the transpose of a tile, since only the tensor cores' left operand can come from registers."""

    def _main_loop(self) -> None:
        values, body, depth = self.values, self.body, self.settings["block_depth"]
        assert isinstance(body.right, Dequantised)
        step, dtype = Axis("step", ceil_divide(body.depth.extent, depth)), self.kernel.dtypes[body.left.buffer]
        values.line(f"sums = tl.zeros(({self.width}, {self.height}), tl.float32)")
        with self.rebinding([body.column]):
            values.bind_block(body.column, "first_column", self.width, "[:, None]", "own_column")
            with values.block([f"for step in range({self._own_steps(step.extent)}):"], [step, body.depth]):
                values.line(f"first_depth = step * {depth}")
                values.bind_block(body.depth, "first_depth", depth, "[None, :]")
                values.line(f"left = {self.tile(body.left, (body.row, body.depth), (self.height, depth))}")
                packed = values.packed_tile(body.right, body.depth, "first_depth", depth, "int16")
                in_halves = dtype != "float32" and body.right.format.kind != "fp8" and not self.target.is_amd
                values.line(
                    f"right = wo.{'decode_in_halves' if in_halves else 'decode'}({packed}, {triton_type(dtype)})"
                )
                values.line(f"sums = bt.dot(right, tl.trans(left), sums, {self.dot_precision(body.arithmetic)!r})")
        values.line("sums = tl.trans(sums)")

    def _has_weights_in_rows(self) -> bool:
        return True

    def _prefetch_first_steps(self) -> None:
        values, body, depth = self.values, self.body, self.settings["block_depth"]
        assert isinstance(body.right, Dequantised)
        packing, steps = Packing(body.right.format.bits, False), ceil_divide(body.depth.extent, depth).at({})
        lanes = max(32 * self.settings["warps"], self.width)
        piece = _PREFETCHED_BYTES // 4 // power_of_two(lanes // self.width)
        words = depth * packing.bits // 32
        start = f"split * {steps} // {self.splits} * {words}" if self.splits else "0"
        with self.rebinding([body.column]):
            values.line(f"lane = {values.wide(f'tl.arange(0, {lanes})')}")
            values.line(f"fetched_column = first_column + lane % {self.width}")
            values.line(f"fetched_word = {start} + lane // {self.width} * {piece}")
            values.names[body.column] = "fetched_column"
            row = values.address(body.right.word.buffer, substitute(body.right.word.index[0], {body.depth: ZERO}))
            inside = f"(fetched_word + {piece} <= {packing.words(body.depth.extent)})"
            mask = f"(fetched_column < {values.index(body.column.extent)}) & {inside}"
            values.line(f"bt.prefetch_runs({row} + fetched_word, {4 * piece}, {mask})")


class WeightOnlyGroupedGemmWriter(WeightOnlyGemmWriter, GroupedGemmWriter):
    pass
