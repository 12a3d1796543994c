"""What a caller tells the compiler. Nothing here imports torch, so recipes can be turned into these cheaply."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from buildtool.compiler.precision import Precision
from buildtool.targets import Target

# On unless a recipe disables them. None changes what the model means.
OPTIONAL_PASSES = (
    "recognise_attention",
    "fold_batch_norm",
    "merge_parallel_linears",
    "split_reductions",
    "fold_layer_norm",
    "winograd",
    "widen_groups",
    "share_concatenations",
    "write_in_place",
    "inline_producers",
    "attach_epilogues",
    "merge_rows",
    "merge_siblings",
    "hoist_outputs",
    "skip_hidden_keys",
    "pad_strides",
)
# Off unless a recipe adds them, because they do. They run in export, so the references change with them.
REWRITES = ("relu_nan_to_num", "remove_casts")
# When the work that depends only on weights is done. With `off`, every call does it.
Folding = Literal["build", "load", "off"]
VerifyEffort = Literal["default", "thorough"]


@dataclass(frozen=True)
class Dim:
    """A dynamic size."""

    name: str
    min: int
    max: int
    multiple_of: int = 1


@dataclass(frozen=True)
class Extent:
    """One entry of an input's shape: `scale * dim + offset`, or `offset` alone where `dim` is None.

    With `factors`, the product of those dims multiplies `dim` too.
    """

    dim: str | None
    scale: int
    offset: int
    factors: tuple[str, ...] = ()

    @property
    def dims(self) -> tuple[str, ...]:
        return (self.dim, *self.factors) if self.dim else ()

    def at(self, sizes: Mapping[str, Any]) -> Any:
        """For sizes of any kind that can be multiplied."""
        return self.offset + (math.prod((sizes[name] for name in self.dims), start=self.scale) if self.dim else 0)


@dataclass(frozen=True)
class TensorInput:
    """A tensor that the caller passes. `dtype` is torch's name for it, such as `float32`."""

    name: str
    dtype: str
    shape: tuple[Extent, ...]


@dataclass(frozen=True)
class LowerOptions:
    """Everything besides the graph that decides the program."""

    target: Target
    precision: Precision = field(default_factory=Precision)
    disabled_passes: frozenset[str] = frozenset()
    folding: Folding = "build"


@dataclass(frozen=True)
class Search:
    """Which of a kernel's configurations are worth timing."""

    top_k: int = 10  # of those that the cost model ranks
    exhaustive: bool = False
    discard_unpredicted: bool = False
    own: tuple[tuple[tuple[str, int], ...], ...] = ()  # the user's, which may leave settings out
    budget: float | None = None  # seconds


@dataclass(frozen=True)
class TuneOptions:
    """How kernel configurations are chosen."""

    points: tuple[tuple[tuple[str, int], ...], ...]  # each gives every dim a size, and is the centre of one bucket
    measure: bool  # False takes the cost model's first choice; True needs a target that runs here
    threads: int | None = None  # to time with; None is every usable core
    search: Search = field(default_factory=Search)


def _silent(*_: object) -> None:
    pass


@dataclass(frozen=True)
class BuildEnvironment:
    """The building machine's compiler, cache and cores, and where progress goes."""

    cache: Path
    cc: tuple[str, ...] = ("cc",)
    jobs: int = 1
    progress: Callable[[str, int, int], None] = _silent
    warn: Callable[[str], None] = _silent
