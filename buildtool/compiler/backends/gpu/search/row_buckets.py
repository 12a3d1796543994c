"""Row buckets: a GEMM's configurations for the numbers of rows that were not timed.

A tile that suits 4,096 rows leaves most multiprocessors idle at 1,024, so the nearest timed size is a poor guide.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from buildtool.compiler.backends.gpu.kinds import candidates
from buildtool.compiler.backends.gpu.search.gemm_cost_model import GemmCostModel
from buildtool.compiler.backends.gpu.search.grouped_gemm import GroupedCostModel
from buildtool.compiler.backends.gpu.search.weight_only import WeightOnlyCostModel
from buildtool.compiler.ir.kernel import Gemm, GroupedGemm, Kernel
from buildtool.compiler.ir.program import Configuration, RowBuckets, bucketed_rows
from buildtool.compiler.ir.weight_formats import Dequantised
from buildtool.targets import GpuTarget

_STEPS_PER_DOUBLING = 6
_GOOD_ENOUGH = 1.08  # times the best cost; each further configuration must be compiled and shipped
_TRUST_IN_TIMING = 0.97  # the factor on the cost of a configuration that has won at some size


def plan_row_buckets(
    kernel: Kernel, timed: Sequence[tuple[Mapping[str, int], Configuration]], target: GpuTarget
) -> RowBuckets:
    """Empty, unless the kernel is a GEMM in which only the rows vary."""
    body = kernel.body
    if not isinstance(body, Gemm) or not (count := bucketed_rows(body)).symbols:
        return ()
    matrices = body.matrices if isinstance(body, GroupedGemm) else body.group.extent
    if matrices.symbols or any(axis.extent.symbols for axis in (body.column, body.tap, body.depth)):
        return ()
    winners = {count.at(sizes): configuration for sizes, configuration in timed}
    samples = {count.at(sizes): sizes for sizes in (*_growing_sizes(kernel), *(sizes for sizes, _ in timed))}
    heights = sorted(samples)
    proposed = [candidates(kernel, samples[rows], target, 1, False)[0] for rows in heights[:: _STEPS_PER_DOUBLING // 2]]
    trust = dict.fromkeys(proposed, 1.0) | dict.fromkeys(winners.values(), _TRUST_IN_TIMING)
    models = {rows: _cost_model(kernel, body, samples[rows], target) for rows in heights if rows not in winners}
    costs = {rows: {each: trust[each] * model.cost(dict(each)) for each in trust} for rows, model in models.items()}

    kept = _few_that_serve(costs, list(winners.values()))
    chosen = [winners.get(rows) or min(kept, key=costs[rows].__getitem__) for rows in heights]
    return tuple(
        (rows, each)
        for rows, each, following in zip(heights, chosen, [*chosen[1:], None], strict=True)
        if each != following
    )


def _cost_model(
    kernel: Kernel, body: Gemm, sizes: Mapping[str, int], target: GpuTarget
) -> GemmCostModel | WeightOnlyCostModel:
    if isinstance(body.right, Dequantised):
        return WeightOnlyCostModel(kernel, body, sizes, target)
    if isinstance(body, GroupedGemm):
        return GroupedCostModel(kernel, body, sizes, target)
    return GemmCostModel(kernel, body, sizes, target)


def _growing_sizes(kernel: Kernel) -> Iterator[dict[str, int]]:
    """From every size at its least to every size at its most, by even ratios."""
    ratios = {symbol: max(symbol.high, 1) / max(symbol.low, 1) for symbol in sorted(kernel.symbols, key=repr)}
    steps = max(math.ceil(_STEPS_PER_DOUBLING * math.log2(math.prod(ratios.values()))), 1)
    for step in range(steps + 1):
        yield {symbol.name: round(max(symbol.low, 1) * ratio ** (step / steps)) for symbol, ratio in ratios.items()}


def _few_that_serve(
    costs: Mapping[int, Mapping[Configuration, float]], kept: list[Configuration]
) -> list[Configuration]:
    """Adds the configuration that is good enough for the most sizes still unserved, until none is."""
    serving = [
        [each for each, cost in row.items() if cost <= _GOOD_ENOUGH * min(row.values())] for row in costs.values()
    ]
    while votes := [each for good in serving if not any(each in kept for each in good) for each in good]:
        kept = [*kept, max(votes, key=votes.count)]
    return kept
