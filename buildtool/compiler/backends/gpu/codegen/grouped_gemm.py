"""Triton for grouped GEMMs."""

from __future__ import annotations

from buildtool.compiler.backends.gpu.codegen.gemm import GemmWriter, Part, as_tensor_map
from buildtool.compiler.backends.gpu.codegen.signature import TensorMap
from buildtool.compiler.ir.index import ZERO, Axis, Index, unflatten
from buildtool.compiler.ir.kernel import GroupedGemm, Kernel


def stacked_matrices(kernel: Kernel, body: GroupedGemm, box: tuple[int, int]) -> TensorMap | None:
    """One tensor map for all the matrices, if they lie one below the other."""
    offset, columns = body.stored_right.index[0], body.column.extent
    stride = offset.stride(body.column) or ZERO
    within = offset - (body.matrix * columns + body.column) * stride
    if within.buffers_read:
        return None
    channel = Axis("channel", body.matrices * columns)
    return as_tensor_map(
        kernel, body.stored_right.with_field("index", (within + stride * channel,)), channel, body.depth, box
    )


class GroupedGemmWriter(GemmWriter):
    """A block takes some columns of one group, and loops over the tiles of rows that the group really has."""

    body: GroupedGemm

    def write(self) -> Index:
        values, index, body = self.values, self.values.index, self.body
        self._divide(body)
        self.down = body.group.extent
        block = Axis("block", self.down * self.across)
        group, column_tile = self._grouped(*unflatten(block, [self.down, self.across]))
        with values.early():
            values.line(f"group = {index(group)}", f"first_column = {index(column_tile * self.width)}")
        with values.block([f"for first_row in range(0, {index(body.rows_end)}, {self.height}):"], [body.row]):
            values.bind_block(body.row, "first_row", self.height, "[:, None]")
            self._main_loop()
            self._epilogue()
        return block.extent

    def _right(self, part: Part, downward: Axis, depth: int) -> str:
        """A tile that overhangs its matrix reads the next one's columns, whose results are not stored."""
        body = self.body
        if self.settings["tma"] and (matrix := stacked_matrices(self.kernel, body, (part.width, depth))):
            start = f"{self.values.index(body.matrix * body.column.extent)} + {part.start}"
            return f"{self.takes(matrix)}.load({self.corner(start, 'first_depth')}).T"
        return super()._right(part, downward, depth)
