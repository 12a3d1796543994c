"""The generator's pools: attention over its KV cache, and the stores of an encoder's keys and of recurrent state."""

from __future__ import annotations

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, Type, filled, view
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.ir.graph import PAGE, Overwrite, PagedAttend, Write
from buildtool.compiler.ir.index import ONE, Axis, Shape, dense_strides, flatten, maximum, minimum
from buildtool.compiler.ir.value import TRUE, Formula, Slot, apply, axes_of, indirect

OWN_LENGTH = "own length"  # a source that stands for each sequence's length, until generation/lengths.py replaces it


def _scores(query: Tensor, table: Tensor, scale: float, softcap: float) -> Formula:
    product = Slot("product", ())
    score = apply("tanh", product * (scale / softcap)) * softcap if softcap else product * scale
    return Formula(axes_of((*query.shape[:3], table.shape[1] * PAGE)), score)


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
    bias: Tensor | None,
    offset: int,
    scale: float,
    softcap: float,
    window: int,
    chunk: int,
) -> Tensor:
    scores = _scores(query, table, scale, softcap)
    if bias:
        batch, head, token, position = scores.axes
        distance = indirect(starts(batch), position.extent) + token - position
        scores = Formula(scores.axes, scores.value + bias(head, minimum(maximum(distance, 0), bias.shape[1] - 1)))
    operands = (x.formula for x in (query, key, value, cache, table, starts))
    settings = key.shape[1].at({}), offset, window, chunk
    operation = PagedAttend(*operands, scores, sinks.formula if sinks else None, *settings)  # type: ignore[call-arg, arg-type]
    return b.add(operation, b.shape, b.dtype)


@translates("buildtool::cross_attention")
def cross_attention(
    b: Builder,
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
    pages, scores = (cache.formula, table.formula, lengths.formula), _scores(query, table, scale, softcap)
    return b.add(
        PagedAttend(query.formula, None, None, *pages, scores, None, key_heads, offset, 0, 0), b.shape, b.dtype
    )


@translates("buildtool::store_pages")
def store_pages(b: Builder, new: Tensor, cache: Tensor, pages: Tensor, offset: int) -> Tensor:
    head, token, element = axes = new.formula.axes
    page = indirect(pages(minimum(token.index // PAGE, pages.shape[0] - 1)), cache.shape[0])
    place = (head.index * PAGE + token.index % PAGE) * new.shape[2] + element + offset
    return _overwrite(b, cache, axes, (page, place), new)


@translates("buildtool::store_state")
def store_state(b: Builder, new: Tensor, pool: Tensor, slots: Tensor, offset: int) -> Tensor:
    sequence, *rest = axes = new.formula.axes
    place = flatten([axis.index for axis in rest], dense_strides(new.shape[1:])) + offset
    return _overwrite(b, pool, axes, (indirect(slots(sequence), pool.shape[0]), place), new)


def _overwrite(b: Builder, pool: Tensor, axes: tuple[Axis, ...], index: Shape, new: Tensor) -> Tensor:
    b.add(Overwrite(pool.formula, Write(axes, index, new.formula.value, TRUE, "set")), (0,), "bool")
    return filled((0,), pool.dtype, 0)


@translates("buildtool::own_length")
def own_length(b: Builder, starts: Tensor) -> Tensor:
    if starts.shape[0] is ONE:
        return view(starts, (), lambda: starts(0))
    return b.source(OWN_LENGTH, "input", Type((), "int64"))
