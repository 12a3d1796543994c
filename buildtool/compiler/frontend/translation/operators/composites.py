"""Decompositions that PyTorch lacks. None takes the place of a result that is never used."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.torch_internals import assert_async
from buildtool.compiler.frontend.translation.builder import Unsupported
from buildtool.compiler.frontend.translation.operators.registry import decomposes, translation_so_far
from buildtool.compiler.ir.value import FromIndex


def _positions(x: Tensor, dimension: int = 0) -> Tensor:
    return torch.arange(x.shape[dimension], device=x.device)


def _picked(values: Tensor, order: Tensor, dimension: int, at: Tensor, keep: bool) -> tuple[Tensor, ...]:
    picks = (part.gather(dimension, at) for part in (values, order))
    return tuple(pick if keep else pick.squeeze(dimension) for pick in picks)


def _median(skips_nan: bool, x: Tensor, dimension: int | None = None, keep: bool = False) -> Any:
    if dimension is None:
        return _median(skips_nan, x.reshape(-1), 0)[0] if x.numel() else x.new_full((), math.nan)
    if not x.dim():
        return x.sort(dimension)
    if skips_nan:
        middle = ((~x.isnan()).sum(dimension, keepdim=True) - 1).clamp_min(0) // 2
        values, order = x.sort(dimension)
        return _picked(values, order, dimension, middle, keep)
    values, positions = x.kthvalue((x.shape[dimension] + 1) // 2, dimension, keep)
    if not x.is_floating_point():
        return values, positions
    largest, first_nan = x.max(dimension, keep)
    return torch.where(largest.isnan(), largest, values), torch.where(largest.isnan(), first_nan, positions)


decomposes("median")(partial(_median, False))
decomposes("nanmedian")(partial(_median, True))


@decomposes("mode")
def mode(x: Tensor, dimension: int = -1, keep: bool = False) -> tuple[Tensor, ...]:
    values, order = x.sort(dimension)
    if not x.dim():
        return values, order
    rows = values.movedim(dimension, -1)
    starts = torch.where(rows != rows.roll(1, -1), _positions(rows, -1), 0).cummax(-1).values
    longest = (_positions(rows, -1) - starts).movedim(-1, dimension).argmax(dimension, keepdim=True)
    return _picked(values, order, dimension, longest, keep)


@decomposes("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@decomposes("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    taken = mask.reshape(-1).cumsum(0).reshape(mask.shape)
    supply = torch.cat([source.new_zeros(1), source.reshape(-1)])
    return torch.where(mask, supply[taken], x)


@decomposes("put")
def put(x: Tensor, positions: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put((positions.reshape(-1),), source.reshape(-1), accumulate).reshape(x.shape)


def _distinct(rows: Tensor, order: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal rows once they are in this order, each row's run, and each run's length."""
    rows = rows if order is None else rows[order]
    differs = (rows != rows.roll(1, 0)).unsqueeze(-1).flatten(1).any(1)
    starts = differs | (_positions(rows) == 0)
    runs, kept = starts.cumsum(0) - 1, rows[starts]
    lengths = runs.new_zeros(kept.shape[0]).index_put((runs,), torch.ones_like(runs), accumulate=True)
    return kept, runs if order is None else runs.scatter(0, order, runs), lengths


def _row_order(rows: Tensor) -> Tensor:
    flat = rows.unsqueeze(-1).flatten(1)
    order = _positions(flat)
    for column in reversed(range(flat.shape[1])):
        order = order[flat[order, column].argsort(stable=True)]
    return order


def _unique(x: Tensor, dimension: int | None, sorts: bool, inverse: bool, counts: bool) -> tuple[Tensor | None, ...]:
    if dimension == -1:
        raise Unsupported("dim=-1, whose result torch.export gives a wrong shape; count the dim from the front")
    rows = x.reshape(-1) if dimension is None else x.movedim(dimension, 0)
    kept, runs, lengths = _distinct(rows, _row_order(rows) if sorts else None)
    kept, runs = (kept, runs.reshape(x.shape)) if dimension is None else (kept.movedim(0, dimension), runs)
    return kept, runs if inverse else None, lengths if counts else None


@decomposes("_unique2")
def unique(x: Tensor, is_sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    return _unique(x, None, True, inverse, counts)


@decomposes("unique_dim")
def unique_slices(
    x: Tensor, dimension: int, is_sorted: bool = True, inverse: bool = False, counts: bool = False
) -> Any:
    return _unique(x, dimension, True, inverse, counts)


@decomposes("unique_consecutive")
def unique_runs(x: Tensor, inverse: bool = False, counts: bool = False, dimension: int | None = None) -> Any:
    return _unique(x, dimension, False, inverse, counts)


def _bag_length(ids: Tensor, offsets: Tensor) -> int | None:
    """The bags' length if all are equal, as with a matrix of ids. Those need no search and no scatter."""
    starts = translation_so_far(offsets)
    start, (bag,) = starts.formula.value, starts.formula.axes
    if not isinstance(start, FromIndex) or (step := start.index.stride(bag)) is None or start.index is not step * bag:
        return None
    return step.constant if translation_so_far(ids).shape[0] is step * bag.extent else None


@decomposes("embedding_bag")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool = False,
    how: int = 0,
    sparse: bool = False,
    scales: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor | None, ...]:
    if padding is None and not has_last_offset and (length := _bag_length(ids, offsets)):
        rows = table.index_select(0, ids) if scales is None else table.index_select(0, ids) * scales[:, None]
        return (torch.sum, torch.mean, torch.amax)[how](rows.unflatten(0, (-1, length)), 1), None, None, None
    ordered = torch.where(_positions(offsets) == 0, offsets == 0, offsets >= offsets.roll(1))
    assert_async((ordered & (offsets <= ids.shape[0])).all(), "offsets must rise from 0 and stay within the ids")
    count = offsets.shape[0] - int(has_last_offset)
    bags = torch.searchsorted(offsets.long(), _positions(ids), right=True) - 1
    if padding is not None:  # into a spare bag
        bags = torch.where(ids == padding % table.shape[0], count, bags)
    rows = table.index_select(0, ids) if scales is None else table.index_select(0, ids) * scales[:, None]
    empty, spread = table.new_zeros(count + 1, table.shape[1]), bags[:, None].expand_as(rows)
    filled = empty.scatter_reduce(0, spread, rows, ("sum", "mean", "amax")[how], include_self=how == 0)
    return filled.narrow(0, 0, count), None, None, None


@decomposes("embedding_renorm")
def renormalise_rows(table: Tensor, ids: Tensor, most: float, power: float) -> Tensor:
    rows = table[ids.reshape(-1)]
    norms = torch.linalg.vector_norm(rows, power, dim=1, keepdim=True)
    return table.index_put((ids.reshape(-1),), torch.where(norms > most, rows * (most / (norms + 1e-7)), rows))


@decomposes("one_hot")
def one_hot(x: Tensor, classes: int = -1) -> Any:
    if classes == -1:
        return NotImplemented
    assert_async(((x >= 0) & (x < classes)).all(), f"a class is out of range for {classes} classes")
    return (x.unsqueeze(-1) == torch.arange(classes, device=x.device)).long()


@decomposes("_cdist_forward")
def distances(first: Tensor, second: Tensor, power: float, _: Any) -> Tensor:
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), power, dim=-1)


@decomposes("_pdist_forward")
def pair_distances(x: Tensor, power: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], power, dim=-1)


@decomposes("bilinear")
def bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = (torch.tensordot(first, weight, ([-1], [1])) * second.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@decomposes("addbmm")
def addbmm(base: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(base, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


@decomposes("as_strided_scatter")
def scatter_strided(x: Tensor, source: Tensor, shape: Any, strides: Any, offset: int | None = None) -> Any:
    if x.storage_offset() or not x.is_contiguous():
        return NotImplemented
    result = x.clone()
    result.as_strided(shape, strides, offset).copy_(source)
    return result


@decomposes("special_spherical_bessel_j0")
def spherical_bessel(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


@decomposes("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag_in_core_aten(*arguments: Any) -> tuple[Tensor | None, ...]:
    padding = arguments[8] if len(arguments) > 8 else -1
    return embedding_bag(*arguments[:8], padding=None if padding < 0 else padding)  # type: ignore[misc]


def _cosine_window(
    weights: tuple[float, ...], length: Any, periodic: bool = True, *own: float, dtype: Any = None, **_: Any
) -> Tensor:
    weights = (*own, *weights[len(own) :])
    angles = torch.arange(length, dtype=torch.float64) * (2 * math.pi) / torch.sym_max(length - 1 + periodic, 1)
    window = sum((-1) ** k * weight * (k * angles).cos() for k, weight in enumerate(weights))
    return torch.where(torch.full((), length) == 1, 1, window).to(dtype or torch.float32)


for _name, _weights in {"hann": (0.5, 0.5), "hamming": (0.54, 0.46), "blackman": (0.42, 0.5, 0.08)}.items():
    decomposes(f"{_name}_window")(partial(_cosine_window, _weights))


@decomposes("pad")
def pad_circularly(x: Tensor, padding: Any, mode: str = "constant", value: Any = None) -> Any:
    """Torch's own copies each margin, and with it the whole tensor. It stays for padding that may crop."""
    if mode != "circular" or not all(isinstance(each, int) and each >= 0 for each in padding):
        return NotImplemented
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        size = x.shape[-back]
        x = x.index_select(-back, (torch.arange(size + before + after) + (size - before)) % size)
    return x
