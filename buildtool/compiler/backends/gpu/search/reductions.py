"""The ways to tile a kernel that reduces rows, the most promising first."""

from __future__ import annotations

import itertools
import math

from buildtool.compiler.backends.gpu.codegen.reductions import gemv_weights, jammed, most_splits
from buildtool.compiler.backends.gpu.codegen.values import is_window, packed_product
from buildtool.compiler.backends.gpu.search.gemm_cost_model import FEW_ROWS
from buildtool.compiler.backends.gpu.search.weight_only import gemv_shapes
from buildtool.compiler.backends.ranking import Problem, Settings
from buildtool.compiler.ir.index import ONE, first_step, power_of_two, product
from buildtool.compiler.ir.kernel import LONGEST_HELD_ROW, Loop, row_depth
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Load, Reduce
from buildtool.targets import GpuTarget

_LONG_STRIDED_ROW, _MANY_TERMS = 256, 1 << 23
_FEWEST_SPLIT_TERMS = 1 << 19  # of all rows; joining the blocks' parts costs about as much as a launch


def reduction(problem: Problem[Loop, GpuTarget]) -> list[Settings]:
    body, sizes, target = jammed(problem.body), problem.sizes, problem.target
    depth = row_depth(body)
    rows = product(axis.extent for axis in body.axes[:depth]).at(sizes)
    reductions = [part for part in find(Reduce, body) if not is_window(part)]
    extents = [
        product(axis.extent for axis in axes) for axes in (body.axes[depth:], *(part.axes for part in reductions))
    ]
    longest = max(extent.at(sizes) for extent in extents)
    columns = power_of_two(longest) if longest <= LONGEST_HELD_ROW else 2048
    along, is_gemv = reductions[0].axes[-1], bool(gemv_weights(problem.kernel))
    busy = power_of_two(rows // (2 * target.multiprocessors) + 1)
    if is_gemv and (packed := [each[0] for each in map(packed_product, reductions) if each]):
        shapes = gemv_shapes(rows, longest, packed, problem)
    elif not any(first_step(part.index[0], along) is ONE for part in _widest_loads(reductions[0])) and rows > 1:
        return _down_columns(problem, body, rows, longest, len(reductions), _trigger(target, is_gemv, rows))
    elif is_gemv:
        # Every block repeats the work of a norm that is taken in, so it should have several rows.
        has_norm = any(not part.free_axes for part in reductions)
        tall = min(max(4 if has_norm else 1, 2048 // columns), max(16384 // columns, 1), busy)
        wanted = ((tall, 64), (tall, 32), (max(tall // 2, 1), 32)) if has_norm else ((tall, 32), (tall, 64))
        shapes = [(height, columns, min(max(height * columns // (32 * each), 1), 16)) for height, each in wanted]
        # With PDL, timing a GEMV alone picks shapes that overlap their neighbours worse.
        shapes = shapes[:1] if target.capability >= 90 and not problem.wide else shapes
    else:
        heights = [max(min(elements // columns, busy), 1) for elements in (2048, 1024, 4096)]
        shapes = [
            (height, columns, min(max(height * columns // each, 1), 16)) for height in heights for each in (1024, 256)
        ]
        shapes = shapes if busy > 1 else shapes[::-1]
    return [_tile(*shape) | _trigger(target, is_gemv, rows) for shape in shapes]


def _tile(height: int, width: int, warps: int) -> Settings:
    return {"block_rows": height, "block_columns": width, "warps": warps}


def _trigger(target: GpuTarget, is_gemv: bool, rows: int) -> Settings:
    """These leave room for the kernels that follow, which can then load their weights while an earlier one runs."""
    return {"early_trigger": 1} if target.capability >= 90 and (is_gemv or rows <= FEW_ROWS) else {}


def _down_columns(
    problem: Problem[Loop, GpuTarget], body: Loop, rows: int, longest: int, sums: int, trigger: Settings
) -> list[Settings]:
    """Neighbouring rows are neighbours in memory, so a block takes many."""
    processors, columns = problem.target.multiprocessors, power_of_two(longest)
    shapes = [(height, min(columns, 2048 // height), 4) for height in ((64, 32) if rows > 1 << 15 else (32, 16, 64))]
    if longest > _LONG_STRIDED_ROW and rows < 128 * processors and sums <= 2:
        # So few blocks would wait on one load after another, unless each takes a long stretch at once.
        heights = sorted((8, 16, 32), key=lambda height: abs(math.log2(rows / height / processors)))
        shapes[:0] = [(height, min(columns, 512 * warps // height), warps) for warps in (16, 8) for height in heights]
    whole = [_tile(*shape) | trigger for shape in shapes]
    if longest < _LONG_STRIDED_ROW or rows * longest * sums < _FEWEST_SPLIT_TERMS:
        return whole

    def split(height: int, held: int, each: int) -> Settings:
        """A thread holds `held` terms of each sum, and a multiprocessor gets `each` blocks."""
        height = min(height, power_of_two(rows))
        width = min(128 * held // height, columns)
        wanted = min(each * processors // math.ceil(rows / height), longest // width)
        most = 1 if problem.target.is_amd else most_splits(body, height)
        return _tile(height, width, 4) | {"split_k": max(min(wanted, most), 1)}

    held = 32 if sums <= 2 else 16 if sums <= 4 else 8
    # A taller tile streams better, and a shorter one's parts are joined sooner.
    best, other = (64, 32) if rows * longest * sums >= _MANY_TERMS else (32, 64)
    options = [(best, held, 4), (other, held, 4), (32, max(held // 2, 8), 4), (best, held, 2)]
    options += itertools.product((32, 64), {held, max(held // 2, 8)}, (1, 2, 4, 8)) if problem.wide else ()
    first, *others = (split(*each) for each in options)
    return [first, *whole[:1], *others]


def _widest_loads(reduction: Reduce) -> list[Load]:
    """Not those that many rows share, such as a statistic for each term."""
    loads = find(Load, reduction)
    shares = [len(each.free_axes & reduction.free_axes) for each in loads]
    return [each for each, share in zip(loads, shares, strict=True) if share == max(shares)]
