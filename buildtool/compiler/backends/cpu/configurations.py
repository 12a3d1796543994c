"""Ways to block a product or an attention, and a model of what each costs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from buildtool.compiler.backends.cpu.kernels import on_matrix_unit
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.kernel import PANEL, Attention, Contraction, Kernel
from buildtool.compiler.ir.program import Configuration
from buildtool.targets import CpuTarget

_LEVEL_TWO_BYTES = 1 << 20
# Multiply-adds that could have been done while a byte arrives from beyond the second cache, or from that cache.
_FAR_BYTE, _NEAR_BYTE = 1.2, 0.05
# A block's rows, columns and depth.
_BLOCKS = (24, 96, 288, 1024), (64, 256, 1024), (384, 1152, 1 << 14)
_WIDE_BLOCKS = (12, 24, 48, 96, 192, 288, 512, 1024), (32, 64, 128, 256, 512, 1024), (128, 256, 384, 768, 1152, 1 << 14)


def candidates(
    kernel: Kernel, sizes: Mapping[str, int], target: CpuTarget, most: int, wide: bool
) -> list[Configuration]:
    """The order of a configuration's entries is the one that the drivers in `support` read."""
    body = kernel.body
    if isinstance(body, Attention):
        blocks = [(240, 256), (96, 128), (480, 512)]
        is_short = max(body.row.extent.at(sizes), body.key_axis.extent.at(sizes)) <= 256
        return [(("block_rows", rows), ("block_keys", keys)) for rows, keys in blocks[: 1 if is_short else None]]
    if not isinstance(body, Contraction):
        return [()]
    shape = _Shape(kernel, body, sizes, target)
    if on_matrix_unit(body, target):
        return _for_matrix_unit(shape)[:most]
    space = itertools.product((4, 3, 2) if target.lanes == 16 else (1,), *(_WIDE_BLOCKS if wide else _BLOCKS))
    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
    for choice in space:
        distinct.setdefault(shape.effective(*choice), choice)
    ranked = sorted(distinct.items(), key=lambda item: shape.cost(*item[0]))
    # The model is rough, so the list that gets timed should differ in more than one respect.
    chosen: list[tuple[int, ...]] = []
    for _, choice in ranked:
        if len(chosen) < most and sum(other[:2] == choice[:2] for other in chosen) < max(most // 4, 2):
            chosen.append(choice)
    names = ("tile_panels", "block_rows", "block_columns", "block_depth")
    return [(*zip(names, choice, strict=True), ("down_first", int(shape.down_first))) for choice in chosen]


def faults(settings: Mapping[str, int], target: CpuTarget) -> Iterator[str]:
    """What every configuration must satisfy."""
    widths = (2,) if "copies_rows" in settings else (1, 2, 3, 4) if target.lanes == 16 else (1,)
    if settings.get("tile_panels", widths[0]) not in widths:
        yield f"tile_panels is {settings['tile_panels']}, and this kernel has tiles for {', '.join(map(str, widths))}"
    for name, size in settings.items():
        step = {"block_depth": 4, "block_keys": PANEL}.get(name, 1)
        if name.startswith("block_") and (not 0 < size <= 1 << 20 or size % step):
            yield f"{name} is {size}, and must be a multiple of {step} from {step} to 2^20"


def _for_matrix_unit(shape: _Shape) -> list[Configuration]:
    """Copied rows load faster, which pays where many columns use them."""
    fitting = max(_LEVEL_TWO_BYTES // 2 // (shape.depth * shape.left_bytes) // 32 * 32, 32)
    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
    for rows, columns, copies in itertools.product((min(fitting, 256), 64, fitting), (1024, 128), (0, 1)):
        distinct.setdefault((min(rows, shape.rows), min(columns, shape.columns), copies), (2, rows, columns, copies))
    names = ("tile_panels", "block_rows", "block_columns", "copies_rows")
    choices = distinct.values()
    return [(*zip(names, choice, strict=True), ("down_first", int(shape.down_first))) for choice in choices]


class _Shape:
    def __init__(self, kernel: Kernel, body: Contraction, sizes: Mapping[str, int], target: CpuTarget) -> None:
        self.rows, self.columns = (max(axis.extent.at(sizes), 1) for axis in (body.row, body.column))
        self.taps = body.tap.extent.at(sizes)
        self.depth = self.taps * body.depth.extent.at(sizes)
        self.left_bytes, self.right_bytes = (dtypes.BYTES[kernel.dtypes[x.buffer]] for x in body.operands)
        self.lanes, self.speed = target.lanes, 4 // self.left_bytes
        # Threads take neighbouring tasks, so each then reads its own part of the larger operand.
        self.down_first = self.columns * self.taps > self.rows

    def effective(self, panels: int, rows: int, columns: int, depth: int) -> tuple[int, ...]:
        width = min(panels, -(-self.columns // PANEL)) * PANEL
        return width, min(rows, self.rows), min(max(columns // width, 1) * width, self.columns), min(depth, self.depth)

    def cost(self, width: int, rows: int, columns: int, depth: int) -> float:
        """For each multiply-add, in multiply-adds."""
        height = min(8 if width < 64 and self.lanes == 16 else 6, self.rows)
        thin_tile = 1 + 0.5 * (width // PANEL + height) / (width // PANEL * height)
        last_tile = 1 + 0.15 * (-self.columns % width) / self.columns
        left_block = rows * self.depth * self.left_bytes / min(self.taps, 4)
        right_stretch, right_block = (depth * width * self.right_bytes, self.depth * columns * self.right_bytes)
        left_stays = left_block + 2 * right_stretch < 0.8 * _LEVEL_TWO_BYTES
        right_stays = self.depth * self.columns * self.right_bytes < 0.5 * _LEVEL_TWO_BYTES and right_block > 0
        far = self.left_bytes / min(self.taps, 4) / (columns if left_stays else width)
        far += self.right_bytes / (self.rows if right_stays else rows)
        overflow = 0.1 * (rows * depth * self.left_bytes + 2 * right_stretch > _LEVEL_TWO_BYTES)
        restarts = 8 / depth + 4 * self.taps / (self.depth * columns) * self.lanes
        return (
            thin_tile * last_tile / self.speed
            + _FAR_BYTE * far
            + _NEAR_BYTE * self.right_bytes / height
            + overflow
            + restarts
        )
