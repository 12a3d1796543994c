"""Warp specialisation on sm_90: a producer warp loads tiles with TMA, and two consumer warpgroups run wgmma on them.

Triton waits for the tensor cores before other arithmetic, so these kernels are written in Gluon, its lower-level
dialect. The design and its terms are CUTLASS's (media/docs/cpp/efficient_gemm.md).
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

from buildtool.compiler.backends.emitter import Scope
from buildtool.compiler.backends.gpu.codegen.writer import B, Writer
from buildtool.compiler.ir.index import ONE, Axis
from buildtool.compiler.ir.kernel import Kernel, Store
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Load, Reduce
from buildtool.targets import GpuTarget

CONSUMERS = 2
COOPERATIVE, PING_PONG = 1, 2  # the values of `warp_specialise`
WGMMA_ROWS = 64  # the fewest that the tensor cores take from a consumer
_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40  # for each thread


def can_specialise(kernel: Kernel, target: GpuTarget) -> bool:
    plain = all(store.combine == "set" for store in kernel.body.stores) and not any(find(Reduce, kernel.body))
    return plain and target.capability == 90


def _stored_at_once(store: Store, column: Axis) -> int:
    """A thread that held more neighbours than it can store together would scatter each of its warp's stores."""
    step, start = store.index[0].split(column)
    return math.gcd(8, start.divisor, column.extent.divisor) if step is ONE else 8


@dataclass(frozen=True)
class Tile:
    axes: tuple[Axis, Axis]
    starts: tuple[str, str]
    shape: tuple[int, int]


class SpecialisedWriter(Writer[B]):
    heights: ClassVar[dict[int, tuple[int, ...]]]  # the tiles that it can write, for each value of `warp_specialise`
    width_setting: ClassVar[str]
    lane_layout = ", tl.BlockedLayout([1], [32], [4], [0])"
    shared: dict[str, str]  # what the partitions have in common, in shared memory

    @staticmethod
    def suits(kernel: Kernel, body: B, target: GpuTarget) -> bool:
        raise NotImplementedError

    def specialise_warps(self) -> None:
        # Triton gives an unused barrier's memory to a buffer as well, and the barrier then spoils its contents.
        used = set(re.findall(r"\w+", " ".join(line for lines in self.partitions.values() for line in lines)))
        assert used >= set(self.shared)
        self.values.early_lines.insert(0, f"shared = [{', '.join(self.shared.values())}]")
        for lines in self.partitions.values():
            lines.insert(0, f"{', '.join(self.shared)}, = shared")
        roles = (*(("consume", consumer) for consumer in range(CONSUMERS)), ("produce", 0))
        partitions = ", ".join(f"({job}, (arguments, shared, block, {consumer}))" for job, consumer in roles)
        self.values.line(f"tl.warp_specialize([{partitions}], [4, 1], [{_CONSUMER_REGISTERS}, {_PRODUCER_REGISTERS}])")

    @contextmanager
    def partition(self, name: str) -> Iterator[None]:
        outer, self.values.scopes = self.values.scopes, [Scope(frozenset())]
        yield
        self.partitions[name], self.values.scopes = self.values.scopes[0].lines, outer

    @contextmanager
    def within(self, tile: Tile, layout: str | None = None) -> Iterator[None]:
        layout = layout or f"ws.accumulator_layout({tile.shape[1]})"
        values, wholes = self.values, (self.settings["block_rows"], self.settings.get("block_columns", tile.shape[1]))
        with self.rebinding(tile.axes):
            for side, (axis, turned) in enumerate(zip(tile.axes, ("[:, None]", "[None, :]"), strict=True)):
                line = f"tl.SliceLayout({1 - side}, {layout})"
                values.bind_block(axis, tile.starts[side], tile.shape[side], turned, layout=line)
                if axis.extent.divisor % wholes[side]:  # this part of the block's tile may lie outside altogether
                    values.masks[axis] = f"({axis.name} < {values.index(axis.extent)})"
            yield

    def store_tile(
        self, tile: Tile, sums: str, matrices: Mapping[Store, str | None], known: Mapping[Load, str]
    ) -> None:
        """Stores go through shared memory, since the tensor cores leave a thread only two neighbours in a row."""
        values, by_rows = self.values, {}
        neighbours = min(_stored_at_once(store, tile.axes[1]) for store in self.body.stores)
        layout = f"ws.rows_layout({tile.shape[1]}, {neighbours})"
        with self.within(tile):
            values.scopes[-1].names.update(known.items())
            for store, value in [(store, values.stored(store)) for store in self.body.stores]:
                if matrix := matrices.get(store):
                    self.shared[f"room_{matrix}"] = f"ws.buffers({matrix}, {CONSUMERS})"
                    room = f"room_{matrix}.index(consumer)"
                    values.line(f"ws.store({matrix}, {self.corner(*tile.starts)}, {value}, {sums}, {room})")
                else:
                    by_rows[store] = values.fresh("stored")
                    values.line(f"{by_rows[store]} = ws.in_layout({value}, {sums}, {layout})")
        with self.within(tile, layout) if by_rows else nullcontext():
            for store, value in by_rows.items():
                mask = values.mask(tile.axes, store.guard) or values.value(store.guard)
                values.line(f"bt.store({values.address(store.buffer, store.index[0])}, {value}, {mask})")
