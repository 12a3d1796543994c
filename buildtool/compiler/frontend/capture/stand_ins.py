"""Replaces, while tracing, the parts of torch and torchvision that export cannot follow."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from buildtool.compiler.frontend.capture.python_loops import LoopTracing, marked_loops, unrolled_loops
from buildtool.compiler.frontend.capture.python_numbers import symbolic_numbers
from buildtool.compiler.frontend.capture.recurrent_layers import whole_recurrent_layers
from buildtool.compiler.frontend.torch_internals import pytree


@contextlib.contextmanager
def stand_ins(model: torch.nn.Module, differentiates: bool, loops: LoopTracing) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(torch.distributions.Distribution, "_validate_args", False))
        if loops == "unrolled":
            stack.enter_context(unrolled_loops())
        if loops == "rolled":
            stack.enter_context(symbolic_numbers(model))
            stack.enter_context(_DynamicArguments())
        if not differentiates:  # only an unrolled layer has gradients
            stack.enter_context(whole_recurrent_layers())
            stack.enter_context(marked_loops() if loops == "rolled" else contextlib.nullcontext())
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            # Models import the function by name, so only its code can be replaced.
            stack.callback(setattr, boxes.batched_nms, "__code__", boxes.batched_nms.__code__)
            boxes.batched_nms.__code__ = _batched_nms.__code__
        yield


class _DynamicArguments(TorchFunctionMode):  # type: ignore[misc]
    """For the functions that would turn a dynamic size into a constant."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.__setitem__:
            x, index, value = args
            parts = index if isinstance(index, tuple) else (index,)
            is_basic = all(isinstance(part, slice | torch.SymInt) or type(part) is int or part is ... for part in parts)
            if is_basic and any(isinstance(part, torch.SymInt) for part in parts):
                target = x[index]
                extra = value.dim() - target.dim() if isinstance(value, torch.Tensor) else None
                target.fill_(value) if extra is None else target.copy_(value[(0,) * extra] if extra > 0 else value)
                return None
        if function in (torch.as_tensor, torch.asarray, torch.Tensor.new_tensor) and args:
            *like, data = args[: 1 + (function is torch.Tensor.new_tensor)]
            if len(args) == len(like) + 1 and any(isinstance(x, torch.SymInt) for x in pytree.tree_leaves(data)):
                return torch.tensor(data, dtype=kwargs.get("dtype", like[0].dtype if like else None))
        if pool := re.fullmatch(r"(avg|max)_pool(\d)d", getattr(function, "__name__", "")):
            given = dict(zip(("input", "kernel_size", "stride", "padding"), args, strict=False)) | kwargs
            window = _each(given["kernel_size"], int(pool[2]))
            if any(isinstance(size, torch.SymInt) for size in window) and len(args) < 5 and _is_tiling(given, window):
                return _pooled(given["input"], window, torch.mean if pool[1] == "avg" else torch.amax)
        return function(*args, **kwargs)


def _each(sizes: Any, rank: int) -> list[Any]:
    listed = list(sizes) if isinstance(sizes, list | tuple) else [sizes]
    return listed * (rank // len(listed))


def _is_tiling(given: dict[str, Any], window: list[Any]) -> bool:
    if any(given.get(name) for name in ("ceil_mode", "return_indices", "divisor_override")):
        return False
    rank, x = len(window), given["input"]
    if _each(given.get("padding", 0), rank) != [0] * rank or _each(given.get("dilation", 1), rank) != [1] * rank:
        return False
    strides = window if given.get("stride") in (None, [], ()) else _each(given["stride"], rank)
    return all(size in (whole, step) for size, whole, step in zip(window, x.shape[-rank:], strides, strict=True))


def _pooled(x: torch.Tensor, window: list[Any], combine: Any) -> torch.Tensor:
    for axis, size in enumerate(window, x.dim() - len(window)):
        count = x.shape[axis] // size
        x = combine(x.narrow(axis, 0, count * size).unflatten(axis, (count, size)), axis + 1)
    return x


def _batched_nms(boxes: torch.Tensor, scores: torch.Tensor, idxs: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """torchvision's branches on the number of boxes, and loops over their classes."""
    return torch.ops.buildtool.batched_nms(boxes, scores, idxs, iou_threshold)
