"""The choices in lowering and scheduling that depend on the target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import cast

from buildtool.compiler.ir.graph import FloatPrecision
from buildtool.compiler.ir.index import Index, ceil_divide
from buildtool.compiler.ir.kernel import LONGEST_HELD_ROW, Arithmetic
from buildtool.compiler.ir.panels import Panels
from buildtool.compiler.ir.ranges import typical
from buildtool.targets import CpuTarget, GpuTarget, Target

_AMX_STEPS = 16  # what one instruction takes of the depth, in steps of four bytes
_DEEPEST_FOR_AMX = 30_000  # a thread's scratch must hold 32 whole rows
_SHORTEST_SPLIT, _MOST_JOINED_SUMS = 384, 1 << 20
_CACHE_WAY, _CACHE_LINE, _GPU_LOAD = 4096, 64, 16  # bytes


@dataclass(frozen=True)
class Operands:
    """How a matmul's operands are multiplied, and their dtypes."""

    arithmetic: Arithmetic
    left: str
    right: str


FP32_OPERANDS = Operands("float32", "float32", "float32")


class Rules(ABC):
    calls_c = False  # a user's own operators
    launches_triton = False  # a user's own kernels
    has_costly_launches = False  # so that fusion is worth a little repeated work
    folds_norms = False  # into the GEMMs around them
    has_narrow_backward = False  # whether attention's backward pass multiplies at the layer's precision
    keeps_statistics = False  # of attention's softmax, which the backward pass otherwise finds again
    multiplies_int8 = True
    converts_slowly = False  # between floats and integers
    packs_panels = False
    reads_any_layout = False  # of a GEMM's operands, with any guard
    uses_winograd = False
    widens_groups = False  # of a convolution, where a tile would be mostly padding
    rows_in_group = 256  # the most that one group of a grouped GEMM has
    window_alignment = 1  # in elements, for a convolution that reads a row of its window at once

    @abstractmethod
    def operands(self, stored: str, precision: FloatPrecision, depth: Index) -> Operands: ...

    @abstractmethod
    def quantised_operands(self, arithmetic: Arithmetic) -> Operands: ...

    @abstractmethod
    def row_padding(self, row_bytes: int) -> int:
        """The bytes to add to each row of a GEMM's left operand."""

    def panel_steps(self, operands: Operands, taps: Index, depth: Index) -> Index:
        return depth // Panels(operands.left).depth_per_step

    def prefers_gemv(self, columns: Index, depth: Index) -> bool:
        """Whether a linear layer with one input row is better as a reduction than as a GEMM."""
        return False

    def depth_splits(self, groups: Index, rows: Index, columns: Index, depth: Index) -> int:
        """Into how many GEMMs to cut a long sum that has too few results to keep the device busy."""
        return 1

    def sums_each_prefix(self, elements: Index, length: Index) -> bool:
        """Whether a scan is so small that it is better as a reduction for each element, which fuses."""
        return (elements * length).bounds[1] <= 1 << 10

    def holds_heads(self, dtype: str, *sizes: Index) -> bool:
        """Whether fused attention has a configuration for heads of these sizes."""
        return True


class CpuRules(Rules):
    calls_c = packs_panels = uses_winograd = True

    def __init__(self, target: CpuTarget) -> None:
        self._target = target

    def operands(self, stored: str, precision: FloatPrecision, depth: Index) -> Operands:
        if stored == "bfloat16" and self._target.bf16_dot and depth.divisor % 2 == 0:
            return Operands("bfloat16", stored, stored)
        return Operands("float32", "float32", stored)  # the microkernel widens 16-bit weights as it reads them

    def quantised_operands(self, arithmetic: Arithmetic) -> Operands:
        """VNNI multiplies unsigned by signed bytes. Older CPUs would saturate doing that, so they take int16."""
        assert arithmetic == "int8"
        return Operands(
            "int8", "uint8" if self._target.vnni else "int8" if self._target.signed_dot else "int16", "int8"
        )

    def row_padding(self, row_bytes: int) -> int:
        """Rows that are a multiple of 4 KiB apart fall into one set of the L1 cache."""
        return _CACHE_LINE if row_bytes % _CACHE_WAY == 0 else 0

    def panel_steps(self, operands: Operands, taps: Index, depth: Index) -> Index:
        steps = super().panel_steps(operands, taps, depth)
        is_padded = self.uses_amx(operands.arithmetic, taps, depth)
        return ceil_divide(steps, _AMX_STEPS) * _AMX_STEPS if is_padded else steps

    def uses_amx(self, arithmetic: Arithmetic, taps: Index, depth: Index) -> bool:
        padded = taps * (depth + 4 * _AMX_STEPS)
        return self._target.amx and arithmetic != "float32" and padded.bounds[1] <= _DEEPEST_FOR_AMX


class GpuRules(Rules):
    launches_triton = has_costly_launches = has_narrow_backward = widens_groups = converts_slowly = True
    reads_any_layout = folds_norms = keeps_statistics = True
    rows_in_group = 128  # one tile
    window_alignment = 8  # 16 bytes of a 16-bit dtype

    def __init__(self, target: GpuTarget) -> None:
        self._target, self.multiplies_int8 = target, not target.is_amd

    def operands(self, stored: str, precision: FloatPrecision, depth: Index) -> Operands:
        is_tf32 = (stored, precision) == ("float32", "tf32")
        return Operands("tf32" if is_tf32 else cast(Arithmetic, stored), stored, stored)

    def quantised_operands(self, arithmetic: Arithmetic) -> Operands:
        dtype = self._target.fp8 if arithmetic == "fp8" else "int8"
        assert dtype
        return Operands(arithmetic, dtype, dtype)

    def row_padding(self, row_bytes: int) -> int:
        return -row_bytes % _GPU_LOAD

    def prefers_gemv(self, columns: Index, depth: Index) -> bool:
        """One row would leave the tensor cores nearly empty, and a reduction fuses with more of its neighbours.

        A reduction gives each output to one block, so a few very long sums are still left to a split-K GEMM.
        """
        return depth.bounds[1] <= LONGEST_HELD_ROW or columns.bounds[0] >= self._target.multiprocessors

    def depth_splits(self, groups: Index, rows: Index, columns: Index, depth: Index) -> int:
        """A kernel's own split-K serves up to a few blocks for each tile."""
        tiles = typical(groups * ceil_divide(rows, 64) * ceil_divide(columns, 128))
        most = min(2 * self._target.multiprocessors // max(tiles, 1), typical(depth) // _SHORTEST_SPLIT)
        even = (count for count in range(most, most // 2, -1) if depth.divisor % (count * 32) == 0)
        outgrows_scratch = most * typical(groups * rows * columns) > _MOST_JOINED_SUMS
        return next(even, most) if most > 4 or (most > 1 and outgrows_scratch) else 1

    def sums_each_prefix(self, elements: Index, length: Index) -> bool:
        return length.bounds[1] <= 8 or (elements * length).bounds[1] <= 1 << 18

    def holds_heads(self, dtype: str, *sizes: Index) -> bool:
        """The smallest tiles still hold whole heads in shared memory, and in fp32 both halves of each number."""
        padded = sum(1 << (size.bounds[1] - 1).bit_length() for size in sizes)
        return padded <= 512 or padded * (232 if dtype == "float32" else 50) <= self._target.shared_bytes


def rules_for(target: Target) -> Rules:
    return CpuRules(target) if isinstance(target, CpuTarget) else GpuRules(target)
