"""Triton for fused attention with an online softmax, after FlashAttention (github.com/Dao-AILab/flash-attention)."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from buildtool.compiler.backends.gpu.codegen.signature import TensorMap
from buildtool.compiler.backends.gpu.codegen.writer import SMALLEST_DOT, Writer, tma_supports
from buildtool.compiler.ir.index import (
    ONE,
    Axis,
    Index,
    as_index,
    ceil_divide,
    lies_below,
    maximum,
    minimum,
    power_of_two,
    unflatten,
)
from buildtool.compiler.ir.kernel import Attention, Kernel, Store
from buildtool.compiler.ir.term import find, substitute
from buildtool.compiler.ir.value import (
    TRUE,
    Apply,
    Const,
    Load,
    NonNegative,
    Slot,
    Value,
    conjuncts,
    replace_terms,
    where,
)


def padded(axis: Axis) -> int:
    return max(power_of_two(axis.extent.bounds[1]), SMALLEST_DOT)


@dataclass(frozen=True)
class Box:
    """A block of an operand as TMA loads it, taking the whole buffer for one matrix."""

    matrix: TensorMap
    row: Index  # where the sequence starts
    column: Index


def as_box(kernel: Kernel, operand: Load, sequence: Axis, inner: Axis, height: int) -> Box | None:
    offset = operand.index[0]
    stride, start = offset.stride(sequence), offset.split(sequence)[1].split(inner)[1]
    if not stride or not stride.constant or inner.extent.constant != padded(inner):
        return None
    elements = next(each.elements for each in kernel.parameters if each.name == operand.buffer)
    dtype, box = kernel.dtypes[operand.buffer], (height, padded(inner))
    name = f"{operand.buffer}_{stride}_{height}_by_{box[1]}"
    matrix = TensorMap(name, operand.buffer, dtype, Index(()), elements // stride, stride, stride, box)
    fits = lies_below(start % stride + inner.extent - 1, stride) and (elements % stride).constant == 0
    if stride.constant < 0 or not fits or start.divisor % 16 or box[1] > 256 or not tma_supports(matrix):
        return None
    return Box(matrix, start // stride, start % stride) if elements.symbols <= set(kernel.sizes) else None


def _without_scale(score: Value) -> tuple[Value, float]:
    """Takes a constant factor out of a score that is only scaled and masked. The exponential applies it for free."""
    match score:
        case Apply("where", (allowed, inner, Const(fill))) if fill == -math.inf:
            inner, scale = _without_scale(inner)
            return (where(allowed, inner, fill), scale) if scale else (score, 0)
        case Apply("mul", (Slot() as product, Const(scale))) if 0 < scale < math.inf:
            return product, scale
        case Slot():
            return score, 1
    return score, 0


class AttentionWriter(Writer[Attention]):
    """With `two_loops`, the blocks of keys that need no bounds get a loop of their own.

    With `split_kv`, that many of the GPU's blocks take a tile's blocks of keys in turn.
    """

    def write(self) -> Index:
        values, body = self.values, self.body
        self.height, self.width = self.settings["block_rows"], self.settings["block_keys"]
        self.depth_down, self.key_down = Axis("depth_down", body.depth.extent), Axis("key_down", body.key_axis.extent)
        height, width, keys = self.height, self.width, body.key_axis.extent
        tile = Axis("tile", self._tile_count())
        wanted = self.settings.get("split_kv", 1) if keys.bounds[1] > width else 1
        splits = self.split_tiles(tile.extent, wanted, height * (padded(body.column) + 4), self._is_long())
        end, seen_by_all = self._locate(tile)
        values.bind_block(body.row, "first_row", height, "[:, None]")
        values.bind_block(body.depth, "0", padded(body.depth), "[None, :]")
        values.bind_block(self.depth_down, "0", padded(body.depth), "[:, None]")
        values.bind_block(body.column, "0", padded(body.column), "[None, :]")
        queries = self._box(body.query, body.row, body.depth, height)
        queries = queries or self.tile(body.query, (body.row, body.depth), (height, padded(body.depth)))
        values.line(f"queries = {queries}")
        values.line(f'largest = tl.full(({height}, 1), float("-inf"), tl.float32)')
        values.line(f"total = tl.zeros(({height}, 1), tl.float32)")
        values.line(f"sums = tl.zeros(({height}, {padded(body.column)}), tl.float32)")
        self._attend_to_all(end, seen_by_all)
        self._epilogue()
        return tile.extent * splits

    def _is_long(self) -> Index:
        """1 at the sizes where `split_kv` applies, and 0 at others."""
        return ONE

    def _attend_to_all(self, end: Index, seen_by_all: Index) -> None:
        body, index, width, keys = self.body, self.values.index, self.width, self.body.key_axis.extent
        if keys.bounds[1] <= width:
            self.values.line("first_key = 0")
            self._attend(body.score, inside=False)
        elif keys.divisor % width == 0:
            with self._loop("0", index(end)):
                self._attend(self._without_causal_mask(), inside=True, hidden_from=index(seen_by_all))
        elif self.settings["two_loops"]:
            with self._loop("0", index(seen_by_all)):
                self._attend(self._without_causal_mask(), inside=True)
            with self._loop(index(seen_by_all), index(end)):
                self._attend(body.score, inside=False)
        else:
            with self._loop("0", index(end)):
                self._attend(body.score, inside=False)

    def _epilogue(self) -> None:
        values, body = self.values, self.body
        unit = self._unit()
        if self.splits:
            found = f"sums, largest, total, row < {values.index(body.row.extent)}, {unit!r}"
            values.line(f"sums, largest, total, is_last = bt.reduce_split_kv({found}, {self.joining})")
        with values.block(["if is_last:"], [body.column]) if self.splits else nullcontext():
            statistics = f"tl.where(column == 0, largest * {unit!r}, total)"
            self._result(statistics if body.variant == "statistics" else f"sums * (1.0 / {self._total(unit)})")
            values.store_all(body.tile_stores, body.axes)
            for store, value in self._statistics():
                mask = values.mask([body.row]) or values.value(TRUE)
                values.line(f"bt.store({values.address(store.buffer, store.index[0])}, {value}, {mask})")

    def _unit(self) -> float:
        """What turns `largest` into a natural exponent."""
        return math.log(2) if _without_scale(self.body.score)[1] else 1.0

    def _statistics(self) -> list[tuple[Store, str]]:
        spelled = {"largest": f"largest * {self._unit()!r}", "total": "total"}
        return [(store, spelled[slot.name]) for store in self.body.row_stores for slot in find(Slot, store)]

    def _total(self, unit: float) -> str:
        return "total"

    def _tile_count(self) -> Index:
        return self.body.batch.extent * self.body.head.extent * ceil_divide(self.body.row.extent, self.height)

    def _locate(self, tile: Axis) -> tuple[Index, Index]:
        """Returns where the keys that the tile sees end, and where the whole blocks end that all its rows see."""
        body, height, keys, index = self.body, self.height, self.body.key_axis.extent, self.values.index
        heads, down = body.batch.extent * body.head.extent, ceil_divide(body.row.extent, height)
        # Under a causal mask the last rows take longest, so they go first, and for several heads at once if it is long.
        together = math.gcd(heads.divisor, 16) if body.keys_end is not keys and keys.bounds[1] > 1024 else 1
        group, row_tile, member = unflatten(tile, [heads // together, down, as_index(together)])
        batch, head = unflatten(group * together + member, [body.batch.extent, body.head.extent])
        self.first_row = first_row = (down - 1 - row_tile) * height
        self.values.line(f"batch = {index(batch)}", f"head = {index(head)}", f"first_row = {index(first_row)}")
        first, last = (minimum(substitute(body.keys_end, {body.row: first_row + at}), keys) for at in (0, height - 1))
        return last, maximum(first, 0) // self.width * self.width

    def _result(self, result: str) -> None:
        self.values.line(
            f"result = {f'tl.where(total == 0, 0.0, {result})' if self.body.variant == 'zeros' else result}"
        )
        self.values.slots["result"] = "result"

    def _loop(self, start: str, end: str) -> AbstractContextManager[None]:
        start = f"{start} + split * {self.width}" if self.splits else start
        opening = f"for first_key in range({start}, {end}, {self.splits and f'{self.splits} * '}{self.width}):"
        return self.values.block(
            [opening, f"    first_key = tl.multiple_of(first_key, {self.width})"], [self.body.key_axis, self.key_down]
        )

    def _causal_masks(self) -> list[Value]:
        body = self.body
        if not isinstance(body.score, Apply) or body.score.op != "where":
            return []
        return [
            part
            for part in conjuncts(body.score.arguments[0])
            if isinstance(part, NonNegative)
            and minimum(part.index + body.key_axis + 1, body.key_axis.extent) is body.keys_end
        ]

    def _without_causal_mask(self) -> Value:
        score = self.body.score
        if not isinstance(score, Apply) or not (causal := self._causal_masks()):
            return score
        allowed, *choices = score.arguments
        return where(replace_terms(allowed, dict.fromkeys(causal, TRUE)), *choices)

    def _attend(self, score: Value, inside: bool, hidden_from: str | None = None) -> None:
        """One block of keys. Where `inside`, it does not overhang. From `hidden_from` on, it gets the causal mask."""
        values, body, height, width = self.values, self.body, self.height, self.width
        values.bind_block(body.key_axis, "first_key", width, "[None, :]")
        values.bind_block(self.key_down, "first_key", width, "[:, None]")
        for axis in (body.key_axis, self.key_down) if inside else ():
            values.masks.pop(axis, None)
        keys, attended = (
            inside and self._box(x, body.key_axis, axis, width)
            for x, axis in ((body.key, body.depth), (body.value, body.column))
        )
        key = substitute(body.key, {body.depth: self.depth_down.index})
        value = substitute(body.value, {body.key_axis: self.key_down.index})
        keys = f"{keys}.T" if keys else self.tile(key, (self.depth_down, body.key_axis), (padded(body.depth), width))
        attended = attended or self.tile(value, (self.key_down, body.column), (width, padded(body.column)))
        precision = repr(self.dot_precision(body.arithmetic))

        values.line(f"keys = {keys}", f"attended = {attended}")
        values.line(f"qk = bt.dot(queries, keys, tl.zeros(({height}, {width}), tl.float32), {precision})")
        self._softmax(score, f"tl.broadcast_to({{}}, ({height}, {width}))", hidden_from)
        values.line(f"sums = bt.dot(bt.narrow(probabilities, attended.dtype), attended, sums * carried, {precision})")

    def _softmax(self, score: Value, spread: str, hidden_from: str | None = None) -> None:
        """One step of the online softmax. `spread` is the format that broadcasts a value to the scores' shape."""
        values, body = self.values, self.body
        values.slots["product"] = "qk"
        score, scale = _without_scale(score)
        scores, mask = spread.format(values.value(score)), values.mask([body.key_axis])
        values.line(f'scores = tl.where({mask}, {scores}, float("-inf"))' if mask else f"scores = {scores}")
        if hidden_from and (causal := self._causal_masks()):
            with values.block([f"if first_key >= {hidden_from}:"], [body.key_axis]):
                values.line(f'scores = tl.where({" & ".join(map(values.value, causal))}, scores, float("-inf"))')
        values.line(
            f"probabilities, carried, largest, total = bt.online_softmax(scores, largest, total, {float(scale)!r})"
        )

    def _box(self, operand: Load, sequence: Axis, inner: Axis, height: int) -> str | None:
        box = as_box(self.kernel, operand, sequence, inner, height) if self.settings["tma"] else None
        return f"{self.takes(box.matrix)}.load({self._corner(box, f'first_{sequence.name}')})" if box else None

    def _corner(self, box: Box, first: str) -> str:
        return self.corner(f"{self.values.index(box.row)} + {first}", self.values.index(box.column))
