"""Chooses the scales of weights in small numbers, and writes them as more raw weights."""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

import numpy as np

from buildtool import archive
from buildtool.compiler.ir.weight_formats import BLOCK
from buildtool.compiler.options import BuildEnvironment
from buildtool.compiler.passes.grids import CalibratedLayer
from buildtool.compiler.passes.weight_only import QuantisedParameter
from buildtool.compiler.quantising.statistics import Statistics
from buildtool.compiler.raw_weights import RawWeights, widened
from buildtool.compiler.toolchain.c_compiler import Toolchain, Unit
from buildtool.errors import CompileError

_CHUNK = 1 << 20  # elements
_MOST_RATIO = 16  # of a column's scale to the median, so that scaled inputs stay within float16


@dataclass(frozen=True)
class QuantisationPlan:
    parameters: Sequence[QuantisedParameter] = ()
    layers: Sequence[CalibratedLayer] = ()


def write_scales(
    path: Path, plan: QuantisationPlan, raw: RawWeights, seen: Statistics, build_env: BuildEnvironment
) -> None:
    planned = plan.parameters
    families: dict[str | None, list[QuantisedParameter]] = defaultdict(list)
    specs = [archive.TensorSpec(name, "float32", seen.grid(name).shape) for name in seen.grids]
    for each in planned:
        depth, rows = each.shape[each.depth], (*each.shape[: each.depth], *each.shape[each.depth + 1 :])
        specs.append(archive.TensorSpec(each.scales, each.format.scales, (*rows, math.ceil(depth / BLOCK))))
        if each.columns and not families[each.family]:
            specs.append(archive.TensorSpec(each.columns, "float32", (depth,)))
        families[each.family].append(each)
    with archive.create(path, archive.plan_layout(specs, 1)) as places, ThreadPoolExecutor(build_env.jobs) as pool:
        for name in seen.grids:
            places[name].view(np.float32)[:] = seen.grid(name).ravel()
        search = _Search(raw, build_env, pool.map) if planned else None
        for done, each in enumerate(planned):
            assert search
            build_env.progress("choosing scales", done, len(planned))
            columns = importance = np.ones(each.shape[each.depth], np.float32)
            if each.family and each.columns:
                columns, squares = places[each.columns].view(np.float32), seen.mean_squares(each.family)
                squares = importance if squares is None else squares
                if each is families[each.family][0]:
                    columns[:] = search.column_scales(families[each.family], squares)
                importance = squares * columns * columns
            search.group_scales(each, columns, importance, places[each.scales].view(np.uint16))


class _Search:
    def __init__(self, raw: RawWeights, build_env: BuildEnvironment, each: Callable[..., Iterator[np.ndarray]]) -> None:
        unit = Unit.of(Path(__file__).with_name("scales.c"), "-ffp-contract=off")
        self._raw, self._each = raw, each
        self._library = ctypes.CDLL(str(Toolchain(build_env).cached_library([unit])))

    def column_scales(self, family: Sequence[QuantisedParameter], squares: np.ndarray) -> np.ndarray:
        """As in AWQ, a column with large inputs is enlarged before rounding, at some cost to its block's others.

        The two errors balance where the fourth power of its scale is its weights' mean square over its inputs'.
        """

        def shares(read: Callable[[], np.ndarray]) -> np.ndarray:
            sums = np.zeros((rows := read()).shape[1], np.float32)
            self._call("bt_add_column_shares", rows, *rows.shape, sums)
            return sums

        total = reduce(np.add, self._each(shares, [read for each in family for read in self._chunks(each)]))
        scales = np.sqrt(np.sqrt(np.nan_to_num(total[: len(squares)] + 1e-20, nan=1) / squares))
        return (scales / np.median(scales)).clip(1 / _MOST_RATIO, _MOST_RATIO)  # type: ignore[no-any-return]

    def group_scales(self, each: QuantisedParameter, columns: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
        columns, weights = (np.pad(x, (0, -len(x) % BLOCK), constant_values=1) for x in (columns, weights))

        def scales(read: Callable[[], np.ndarray]) -> np.ndarray:
            found = np.empty((rows := read()).size // BLOCK, np.uint16)
            self._call("bt_choose_scales", rows, *rows.shape, columns, weights, each.format.bits, found)
            return found

        np.concatenate(list(self._each(scales, self._chunks(each))), out=out)
        if ((out & 0x7F80) == 0x7F80).any():
            raise CompileError(f"{each.name} holds an infinity; exempt its module with 'weights: keep' in an override")

    def _chunks(self, each: QuantisedParameter) -> Iterator[Callable[[], np.ndarray]]:
        """Each gives some rows, in order, as float32 and padded to whole blocks."""
        stored = np.moveaxis(self._raw.floats(each.name).reshape(each.shape), each.depth, -1)
        height = max(_CHUNK // stored.shape[-1], 1)
        for matrix in stored if stored.ndim > 2 else [stored]:
            yield from (partial(_whole_blocks, matrix[at : at + height]) for at in range(0, len(matrix), height))

    def _call(self, name: str, *arguments: np.ndarray | int) -> None:
        words = (x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments)
        getattr(self._library, name)(*map(ctypes.c_int64, words))


def _whole_blocks(rows: np.ndarray) -> np.ndarray:
    wide = np.ascontiguousarray(widened(rows))
    return np.pad(wide, ((0, 0), (0, spare))) if (spare := -rows.shape[1] % BLOCK) else wide
