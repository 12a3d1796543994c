"""Triton for attention."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager

from buildtool.compiler.backends.gpu.signature import Matrix
from buildtool.compiler.backends.gpu.values import power_of_two
from buildtool.compiler.backends.gpu.writer import SMALLEST_DOT, Writer, copy_engine_takes
from buildtool.compiler.ir.index import Axis, Index, as_index, ceil_divide, lies_below, maximum, minimum, unflatten
from buildtool.compiler.ir.kernel import Attention
from buildtool.compiler.ir.term import substitute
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


class AttentionWriter(Writer):
    """With `two_loops`, the blocks of keys that need no bounds get a loop of their own."""

    def write(self) -> Index:
        values, index, body = self.values, self.values.index, self.kernel.body
        assert isinstance(body, Attention)
        self.body, self.height, self.width = body, self.settings["block_rows"], self.settings["block_keys"]
        self.depth_down, self.key_down = Axis("depth_down", body.depth.extent), Axis("key_down", body.key_axis.extent)
        height, width, keys = self.height, self.width, body.key_axis.extent
        down = ceil_divide(body.row.extent, height)
        block = Axis("block", body.batch.extent * body.head.extent * down)
        # Under a causal mask the last rows take longest, so they go first, and for several heads at once if it is long.
        heads = body.batch.extent * body.head.extent
        together = math.gcd(heads.divisor, 16) if body.keys_end is not keys and keys.bounds[1] > 1024 else 1
        group, row_tile, member = unflatten(block, [heads // together, down, as_index(together)])
        batch, head = unflatten(group * together + member, [body.batch.extent, body.head.extent])
        first_row = (down - 1 - row_tile) * height

        values.line(f"batch = {index(batch)}", f"head = {index(head)}", f"first_row = {index(first_row)}")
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

        end = minimum(substitute(body.keys_end, {body.row: first_row + height - 1}), keys)
        seen_by_all = maximum(minimum(substitute(body.keys_end, {body.row: first_row}), keys), 0) // width * width
        if keys.bounds[1] <= width:
            values.line("first_key = 0")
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
        result = "sums * (1.0 / total)"
        if body.variant == "statistics":
            result = (
                f"tl.where(column == 0, largest * {math.log(2) if _without_scale(body.score)[1] else 1.0!r}, total)"
            )
        values.line(
            f"result = tl.where(total == 0, 0.0, {result})" if body.variant == "zeros" else f"result = {result}"
        )
        values.slots["result"] = "result"
        values.store_all(body.stores, body.axes)
        return block.extent

    def _loop(self, start: str, end: str) -> AbstractContextManager[None]:
        opening = f"for first_key in range({start}, {end}, {self.width}):"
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
        values.line(f"products = bt.dot(queries, keys, tl.zeros(({height}, {width}), tl.float32), {precision})")
        values.slots["product"] = "products"
        score, scale = _without_scale(score)
        scores, mask = f"tl.broadcast_to({values.value(score)}, ({height}, {width}))", values.mask([body.key_axis])
        values.line(f'scores = tl.where({mask}, {scores}, float("-inf"))' if mask else f"scores = {scores}")
        if hidden_from and (causal := self._causal_masks()):
            with values.block([f"if first_key >= {hidden_from}:"], [body.key_axis]):
                values.line(f'scores = tl.where({" & ".join(map(values.value, causal))}, scores, float("-inf"))')
        values.line(f"shares, carried, largest, total = bt.weigh(scores, largest, total, {float(scale)!r})")
        values.line(f"sums = bt.dot(bt.narrow(shares, attended.dtype), attended, sums * carried, {precision})")

    def _box(self, operand: Load, sequence: Axis, inner: Axis, height: int) -> str | None:
        """A block of an operand as the copy engine loads it, taking the whole buffer for one matrix."""
        offset = operand.index[0]
        stride, start = offset.stride(sequence), offset.split(sequence)[1].split(inner)[1]
        if (
            not self.settings["copy_engine"]
            or not stride
            or not stride.constant
            or inner.extent.constant != padded(inner)
        ):
            return None
        elements = next(each.elements for each in self.kernel.parameters if each.name == operand.buffer)
        dtype, box = self.kernel.dtypes[operand.buffer], (height, padded(inner))
        name = f"{operand.buffer}_{stride}_{height}_by_{box[1]}"
        matrix = Matrix(name, operand.buffer, dtype, Index(()), elements // stride, stride, stride, box)
        fits = lies_below(start % stride + inner.extent - 1, stride) and (elements % stride).constant == 0
        if stride.constant < 0 or not fits or start.divisor % 16 or box[1] > 256 or not copy_engine_takes(matrix):
            return None
        if not elements.symbols <= set(self.kernel.sizes):
            return None
        row, column = self.values.index(start // stride), self.values.index(start % stride)
        return f"{self.takes(matrix)}.load({self.corner(f'{row} + first_{sequence.name}', column)})"
