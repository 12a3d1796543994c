"""The ways to tile a GEMM on a GPU, and a model of how long each takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from buildtool.compiler.backends.gpu.codegen.gemm import (
    as_tensor_map,
    has_weights_in_rows,
    operand_map,
    room_bytes,
    splits_in_cluster,
)
from buildtool.compiler.backends.gpu.codegen.preloading_gemm import can_preload
from buildtool.compiler.backends.gpu.codegen.signature import most_split_tiles
from buildtool.compiler.backends.gpu.codegen.specialised import CONSUMERS, COOPERATIVE, PING_PONG
from buildtool.compiler.backends.gpu.codegen.specialised_gemm import (
    SpecialisedGemmWriter,
    copied_reads,
    finished_width,
    pieces_read_ahead,
)
from buildtool.compiler.backends.gpu.codegen.values import rounds_to_bytes
from buildtool.compiler.backends.ranking import Settings, varied_best
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ONE, Axis, power_of_two
from buildtool.compiler.ir.kernel import RUN, Gemm, Kernel
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import COSTLY, TRUE, Apply, Load
from buildtool.targets import GpuTarget

FEW_ROWS = 64  # up to here, a layer takes as long as its weights take to read
MOST_CACHED_BYTES = 16 << 20  # of one operand, beside all else that passes through the cache
_GROUP_HEIGHT = 2048  # rows; the tiles that run at once then cover about a square
_SPECIALISED_TILES = (
    *((COOPERATIVE, *sides) for sides in ((128, 96), (128, 128), (128, 192), (128, 256), (256, 128), (256, 192))),
    *((PING_PONG, 128, width) for width in (64, 128, 192)),
)
_INSTRUCTIONS = {"gelu": 10, "erf": 14, "tanh": 14, "div": 8, "sigmoid": 4, "exp": 2, "reinterpret": 0}
_MOST_PRELOADED = 16  # stages
_LEAST_CLUSTERED_DEPTH = 1024
_CACHED_INSTRUCTIONS, _SHARE_FOR_BYTES = 6000, 0.6
_RATES = {"float32": 500, "tf32": 2048, "int8": 8192, "fp8": 8192}  # multiply-adds in a cycle; 16-bit floats do 4096


@dataclass(frozen=True)
class Costs:
    """In cycles of one multiprocessor. benchmarks/costs/fit.py fits them: `ws_` ones on an H100, others on an H200."""

    launch: float = 2110
    arithmetic: float = 1.9
    narrow_tile: float = 40.5  # columns below which the tensor cores wait for shared memory
    short_tile: float = 3.96  # tiles under 64 rows use the older, slower instructions
    one_warp_group: float = 0.0313
    byte: float = 0.00775
    pointer_byte: float = 0.00537
    guarded_byte: float = 0.00518
    crowding: float = 0.848
    short_line: float = 0.441
    latency: float = 625
    tma_latency: float = 472
    stall: float = 8.77
    pointer_stall: float = 10.3
    start: float = 1050
    tma_start: float = 149
    persistent_start: float = 525
    result: float = 0.0526
    plain_result: float = 0.011
    read_result: float = 0.0522
    costly_result: float = 0.096
    whole_result: float = 0.00452
    few_warps: float = 0.109
    overlap: float = 0.307
    join: float = 1790
    joined_result: float = 0.133
    exchange: float = 1000
    exchanged_result: float = 0.2
    crowded_clusters: float = 1000  # a cluster lies within one GPC, so they cannot have every multiprocessor
    memory_byte: float = 0.000496
    preloaded: float = 0.8
    awkward_tile: float = 4.0  # 3xTF32 of single loads is fastest in small steps that stay in registers
    spill: float = 0.481
    ws_arithmetic: float = 1.81
    ws_byte: float = 0.0142
    ws_latency: float = 1310
    ws_start: float = 751
    ws_result: float = 0.0712
    ws_read_result: float = 0.233
    ws_copied_result: float = 0.0401
    ws_costly_result: float = 0.117
    ws_narrow_result: float = 0.0179
    ws_spill: float = 0.226
    ws_cooperative: float = 0.651  # of a tile's epilogue that is left when both consumers work on it
    ws_memory_byte: float = 0.000458
    ws_fetch: float = 8.0  # of an instruction that the cache has lost


class GemmCostModel:
    def __init__(
        self, kernel: Kernel, body: Gemm, sizes: Mapping[str, int], target: GpuTarget, wide: bool = False
    ) -> None:
        self._body, self.is_wide, self.most_rows = body, wide, body.row.extent.bounds[1]
        self.target, self.is_3xtf32 = target, body.arithmetic == "float32"
        self.groups, self.rows, self.columns, self.taps, self.depth = (
            max(axis.extent.at(sizes), 1) for axis in (*body.axes, body.tap, body.depth)
        )
        self.size, self.rate = dtypes.BYTES[kernel.dtypes[body.left.buffer]], _RATES.get(body.arithmetic, 4096)
        self.result_size = max(dtypes.BYTES[kernel.dtypes[store.buffer]] for store in body.tile_stores)
        tma = target.capability >= 90 and not self.is_3xtf32
        self.copies_left, self.copies_right = (
            tma and bool(operand_map(kernel, operand, side, body.depth, (0, 0)))
            for operand, side in ((body.left, body.row), (body.stored_right, body.column))
        )
        self.copies_result = tma and bool(as_tensor_map(kernel, body.tile_stores[0], body.row, body.column, (0, 0)))
        self.copies_left &= body.tap.extent is ONE
        is_transposed = any(store.index[0].stride(body.column) not in (ONE, None) for store in body.tile_stores)
        self.can_specialise = (
            SpecialisedGemmWriter.suits(kernel, body, target) and not is_transposed
        )  # they store along rows
        self.stored_bytes = sum(dtypes.BYTES[kernel.dtypes[store.buffer]] for store in body.tile_stores)
        self.read_bytes = sum(dtypes.BYTES[kernel.dtypes[load.buffer]] for load in copied_reads(kernel, body))
        self.narrowest = RUN * bool(body.run_stores)
        self.is_integer = body.arithmetic == "int8"  # whose wgmma Triton makes at most 224 wide
        self.is_guarded = any(operand.guard is not TRUE for operand in (body.left, body.stored_right))
        operands = (body.left, body.row), (body.stored_right, body.column)
        self.splits_for_wgmma = self.is_3xtf32 and target.capability == 90  # each operand, through shared memory
        self.is_awkward = self.splits_for_wgmma and not all(_loads_vectors(*each, body.depth) for each in operands)
        self.reads_tile = any({body.row, body.column} <= part.free_axes for part in find(Load, *body.stores))
        self.is_costly = any(part.op in COSTLY for part in find(Apply, *body.stores))
        varying = [part for part in find(Apply, *body.stores) if {body.row, body.column} <= part.free_axes]
        self.instructions = 2.0 + sum(_INSTRUCTIONS.get(each.op, 20 if each.op in COSTLY else 1) for each in varying)
        self.instructions *= _SHARE_FOR_BYTES if rounds_to_bytes(kernel) else 1
        sized = [(each.constant, each.elements.at(sizes) * dtypes.BYTES[each.dtype]) for each in kernel.parameters]
        self.bytes, weights = sum(size for _, size in sized), sum(size for constant, size in sized if constant)
        self.prefetch = int(target.capability >= 90 and 0 < weights <= MOST_CACHED_BYTES)
        self.can_preload = self.prefetch == 1 and can_preload(kernel, target)
        if tma and not self.prefetch and self.rows <= FEW_ROWS and has_weights_in_rows(kernel, body):
            self.prefetch = 2

    def ranked(self, most: int) -> list[Settings]:
        ranked = sorted(self.space(), key=self.cost)
        # Clusters' costs were set by hand, and the `ws_` costs not fitted to plain stores, so others get timed too.
        for name in ["cluster"] + ["warp_specialise"] * (not self.copies_result):
            surplus = [settings for settings in ranked if settings.get(name)][max(most // 2, 1) :]
            ranked = [settings for settings in ranked if settings not in surplus]
        return [each | {"group_rows": self._group_rows(each)} for each in varied_best(ranked, most, most // 3)]

    def _group_rows(self, s: Settings) -> int:
        """Row by row, a right operand that the cache cannot hold would come from memory for each row of tiles."""
        is_cached = self.columns * self.taps * self.depth * self.size <= MOST_CACHED_BYTES
        return 1 if is_cached or self.most_rows <= s["block_rows"] else _GROUP_HEIGHT // s["block_rows"]

    def space(self) -> Iterator[Settings]:
        for settings in self._tilings():
            yield settings
            if self._suits_cluster(clustered := settings | {"cluster": 1}):
                yield clustered

    def _suits_cluster(self, s: Settings) -> bool:
        """It shortens a single wave of blocks, and only deep ones gain more than its start costs."""
        if not splits_in_cluster(self._body, s, self.target) or self.taps * self.depth < _LEAST_CLUSTERED_DEPTH:
            return False
        fits = self._shared(s) <= self.target.shared_bytes and not s["epilogue_subtile"] and s["tma"] < 2
        return fits and self._tiles(s) * s["split_k"] <= 2 * self.target.multiprocessors

    def _tilings(self) -> Iterator[Settings]:
        def fitting(options: tuple[int, ...], size: int) -> list[int]:
            return [option for option in options if option <= max(power_of_two(size), options[0])]

        heights, widths = (fitting((16, 32, 64, 128, 256), size) for size in (self.rows, self.columns))
        depths = fitting({4: (16, 32, 64), 2: (16, 32, 64, 128, 256), 1: (32, 64, 128, 256)}[self.size], self.depth)
        widths = [width for width in widths if width >= self.narrowest]
        if self.columns % 192 == 0 and self.rows > 64 and not self.is_3xtf32:
            widths.append(192)
        for height, width, depth in itertools.product(heights, widths, depths if self.is_wide else depths[-3:]):
            if height * width <= (128 * 128 if self.is_3xtf32 else 128 * 256) and (width != 192 or height >= 64):
                yield from self._variations({"block_rows": height, "block_columns": width, "block_depth": depth})
        yield from self._specialised() if self.can_specialise else ()
        yield from self._preloading(widths) if self.can_preload and 64 in heights else ()

    def _preloading(self, widths: list[int]) -> Iterator[Settings]:
        """For a single wave of blocks. The weights get their room first, since they can come early."""
        depths = dict.fromkeys(min(depth, max(power_of_two(self.depth), 32)) for depth in (128, 256))
        for width, depth, count in itertools.product(widths, depths, (1, 2, 3, 4, 8)):
            tile = {"block_rows": 64, "block_columns": width, "block_depth": depth}
            steps, tiles = math.ceil(self._steps(tile) / count), self._tiles(tile)
            room = (self.target.shared_bytes - 1024) // (depth * self.size)
            ahead = min(steps, (room - 64 * min(steps, 768 // depth)) // width, _MOST_PRELOADED)
            stages = min(steps, (room - ahead * width) // 64, 8)
            is_worthwhile = width in (16, 32, 64, 128) and tiles * count <= 3 * self.target.multiprocessors // 2
            if is_worthwhile and ahead >= min(steps, 2) and count <= self._steps(tile):
                plain = {"warps": 4, "stages": stages, "tma": 1, "persistent": 0, "epilogue_subtile": 0}
                yield tile | plain | {"split_k": count, "prefetch": 1, "warp_specialise": 0, "preload": ahead}

    def _specialised(self) -> Iterator[Settings]:
        """Each has as many stages as fit."""
        depth = min(128 // self.size, max(power_of_two(self.depth), 32))
        tma_levels = (2, 3) if self.read_bytes else (2,)
        for (mode, height, width), halves, tma in itertools.product(_SPECIALISED_TILES, (0, 1), tma_levels):
            tile = {"block_rows": height, "block_columns": width, "block_depth": depth}
            piece = mode * height // CONSUMERS * finished_width(halves)
            ahead = pieces_read_ahead(piece * self.read_bytes * (tma > 2), width // finished_width(halves))
            room = self.target.shared_bytes - 1024 - CONSUMERS * piece * (self.stored_bytes + ahead * self.read_bytes)
            stages = min(room // ((height + width) * depth * self.size), 6)
            fits = stages > 2 and width <= min(self.columns, 192 if self.is_integer else 256)
            fits &= width % finished_width(halves) == 0
            if fits and self._tiles(tile) > mode * self.target.multiprocessors // 2:
                fixed = {
                    "persistent": 1,
                    "epilogue_subtile": halves,
                    "split_k": 1,
                    "prefetch": self.prefetch,
                    "warp_specialise": mode,
                }
                yield tile | {"warps": 4, "stages": stages, "tma": tma} | fixed

    def _variations(self, tile: Settings) -> Iterator[Settings]:
        height, width, _ = tile.values()
        steps, tiles, processors = self._steps(tile), self._tiles(tile), self.target.multiprocessors
        area = height * width * (4 if self.is_3xtf32 else 1)
        warps = (8,) if area > 128 * 128 else (4, 8) if area >= (64 if self.is_wide else 128) * 128 else (4,)
        choices = {
            "warps": (4,) if self.splits_for_wgmma and height < 128 else warps,  # eight would split each row twice
            "stages": (1, 2) if self.target.is_amd else (2, 3, 4, 5, 6, 8) if self.is_wide else (2, 3, 4, 6),
            "tma": (0, 1 + self.copies_result) if self.copies_right and height >= 64 else (0,),
            "persistent": (0, 1, 2) if tiles > processors and area >= 64 * 128 else (0,),
            "epilogue_subtile": (0, 1) if area >= 128 * 128 and width >= 128 else (0,),
            "split_k": [
                count
                for count in ((1,) if self.target.is_amd else (1, 2, 3, 4, 6, 8))
                if count == 1
                or (
                    2 * count <= steps
                    and tiles <= min(2 * processors // count, most_split_tiles(count * height * width))
                )
            ],
        }
        for values in itertools.product(*choices.values()):
            s = tile | dict(zip(choices, values, strict=True)) | {"prefetch": self.prefetch, "warp_specialise": 0}
            if s["split_k"] > 1 and width == 192:
                continue
            if s["persistent"]:
                useful = bool(s["tma"]) and self._together(s) >= s["persistent"] and s["split_k"] == 1
            else:
                useful = s["stages"] <= max(steps // s["split_k"] + 1, 2)
            if useful and self._shared(s) <= self.target.shared_bytes:
                yield s

    def _steps(self, s: Settings) -> int:
        return self.taps * math.ceil(self.depth / s["block_depth"])

    def _tiles(self, s: Settings) -> int:
        return self.groups * math.ceil(self.rows / s["block_rows"]) * math.ceil(self.columns / s["block_columns"])

    def _shared(self, s: Settings) -> int:
        height, width = s["block_rows"], s["block_columns"]
        if s.get("cluster"):
            return self._shared(s | {"cluster": 0}) + room_bytes(height, width)
        if "preload" in s:
            return 1024 + (s["stages"] * height + s["preload"] * width) * s["block_depth"] * self.size
        ring = (s["stages"] + 2 * self.is_3xtf32) * (height + width) * s["block_depth"] * self.size
        result = (
            height
            * width
            * self.result_size
            // (1 + s["epilogue_subtile"])
            * (1 + (self.reads_tile and s["persistent"] > 0))
        )
        scales = 4 * (height + width) * 2 * (self.size == 1)
        return 1024 + scales + (ring + result if s["persistent"] else max(ring, result))

    def _registers(self, s: Settings) -> float:
        """For each thread."""
        sums = s["block_rows"] * s["block_columns"] / (32 * s["warps"])
        return sums * (1 + (0.5 if self.reads_tile else 0.2) / (1 + s["epilogue_subtile"])) + (40 if s["tma"] else 64)

    def _together(self, s: Settings) -> int:
        """How many blocks one multiprocessor holds."""
        by_registers = int(65536 // (32 * s["warps"] * min(self._registers(s), 255)))
        return max(min(self.target.shared_bytes // self._shared(s), by_registers), 1)

    def cost(self, s: Settings, c: Costs = Costs()) -> float:
        if s.get("warp_specialise"):
            return self._specialised_cost(s, c)
        height, width, depth = s["block_rows"], s["block_columns"], s["block_depth"]
        tma, blocks = bool(s["tma"]), self._tiles(s) * s["split_k"]
        steps, each = math.ceil(self._steps(s) / s["split_k"]), math.ceil(blocks / self.target.multiprocessors)
        together = min(s["persistent"] or self._together(s), each)

        slowness = max(1, 0.5 + c.narrow_tile / width) if height >= 64 else c.short_tile
        slowness *= 1 + c.one_warp_group * (s["warps"] * together == 4)
        arithmetic = c.arithmetic * slowness * height * width * depth / self.rate
        by_pointer = height * (not (tma and self.copies_left)) + width * (not tma)
        crowd = 1 + c.crowding * min(blocks / self.target.multiprocessors, 1)
        late = 1 - c.preloaded * min(s.get("preload", 0) / steps, 1)  # the share of the weights that is waited for
        fetch = c.byte * (height + width * late) * crowd + c.pointer_byte * by_pointer
        fetch += c.guarded_byte * height * self.is_guarded
        fetch *= depth * self.size * (1 + c.short_line * (depth * self.size < 128))
        latency = (c.latency + c.tma_latency * tma) / (s["stages"] + 1 if "preload" in s else max(s["stages"] - 1, 0.5))
        busy = _softened_max(arithmetic, fetch)
        step = _softened_max(together * busy, busy + c.stall + c.pointer_stall * bool(by_pointer), latency)

        result = c.result + c.plain_result * (s["tma"] < 2) + c.whole_result * (not s["epilogue_subtile"])
        result += c.read_result * self.reads_tile + c.costly_result * self.is_costly
        result *= height * width * (1 + c.few_warps * (s["warps"] == 4)) * (1 + c.spill * (self._registers(s) > 255))
        if s.get("cluster"):
            result = result / s["split_k"] + c.exchange + c.exchanged_result * height * width
            result += c.crowded_clusters * (blocks > 0.9 * self.target.multiprocessors)
        elif s["split_k"] > 1:
            result += c.join + c.joined_result * height * width * s["split_k"]
        start = c.persistent_start if s["persistent"] else c.start + c.tma_start * tma
        rounds = math.ceil(each / together) if each < 3 * together else each / together
        total = rounds * (steps * step + start + result * together**c.overlap)
        if self.is_awkward and (height, width, depth) != (32, min(power_of_two(self.columns), 64), 16):
            total *= c.awkward_tile
        return c.launch + _softened_max(total, c.memory_byte * self.bytes)

    def _specialised_cost(self, s: Settings, c: Costs) -> float:
        height, width, depth = s["block_rows"], s["block_columns"], s["block_depth"]
        each = math.ceil(self._tiles(s) / self.target.multiprocessors)
        main_loop = self._steps(s) * _softened_max(
            c.ws_arithmetic * height * width * depth / self.rate,
            c.ws_byte * (height + width) * depth * self.size,
            c.ws_latency / (s["stages"] - 1),
        )
        is_cramped = s["warp_specialise"] * height * width > 2 * 128 * 128 and not s["epilogue_subtile"]
        result = c.ws_result + c.ws_costly_result * self.is_costly + c.ws_narrow_result * s["epilogue_subtile"]
        read = c.ws_copied_result if s["tma"] > 2 else c.ws_read_result
        result = (result + (read + c.ws_spill * is_cramped) * self.reads_tile) * height * width
        # Each consumer has its own copy of the epilogue, unrolled over all of a thread's results.
        code = self.instructions * height * width * s["warp_specialise"] // 128
        if code > _CACHED_INSTRUCTIONS:
            result = max(result, c.ws_fetch * code / CONSUMERS)
        if s["warp_specialise"] == COOPERATIVE:
            total = each * (main_loop + c.ws_cooperative * result)
        else:
            total = main_loop + result + (each - 1) * _softened_max(main_loop, (main_loop + result) / 2)
        return c.launch + _softened_max(c.ws_start + total, c.ws_memory_byte * self.bytes)


def _loads_vectors(operand: Load, side: Axis, depth: Axis) -> bool:
    """Whether it has aligned runs along the depth, or else along its side with no guard that the depth changes."""
    for along in (depth,) if depth in operand.guard.free_axes else (depth, side):
        step, start = operand.index[0].split(along)
        if step is ONE and along not in start.free_axes and start.divisor % 2 == along.extent.divisor % 2 == 0:
            return True
    return False


def _softened_max(*limits: float) -> float:
    """Two limits that are close hurt more than either would alone."""
    return float(sum(limit**4 for limit in limits) ** 0.25)
