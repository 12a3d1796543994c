"""Random numbers, from a counter-based generator: each is a hash of the seed, the call, the draw and its position.

The hash is SplitMix64's mixing function, as defined by Sebastiano Vigna's splitmix64.c.
`SeededDraws` gives eager the same numbers, so the accuracy gate checks a model with its dropout on.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from buildtool.compiler.frontend.torch_internals import TorchDispatchMode
from buildtool.compiler.frontend.translation.builder import Builder, Tensor, Type, Unsupported
from buildtool.compiler.frontend.translation.operators.registry import decomposes, decomposition_of, translates
from buildtool.compiler.ir.graph import GENERATOR
from buildtool.compiler.ir.index import Index, Shape, as_index, dense_strides, flatten
from buildtool.compiler.ir.value import Value, cast, from_index

_BITS = 24
# SplitMix64's constants, as signed numbers.
_STEP, _FIRST, _SECOND = (each - 2**64 for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _top(x: Any, bits: int) -> Any:
    return (x >> 64 - bits) & (1 << bits) - 1


def _mixed(x: Any) -> Any:
    x = (x ^ _top(x, 34)) * _FIRST
    x = (x ^ _top(x, 37)) * _SECOND
    return x ^ _top(x, 33)


def _drawn(seed: Any, call: Any, draw: int, position: Any) -> Any:
    """Takes int64 values of the IR, or torch's tensors."""
    stream = _mixed(_mixed(_mixed(seed + _STEP) + call * _STEP) + draw)
    return _top(_mixed(stream + position * _STEP), _BITS)


def drawn(b: Builder, shape: Shape) -> Tensor:
    state, strides = b.source(GENERATOR, "state", Type((as_index(2),), "int64")), dense_strides(shape)
    b.draws += 1

    def element(*index: Index) -> Value:
        return cast(_drawn(state(0), state(1), b.draws, from_index(flatten(index, strides))), "float32") * 2.0**-_BITS

    return b.statistic(shape, "float32", element)


@translates("rand.default")
def uniform(b: Builder, *_: Any, **__: Any) -> Tensor:
    return drawn(b, b.shape)


def refuse_generator(generator: Any) -> None:
    if generator is not None:
        raise Unsupported("a generator of its own; leave it out, and seed the package's context")


def unit_interval(shape: Any, generator: Any = None) -> torch.Tensor:
    refuse_generator(generator)
    return torch.rand(shape, dtype=torch.float32)


@decomposes("rand_like")
def uniform_like(x: torch.Tensor, dtype: Any = None, generator: Any = None, **_: Any) -> torch.Tensor:
    return unit_interval(x.shape, generator).to(dtype or x.dtype)


@decomposes("randn")
def normal(shape: Any, dtype: Any = None, generator: Any = None, **_: Any) -> torch.Tensor:
    """The Box-Muller transform."""
    radius = (-2 * (1 - unit_interval(shape, generator)).log()).sqrt()
    return (radius * (2 * math.pi * unit_interval(shape)).cos()).to(dtype or torch.float32)


@decomposes("randn_like")
def normal_like(x: torch.Tensor, dtype: Any = None, **options: Any) -> torch.Tensor:
    return normal(x.shape, dtype or x.dtype, **options)


@decomposes("randperm")
def permutation(count: Any, dtype: Any = None, generator: Any = None, **_: Any) -> torch.Tensor:
    return unit_interval([count], generator).argsort(stable=True).to(dtype or torch.int64)


@decomposes("bernoulli.default")
def bernoulli(chances: torch.Tensor, generator: Any = None) -> torch.Tensor:
    return bernoulli_like(chances, chances, generator)


@decomposes("bernoulli.p", "bernoulli.Tensor")
def bernoulli_like(x: torch.Tensor, chance: Any = 0.5, generator: Any = None) -> torch.Tensor:
    return (unit_interval(x.shape, generator) < chance).to(x.dtype)


@decomposes("bernoulli_")
def bernoulli_in_place(x: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    return x.copy_(bernoulli_like(x, *arguments, **options))


@decomposes("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: torch.Tensor, probability: float, train: bool) -> Any:
    """When it is off, it returns its own input, where PyTorch's decomposition makes a copy."""
    return NotImplemented if train and probability > 0 else x


@decomposes("native_dropout")
def dropout_with_mask(x: torch.Tensor, probability: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if train is False or probability in (0, 1):
        kept = torch.full_like(x, train is False or probability == 0, dtype=torch.bool)
        return x * kept, kept
    kept = unit_interval(x.shape) < 1 - probability
    return x * kept * (1 / (1 - probability)), kept


class SeededDraws(TorchDispatchMode):  # type: ignore[misc]
    """Gives one eager call the library's random numbers at the default seed. `call` counts earlier calls that drew."""

    supports_higher_order_operators = True

    def __init__(self, call: int) -> None:
        super().__init__()
        self._state, self.draws = (torch.tensor(0), torch.tensor(call)), 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.rand.default:
            self.draws += 1
            positions = torch.arange(math.prod(args[0])).reshape(args[0])
            return (_drawn(*self._state, self.draws, positions) * 2.0**-_BITS).to(kwargs.get("dtype") or torch.float32)
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and (own := decomposition_of(op)):
            with self:
                if (result := own(*args, **kwargs)) is not NotImplemented:
                    return result
                return op.decompose(*args, **kwargs)
        return op(*args, **kwargs)
