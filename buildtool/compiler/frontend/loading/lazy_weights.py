"""Parameters that look like float32 but stay as the checkpoint has them, and are widened only for each use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from buildtool.compiler.frontend.torch_internals import pytree, schema_of, wrapper_tensor
from buildtool.errors import CompileError

aten = torch.ops.aten
Rows: TypeAlias = slice | Tensor
_CHUNK = 1 << 18  # elements for each thread, which stay in its cache between widening and multiplying
_MOST_CHUNK = 1 << 23


class Stored(Protocol):
    """A contiguous tensor of two dimensions or more. Its rows run along the last."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def rows(self, chosen: Rows) -> Tensor:
        """As floats of any dtype."""


@dataclass(frozen=True, eq=False)
class Halves:
    values: Tensor
    file: Path | None = None  # where they lie, if the checkpoint has them just so
    offset: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def rows(self, chosen: Rows) -> Tensor:
        return self.values.flatten(0, -2)[chosen]

    def joined(self, join: Callable[[Sequence[Tensor]], Tensor], parts: Sequence[Any]) -> Halves | None:
        return Halves(join([part.values for part in parts]).contiguous())


class LazyWeight(Tensor):
    """A view of `stored`, with the sizes and strides that it would have in memory."""

    stored: Stored
    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]

    @staticmethod
    def of(stored: Stored, like: Tensor | None = None, dtype: torch.dtype = torch.float32) -> LazyWeight:
        like = torch.empty(stored.shape, device="meta") if like is None else like
        weight: LazyWeight = wrapper_tensor(LazyWeight, like, dtype)
        weight.stored = stored
        return weight

    @property
    def is_whole(self) -> bool:
        return tuple(self.shape) == self.stored.shape and self.is_contiguous()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = LazyWeight.of(self.stored, self, self.dtype)
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def widened(self, room: Tensor | None = None) -> Tensor:
        """Only the rows that the view reaches are read, into `room` if they fit."""
        length, start = self.stored.shape[-1], int(self.storage_offset())
        end = start + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True)) + 1
        rows = self.stored.rows(slice(start // length, -(-end // length)))
        if room is None or room.numel() < rows.numel() or rows.dtype == self.dtype:
            wide = rows.to(self.dtype).contiguous()
        else:
            wide = room[: rows.numel()].view(rows.shape).copy_(rows)
        return wide.as_strided(self.shape, self.stride(), int(wide.storage_offset()) + start % length)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operator, args, kwargs or {})


def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first, packet = args[0], operator.overloadpacket
    if isinstance(first, LazyWeight):
        if operator.is_view and operator is not aten.view.dtype:
            views = operator(_blank(first), *args[1:], **kwargs)
            return pytree.tree_map_only(Tensor, lambda view: LazyWeight.of(first.stored, view, first.dtype), views)
        dtype, device = kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device
        if packet is aten._to_copy and dtype.is_floating_point:
            if device.type != "cpu":
                return torch.empty(first.shape, dtype=dtype, device=device)
            return LazyWeight.of(first.stored, first, dtype)
        if packet is aten.embedding and first.is_whole:
            return aten.embedding(first.stored.rows(_checked(args[1], len(first))), _positions(args[1])).to(first.dtype)
        if (written := schema_of(operator).arguments[0].alias_info) and written.is_write:
            raise CompileError("the model changes a parameter in place, and a large checkpoint is only read")
    if packet in (aten.mm, aten.addmm) and isinstance(args[-1], LazyWeight) and args[-1].stride(0) == 1:
        return _multiplied(operator, args, kwargs)
    if packet in (aten.cat, aten.stack) and (joined := _joined(operator, args, kwargs)):
        return LazyWeight.of(joined, None, args[0][0].dtype)
    args, kwargs = pytree.tree_map_only(LazyWeight, LazyWeight.widened, (args, kwargs))
    return operator(*args, **kwargs)


def _blank(weight: LazyWeight) -> Tensor:
    whole = torch.empty(weight.stored.shape, device="meta")
    return whole.as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _checked(indices: Tensor, rows: int) -> Tensor:
    if indices.numel() and not 0 <= int(indices.min()) <= int(indices.max()) < rows:
        raise IndexError("index out of range in self")
    return indices.flatten().long()


def _positions(indices: Tensor) -> Tensor:
    return torch.arange(indices.numel()).view(indices.shape)


def _multiplied(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """A few columns at a time. Many rows take more, since each piece reads all of them again."""
    *added, x = pytree.tree_map_only(LazyWeight, LazyWeight.widened, tuple(args[:-1]))
    weight, blank = args[-1], _blank(args[-1])
    depth, columns = weight.shape
    width = max(min(max(_CHUNK * torch.get_num_threads(), 4 * x.numel()), _MOST_CHUNK) // max(depth, 1), 16)
    room, result = torch.empty((width + 1) * depth, dtype=weight.dtype), x.new_empty(len(x), columns)
    for start in range(0, columns, width):
        own = slice(start, start + width)
        piece = LazyWeight.of(weight.stored, blank[:, own], weight.dtype).widened(room)
        result[:, own] = operator(*(each.expand(result.shape)[:, own] for each in added), x, piece, **kwargs)
    return result  # type: ignore[no-any-return]


def _joined(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Stored | None:
    """transformers stacks the experts as it loads them."""
    parts = args[0]
    if not all(isinstance(part, LazyWeight) and part.is_whole for part in parts):
        return None
    stored = [part.stored for part in parts]
    rank = parts[0].ndim + (operator.overloadpacket is aten.stack)
    along = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % rank
    if along == rank - 1 or len(set(map(type, stored))) > 1 or not hasattr(stored[0], "joined"):
        return None
    return stored[0].joined(lambda tensors: operator(list(tensors), along), stored)  # type: ignore[no-any-return]


def storage_key(tensor: Tensor) -> int:
    """What a tensor's views share."""
    return id(tensor.stored) if isinstance(tensor, LazyWeight) else tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def plain_parameters(model: torch.nn.Module) -> Iterator[dict[int, Tensor]]:
    """Export cannot trace a lazy weight, and needs no values. Yields the originals by their stand-ins' ids.

    A stand-in's memory is never touched, so the system never provides it.
    """
    stand_ins: dict[int, Tensor] = {}
    places = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if isinstance(parameter, LazyWeight)
    ]
    for module, name, parameter in places:
        if id(parameter) not in stand_ins:
            blank = torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype)
            stand_ins[id(parameter)] = torch.nn.Parameter(blank, parameter.requires_grad)
        module.register_parameter(name, stand_ins[id(parameter)])
    try:
        yield {id(stand_ins[id(parameter)]): parameter for _, _, parameter in places}
    finally:
        for module, name, parameter in places:
            module.register_parameter(name, parameter)
