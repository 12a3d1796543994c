"""The `Cache` that a model gets in a step, if it needs one: for the length so far, or for its recurrent state.

It is a copy of one that the model itself has filled. It keeps no keys, so attention gets the new tokens' alone.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import Cache

from buildtool.compiler.frontend.generation.operators import store_state

_ARGUMENTS = "cache", "past_key_values", "cache_params"
_Path = tuple[Any, ...]


def cache_argument(model: Any) -> str | None:
    return next((name for name in _ARGUMENTS if name in inspect.signature(model.forward).parameters), None)


class StandInCache:
    """`one` and `two` were filled by as many sequences, of different lengths. State is what only the first changes."""

    def __init__(self, one: Any, two: Any) -> None:
        self._template, larger = one, dict(_tensors(two))
        self._shapes = {
            path: tensor.shape[1:]
            for path, tensor in _tensors(one)
            if tensor.is_floating_point()
            and tensor.numel()
            and path[-1] not in ("keys", "values")  # a short window is full in both
            and "compression_tails" not in path
            and (tensor.shape[:1], larger[path].shape) == ((1,), (2, *tensor.shape[1:]))
        }
        ends = [0, *itertools.accumulate(map(math.prod, self._shapes.values()))]
        self._offsets, self.state_elements = dict(zip(self._shapes, ends, strict=False)), ends[-1]

    @property
    def only_convolves(self) -> bool:
        return all(any("conv" in str(key) for key in path) for path in self._shapes)

    def opened(self, length: Tensor, starts: Tensor, pool: Tensor | None, slots: Tensor | None) -> Any:
        """A sequence without tokens has zeros for its state, whatever its slot holds."""

        def tensor_at(path: _Path, old: Tensor) -> Tensor | None:
            if path not in self._shapes:
                return length.clone() if old.dim() == 0 and not old.is_floating_point() else None
            assert pool is not None and slots is not None
            held = pool[:, self._offsets[path] :][:, : math.prod(self._shapes[path])].index_select(0, slots[:, 0])
            return torch.where(starts[:, None] > 0, held, 0).unflatten(1, self._shapes[path])  # type: ignore[no-any-return]

        cache = _rebuilt(self._template, (), tensor_at)
        for part in (cache, *(each for each in vars(cache).values() if isinstance(each, Cache))):
            vars(part).update(
                update=lambda keys, values, *_, **__: (keys, values),
                update_compressed_states=lambda states, *_, **__: states,
                get_compression_tail=lambda *_, **__: None,
                get_seq_length=lambda *_, **__: length,
                get_query_offset=lambda *_, **__: 0,
                get_mask_sizes=lambda queries, *_, **__: (queries.shape[0] if torch.is_tensor(queries) else queries, 0),
            )
        if hasattr(cache, "is_updated"):  # so that cross-attention makes keys, which nothing reads
            cache.is_updated = dict.fromkeys(cache.is_updated, False)
        return cache

    def store(self, cache: Any, pool: Tensor, slots: Tensor) -> None:
        for path, tensor in _tensors(cache):
            if path in self._shapes:
                store_state(tensor, pool, slots[:, 1], self._offsets[path])


class RangesFromLength(TorchFunctionMode):
    """`arange(length, length + tokens)` would have a size that depends on data."""

    def __init__(self, length: Tensor, tokens: int) -> None:
        super().__init__()
        self._length, self._tokens = length, tokens

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.arange and len(args) == 2 and args[0] is self._length:
            return torch.arange(self._tokens, **kwargs or {}) + self._length
        return func(*args, **kwargs or {})


def _parts(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, list):
        return dict(enumerate(value))
    is_cache = isinstance(value, Cache) or any(kind.__module__ == Cache.__module__ for kind in type(value).__mro__)
    return vars(value) if is_cache else None


def _tensors(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    for key, part in (_parts(value) or {}).items():
        yield from _tensors(part, (*path, key))


def _rebuilt(value: Any, path: _Path, tensor_at: Callable[[_Path, Tensor], Tensor | None]) -> Any:
    if isinstance(value, Tensor):
        return tensor_at(path, value)
    if (parts := _parts(value)) is None:
        return value
    result = copy.copy(value)
    for key, part in parts.items():
        (result if isinstance(result, dict | list) else vars(result))[key] = _rebuilt(part, (*path, key), tensor_at)
    return result
