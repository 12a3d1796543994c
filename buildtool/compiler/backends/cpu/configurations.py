"""The ways to block a GEMM or an attention that are worth timing, the most promising first."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from buildtool.compiler.backends.cpu.gemm_cost_model import GemmCostModel
from buildtool.compiler.backends.cpu.kernels import runs_on_amx, weight_only_driver
from buildtool.compiler.backends.ranking import Problem, Settings
from buildtool.compiler.ir.kernel import Attention, Gemm, GroupedGemm
from buildtool.compiler.ir.panels import PANEL
from buildtool.targets import CpuTarget


def attention(problem: Problem[Attention, CpuTarget]) -> list[Settings]:
    blocks = [(240, 256), (96, 128), (480, 512)]
    is_short = max(axis.extent.at(problem.sizes) for axis in (problem.body.row, problem.body.key_axis)) <= 256
    return [{"block_rows": rows, "block_keys": keys} for rows, keys in blocks[: 1 if is_short else None]]


def paged_attention(problem: Problem[Attention, CpuTarget]) -> list[Settings]:
    """A few rows use packed keys only once, so those should stay in the L1 cache."""
    return [{"block_rows": 240, "block_keys": 64 if problem.body.row.extent.constant else 256}]


def gemm(problem: Problem[Gemm, CpuTarget] | Problem[GroupedGemm, CpuTarget]) -> list[Settings]:
    if weight_only_driver(problem.body):
        rows = problem.body.row.extent.at(problem.sizes)
        heights = (48, 24, 96) if problem.body.arithmetic == "int8" else (240, 96)
        return [{"block_rows": height} for height in heights[: 1 if rows <= min(heights) else problem.most]]
    model = GemmCostModel(problem.kernel, problem.body, problem.sizes, problem.target)
    if runs_on_amx(problem.body, problem.target):
        return _for_amx(model)[: problem.most]
    return model.ranked(problem.most, problem.wide)


def grouped_gemm(problem: Problem[GroupedGemm, CpuTarget]) -> list[Settings]:
    """A block takes all of a group's rows, so that weights are read once, and few columns, since groups are uneven."""
    whole = {"block_rows": max(problem.body.row.extent.bounds[1], 1), "block_columns": 256}
    return [{name: whole.get(name, value) for name, value in settings.items()} for settings in gemm(problem)[:1]]


def faults(settings: Mapping[str, int], target: CpuTarget) -> Iterator[str]:
    """What every configuration must satisfy."""
    widths = (2,) if "copies_rows" in settings else (1, 2, 3, 4) if target.lanes == 16 else (1,)
    if settings.get("tile_panels", widths[0]) not in widths:
        yield f"tile_panels is {settings['tile_panels']}, and this kernel has tiles for {', '.join(map(str, widths))}"
    for name, size in settings.items():
        step = {"block_depth": 4, "block_keys": PANEL}.get(name, 1)
        if name.startswith("block_") and (not 0 < size <= 1 << 20 or size % step):
            yield f"{name} is {size}, and must be a multiple of {step} from {step} to 2^20"


def _for_amx(shape: GemmCostModel) -> list[Settings]:
    """Copied rows load faster, which pays where many columns use them."""
    fitting = max(int(shape.costs.level_two_bytes) // 2 // (shape.depth * shape.left_bytes) // 32 * 32, 32)
    distinct: dict[tuple[int, ...], tuple[int, ...]] = {}
    for rows, columns, copies in itertools.product((min(fitting, 256), 64, fitting), (1024, 128), (0, 1)):
        distinct.setdefault((min(rows, shape.rows), min(columns, shape.columns), copies), (2, rows, columns, copies))
    names = ("tile_panels", "block_rows", "block_columns", "copies_rows")
    return [dict(zip(names, choice, strict=True), down_first=shape.down_first) for choice in distinct.values()]
