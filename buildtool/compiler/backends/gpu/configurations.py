"""Ways to tile a GPU kernel, and a model of what each costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

from buildtool.compiler.backends.gpu.kernels import SMALLEST_DOT, as_matrix, has_rows
from buildtool.compiler.backends.gpu.values import is_window, power_of_two
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ONE, product
from buildtool.compiler.ir.kernel import Attention, Contraction, Kernel, Loop, row_depth
from buildtool.compiler.ir.program import Configuration
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Load, Reduce
from buildtool.targets import GpuTarget

Settings = dict[str, int]

_TIMED_PRODUCTS = 10
_WIDEST_ROW = 8192
_MOST_PREFETCHED_BYTES = 16 << 20


def candidates(kernel: Kernel, sizes: Mapping[str, int], target: GpuTarget) -> list[Configuration]:
    body = kernel.body
    if isinstance(body, Contraction):
        found = _Product(kernel, body, sizes, target).ranked()
    elif isinstance(body, Attention):
        found = _attentions(kernel, body, sizes, target)
    else:
        assert isinstance(body, Loop)
        found = _rows(body, sizes, target) if has_rows(body) else _pointwise(body, sizes, target)
    return list(dict.fromkeys(tuple(settings.items()) for settings in found))


def _pointwise(body: Loop, sizes: Mapping[str, int], target: GpuTarget) -> list[Settings]:
    points = product(axis.extent for axis in body.axes).at(sizes)
    if points <= 256 * target.multiprocessors:
        return [{"block": 256, "warps": 4}]
    blocks = (1024, 512, 2048) if points >= 2048 * target.multiprocessors else (512, 1024)
    return [{"block": block, "warps": 4} for block in blocks]


def _rows(body: Loop, sizes: Mapping[str, int], target: GpuTarget) -> list[Settings]:
    depth = row_depth(body)
    rows = product(axis.extent for axis in body.axes[:depth]).at(sizes)
    reductions = [part for part in find(Reduce, body) if not is_window(part)]
    extents = [
        product(axis.extent for axis in axes) for axes in (body.axes[depth:], *(part.axes for part in reductions))
    ]
    longest = max(extent.at(sizes) for extent in extents)
    columns = power_of_two(longest) if longest <= _WIDEST_ROW else 2048
    along = reductions[0].axes[-1]
    if not any(part.index[0].stride(along) is ONE for part in find(Load, reductions[0])) and rows > 1:
        # Neighbouring rows are neighbours in memory, so a block takes many.
        shapes = [(height, min(columns, 2048 // height), 4) for height in (32, 16, 64)]
    else:
        busy = power_of_two(rows // (2 * target.multiprocessors) + 1)
        heights = [max(min(elements // columns, busy), 1) for elements in (4096, 2048, 1024)]
        shapes = [
            (height, columns, min(max(height * columns // each, 1), 16)) for height in heights for each in (1024, 256)
        ]
        shapes = shapes if busy > 1 else shapes[::-1]
    return [{"block_rows": height, "block_columns": width, "warps": warps} for height, width, warps in shapes]


def _attentions(kernel: Kernel, body: Attention, sizes: Mapping[str, int], target: GpuTarget) -> list[Settings]:
    heads, rows, keys = (
        (body.batch.extent * body.head.extent).at(sizes),
        body.row.extent.at(sizes),
        body.key_axis.extent.at(sizes),
    )
    size = dtypes.BYTES[kernel.dtypes[body.key.buffer]]
    depth, columns = (max(power_of_two(axis.extent.bounds[1]), SMALLEST_DOT) for axis in (body.depth, body.column))
    if heads * math.ceil(rows / 64) < target.multiprocessors // 2 or rows <= 32:
        shapes = [(16, 128, 4, 2), (32, 128, 4, 2), (64, 128, 4, 2), (16, 64, 2, 2), (32, 64, 2, 2), (64, 64, 4, 3)]
    elif keys <= 256:
        shapes = [(64, 64, 4, 2), (128, 64, 8, 2), (64, 32, 4, 3), (128, 64, 4, 3), (64, 128, 4, 1), (128, 32, 4, 3)]
    else:
        shapes = [(128, 64, 8, 3), (64, 64, 4, 3), (128, 128, 8, 2), (128, 64, 4, 3), (64, 128, 4, 2)]
    found = []
    for height, width, warps, stages in (*shapes, (16, 16, 2, 1)):
        height, width = (
            min(block, max(power_of_two(size), SMALLEST_DOT)) for block, size in ((height, rows), (width, keys))
        )
        shared = size * (height * depth + (stages + (size == 4)) * width * (depth + columns))
        if shared <= target.shared_bytes or (not found and width == SMALLEST_DOT):
            found.append({"block_rows": height, "block_keys": width, "warps": warps, "stages": stages})
    return found[: len(shapes)]


class _Product:
    """Times are in cycles of one multiprocessor. The figures are an H100's."""

    def __init__(self, kernel: Kernel, body: Contraction, sizes: Mapping[str, int], target: GpuTarget) -> None:
        self.target, self.is_split = target, body.arithmetic == "float32"
        self.groups, self.rows, self.columns, self.taps, self.depth = (
            max(axis.extent.at(sizes), 1) for axis in (*body.axes, body.tap, body.depth)
        )
        self.size = dtypes.BYTES[kernel.dtypes[body.left.buffer]]
        self.rate = {"float32": 500, "tf32": 2048}.get(body.arithmetic, 4096)  # multiply-adds in a cycle
        engine = target.capability >= 90 and not self.is_split
        self.copies_left = engine and bool(as_matrix(kernel, body.left, body.row, body.depth, (0, 0)))
        self.copies_right = engine and bool(as_matrix(kernel, body.right, body.column, body.depth, (0, 0)))
        weights = sum(p.elements.at(sizes) * dtypes.BYTES[p.dtype] for p in kernel.parameters if p.constant)
        self.prefetch = int(target.capability >= 90 and 0 < weights <= _MOST_PREFETCHED_BYTES)

    def ranked(self) -> list[Settings]:
        # The model is rough, so the list that gets timed should cover several tile shapes.
        chosen: list[Settings] = []
        for settings in sorted(self._space(), key=self._cost):
            alike = sum(list(other.values())[:2] == list(settings.values())[:2] for other in chosen)
            if len(chosen) < _TIMED_PRODUCTS and alike < 3 - (len(chosen) > 5):
                chosen.append(settings)
        return chosen

    def _space(self) -> Iterator[Settings]:
        def fitting(options: tuple[int, ...], size: int) -> list[int]:
            return [option for option in options if option <= max(power_of_two(size), options[0])]

        heights, widths = fitting((16, 32, 64, 128, 256), self.rows), fitting((16, 32, 64, 128, 256), self.columns)
        depths = fitting((16, 32, 64) if self.size == 4 else (16, 32, 64, 128, 256), self.depth)[-3:]
        for height, width, depth in itertools.product(heights, widths, depths):
            if height * width > (128 * 128 if self.is_split else 128 * 256):
                continue
            steps = self.taps * math.ceil(self.depth / depth)
            tiles = self.groups * math.ceil(self.rows / height) * math.ceil(self.columns / width)
            large = height * width >= 128 * 256 // (4 if self.is_split else 1)
            warp_counts = (8,) if large else (4, 8) if height * width == 128 * 128 else (4,)
            engines = (0, 2) if self.copies_right and height >= 64 else (0,)
            for warps, stages, engine in itertools.product(warp_counts, (2, 3, 4, 6), engines):
                for persistent in (0, 1) if engine and tiles > self.target.multiprocessors and height >= 128 else (0,):
                    settings = {"block_rows": height, "block_columns": width, "block_depth": depth, "warps": warps}
                    settings |= {
                        "stages": stages,
                        "copy_engine": engine,
                        "persistent": persistent,
                        "prefetch": self.prefetch,
                    }
                    if (stages <= max(steps + 1, 2) or persistent) and self._shared(
                        settings
                    ) <= self.target.shared_bytes:
                        yield settings

    def _shared(self, s: Settings) -> int:
        height, width = s["block_rows"], s["block_columns"]
        ring = (s["stages"] + 2 * self.is_split) * (height + width) * s["block_depth"] * self.size
        result = height * width * self.size
        return 1024 + (ring + result if s["persistent"] else max(ring, result))

    def _cost(self, s: Settings) -> float:
        height, width, depth, stages = s["block_rows"], s["block_columns"], s["block_depth"], s["stages"]
        steps = self.taps * math.ceil(self.depth / depth)
        tiles = self.groups * math.ceil(self.rows / height) * math.ceil(self.columns / width)
        each = math.ceil(tiles / self.target.multiprocessors)
        registers = height * width + 32 * s["warps"] * 72
        together = (
            1 if s["persistent"] else max(min(self.target.shared_bytes // self._shared(s), 65536 // registers, each), 1)
        )

        # The tensor cores read both operands from shared memory, which limits narrow tiles.
        arithmetic = height * width * depth / self.rate * max(1, 0.5 + 64 / width if height >= 64 else 3) * 1.1
        pointer_rows = (0 if s["copy_engine"] and self.copies_left else height) + (0 if s["copy_engine"] else width)
        fetch = (height + width + 0.2 * pointer_rows) * depth * self.size / (44 if each > 1 else 60)
        fetch *= 1.3 if depth * self.size < 128 <= self.depth * self.size else 1
        latency = 900 / (stages - 1)
        stall = 130 + (pointer_rows > 0) * 40  # of each step, unless another block fills it
        step = max(together * max(arithmetic, fetch), max(arithmetic, fetch) + stall / (1 + (height >= 128)), latency)
        epilogue = height * width * (0.12 if s["copy_engine"] else 0.16)
        start = 300 if s["persistent"] else 1500
        rounds = each / together if together > 1 else each
        return (
            rounds * (steps * step + (start + epilogue) * (1 + 0.3 * (together - 1)) / math.sqrt(together)) + 2 * stages
        )
