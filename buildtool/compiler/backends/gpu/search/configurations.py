"""The ways to tile a GPU kernel that are worth timing, the most promising first."""

from __future__ import annotations

import math

from buildtool.compiler.backends.gpu.codegen.attention import padded
from buildtool.compiler.backends.gpu.codegen.gluon import WGMMA_ROWS
from buildtool.compiler.backends.gpu.codegen.specialised import CONSUMERS
from buildtool.compiler.backends.gpu.codegen.specialised_attention import SpecialisedAttentionWriter
from buildtool.compiler.backends.gpu.codegen.values import has_coarse_results
from buildtool.compiler.backends.gpu.codegen.writer import SMALLEST_DOT
from buildtool.compiler.backends.gpu.search.gemm_cost_model import GemmCostModel
from buildtool.compiler.backends.ranking import Problem, Settings
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import PAGE
from buildtool.compiler.ir.index import power_of_two, product
from buildtool.compiler.ir.kernel import (
    Attention,
    AttentionBackward,
    Gemm,
    Kernel,
    Loop,
    UserKernel,
)
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Reduce
from buildtool.targets import GpuTarget

_FEWEST_SPLIT_KEYS = 1024  # combining the blocks' results costs as much as several hundred keys do
_DECODED_BLOCK_BYTES = 64 << 10  # of keys and values
_MOST_OUTPUTS_PER_THREAD = 8
_MANY_POINTS = 1 << 22
# The settings that no cost model sees, each with its usual value first.
UNSCORED = {"group_rows": (1, 4, 8), "matrix_instr_nonkdim": (0, 16, 32), "kpack": (1, 2), "waves_per_eu": (0, 2)}


def user_kernel(problem: Problem[UserKernel, GpuTarget]) -> list[Settings]:
    return [{"warps": problem.body.warps, "stages": problem.body.stages}]


def gemm(problem: Problem[Gemm, GpuTarget]) -> list[Settings]:
    return GemmCostModel(problem.kernel, problem.body, problem.sizes, problem.target, problem.wide).ranked(problem.most)


def pointwise(problem: Problem[Loop, GpuTarget]) -> list[Settings]:
    body, sizes, target = problem.body, problem.sizes, problem.target
    points = product(axis.extent for axis in body.axes).at(sizes)
    each, has_loop = points / target.multiprocessors, bool(find(Reduce, body))
    blocks: tuple[int, ...]
    if each < 2048 and has_loop:  # few threads cannot hide a loop's latency
        blocks = (128, 256) if each <= 256 else (256, 512, 1024)
    elif each < 2048:
        blocks = (256,) if each <= 256 else (512, 1024)
    else:
        reuses_channels = points >= _MANY_POINTS and has_coarse_results(problem.kernel)
        waits_for_blocks = each >= 8192 and not has_loop and _stores_bytes(problem.kernel)  # to be started
        blocks = (2048, 1024, 512) if reuses_channels or waits_for_blocks else (1024, 512, 2048)
    return [{"block": block, "warps": 4} for block in blocks]


def _stores_bytes(kernel: Kernel) -> bool:
    return all(dtypes.BYTES[parameter.dtype] == 1 for parameter in kernel.parameters if parameter.written)


def depthwise(problem: Problem[Loop, GpuTarget]) -> list[Settings]:
    """More outputs for each thread save loads, but leave fewer threads."""
    body, sizes, target = problem.body, problem.sizes, problem.target
    along, points = body.axes[-2].extent, product(axis.extent for axis in body.axes).at(sizes)
    width = max(along.at(sizes), 1)
    wanted = (min(most, max(along.bounds[0], 1)) for most in (_MOST_OUTPUTS_PER_THREAD, 4, 2, 1))
    counts = dict.fromkeys(math.ceil(width / math.ceil(width / count)) for count in wanted)

    def cost(settings: Settings) -> float:
        count, block = settings["outputs_per_thread"], settings["block"]
        blocks = points / width * math.ceil(width / count) / block
        return max(blocks / target.multiprocessors, 1) * (count + 3) * block

    found = [{"block": block, "warps": 4, "outputs_per_thread": count} for count in counts for block in (256, 512)]
    return sorted(found, key=cost)


def attention(problem: Problem[Attention, GpuTarget]) -> list[Settings]:
    kernel, body, sizes, target = problem.kernel, problem.body, problem.sizes, problem.target
    heads = (body.batch.extent * body.head.extent).at(sizes)
    rows, keys = body.row.extent.at(sizes), body.key_axis.extent.at(sizes)
    size, depth, columns = dtypes.BYTES[kernel.dtypes[body.key.buffer]], padded(body.depth), padded(body.column)
    # Rows, keys, warps, stages, and whether TMA loads.
    if rows <= 16:
        shapes = [(16, 128, 4, 3, 0), (16, 128, 4, 2, 0), (16, 64, 4, 3, 0)]
    elif heads * math.ceil(rows / 64) < target.multiprocessors // 2:
        shapes = [(16, 128, 4, 2, 0), (32, 128, 4, 2, 0), (64, 128, 4, 2, 0), (16, 64, 2, 2, 0), (64, 64, 4, 3, 0)]
    elif keys <= 256:
        whole = (64, 128, 4, 1, 0) if depth <= 64 else (64, 64, 4, 3, 1)
        shapes = [(64, 32, 4, 3, 0), (64, 64, 4, 2, 0), (64, 64, 4, 2, 1), (128, 32, 4, 3, 0), (128, 64, 4, 2, 1)]
        shapes.insert(int(keys > 128), whole)
    elif depth <= 64:
        shapes = [(64, 128, 4, 2, 1), (64, 64, 4, 3, 1), (64, 64, 4, 2, 1), (128, 64, 4, 3, 1), (128, 64, 4, 3, 0)]
    else:
        shapes = [(64, 64, 4, 3, 1), (128, 64, 4, 2, 1), (128, 128, 8, 3, 1), (64, 64, 4, 2, 1), (64, 32, 4, 3, 0)]
    found: list[Settings] = []
    for height, width, warps, stages, tma in (*shapes, (16, 16, 2, 1, 0)):
        height, width = (min(side, max(power_of_two(n), SMALLEST_DOT)) for side, n in ((height, rows), (width, keys)))
        shared = size * (height * depth + (stages + (size == 4)) * width * (depth + columns))
        if shared <= target.shared_bytes or (not found and width == SMALLEST_DOT):
            settings = {"block_rows": height, "block_keys": width, "warps": warps, "stages": stages}
            tma = int(tma and target.capability >= 90 and size == 2)
            found.append(settings | {"tma": tma, "two_loops": int(keys > 256 or tma), "warp_specialise": 0})
    found = [settings | {"split_kv": 1} for settings in found[: len(shapes) + problem.wide]]
    found[:0] = [each for settings in found[:2] for each in _with_split_kv(settings, heads, rows, keys, target)]
    fills_gpu = rows > WGMMA_ROWS and heads * math.ceil(rows / 128) > target.multiprocessors // 2
    if fills_gpu and SpecialisedAttentionWriter.suits(kernel, body, target):
        settings = {
            "block_rows": CONSUMERS * WGMMA_ROWS,
            "block_keys": 128 if keys > 64 else 64,
            "warps": 4,
            "stages": 2,
        }
        # With narrow heads, a causal mask leaves the consumers too much arithmetic for each wgmma.
        leads = keys > 128 and (depth > 64 or body.keys_end is body.key_axis.extent)
        found.insert(int(not leads), settings | {"tma": 1, "two_loops": 1, "warp_specialise": 1, "split_kv": 1})
    return found


def paged_attention(problem: Problem[Attention, GpuTarget]) -> list[Settings]:
    """TMA cannot follow a page table."""
    return [each | {"tma": 0, "two_loops": 0} for each in attention(problem) if not each["warp_specialise"]]


def paged_decode(problem: Problem[Attention, GpuTarget]) -> list[Settings]:
    kernel, body, target = problem.kernel, problem.body, problem.target
    key_bytes = dtypes.BYTES[kernel.dtypes[body.key.buffer]] * (padded(body.depth) + padded(body.column))
    widest = max(_DECODED_BLOCK_BYTES // power_of_two(key_bytes), PAGE)
    width = min(widest, 256, power_of_two(body.key_axis.extent.bounds[1]))
    splits = {"split_kv": 1 if target.is_amd else 16}
    # A block that has its multiprocessor to itself may as well fill it.
    is_alone = (body.batch.extent * body.head.extent).at(problem.sizes) <= target.multiprocessors
    shapes = [(width, 8, 2)] * is_alone + [(width, 4, 1), (PAGE, 4, 1)]
    return [{"block_keys": width, "warps": warps, "stages": stages} | splits for width, warps, stages in shapes]


def _with_split_kv(settings: Settings, heads: int, rows: int, keys: int, target: GpuTarget) -> list[Settings]:
    """Split-KV, for few queries of many keys, where a block for each tile would leave most of the GPU idle."""
    tiles = max(heads * math.ceil(rows / settings["block_rows"]), 1)
    most = min(2 * target.multiprocessors // tiles, keys // (2 * settings["block_keys"]), 16)
    is_worthwhile = keys >= _FEWEST_SPLIT_KEYS and not target.is_amd
    return [settings | {"split_kv": count} for count in (most, most // 2) if is_worthwhile and count > 1]


def attention_backward(problem: Problem[AttentionBackward, GpuTarget]) -> list[Settings]:
    kernel, body, target = problem.kernel, problem.body, problem.target
    size = dtypes.BYTES[kernel.dtypes[body.operands[0].buffer]]
    row_bytes = size * sum(map(padded, (*body.depths, body.depths[0])))
    # Rows, keys and stages. Under 64 rows, 3xTF32 splits its operands in registers and not through shared memory.
    shapes = [(32, 64, 2), (64, 64, 2)] if size == 4 else [(64, 64, 2), (64, 32, 2), (64, 128, 1), (64, 64, 1)]
    keys = max(power_of_two(body.key_axis.extent.at(problem.sizes)), 64)
    fitting = [each for each in shapes if each[1] <= keys and 4 * each[1] * row_bytes <= target.shared_bytes]
    fitting = fitting or [(32, 32, 2)] * (4 * 32 * row_bytes <= target.shared_bytes)
    return [
        {"block_rows": height, "block_keys": width, "warps": 4, "stages": stages}
        for height, width, stages in (*fitting, *[(SMALLEST_DOT, SMALLEST_DOT, 1)] * (len(fitting) < 3))
    ]
