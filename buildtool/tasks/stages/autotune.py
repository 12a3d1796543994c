"""The autotune stage: a configuration for each kernel and size bucket."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping, Sequence

from buildtool.compiler.options import Dim, Search, TuneOptions
from buildtool.formats.generation import (
    CACHE_PAGES,
    ENCODER_PAGES,
    ENCODER_TOKENS,
    LOGITS,
    SEQUENCES,
    STATE_SLOTS,
    TABLE_PAGES,
    TOKENS,
)
from buildtool.tasks.engine.digests import digest_of
from buildtool.tasks.engine.task import Job, Task, WorkerCall
from buildtool.tasks.lock_file import LockedPackage
from buildtool.tasks.planner import Planner
from buildtool.tasks.stages.export import HUB_COMMITS
from buildtool.tasks.stages.lower import read_ir, write_ir

_USUAL_CHUNK = 128  # tokens
_MOST_DEFAULT_POINTS = 8


def plan_autotune(planner: Planner, export: Task, lower: Task) -> Task:
    recipe = planner.recipe
    if locked := planner.locked:
        restore, settings = WorkerCall(_restore, (locked,)), {"locked tuning": digest_of(locked.tuning)[:12]}
        made = {"main.json": lower, HUB_COMMITS: export}
        return planner.task("autotune", "autotune", restore, settings=settings, tools={}, made=made, shareable=False)

    timed = recipe.autotune != "off" and planner.can_time
    search = recipe.search if timed else Search(own=recipe.search.own)
    return planner.task(
        "autotune",
        "autotune",
        WorkerCall(_autotune, (recipe.tune, timed, search, recipe.threads, recipe.cc)),
        settings={
            "timed": timed,
            "autotune.exhaustive": search.exhaustive,
            "autotune.top_k": search.top_k,
            "autotune.discard_unpredicted": search.discard_unpredicted,
            "autotune.candidates": [dict(candidate) for candidate in search.own],
            "autotune.budget": search.budget,
            "target.threads": recipe.threads,
            "target.cc": recipe.cc if timed else None,
            **{f"dims.{name}.tune": sizes for name, sizes in recipe.tune.items()},
        },
        tools=planner.compiler_tools(c=timed),
        made={"dims.json": export, "main.json": lower},
        remote_cc=recipe.cc,
        times_on=planner.target.name if timed else None,
    )


def tuning_points(dims: Sequence[Dim], wanted: Mapping[str, Sequence[int]]) -> tuple[tuple[tuple[str, int], ...], ...]:
    """Every combination of the dims' sizes. A dim with none gets a medium size and, if points are few, a small one."""
    sizes = {dim.name: wanted.get(dim.name) or [_nearest(dim, min(dim.max // 4, 512))] for dim in dims}
    for dim in dims:
        if dim.name not in wanted and 2 * math.prod(map(len, sizes.values())) <= _MOST_DEFAULT_POINTS:
            sizes[dim.name] = sorted({_nearest(dim, min(dim.max // 32, 16)), *sizes[dim.name]})
    return tuple(tuple(zip(sizes, point, strict=True)) for point in itertools.product(*sizes.values()))


def generation_sizes(dims: Sequence[Dim]) -> dict[str, Sequence[int]]:
    most = {dim.name: dim.max for dim in dims}
    sizes: dict[str, Sequence[int]] = {
        TOKENS: [min(most[TOKENS], _USUAL_CHUNK)],
        SEQUENCES: sorted({1, most[SEQUENCES]}),
    }
    sizes |= {name: [most[name]] for name in (TABLE_PAGES, ENCODER_PAGES) if name in most}
    sizes |= {ENCODER_TOKENS: [min(most[ENCODER_TOKENS], _USUAL_CHUNK)]} if ENCODER_TOKENS in most else {}
    return sizes | {LOGITS: [1], CACHE_PAGES: [1], STATE_SLOTS: [1]}


def _nearest(dim: Dim, size: int) -> int:
    return max(dim.min or dim.multiple_of, size - size % dim.multiple_of)


def _restore(job: Job, locked: LockedPackage) -> None:
    from buildtool.compiler.ir import serialise

    tuning = serialise.loads(locked.tuning).with_current_keys()
    kernels = read_ir(job.inputs["lower:main.json"]).kernel_names
    hub_commits = json.loads(job.inputs[f"export:{HUB_COMMITS}"].read_bytes())
    locked.require_tuned((kernel.digest for kernel in kernels), tuning.by_kernel, hub_commits)
    write_ir(job.out / "tuning.json", tuning)


def _autotune(
    job: Job, wanted: dict[str, Sequence[int]], timed: bool, search: Search, threads: int | None, cc: tuple[str, ...]
) -> None:
    from buildtool.compiler import driver

    dims = [Dim(**fields) for fields in json.loads(job.inputs["export:dims.json"].read_bytes())]
    main = read_ir(job.inputs["lower:main.json"])
    points = tuning_points(dims, wanted | (generation_sizes(dims) if main.generation else {}))
    tuning = driver.autotune(main, TuneOptions(points, timed, threads, search), job.build_env(cc))
    write_ir(job.out / "tuning.json", tuning)
