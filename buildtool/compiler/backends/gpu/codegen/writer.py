"""What the writers of every kind of GPU kernel share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Generic, TypeVar, cast

from buildtool.compiler.backends.emitter import Scope
from buildtool.compiler.backends.gpu.codegen.signature import (
    SCRATCH,
    SCRATCH_COUNTERS,
    Argument,
    Size,
    TensorMap,
    most_split_tiles,
)
from buildtool.compiler.backends.gpu.codegen.values import Values
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ONE, Axis, Index, as_index, maximum, minimum
from buildtool.compiler.ir.kernel import Body, Kernel
from buildtool.compiler.ir.value import Load
from buildtool.targets import GpuTarget

SMALLEST_DOT = 16
B = TypeVar("B", bound=Body)


def tma_supports(matrix: TensorMap) -> bool:
    size = dtypes.BYTES[matrix.dtype]
    sizes = (matrix.start, matrix.rows, matrix.columns, matrix.row_stride)
    return (
        matrix.dtype in ("float32", "int8", *dtypes.NARROW)
        and not any(part.free_axes or part.buffers_read for part in sizes)
        and all(part.divisor * size % 16 == 0 for part in (matrix.row_stride, matrix.start))
        and (matrix.row_stride - matrix.columns).bounds[0] >= 0
        and max(matrix.rows.bounds[1], matrix.columns.bounds[1]) < 2**31
    )


class Writer(Generic[B]):
    helpers = ""  # source that goes before the kernel
    is_gluon, lane_layout = False, ""

    def __init__(self, kernel: Kernel, settings: Mapping[str, int], target: GpuTarget) -> None:
        self.kernel, self.body, self.settings, self.target = kernel, cast(B, kernel.body), settings, target
        self.values = values = self.make_values()
        self.extra_arguments: list[Argument] = []
        self.partitions: dict[str, list[str]] = {}  # the functions of a warp-specialised kernel
        self.scratch_bytes = self.resident = self.room_bytes = 0
        self.cluster = 1
        self.splits = self.joining = ""  # where blocks share a tile: their count, and the arguments that join them
        self.uses_pdl = target.capability >= 90
        with values.early():
            for parameter in self.kernel.parameters if settings.get("prefetch") == 1 else ():
                if parameter.constant:
                    size = parameter.elements * dtypes.BYTES[parameter.dtype]
                    values.line(f"bt.prefetch({parameter.name}, {size}, tl.arange(0, 128{self.lane_layout}))")
            values.line(f"block = {values.wide('tl.program_id(0)')}")
        if self.uses_pdl:
            values.line("bt.pdl_wait()")
            with values.early() if settings.get("early_trigger") else nullcontext():
                values.line("bt.pdl_trigger()")

    def make_values(self) -> Values:
        return Values(self.kernel)

    def write(self) -> Index:
        """Writes the kernel's body, and returns how many blocks to launch."""
        raise NotImplementedError

    def persist(self, resident: int) -> str:
        """Makes the kernel persistent, and names its count of blocks, which the device decides."""
        self.resident = resident
        self.values.line(f"grid = {self.values.wide('tl.num_programs(0)')}")
        return "grid"

    def dot_precision(self, arithmetic: str) -> str:
        """3xTF32 gives float32's accuracy, far faster than NVIDIA's float32 units."""
        if self.target.is_amd:
            return "tf32" if (arithmetic, self.target.name) == ("tf32", "gfx942") else "ieee"
        return "tf32x3" if arithmetic == "float32" else "tf32"

    def takes(self, argument: Argument) -> str:
        if argument not in self.extra_arguments:
            self.extra_arguments.append(argument)
        return argument.name

    def split_tiles(self, tiles: Index, wanted: int, sums: int, applies: Index = ONE) -> Index:
        """Names the block's `tile` and its `split`, and returns how many blocks share a tile, each leaving `sums`.

        That is one where `applies` is 0, or where the scratch memory holds too few tiles; the GPU is full by then.
        """
        most = most_split_tiles(wanted * sums)
        splits = minimum(as_index(most) // maximum(tiles, 1), applies) * (wanted - 1) + 1
        if splits is ONE:
            self.values.line("tile = block")
            return splits
        self.splits = self.values.index(splits) if splits.constant else self.takes(Size("splits", splits, 32))
        self.joining = f"tile, split, {self.splits}, {self.takes(SCRATCH)}, {SCRATCH_COUNTERS}, {wanted}"
        self.scratch_bytes = 4 * (SCRATCH_COUNTERS + min(tiles.bounds[1], most) * wanted * sums)
        self.values.line(f"tile, split = block // {self.splits}, block % {self.splits}")
        return splits

    def corner(self, *coordinates: str) -> str:
        """The coordinates of a TMA box."""
        return f"[{', '.join(at if self.values.bits == 32 else f'tl.cast({at}, tl.int32)' for at in coordinates)}]"

    def tile(self, operand: Load, axes: tuple[Axis, Axis], shape: tuple[int, int]) -> str:
        """A whole tile, with zeros where it overhangs, even if the operand does not vary along one of its sides."""
        address = f"tl.broadcast_to({self.values.address(operand.buffer, operand.index[0])}, {shape})"
        mask = self.values.mask(axes, operand.guard)
        return f"bt.load({address}, {mask})" if mask else f"tl.load({address})"

    @contextmanager
    def rebinding(self, axes: Sequence[Axis]) -> Iterator[None]:
        """Like a loop over `axes` that runs once: what is computed from them inside is forgotten afterwards."""
        self.values.scopes.append(scope := Scope(frozenset(axes)))
        yield
        self.values.scopes.pop()
        self.values.line(*scope.lines)
