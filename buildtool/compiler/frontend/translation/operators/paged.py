"""Attention over the generator's KV cache."""

from __future__ import annotations

from buildtool.compiler.frontend.translation.builder import Builder, Tensor
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.ir.graph import PAGE, PagedAttend
from buildtool.compiler.ir.value import Formula, Slot, apply, axes_of


@translates("buildtool::paged_attention")
def paged_attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    table: Tensor,
    starts: Tensor,
    sinks: Tensor | None,
    offset: int,
    scale: float,
    softcap: float,
    window: int,
    chunk: int,
) -> Tensor:
    product = Slot("product", ())
    score = apply("tanh", product * (scale / softcap)) * softcap if softcap else product * scale
    scores = Formula(axes_of((*query.shape[:3], table.shape[1] * PAGE)), score)
    operands = (x.formula for x in (query, key, value, cache, table, starts))
    settings = key.shape[1].at({}), offset, window, chunk
    operation = PagedAttend(*operands, scores, sinks.formula if sinks else None, *settings)  # type: ignore[call-arg, arg-type]
    return b.add(operation, b.shape, b.dtype)
