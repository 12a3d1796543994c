"""`flex_attention`. Its functions of one score are run on all at once, and a pass then finds the fused attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from buildtool.compiler.frontend.translation.dispatch import Dispatcher


def flex_attention(dispatcher: Dispatcher, _: Any, traced: Sequence[Any], *arguments: Any) -> list[Any]:
    return list(dispatcher.run(_attend, arguments, {}))[: len(traced)]


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    change_score: Any,
    block_mask: Sequence[Any],
    scale: float,
    _: Any,
    score_operands: Sequence[Any] = (),
    mask_operands: Sequence[Any] = (),
) -> tuple[torch.Tensor, ...]:
    """The lists of blocks only let a kernel skip work. As in eager, the mask's function decides."""
    sharing = query.shape[1] // key.shape[1]
    key, value = (x.repeat_interleave(sharing, 1).expand(query.shape[0], -1, -1, -1) for x in (key, value))
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
    places = [torch.arange(size).view(size, *[1] * (3 - axis)) for axis, size in enumerate(scores.shape)]
    is_seen = _whole(block_mask[-1], *places, *mask_operands)
    scores = torch.where(is_seen, _whole(change_score, scores, *places, *score_operands), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype)
    return weights @ value, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _whole(function: Any, *arguments: Any) -> torch.Tensor:
    result = _Broadcasting(function).run(*arguments)
    return result[0] if isinstance(result, list | tuple) else result


class _Broadcasting(torch.fx.Interpreter):
    """Operators on scalars broadcast by themselves, but a second index into a row must not count the new dimensions."""

    def run_node(self, node: torch.fx.Node) -> Any:
        if node.target is not torch.ops.aten.index.Tensor or not self._added_rank(node.args[0]):
            return super().run_node(node)
        (x, indices), added = self.fetch_args_kwargs_from_env(node)[0], self._added_rank(node.args[0])
        own = [torch.arange(size).view(size, *[1] * (added - 1 - axis)) for axis, size in enumerate(x.shape[:added])]
        return x[(*own, *indices)]

    def _added_rank(self, node: Any) -> int:
        return int(self.env[node].dim() - node.meta["val"].dim())
