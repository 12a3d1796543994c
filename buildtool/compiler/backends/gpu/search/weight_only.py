"""The ways to tile a GEMM or a GEMV whose weights are in small numbers, and a model of how long a GEMM takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from buildtool.compiler.backends.gpu.codegen.signature import most_split_tiles
from buildtool.compiler.backends.gpu.search.gemm_cost_model import FEW_ROWS
from buildtool.compiler.backends.ranking import Problem, Settings, varied_best
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import power_of_two
from buildtool.compiler.ir.kernel import Gemm, GroupedGemm, Kernel, Loop
from buildtool.compiler.ir.weight_formats import BLOCK, Dequantised
from buildtool.targets import GpuTarget

# In cycles of one multiprocessor, set by hand from an H100.
_LAUNCH, _JOIN, _RESULT, _DECODING, _INPUT = 2100, 1800, 0.1, 1 / 160, 1 / 40
_FEW_WARPS, _SHALLOW, _UNPIPELINED = 6, 40, 0.8
_PLAIN = {"tma": 0, "persistent": 0, "epilogue_subtile": 0, "warp_specialise": 0, "group_rows": 1}


def weight_only_gemm(problem: Problem[Gemm, GpuTarget]) -> list[Settings]:
    model = WeightOnlyCostModel(problem.kernel, problem.body, problem.sizes, problem.target)
    return varied_best(sorted(model.space(), key=model.cost), problem.most, problem.most // 3)


def gemv_shapes(
    rows: int, depth: int, weights: Sequence[Dequantised], problem: Problem[Loop, GpuTarget]
) -> list[tuple[int, int, int]]:
    """Rows, columns and warps. A thread takes a block of several rows, which share the work on the vector.

    It holds up to 128 bytes of weights. As with other GEMVs, timing one alone would pick a shape that overlaps worse.
    """
    is_wide = any(weight.format.bits == 8 for weight in weights)
    columns = min(power_of_two(depth), 1024 if is_wide else 4096 if depth <= 4096 else 2048)
    height = min(max(8 // len(weights), 1), power_of_two(rows // problem.target.multiprocessors + 1))
    warps = max(columns // (32 * BLOCK), 1) * (2 if is_wide or columns < depth else 1)
    shapes = [(height, columns, warps), (2 * height, columns, warps), (max(height // 2, 1), columns, warps)]
    return shapes if problem.wide else shapes[:1]


class WeightOnlyCostModel:
    def __init__(self, kernel: Kernel, body: Gemm, sizes: Mapping[str, int], target: GpuTarget) -> None:
        assert isinstance(body.right, Dequantised)
        self.groups, self.rows, self.columns, self.depth = (
            max(axis.extent.at(sizes), 1) for axis in (*body.axes, body.depth)
        )
        self.target, self.is_grouped = target, isinstance(body, GroupedGemm)
        if isinstance(body, GroupedGemm):  # routing is uneven, and some groups are empty
            matrices = max(body.matrices.at(sizes), 1)
            self.groups = max(min(self.groups, matrices), self.groups - matrices // 2)
            self.rows = min(math.ceil(1.5 * max(body.typical_rows.at(sizes), 1)), self.rows)
        self.size, self.bits = dtypes.BYTES[kernel.dtypes[body.left.buffer]], body.right.format.bits
        self.rate = target.multiply_adds * (2 if self.size == 2 else 0.25)

    def space(self) -> Iterator[Settings]:
        def fitting(options: tuple[int, ...], size: int) -> list[int]:
            return [option for option in options if option <= max(power_of_two(size), options[0])]

        sides = (
            fitting((16, 32, 64, 128, 256), self.rows),
            fitting((32, 64, 128), self.columns)[-2:],
            fitting((32, 64, 128, 256) if self.size == 2 else (32, 64), self.depth)[-3:],
        )
        can_split = not (self.is_grouped or self.target.is_amd)
        prefetch = 2 * (self.target.capability >= 90 and self.rows <= FEW_ROWS and not self.is_grouped)
        for height, width, depth, stages, split in itertools.product(
            *sides, (1, 2) if self.target.is_amd else (2, 3, 4, 5), (1, 2, 3, 4, 6, 8) if can_split else (1,)
        ):
            tile = {"block_rows": height, "block_columns": width, "block_depth": depth}
            s = tile | {"warps": max(width // 16, 4), "stages": stages, "split_k": split, "prefetch": prefetch} | _PLAIN
            most_tiles = min(4 * self.target.multiprocessors // split, most_split_tiles(split * height * width))
            splits_well = split == 1 or (2 * split * depth <= self.depth and self._tiles(s) <= most_tiles)
            if splits_well and self._shared(s) <= self.target.shared_bytes and self._registers(s) <= 255:
                yield s

    def _tiles(self, s: Settings) -> int:
        return self.groups * math.ceil(self.rows / s["block_rows"]) * math.ceil(self.columns / s["block_columns"])

    def _shared(self, s: Settings) -> int:
        step = s["block_depth"] * (s["block_rows"] * self.size + s["block_columns"] * (self.bits + 1) // 8)
        staged = 4 * self.size * s["block_depth"] * s["block_columns"] * (self.size == 4)
        return 1024 + max(s["stages"] * step + staged, 4 * s["block_rows"] * s["block_columns"])

    def _registers(self, s: Settings) -> float:
        held = s["block_rows"] + s["block_depth"] * (0.6 if self.size == 2 else 2.5)
        return 48 + s["block_columns"] * held / (32 * s["warps"])

    def cost(self, s: Settings) -> float:
        height, width, depth, split = s["block_rows"], s["block_columns"], s["block_depth"], s["split_k"]
        each = self._tiles(s) * split / self.target.multiprocessors
        by_registers = int(65536 // (32 * s["warps"] * self._registers(s)))
        resident = max(min(self.target.shared_bytes // self._shared(s), by_registers), 1)
        # A multiprocessor needs many warps to hide the decoding, and many bytes on their way to hide the memory.
        warps = min(resident, math.ceil(each)) * s["warps"]
        stalls = 1 + _FEW_WARPS / warps + _SHALLOW / (depth * max(s["stages"] - 1, 0.5))
        stalls += _UNPIPELINED * (depth < 4 * BLOCK)  # too few scales for Triton to pipeline their load
        work = width * depth * (_DECODING * self.bits + 1.3 * height / self.rate) + height * depth * self.size * _INPUT
        ending = _RESULT * height * width * split + _JOIN * (split > 1)
        steps = math.ceil(math.ceil(self.depth / depth) / split)
        return _LAUNCH + max(each, (math.ceil(each) + each) / 2, 1) * steps * work * stalls + ending
