"""Takes the place of a model's attention, whether it goes through `AttentionInterface` or is the model's own code.

Either way a function gets the query, key and value as [batch, heads, tokens, size], and returns the result so.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, PreTrainedConfig

from buildtool.errors import CompileError

Attend = Callable[..., Tensor]
_PRODUCTS = {"matmul": 0, "__matmul__": 0, "bmm": 0, "baddbmm": 1}  # each with the position of its first factor
_FACTORS = "batch1", "batch2"


class CannotGenerate(CompileError):
    def __init__(self, model: torch.nn.Module, reason: str) -> None:
        super().__init__(f"generate: {type(model).__name__} is not supported, because {reason}")


@contextlib.contextmanager
def through_interface(model: torch.nn.Module, name: str, attend: Attend) -> Iterator[None]:
    def interface(module: torch.nn.Module, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
        return attend(*arguments, **options).transpose(1, 2).contiguous(), None

    AttentionInterface.register(name, interface)
    configs = (getattr(module, "config", None) for module in model.modules())
    before = {id(each): (each, each._attn_implementation) for each in configs if isinstance(each, PreTrainedConfig)}
    try:
        for config, _ in before.values():
            config._attn_implementation = name
        yield
    finally:
        for config, implementation in before.values():
            config._attn_implementation = implementation


class Products(TorchFunctionMode):
    """Follows a call's batched matmuls, and numbers them. Attention that is written out has two around a softmax."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self._batch, self.count = batch, 0

    def multiply(self, left: Tensor, right: Tensor, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        raise NotImplementedError

    def softmax(self, scores: Tensor) -> None:
        pass

    def by_heads(self, x: Tensor) -> Tensor:
        return x if x.dim() == 4 else x.unflatten(0, (self._batch, -1))

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "softmax" and args:
            self.softmax(args[0])
        if (first := _PRODUCTS.get(name)) is not None:
            factors = [*args[first:], *(kwargs[key] for key in _FACTORS if key in kwargs)]
            if len(factors) == 2 and factors[0].dim() == factors[1].dim() in (3, 4):
                others = {key: value for key, value in kwargs.items() if key not in _FACTORS}
                self.count += 1
                return self.multiply(*factors, lambda *pair: func(*args[:first], *pair, **others))  # type: ignore[call-arg]
        return func(*args, **kwargs)


class OwnAttention(Products):
    """`pairs` has the numbers of each layer's two matmuls. All that lies between them is left without a reader."""

    def __init__(self, batch: int, pairs: Sequence[tuple[int, int]], attend: Attend) -> None:
        super().__init__(batch)
        self._firsts, self._attend = {second: first for first, second in pairs}, attend
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}

    def multiply(self, left: Tensor, right: Tensor, run: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        if self.count not in self._firsts:
            self._factors[self.count] = left, right
            return run(left, right)
        query, key = self._factors.pop(self._firsts[self.count])
        result = self._attend(*map(self.by_heads, (query, key.mT, right)))
        return result if left.dim() == 4 else result.flatten(0, 1)
