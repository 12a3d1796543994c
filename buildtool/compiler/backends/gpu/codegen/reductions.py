"""Triton for kernels that reduce rows."""

from __future__ import annotations

import itertools
from functools import reduce
from operator import mul

from buildtool.compiler.backends.gpu.codegen.signature import SCRATCH, SCRATCH_COUNTERS, most_split_tiles
from buildtool.compiler.backends.gpu.codegen.values import (
    LoopValues,
    Values,
    factors_of,
    independent_groups,
    is_window,
    over,
    packed_product,
)
from buildtool.compiler.backends.gpu.codegen.writer import Writer
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, as_index, ceil_divide, power_of_two, product
from buildtool.compiler.ir.kernel import Kernel, Loop, row_depth
from buildtool.compiler.ir.ranges import points
from buildtool.compiler.ir.term import Term, find, rewrite, substitute
from buildtool.compiler.ir.value import Load, Reduce

MOST_SPLITS = 64
_MANY_RESULTS, _MOST_SERIAL_TERMS = 1 << 16, 512
_MOST_JAMMED, _FEWEST_JAMMED_TERMS, _FEWEST_CHANNELS = 9, 256, 16


def reduces_rows(body: Loop) -> bool:
    """Whether the kernel reduces across a block's threads."""
    return not all(is_window(part) or _suits_threads(body, part) for part in row_reductions(body))


def _suits_threads(body: Loop, reduction: Reduce) -> bool:
    """With many results whose neighbours read neighbours, as a long filter's do, each thread can take its own."""
    if points(body.axes) < _MANY_RESULTS or product(x.extent for x in reduction.axes).bounds[1] > _MOST_SERIAL_TERMS:
        return False
    steps = {load.index[0].stride(body.axes[-1]) for load in find(Load, reduction)}
    return ONE in steps and steps <= {ZERO, ONE} and jammed(body) is body


def row_reductions(body: Loop) -> list[Reduce]:
    return [part for part in find(Reduce, body) if part.free_axes <= set(body.axes)]


def jammed(body: Loop) -> Loop:
    """Unroll-and-jam of a window's taps, so that the sums of a depthwise weight's gradient share one pass."""
    reductions = find(Reduce, body)
    if len(reductions) != 1 or len(body.axes) < 2 or body.collides or row_depth(body) < len(body.axes):
        return body
    (reduction,), channel = reductions, body.axes[-1]
    loads = [load for load in find(Load, reduction) if load.free_axes >= {channel, *reduction.axes}]
    if points(reduction.axes) < _FEWEST_JAMMED_TERMS or points([channel]) < _FEWEST_CHANNELS or len(loads) < 2:
        return body
    if not all(load.index[0].stride(channel) is ONE for load in loads):
        return body
    taps: dict[Axis, int] = {}
    for axis in body.axes[-2::-1]:
        count, is_shared = axis.extent.constant or 0, any(axis not in load.free_axes for load in loads)
        if is_shared and 1 < count <= _MOST_JAMMED // points(tuple(taps)):
            taps[axis] = count
    if not taps:
        return body
    places = (dict(zip(taps, map(as_index, at), strict=True)) for at in itertools.product(*map(range, taps.values())))
    stores = tuple(substitute(store, place) for place in places for store in body.stores)
    return Loop(tuple(axis for axis in body.axes if axis not in taps), False, stores)


def most_splits(body: Loop, height: int) -> int:
    """How many blocks can share `height` rows. The reductions must fit one loop, and their parts the scratch."""
    reductions = row_reductions(body)
    is_plain = all(each.dtype == "float32" and not is_window(each) and not packed_product(each) for each in reductions)
    if not is_plain or len(independent_groups(reductions)) != 1 or row_depth(body) < len(body.axes):
        return 1
    tiles = ceil_divide(product(axis.extent for axis in body.axes), height).bounds[1]
    sums = height * len(reductions)
    return max((n for n in range(2, MOST_SPLITS + 1) if tiles <= most_split_tiles(n * sums)), default=1)


def gemv_weights(kernel: Kernel) -> set[str]:
    """The weights that have a row for each point of a loop, which reduces it. A loop that has any is a GEMV."""
    constants = {parameter.name for parameter in kernel.parameters if parameter.constant}
    rows = {axis for axis in kernel.body.axes if axis.extent is not ONE}
    return {
        load.buffer
        for reduction in find(Reduce, kernel.body)
        for load in find(Load, reduction)
        if rows and load.buffer in constants and load.free_axes >= {*rows, *reduction.axes}
    }


def _scaled_afterwards(term: Term) -> Term:
    """Takes a norm's scale out of a GEMV's sum, so that the two reductions need not wait for each other."""
    if not isinstance(term, Reduce) or (term.op, term.dtype) != ("add", "float32") or not term.free_axes:
        return term
    factors = factors_of(term.body)
    scales = [factor for factor in factors if not factor.free_axes and find(Reduce, factor)]
    rest = sorted((factor for factor in factors if factor not in scales), key=lambda factor: len(factor.free_axes))
    return reduce(mul, scales, Reduce("add", term.axes, reduce(mul, rest))) if scales and rest else term


class ReductionWriter(Writer[Loop]):
    """Norms, softmax and GEMV: a block takes whole rows. With `split_k`, that many take the rows' stretches in turn."""

    def make_values(self) -> Values:
        return LoopValues(self.kernel, self.settings["block_rows"], self.settings["block_columns"])

    def write(self) -> Index:
        values, body, size = self.values, jammed(self.body), self.settings["block_rows"]
        outer, inner = body.axes[: row_depth(body)], body.axes[row_depth(body) :]
        position = Axis("position", product(axis.extent for axis in outer))
        tiles, splits = ceil_divide(position.extent, size), self.settings.get("split_k", 1)
        splits = splits if splits == 1 else min(splits, most_splits(body, size))
        with values.early():
            if splits > 1:
                self.split_tiles(tiles, splits, size * len(row_reductions(body)))
            values.bind_block(position, f"{'tile' if splits > 1 else 'block'} * {size}", size, "[:, None]")
        stores = [substitute(store, over(position, outer)) for store in body.stores]
        if weights := gemv_weights(self.kernel):
            values.streamed = set() if self.target.is_amd else weights
            stores = stores if splits > 1 else [rewrite(store, _scaled_afterwards) for store in stores]
        for load in find(Load, *stores):  # after a reduction's barrier, each would add its own latency
            if load.free_axes <= {position} and not find(Reduce, load):
                values.value(load)
        reductions = [each for each in find(Reduce, *stores) if each.free_axes <= {position}]
        if splits > 1:
            self._join(reductions, values.reduce_together(reductions, True, splits), splits)
            values.masks[position] = " & ".join(filter(None, ["is_last", values.mask([position])]))
        else:
            self._reduce_whole(reductions)
        of_row = [
            store for store in stores if not inner or (store.free_axes.isdisjoint(inner) and store.combine == "set")
        ]
        if of_columns := [store for store in stores if store not in of_row]:
            with values.columns(product(axis.extent for axis in inner)) as column:
                values.store_all([substitute(store, over(column, inner)) for store in of_columns], [position, column])
        values.store_all(of_row, [position])
        return tiles * splits

    def _reduce_whole(self, reductions: list[Reduce]) -> None:
        width = self.settings["block_columns"]
        long = [each for each in reductions if product(axis.extent for axis in each.axes).bounds[1] > width]
        for group in independent_groups([each for each in long if not is_window(each) and not packed_product(each)]):
            if len(group) > 1:
                self.values.reduce_together(group, True)
        for reduction in reductions:
            self.values.value(reduction)

    def _join(self, reductions: list[Reduce], names: list[str], splits: int) -> None:
        """The last of a tile's blocks to arrive combines all their parts, always in the same order."""
        values, size = self.values, self.settings["block_rows"]
        first = f"tl.cast({SCRATCH.name} + {SCRATCH_COUNTERS}, tl.pointer_type(tl.float32))"
        values.line(f"parts = {first} + tile * {len(names) * splits * size} + tl.arange(0, {size})[:, None]")
        values.line(*(f"tl.store(parts + ({n * splits} + split) * {size}, {name})" for n, name in enumerate(names)))
        values.line(f"is_last = bt.arrives_last({SCRATCH.name} + tile, {splits})")
        neutrals = [values.value(reduction.neutral) for reduction in reductions]
        with values.block(["if is_last:"], []):
            values.line(f"others = tl.arange(0, {power_of_two(splits)})[None, :]")
            for n, neutral in enumerate(neutrals):  # all loads go first, so that their latencies overlap
                places = f"parts + ({n * splits} + others) * {size}"
                values.line(f"left{n} = bt.left_by_other({places}, others < {splits}, {neutral})")
            for n, (reduction, name) in enumerate(zip(reductions, names, strict=True)):
                values.line(f"{name} = bt.across_{reduction.op}(left{n})")
