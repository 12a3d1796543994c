"""What a caller tells the compiler. Nothing here imports torch, so recipes can be turned into these cheaply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from buildtool.targets import Target


@dataclass(frozen=True)
class Dim:
    """A dynamic size."""

    name: str
    min: int
    max: int
    multiple_of: int = 1


@dataclass(frozen=True)
class Extent:
    """One entry of an input's shape: `scale * dim + offset`, or `offset` alone where `dim` is None."""

    dim: str | None
    scale: int
    offset: int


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
    precision: str = "fp32"
    disabled_passes: frozenset[str] = frozenset()


@dataclass(frozen=True)
class TuneOptions:
    """How kernel configurations are chosen."""

    points: tuple[tuple[tuple[str, int], ...], ...]  # each gives every dim a size, and is the centre of one bucket
    measure: bool  # False takes the cost model's first choice; True needs a target that runs here
    threads: int | None = None  # to time with; None is every usable core
    top_k: int = 10  # how many of the cost model's best candidates are timed


def _silent(activity: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Workshop:
    """The tools and scratch space of this machine."""

    cache: Path
    cc: tuple[str, ...] = ("cc",)
    jobs: int = 1
    progress: Callable[[str, int, int], None] = _silent
