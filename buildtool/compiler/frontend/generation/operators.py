"""The operators through which a traced model reaches the generator's pools. `ir.graph` says what they mean.

They declare no writes, since export would then copy a pool for each layer. Each layer has its own part of it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from buildtool.compiler.ir.graph import PAGE


@torch.library.custom_op("buildtool::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    table: Tensor,
    starts: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    offset: int,
    scale: float,
    softcap: float,
    window: int,
    chunk: int,
) -> Tensor:
    """`bias` [heads, distances] is added to the score of a key that lies so far behind its query."""
    results = []
    for queries, keys, values, pages, start in zip(query, key, value, table.tolist(), starts.tolist(), strict=True):
        seen_keys = _appended(keys, cache[:, offset:], pages, start)
        seen_values = _appended(values, cache[:, offset + keys[:, 0].numel() * PAGE :], pages, start)
        scores = _scores(queries, seen_keys, scale, softcap)
        positions = torch.arange(scores.shape[-1])
        own = positions[-keys.shape[1] :, None]
        scores = scores if bias is None else scores + bias[:, (own - positions).clamp(0, bias.shape[1] - 1)]
        scores = scores.masked_fill(~is_visible(own, positions, window, chunk), -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
        results.append((scores - total).exp() @ seen_values.repeat_interleave(len(queries) // len(keys), 0))
    return torch.stack(results).to(query.dtype)


@paged_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


@torch.library.custom_op("buildtool::cross_attention", mutates_args=())
def cross_attention(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    key_heads: int,
    value_size: int,
    offset: int,
    scale: float,
    softcap: float,
) -> Tensor:
    """Attends to what `store_pages` left."""
    results, key_size = [], query.shape[-1]
    for queries, pages, length in zip(query, table.tolist(), lengths.tolist(), strict=True):
        keys, values = (
            _appended(query.new_empty(key_heads, 0, size), cache[:, start:], pages, length)
            for start, size in ((offset, key_size), (offset + key_heads * PAGE * key_size, value_size))
        )
        shares = _scores(queries, keys, scale, softcap).softmax(-1)
        results.append(shares @ values.repeat_interleave(len(queries) // key_heads, 0))
    return torch.stack(results).to(query.dtype)


@cross_attention.register_fake
def _(query: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, heads: int, size: int, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:-1], size)


@torch.library.custom_op("buildtool::store_pages", mutates_args=())
def store_pages(new: Tensor, cache: Tensor, pages: Tensor, offset: int) -> Tensor:
    """Puts one sequence's keys or values [heads, tokens, size] in its pages. The result is empty."""
    _appended(new, cache[:, offset:], pages.tolist(), 0)
    return cache.new_empty(0)


@torch.library.custom_op("buildtool::store_state", mutates_args=())
def store_state(new: Tensor, pool: Tensor, slots: Tensor, offset: int) -> Tensor:
    """Puts each sequence's part of `new` in its slot. The result is empty."""
    pool[slots, offset : offset + new[0].numel()] = new.flatten(1).to(pool.dtype)
    return pool.new_empty(0)


store_pages.register_fake(lambda new, pool, *_: pool.new_empty(0))
store_state.register_fake(lambda new, pool, *_: pool.new_empty(0))
torch.fx.node.has_side_effect(torch.ops.buildtool.store_pages.default)
torch.fx.node.has_side_effect(torch.ops.buildtool.store_state.default)


@torch.library.custom_op("buildtool::own_length", mutates_args=())
def own_length(starts: Tensor) -> Tensor:
    """One number, as models expect. In eager it is the first sequence's; `lengths.py` gives each its own."""
    return starts[0].clone()


own_length.register_fake(lambda starts: starts.new_empty(()))


def is_visible(query: Tensor, key: Tensor, window: int, chunk: int) -> Tensor:
    first = query // chunk * chunk if chunk else query - window + 1 if window else torch.zeros_like(query)
    return (first <= key) & (key <= query)


def _scores(queries: Tensor, keys: Tensor, scale: float, softcap: float) -> Tensor:
    scores = queries.float() @ keys.repeat_interleave(len(queries) // len(keys), 0).mT * scale
    return softcap * torch.tanh(scores / softcap) if softcap else scores


def _appended(new: Tensor, cache: Tensor, pages: list[int], start: int) -> Tensor:
    """Stores `new` [heads, tokens, size] at `start`, and returns the sequence up to its end."""
    heads, tokens, size = new.shape
    held = [cache[page, : heads * PAGE * size].view(heads, PAGE, size) for page in pages]
    earlier = [page[:, : start - first] for first, page in zip(range(0, start, PAGE), held, strict=False)]
    whole = torch.cat([*earlier, new], 1).float()
    for first, page in zip(range(0, start + tokens, PAGE), held, strict=False):
        page[:, : start + tokens - first] = whole[:, first : first + PAGE]
    return whole
