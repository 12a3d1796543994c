"""GEMMs of few rows, which load their weights into shared memory while the kernel before them still runs.

Triton's pipeline starts both operands together, after PDL's wait, so these are written in Gluon.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import nullcontext

from buildtool.compiler.backends.gpu.codegen.gemm import Box, GemmWriter, as_tensor_map, has_weights_in_rows
from buildtool.compiler.backends.gpu.codegen.gluon import WGMMA_ROWS, GluonWriter, RowStore, Tile
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import Axis, Index, ceil_divide, power_of_two
from buildtool.compiler.ir.kernel import RUN, Gemm, Kernel
from buildtool.compiler.ir.term import find, substitute
from buildtool.compiler.ir.value import Load, Reduce, Slot, Value
from buildtool.targets import GpuTarget


def can_preload(kernel: Kernel, target: GpuTarget) -> bool:
    body = kernel.body
    return (
        type(body) is Gemm
        and target.capability == 90
        and all(kernel.dtypes[operand.buffer] in dtypes.HALVES for operand in body.operands)
        and body.depth.extent.bounds[0] > 0
        and has_weights_in_rows(kernel, body)
        and bool(as_tensor_map(kernel, body.left, body.row, body.depth, (0, 0)))
    )


def preloads(kernel: Kernel, settings: Mapping[str, int], target: GpuTarget) -> bool:
    """Other tiles ignore `preload`, which a recipe's candidate may have inherited."""
    if not settings.get("preload") or not can_preload(kernel, target):
        return False
    is_plain = not any(settings[name] for name in ("persistent", "epilogue_subtile", "warp_specialise"))
    has_shape = settings["block_rows"] >= WGMMA_ROWS and settings["block_columns"].bit_count() == 1
    return is_plain and has_shape and settings["warps"] == 4 and bool(settings["tma"])


class PreloadingGemmWriter(GluonWriter[Gemm], GemmWriter):
    """One warpgroup both loads and multiplies. Its weights have `preload` stages, and its input has `stages`."""

    def write(self) -> Index:
        values, body, depth = self.values, self.body, self.settings["block_depth"]
        tiles = self._divide(body)
        self.rings = {
            "inputs": (self.settings["stages"], body.left, body.row, self.height, "first_row"),
            "weights": (self.settings["preload"], body.stored_right, body.column, self.width, "first_column"),
        }
        loads = [x for x in find(Load, *body.stores) if x.free_axes <= set(body.axes) and not find(Slot, x)]
        with values.early():
            splits = self._share(tiles)
            in_rows = f"ws.rows_layout({self.width}, 4)" * (self.cluster > 1)
            place = (self.own_start, "first_column"), (self.own_height, self.width)
            self.own = Tile((body.row, body.column), *place, in_rows)
            steps = self._own_steps(ceil_divide(body.depth.extent, depth))
            values.line(f"first_step, end_step = {steps if self.splits else f'0, {steps}'}")
            for name, (stages, *_) in self.rings.items():
                values.line(f"{name} = ws.own_ring({self._box_of(name, '0').matrix}, {stages})")
            self._fill_first("weights")
            known = self._load([load for load in loads if values.needs_only_weights(load)])
        self._fill_first("inputs")
        known |= self._load([load for load in loads if load not in known]) | self._sum_rows()
        self._multiply()
        if self.cluster > 1:
            totals = self._reduce_scatter(f"ws.accumulator_layout({self.width})", in_rows)
            values.line(f"sums = tl.convert_layout({totals}, {in_rows})")
        elif self.joining:
            with self.within(self.own):
                within = f"(row - first_row) * {self.width} + (column - first_column)"
                values.line(f"sums, is_last = bt.sum_parts(sums, {within}, {self.joining})")
        with values.block(["if is_last:"], []) if self.joining else nullcontext():
            self._finish(known)
        return tiles.extent * splits

    def _box_of(self, ring: str, number: str) -> Box:
        box = self._box(*self.rings[ring][1:], f"(first_step + {number}) * {self.settings['block_depth']}")
        assert box
        return box

    def _start_load(self, ring: str, number: str) -> str:
        box = self._box_of(ring, number)
        return f"ws.start_loads({ring}, {number}, [{box.matrix}], [{box.corner}])"

    def _fill_first(self, ring: str) -> None:
        self.values.line(
            f"for stage in tl.static_range({self.rings[ring][0]}):",
            "    if first_step + stage < end_step:",
            f"        {self._start_load(ring, 'stage')}",
        )

    def _load(self, loads: list[Load]) -> dict[Value, str]:
        with self.within(self.own):
            return {load: self.values.value(load) for load in loads}

    def _sum_rows(self) -> dict[Value, str]:
        values, found = self.values, dict[Value, str]()
        across = f"tl.SliceLayout(0, {self.own.layout})"
        for reduction in find(Reduce, *self.body.stores):
            (along,), found[reduction] = reduction.axes, values.fresh("row_sum")
            with self.within(self.own), self.rebinding([along]):
                values.bind_block(along, "0", power_of_two(along.extent.at({})), "[None, :]", layout=across)
                values.line(f"{found[reduction]} = bt.across_add({values.value(reduction.body)})")
        return found

    def _multiply(self) -> None:
        """Only a step whose stage is filled again must end before the next begins."""
        values, fewest = self.values, min(stages for stages, *_ in self.rings.values())
        product = "ws.wgmma(ws.take(inputs, step)[0], ws.take(weights, step)[0].permute((1, 0)), sums)"
        values.line(f"sums = ws.zeros({self.height}, {self.width}, {self.body.left.buffer})")
        values.line(f"refills = max(end_step - first_step - {fewest}, 0)")
        with values.block(["for step in range(refills):"], []):
            values.line(f"sums = ws.wgmma_wait(0, [{product}])", "ws.await_warps()")
            for ring, (stages, *_) in self.rings.items():
                with values.block([f"if first_step + step + {stages} < end_step:"], []):
                    values.line(self._start_load(ring, f"step + {stages}"))
        with values.block(["for step in range(refills, end_step - first_step):"], []):
            values.line(f"sums = ws.wgmma_wait(1, [{product}])")
        values.line("sums = ws.wgmma_wait(0, [sums])")

    def _finish(self, known: Mapping[Value, str]) -> None:
        values, body = self.values, self.body
        values.slots["result"] = "sums"
        self.store_tile(self.own, "sums", dict.fromkeys(body.tile_stores), known)
        by_row, run = list[RowStore](), Axis("first_run", body.column.extent // RUN)
        with self.within(self.own):
            values.scopes[-1].names.update(known.items())
            for store in body.row_stores:
                by_row.append(self.row_store(store.buffer, store.index[0], values.stored(store), "(first_column == 0)"))
            for store, start in itertools.product(body.run_stores, range(0, self.width, RUN)):
                terms = f"tl.broadcast({values.value(store.value)}, sums)[0]"
                terms = f"tl.where((column - first_column) // {RUN} == {start // RUN}, {terms}, 0.0)"
                offset = substitute(store.index[0], {body.column: run.index * RUN + start})
                exists = f"(first_column + {start} < {values.index(body.column.extent)})"
                by_row.append(self.row_store(store.buffer, offset, f"bt.across_add({terms})", exists))
        with self.rebinding([run]):
            values.line(f"{run.name} = first_column // {RUN}")
            self.store_rows(self.own, by_row)
