"""The ways to tile a grouped GEMM. It is never timed, so a plain GEMM's cost model ranks them for the typical group."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from buildtool.compiler.backends.gpu.codegen.grouped_gemm import stacked_matrices
from buildtool.compiler.backends.gpu.codegen.writer import SMALLEST_DOT
from buildtool.compiler.backends.gpu.search.gemm_cost_model import MOST_CACHED_BYTES, GemmCostModel
from buildtool.compiler.backends.ranking import Problem, Settings
from buildtool.compiler.ir.index import power_of_two
from buildtool.compiler.ir.kernel import GroupedGemm, Kernel
from buildtool.targets import GpuTarget

_HEADROOM = 1.5  # times the typical rows: routing is uneven, and a second tile of rows reads the weights again
_GROUPS_TOGETHER = 16  # neighbouring groups share a matrix when they are full


def grouped_gemm(problem: Problem[GroupedGemm, GpuTarget]) -> list[Settings]:
    model = GroupedCostModel(problem.kernel, problem.body, problem.sizes, problem.target, problem.wide)
    return model.ranked(problem.most)


def _tile_height(typical_rows: int, most_rows: int) -> int:
    return max(power_of_two(min(math.ceil(_HEADROOM * typical_rows), most_rows)), SMALLEST_DOT)


class GroupedCostModel(GemmCostModel):
    def __init__(
        self, kernel: Kernel, body: GroupedGemm, sizes: Mapping[str, int], target: GpuTarget, wide: bool = False
    ) -> None:
        super().__init__(kernel, body, sizes, target, wide)
        typical, matrices = max(body.typical_rows.at(sizes), 1), max(body.matrices.at(sizes), 1)
        self.groups = max(min(self.groups, matrices), self.groups - matrices // 2)  # some are empty
        self.rows = _tile_height(typical, self.rows)
        self.matrix_bytes = self.columns * self.depth * self.size
        self.bytes = min(self.groups, matrices) * self.matrix_bytes
        has_tma = target.capability >= 90 and not self.is_3xtf32
        self.copies_right = has_tma and bool(stacked_matrices(kernel, body, (0, 0)))
        self.copies_left = self.copies_result = self.can_specialise = False
        self.prefetch = 0  # it would read the experts that are not used

    def space(self) -> Iterator[Settings]:
        return (each for each in super().space() if not each["persistent"] and each["split_k"] == 1)

    def _steps(self, s: Settings) -> int:
        """A block takes its tiles of rows one after another."""
        return super()._steps(s) * math.ceil(self.rows / s["block_rows"])

    def _tiles(self, s: Settings) -> int:
        return self.groups * math.ceil(self.columns / s["block_columns"])

    def _group_rows(self, s: Settings) -> int:
        return _GROUPS_TOGETHER if self.matrix_bytes > MOST_CACHED_BYTES else 1
