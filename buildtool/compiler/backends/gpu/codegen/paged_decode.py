"""Triton for attention in a decoding step, where latency counts for more than throughput.

The cached keys do not depend on the kernel before this one, so their first block is loaded, and the rest prefetched,
while that still runs. The new token joins the softmax from registers.
"""

from __future__ import annotations

from contextlib import nullcontext

from buildtool.compiler.backends.gpu.codegen.attention import padded
from buildtool.compiler.backends.gpu.codegen.signature import SCRATCH, SCRATCH_COUNTERS, SCRATCH_SUMS, Size
from buildtool.compiler.backends.gpu.codegen.writer import SMALLEST_DOT, Writer
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import PAGE
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, as_index, ceil_divide, maximum, minimum, unflatten
from buildtool.compiler.ir.kernel import PagedDecode
from buildtool.compiler.ir.term import substitute
from buildtool.compiler.ir.value import Load, inside

HEIGHT = SMALLEST_DOT
_SPLIT_KEYS = 256  # that earn a block


class PagedDecodeWriter(Writer[PagedDecode]):
    """Up to `split_kv` blocks take a tile's blocks of keys in turn, if the GPU has room and the keys are many."""

    def write(self) -> Index:
        values, body, index = self.values, self.body, self.values.index
        self.width, self.dtype = self.settings["block_keys"], self.kernel.dtypes[body.key.buffer]
        self.key_down = Axis("key_down", body.key_axis.extent)
        self.end = body.keys_end - bool(body.appended)  # of the keys that earlier steps cached
        shape = [body.batch.extent, body.head.extent, ceil_divide(body.row.extent, HEIGHT)]
        tile = Axis("tile", shape[0] * shape[1] * shape[2])
        with values.early():
            splits = self._split(tile.extent)
            batch, head, row_tile = unflatten(tile, shape)
            values.line(f"batch, head, first_row = {index(batch)}, {index(head)}, {index(row_tile * HEIGHT)}")
            values.bind_block(body.row, "first_row", HEIGHT, "[:, None]")
            for axis in (body.depth, body.column):
                values.bind_block(axis, "0", padded(axis), "[None, :]")
            values.line(f"first = {index(body.keys_start // PAGE * PAGE)} + split * {self.width}")
            values.line(f"end, step = {index(self.end)}, {self.splits or 1} * {self.width}")
            with self.rebinding([self.key_down]):
                self._load("first")
            for store in body.appended:
                index(store.index[0])  # looks up its page
            if self.uses_pdl:
                self._prefetch()
        queries = f"tl.broadcast_to({self._within_depth(values.value(body.query))}, ({HEIGHT}, {padded(body.depth)}))"
        values.line(f"queries = bt.narrow({queries}, keys.dtype)")
        self._start()
        with self.rebinding([body.key_axis]):
            self._attend("first")
        with values.block(["for first_key in range(first + step, end, step):"], [body.key_axis, self.key_down]):
            self._load("first_key", "more_")
            self._attend("first_key", "more_")
        self._finish()
        return tile.extent * splits

    def _split(self, tiles: Index) -> Index:
        values, wanted = self.values, self.settings["split_kv"]
        sums = HEIGHT * (padded(self.body.column) + 4)
        room = min(self.target.multiprocessors, SCRATCH_SUMS // sums, SCRATCH_COUNTERS)
        useful = self.body.key_axis.extent // _SPLIT_KEYS
        splits = maximum(minimum(minimum(as_index(room) // tiles, useful), wanted), 1)
        if splits is ONE:
            values.line("tile, split = block, block * 0")
            return splits
        self.splits = self.takes(Size("splits", splits, 32))
        self.joining = f"tile, split, splits, {self.takes(SCRATCH)}, {SCRATCH_COUNTERS}, {wanted}"
        self.scratch_bytes = 4 * (SCRATCH_COUNTERS + room * sums)
        values.line("tile, split = block // splits, block % splits")
        return splits

    def _load(self, first: str, prefix: str = "") -> None:
        values, body, down = self.values, self.body, self.key_down
        values.bind_block(down, f"tl.multiple_of({first}, {PAGE})", self.width, "[:, None]")
        for name, operand, axis in (("keys", body.key, body.depth), ("attended", body.value, body.column)):
            offset = substitute(operand.index[0], {body.key_axis: down.index})
            cached = Load(operand.buffer, operand.dtype, (offset,), inside(down, self.end))
            values.line(f"{prefix}{name} = {self.tile(cached, (down, axis), (self.width, padded(axis)))}")

    def _prefetch(self) -> None:
        """Each thread asks for one of the block's later pages."""
        values, body, pages = self.values, self.body, self.width // PAGE
        page = Axis("page", body.key_axis.extent // PAGE)
        lane = values.wide(f"tl.arange(0, {32 * self.settings['warps']})")
        with self.rebinding([page]):
            values.line(f"page = (first + ({lane} // {pages} + 1) * step) // {PAGE} + {lane} % {pages}")
            values.masks[page] = f"(page * {PAGE} < end)"
            for operand, axis in ((body.key, body.depth), (body.value, body.column)):
                start = substitute(operand.index[0], {body.key_axis: page.index * PAGE, axis: ZERO})
                size = PAGE * axis.extent.at({}) * dtypes.BYTES[self.dtype]
                values.line(f"bt.prefetch_runs({values.address(operand.buffer, start)}, {size}, {values.masks[page]})")

    def _within_depth(self, value: str) -> str:
        return f"tl.where({mask}, {value}, 0.0)" if (mask := self.values.mask([self.body.depth])) else value

    def _start(self) -> None:
        """The online softmax begins with the new token, in the first of a tile's blocks."""
        values, body, size = self.values, self.body, (HEIGHT, padded(self.body.column))
        if not body.appended:
            values.line(f'largest = tl.full(({HEIGHT}, 1), float("-inf"), tl.float32)')
            values.line(f"total, sums = tl.zeros(({HEIGHT}, 1), tl.float32), tl.zeros({size}, tl.float32)")
            return
        key, value = (f"bt.widen({values.stored(store)})" for store in body.appended)
        values.line(f"new_qk = tl.sum(bt.widen(queries) * {self._within_depth(key)}, 1, keep_dims=True)")
        values.slots["product"] = "new_qk"
        score = values.value(substitute(body.score, {body.key_axis: self.end}))
        values.line(f'largest = tl.where(split == 0, tl.broadcast_to({score}, ({HEIGHT}, 1)), float("-inf"))')
        values.line(f"total, sums = tl.full(({HEIGHT}, 1), 1, tl.float32), tl.broadcast_to({value}, {size})")

    def _attend(self, first: str, prefix: str = "") -> None:
        values, body, size = self.values, self.body, (HEIGHT, self.width)
        precision = repr(self.dot_precision(body.arithmetic))
        values.bind_block(body.key_axis, first, self.width, "[None, :]")
        values.line(f"qk = bt.dot(queries, {prefix}keys.T, tl.zeros({size}, tl.float32), {precision})")
        values.slots["product"] = "qk"
        scores = f'tl.where(key < end, tl.broadcast_to({values.value(body.score)}, {size}), float("-inf"))'
        values.line(f"probabilities, carried, largest, total = bt.online_softmax({scores}, largest, total, 0.0)")
        weights = "bt.narrow(probabilities, keys.dtype)"
        values.line(f"sums = bt.dot({weights}, {prefix}attended, sums * carried, {precision})")

    def _finish(self) -> None:
        values, body = self.values, self.body
        for store, axis in zip(body.appended, (body.depth, body.column), strict=False):
            address = values.address(store.buffer, store.index[0])
            mask = " & ".join(filter(None, ["(split == 0) & (first_row == 0)", values.mask([axis])]))
            values.line(f"bt.store({address}, {values.stored(store)}, {mask})")
        if self.splits:
            found = f"sums, largest, total, row < {values.index(body.row.extent)}, 1.0"
            values.line(f"sums, largest, total, is_last = bt.reduce_split_kv({found}, {self.joining})")
        with values.block(["if is_last:"], [body.column]) if self.splits else nullcontext():
            total = f"(total + tl.exp({values.value(body.sink)} - largest))" if body.sink else "total"
            values.line(f"result = sums * (1.0 / {total})")
            values.slots["result"] = "result"
            values.store_all(body.stores, body.axes)
