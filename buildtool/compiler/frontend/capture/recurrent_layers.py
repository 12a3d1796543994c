"""Stands in for torch's recurrent layers while tracing, since their own shape functions fix the length."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from buildtool.compiler.frontend.torch_internals import assert_async, check, pack_padded, pad_packed
from buildtool.compiler.frontend.translation.operators.recurrent import KINDS, stacked_layers

_LAYERS = {function: kind for kind in KINDS for function in (getattr(torch, kind), getattr(torch.ops.aten, kind).input)}


@contextlib.contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    """The layers' checks of their arguments, which eager has passed, would fix a packed sequence's batch."""
    with (
        patch.object(torch.nn.RNNBase, "check_forward_args"),
        patch.object(torch.nn.LSTM, "check_forward_args"),
        _Layers(),
    ):
        yield


class _Layers(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._batches: dict[int, tuple[Tensor, Any]] = {}  # each tensor of batch sizes, with the first of them

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            return function(*args, **kwargs)
        if function is pack_padded:
            return self._pack(*args)
        if function in _LAYERS and not isinstance(args[3], list | tuple):
            return stacked_layers(_LAYERS[function], *args)
        if function is Tensor.__getitem__ and id(args[0]) in self._batches and isinstance(args[1], int) and not args[1]:
            return self._batches[id(args[0])][1]
        if function is pad_packed and id(args[1]) in self._batches:
            return self._pad(*args)
        if function in _LAYERS and id(args[1]) in self._batches:
            data, sizes, *rest = args
            padded, _ = self._pad(data, sizes, False, 0, sizes.shape[0])
            output, *last = stacked_layers(_LAYERS[function], padded, *rest, False, sizes)  # type: ignore[call-arg]
            packed = output[self._mask(sizes)]
            check(packed.shape[0] == data.shape[0])
            return packed, *last
        return function(*args)

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        ordered = (lengths >= lengths.roll(-1)) | (torch.arange(x.shape[1]) == x.shape[1] - 1)
        assert_async((ordered & (lengths > 0)).all(), "lengths must be positive, and sorted from the longest")
        longest = lengths[0].item()
        check(longest >= 1)
        check(longest <= x.shape[0])
        sizes = (torch.arange(longest)[:, None] < lengths).sum(1)
        self._batches[id(sizes)] = sizes, x.shape[1]
        return x[torch.arange(x.shape[0])[:, None] < lengths], sizes

    def _mask(self, sizes: Tensor) -> Tensor:
        return torch.arange(self._batches[id(sizes)][1]) < sizes[:, None]

    def _pad(self, data: Tensor, sizes: Tensor, batch_first: bool, fill: float, length: Any) -> tuple[Tensor, Tensor]:
        rows, padded_sizes = (
            torch.arange(self._batches[id(sizes)][1]),
            torch.constant_pad_nd(sizes, (0, length - sizes.shape[0])),
        )
        is_real = rows < padded_sizes[:, None]
        places = torch.where(is_real, (padded_sizes.cumsum(0) - padded_sizes)[:, None] + rows, 0)
        padded = torch.where(is_real[(..., *[None] * (data.dim() - 1))], data[places], data.new_full((), fill))
        return padded.transpose(0, 1) if batch_first else padded, is_real.sum(0)
