"""Random numbers from other distributions, as functions of uniform ones. The gate gives eager these functions too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.torch_internals import assert_async
from buildtool.compiler.frontend.translation.builder import Unsupported
from buildtool.compiler.frontend.translation.operators.randomness import normal, refuse_generator, unit_interval
from buildtool.compiler.frontend.translation.operators.registry import decomposes

_TRIES = 12  # of a rejection method, each of which succeeds at least three times in four
_SMALL_RATE, _SMALL_COUNTS = 10, 48  # of a Poisson distribution whose chances are summed


def _in_place(name: str) -> Callable[[Callable[..., Tensor]], None]:
    """Registers a function of a shape and the parameters, for the operator that fills a tensor and for its copy."""

    def register(draw: Callable[..., Tensor]) -> None:
        def filled(x: Tensor, *parameters: Any, generator: Any = None) -> Tensor:
            refuse_generator(generator)
            return draw(x.shape, *parameters).to(x.dtype)

        decomposes("normal_functional" if name == "normal" else name)(filled)
        decomposes(f"{name}_")(lambda x, *parameters, **options: x.copy_(filled(x, *parameters, **options)))

    return register


def _exponential(shape: Any, rate: float = 1) -> Tensor:
    return (-(-unit_interval(shape)).log1p()).clamp(min=2**-25) / rate


_in_place("exponential")(_exponential)
_in_place("uniform")(lambda shape, low=0, high=1: low + (high - low) * unit_interval(shape))
_in_place("normal")(lambda shape, mean=0, deviation=1: mean + deviation * normal(shape))
_in_place("log_normal")(lambda shape, mean=1, deviation=2: (mean + deviation * normal(shape)).exp())
_in_place("geometric")(lambda shape, chance: (_exponential(shape) / -math.log1p(-chance)).ceil().clamp(min=1))
_in_place("cauchy")(
    lambda shape, median=0, scale=1: median + scale * (math.pi * (unit_interval(shape).double() + 2**-25 - 0.5)).tan()
)


@decomposes("normal")
def normal_around(mean: Any, deviation: Any = 1, shape: Any = None, dtype: Any = None, **options: Any) -> Tensor:
    tensors = [each for each in (mean, deviation) if isinstance(each, Tensor)]
    shape = torch.broadcast_shapes(*(each.shape for each in tensors)) if tensors else shape
    return mean + deviation * normal(shape, tensors[0].dtype if tensors else dtype, **options)


@decomposes("randint")
def integers(*arguments: Any, dtype: Any = None, generator: Any = None, **_: Any) -> Tensor:
    low, high, shape = (0, *arguments)[-3:]
    coarse, fine = ((unit_interval(shape, generator) * 2**24).long() for _ in range(2))
    if isinstance(high - low, int) and high - low > 2**40:
        raise Unsupported("a range over 2^40; combine two draws")
    return (low + (coarse * 2**24 + fine) % (high - low)).to(dtype or torch.int64)


@decomposes("randint_like")
def integers_like(x: Tensor, *limits: Any, dtype: Any = None, **options: Any) -> Tensor:
    return integers(*limits, x.shape, dtype=dtype or x.dtype, **options)


@decomposes("multinomial")
def multinomial(chances: Tensor, count: Any, replacement: bool = False, generator: Any = None) -> Tensor:
    refuse_generator(generator)
    is_valid = (chances.isfinite() & (chances >= 0)).all() & (chances > 0).any(-1).all()
    assert_async(is_valid, "multinomial: probabilities must be finite and not negative, and not all zero")
    if replacement and not (isinstance(count, int) and count == 1):
        ends = chances.double().cumsum(-1)
        places = (unit_interval([*chances.shape[:-1], count]).double() + 2**-25) * ends[..., -1:]
        return torch.searchsorted(ends, places)
    speeds = chances.float() / _exponential(chances.shape)  # the first to arrive in a race is a fair draw
    return speeds.argmax(-1, keepdim=True) if isinstance(count, int) and count == 1 else speeds.topk(count).indices


def _first_accepted(candidates: Tensor, is_accepted: Tensor) -> Tensor:
    found = candidates[0]
    for attempt in range(1, _TRIES):
        found = torch.where(is_accepted[attempt], candidates[attempt], found)
    return found


@decomposes("_standard_gamma")
def gamma(concentration: Tensor, generator: Any = None) -> Tensor:
    """Marsaglia and Tsang's method."""
    shape, alpha = (_TRIES, *concentration.shape), concentration.float()
    centre, x = alpha + (alpha < 1) - 1 / 3, normal(shape, generator=generator)
    cubes = (1 + x / (9 * centre).sqrt()).pow(3).clamp(min=1e-30)
    is_accepted = -_exponential(shape) < x * x / 2 + centre * (1 - cubes + cubes.log())
    shrinking = torch.where(alpha < 1, (-_exponential(alpha.shape) / alpha).exp(), 1)
    found = centre * _first_accepted(cubes, is_accepted) * shrinking
    return found.clamp(min=torch.finfo(torch.float32).tiny).to(concentration.dtype)


@decomposes("_sample_dirichlet")
def dirichlet(concentration: Tensor, generator: Any = None) -> Tensor:
    found, limits = gamma(concentration, generator), torch.finfo(concentration.dtype)
    return (found / found.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)


@decomposes("poisson")
def poisson(rates: Tensor, generator: Any = None) -> Tensor:
    """By inversion for small rates, and by Hormann's transformed rejection for the others."""
    assert_async((rates >= 0).all(), "poisson: a rate is negative")
    rate, counts = rates.double().clamp(min=1e-300), torch.arange(_SMALL_COUNTS, dtype=torch.float64)
    chances = (counts * rate[..., None].log() - rate[..., None] - (counts + 1).lgamma()).exp()
    small = (chances.cumsum(-1) < unit_interval(rate.shape, generator)[..., None]).sum(-1)

    u, v = (unit_interval([_TRIES, *rate.shape]).double() + 2**-25 for _ in range(2))
    width, edge = 0.931 + 2.53 * rate.clamp(min=_SMALL_RATE).sqrt(), 0.5 - (u - 0.5).abs()
    bend = 0.02483 * width - 0.059
    large = ((2 * bend / edge + width) * (u - 0.5) + rate + 0.43).floor()
    hat = v * (1.1239 + 1.1328 / (width - 3.4)) / (bend / edge.square() + width)
    is_accepted = (large >= 0) & (hat.log() <= large * rate.log() - rate - (large.abs() + 1).lgamma())
    return torch.where(rate < _SMALL_RATE, small, _first_accepted(large.clamp(min=0), is_accepted)).to(rates.dtype)
