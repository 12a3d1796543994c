"""Other spellings of the torch functions that would turn a dynamic size into a constant."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from buildtool.compiler.frontend.torch_internals import pytree


class DynamicArguments(TorchFunctionMode):  # type: ignore[misc]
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
        is_dynamic = function in _SPELLINGS and "out" not in kwargs and _has_dynamic_size((args, kwargs))
        return (_SPELLINGS[function] if is_dynamic else function)(*args, **kwargs)


def _has_dynamic_size(arguments: Any) -> bool:
    leaves = pytree.tree_leaves(arguments)
    sizes = (size for x in leaves for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return any(isinstance(size, torch.SymInt) for size in sizes)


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


def _max_pool1d(
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # with them, it is another function
) -> torch.Tensor:
    size, step, margin, spread = (_each(each, 1)[0] for each in (kernel_size, stride or kernel_size, padding, dilation))
    pooled = torch.max_pool2d(input.unsqueeze(-2), (1, size), (1, step), (0, margin), (1, spread), ceil_mode)
    return pooled.squeeze(-2)


def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    others = [*torch.broadcast_shapes(*(x.movedim(dim, -1).shape[:-1] for x in (input, indices))), -1]
    input, indices = (x.movedim(dim, -1).expand(others) for x in (input, indices))
    return input.gather(-1, indices + (indices < 0) * input.shape[-1]).movedim(-1, dim)


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    if not isinstance(num_classes, torch.SymInt):
        return functional.one_hot(input, num_classes)
    return input.new_zeros((*input.shape, num_classes)).scatter(-1, input.unsqueeze(-1), 1)


def _affine_grid(theta: torch.Tensor, size: Sequence[int], align_corners: bool | None = None) -> torch.Tensor:
    rank = len(size) - 2
    spread = theta.reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    grid = spread[..., rank]
    for axis, count in enumerate(size[:1:-1]):
        places = 2 * torch.arange(count, device=theta.device) - (count - 1)
        places = places.to(theta.dtype) / (torch.sym_max(count - 1, 1) if align_corners else count)
        grid = grid + spread[..., axis] * places.reshape(-1, *[1] * (axis + 1))
    return grid


def _kron(input: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    rank = max(input.dim(), other.dim())
    pairs = [*zip(*((*[1] * (rank - x.dim()), *x.shape) for x in (input, other)), strict=True)]
    left = input.reshape([size for mine, _ in pairs for size in (mine, 1)])
    right = other.reshape([size for _, theirs in pairs for size in (1, theirs)])
    return (left * right).reshape([mine * theirs for mine, theirs in pairs])


_SPELLINGS: dict[Any, Callable[..., torch.Tensor]] = {
    **dict.fromkeys((torch.max_pool1d, functional.max_pool1d), _max_pool1d),
    **dict.fromkeys((torch.take_along_dim, torch.Tensor.take_along_dim), _take_along_dim),
    **dict.fromkeys((torch.kron, torch.Tensor.kron), _kron),
    **dict.fromkeys((torch.affine_grid_generator, functional.affine_grid), _affine_grid),
    functional.one_hot: _one_hot,
    torch.linalg.multi_dot: lambda tensors: functools.reduce(torch.matmul, tensors),
}
