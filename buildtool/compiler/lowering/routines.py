"""Sorts, scans and others, as calls of hand-written routines: C on a CPU or for `prepare`, and Triton on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import CallKernel, CallRoutine, Node, Scan, Sort
from buildtool.compiler.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    IndexLike,
    as_index,
    ceil_divide,
    dense_strides,
    flatten,
    minimum,
    power_of_two,
    product,
)
from buildtool.compiler.ir.kernel import Routine, Store, UserKernel, result_slot
from buildtool.compiler.ir.loop_program import LoopNest, contents
from buildtool.compiler.ir.program import Buffer
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.value import TRUE, Formula, Load, Reduce, axes_of, guarded, non_negative, reduce, where
from buildtool.compiler.lowering.context import Context

_TRITON = Path(__file__).parents[1] / "backends" / "gpu" / "device"
_MOST_TASKS = 64  # of a CPU's sort, each with a workspace
_BLOCK, _SCANNED_TILE = 1024, 4096  # elements: the fewest for a block, and the most
_SORTED_TILES, _SORTING_BLOCKS = (2048, 4096), 256
_MERGED_TILE, _SORTED_BY_WARP = 512, 512  # items
_NEIGHBOURS = 32  # lines that a block scans together, where they lie side by side in memory


def lower_routine(context: Context, node: Node, call: CallRoutine) -> None:
    tensors = [_dense(context, node, x, range(len(x.shape))) for x in call.tensors]
    _call(context, node, call.name, tensors, context.allocate(node), (ZERO,), call.sizes)


def lower_kernel(context: Context, node: Node, call: CallKernel) -> None:
    first, *others = (_dense(context, node, x, range(len(x.shape))) for x in call.tensors)
    buffers = first, _start_of(context.allocate(node)), *others
    _launch(context, node, call.name, buffers, call.blocks, call.sizes, call.constants, call.warps, call.needs_cache)


def lower_sort(context: Context, node: Node, sort: Sort) -> None:
    (*leading, length), count = sort.items.shape, node.shape[-1]
    items, rows = _dense(context, node, sort.items, range(len(node.shape))), product(leading)
    if _calls_c(context, node):
        tasks, first, width = minimum(rows, _MOST_TASKS), ZERO, count
        result = _scratch(context, node, "sorted", rows * count + tasks * 2 * length)
        _call(context, node, "sort", [items], result, (ZERO, rows * count), (rows, length, sort.first, count, tasks))
    else:
        result, first, width = _merge_sort(context, node, items, rows, length), sort.first, length
    *row, column = axes = axes_of(node.shape)
    context.compute(
        node, Formula(axes, contents(result)(flatten(row, dense_strides(leading)) * width + first + column))
    )


def _merge_sort(context: Context, node: Node, items: Load, rows: Index, length: Index) -> Buffer:
    """Larger tiles save passes, as long as there are enough of them to fill the GPU."""
    most = min(max(power_of_two(typical(rows * length) // _SORTING_BLOCKS), _SORTED_TILES[0]), _SORTED_TILES[1])
    run = min(power_of_two(length.bounds[1]), most)
    height, runs = max(_BLOCK // run, 1), _scratch(context, node, f"runs of {run}", rows * length)
    blocks, constants = ceil_divide(rows, height) * ceil_divide(length, run), (height, run.bit_length() - 1)
    warps = height * run // _SORTED_BY_WARP
    _launch(context, node, "ordering.sort_tiles", (items, _start_of(runs)), blocks, (rows, length), constants, warps)
    blocks, warps = rows * ceil_divide(length, _MERGED_TILE), _MERGED_TILE // _SORTED_BY_WARP
    while run < length.bounds[1]:
        merged = _scratch(context, node, f"runs of {2 * run}", rows * length)
        tensors, constants = (_start_of(runs), _start_of(merged)), (run, _MERGED_TILE.bit_length() - 1)
        _launch(context, node, "ordering.merge_runs", tensors, blocks, (length,), constants, warps)
        runs, run = merged, 2 * run
    return runs


def lower_scan(context: Context, node: Node, scan: Scan) -> None:
    x, (*rows, at) = scan.x, scan.x.axes
    if scan.op != "logaddexp" and context.rules.sums_each_prefix(product(x.shape), at.extent):
        step = Axis("r", at.extent)
        counted, neutral = non_negative(at.index - step), Reduce(scan.op, (), x.value).neutral
        context.compute(
            node, Formula(x.axes, reduce(scan.op, [step], where(counted, guarded(x(*rows, step), counted), neutral)))
        )
        return
    order = list(context.program.order_like_inputs(x.axes, x.value) or range(len(x.axes)))
    outer, inner = (product(x.shape[d] for d in part) for part in _split(order, len(rows)))
    source, result = _dense(context, node, x, order), context.allocate(node, order)
    if _calls_c(context, node):
        _call(context, node, f"scan_{scan.op}_{node.dtype}", [source], result, (ZERO,), (outer, at.extent, inner))
    else:
        _scan_by_tiles(context, node, scan.op, source, result, (outer * inner, at.extent, inner))


def _split(order: list[int], dimension: int) -> tuple[list[int], list[int]]:
    return order[: order.index(dimension)], order[order.index(dimension) + 1 :]


def _scan_by_tiles(context: Context, node: Node, op: str, x: Load, y: Buffer, sizes: Sequence[Index]) -> None:
    """Reduce, then scan: unlike a single pass with look-back, it gives the same bits each time."""
    lines, length, inner = sizes
    neighbours = min(power_of_two(inner.bounds[1]), _NEIGHBOURS)
    tile = min(power_of_two(length.bounds[1]), _SCANNED_TILE // neighbours)
    height, tiles = max(_BLOCK // tile, neighbours), ceil_divide(length, tile)
    most_tiles = max(power_of_two(tiles.bounds[1]), _NEIGHBOURS)  # Triton 3.6 cannot scan less than a thread loads

    def launch(stage: str, result: Buffer, earlier: Load) -> None:
        blocks, constants = ceil_divide(lines, height) * tiles, (op, (height, tile, most_tiles), stage)
        _launch(
            context,
            node,
            "ordering.scan_tiles",
            (x, _start_of(result), earlier),
            blocks,
            sizes,
            constants,
            4 if height * tile < 4096 else 8,
        )

    if tiles.bounds[1] <= 1:
        launch("whole", y, x)
        return
    launch("totals", totals := _scratch(context, node, f"{y.name} totals", lines * tiles), x)
    if height * most_tiles <= _BLOCK:
        launch("both", y, _start_of(totals))
        return
    earlier = _scratch(context, node, f"{y.name} earlier", lines * tiles)
    _scan_by_tiles(context, node, op, _start_of(totals), earlier, (lines, tiles, ONE))
    launch("carry", y, _start_of(earlier))


def _calls_c(context: Context, node: Node) -> bool:
    return context.rules.calls_c or (node.name in context.constant and context.options.folding != "off")


def _dense(context: Context, node: Node, x: Formula, order: Sequence[int]) -> Load:
    """The start of `x` in this layout, in a buffer that no pass will lay out anew."""
    program, element, start = context.program, x.value, None
    if (
        isinstance(element, Load)
        and element.guard is TRUE
        and element.buffer not in context.constant
        and program.buffers[element.buffer].role in ("input", "scratch")
        and program.buffers[element.buffer].dtype == node.dtype
    ):
        start = program.offset(element) - flatten(x.axes, dense_strides(x.shape, order))
    if start is None or start.free_axes or start.buffers_read:
        x, start = context.stage(x, node.dtype, order, node.origin), ZERO
    program.pinned |= x.buffers_read
    return _start_of(program.buffers[min(x.buffers_read)], start)


def _scratch(context: Context, node: Node, name: str, elements: Index) -> Buffer:
    buffer = context.program.allocate(f"{node.name} {name}", node.dtype, (elements,))
    if node.name in context.constant:
        context.constant.add(buffer.name)
    return buffer


def _start_of(buffer: Buffer, start: Index = ZERO) -> Load:
    index = [ZERO] * len(buffer.shape)
    if start is not ZERO:
        index[buffer.strides.index(ONE)] = start
    return Load(buffer.name, dtypes.computed_as(buffer.dtype), tuple(index), TRUE)


def _written(start: Load) -> Store:
    return Store(start.buffer, start.index, result_slot(), TRUE, "set")


def _call(
    context: Context,
    node: Node,
    name: str,
    xs: Sequence[Load],
    y: Buffer,
    starts: Sequence[Index],
    sizes: Sequence[Index],
) -> None:
    body = Routine(name, tuple(xs), tuple(sizes), tuple(_written(_start_of(y, start)) for start in starts))
    context.program.nests.append(LoopNest(body, (node.origin,)))


def _launch(
    context: Context,
    node: Node,
    name: str,
    tensors: Sequence[Load],
    blocks: Index,
    sizes: Sequence[IndexLike],
    constants: Sequence[object],
    warps: int,
    needs_cache: bool = False,
) -> None:
    """Of a function in `backends/gpu/device`, named with its module. The second buffer is the one that it writes."""
    module, name = name.split(".")
    arguments = [f"tensors[{number}]" for number in range(len(tensors))]
    arguments += [str(as_index(size).constant or f"sizes[{number}]") for number, size in enumerate(sizes, 3)]
    call = f"{name}(block, {', '.join([*arguments, *map(repr, constants)])})"
    grid = blocks, ONE, ONE, *map(as_index, sizes)
    source = (_TRITON / f"{module}.py").read_text()
    stores = (_written(tensors[1]),)
    body = UserKernel(call, source, tuple(tensors), grid, warps, 1, True, needs_cache, stores)
    context.program.nests.append(LoopNest(body, (node.origin,)))
