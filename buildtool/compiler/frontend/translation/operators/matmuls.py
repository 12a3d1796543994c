"""Matmuls, convolutions and attention."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from buildtool.compiler.frontend.translation.builder import (
    Builder,
    Operand,
    Scalar,
    Tensor,
    Unsupported,
    element_as,
    formula_of,
    replaced,
    view,
)
from buildtool.compiler.frontend.translation.operators.pointwise import pointwise
from buildtool.compiler.frontend.translation.operators.randomness import drawn
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import expanded, reshaped, transposed
from buildtool.compiler.ir.graph import Attend, Convolution, Linear, MatMul, Softmax
from buildtool.compiler.ir.index import (
    ONE,
    Index,
    IndexLike,
    Shape,
    as_index,
    product,
)
from buildtool.compiler.ir.value import Slot, Value, apply, guarded, inside, non_negative, where


@translates("linear")
def linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    matrix = weight if weight.rank == 2 else reshaped(weight, [1, *weight.shape])
    whole = bias is not None and bias.shape == matrix.shape[:1]
    operation = Linear(x.formula, matrix.formula, bias.formula if bias and whole else None)
    result = reshaped(b.add(operation, [*x.shape[:-1], matrix.shape[0]], b.dtype), b.shape)
    return result if bias is None or whole else pointwise(b, lambda y, z: y + z, result, bias)


def _broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((ONE,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((extent for extent in column if extent is not ONE), ONE) for column in columns)


def batched_matmul(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for ranks of 2 and more."""
    if right.rank == 2:
        operation = Linear(left.formula, transposed(right).formula, None)
        return b.add(operation, [*left.shape[:-1], right.shape[1]], left.dtype)
    batch = _broadcast_shape(left.shape[:-2], right.shape[:-2])
    left, right = (expanded(x, batch + x.shape[-2:]) for x in (left, right))
    return b.add(MatMul(left.formula, right.formula), [*left.shape[:-1], right.shape[-1]], left.dtype)


@translates("matmul", "mm.default", "bmm.default", "mv", "dot")
def matmul(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    left = left if left.rank > 1 else reshaped(left, [1, *left.shape])
    right = right if right.rank > 1 else reshaped(right, [*right.shape, 1])
    return reshaped(batched_matmul(b, left, right), b.shape)


@translates("addmm.default", "baddbmm.default")
def addmm(b: Builder, base: Tensor, left: Tensor, right: Tensor, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    if right.rank == 2 and beta == 1 and alpha == 1:
        return linear(b, left, transposed(right), base)
    result = batched_matmul(b, left, right)
    if beta == 0:  # which ignores NaN in the base
        return pointwise(b, lambda y, scale: y * scale, result, alpha)
    return pointwise(b, lambda x, y, first, second: x * first + y * second, base, result, beta, alpha)


def per_dimension(values: int | Sequence[int], count: int) -> tuple[int, ...]:
    listed = [values] if isinstance(values, int) else list(values)
    if not all(isinstance(value, int) for value in listed):
        raise Unsupported(
            "a window or a stride that depends on a dim; to pool a whole axis, use its adaptive form or .mean()"
        )
    return tuple(listed * count if len(listed) == 1 else listed)


@translates("conv1d", "conv2d", "conv3d")
def convolve(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    spatial = weight.rank - 2
    stride, dilation = per_dimension(stride, spatial), per_dimension(dilation, spatial)
    if isinstance(padding, str):
        reach = [(extent - 1) * spread // 2 for extent, spread in zip(weight.shape[2:], dilation, strict=True)]
        padding = [extent.bounds[1] if padding == "same" else 0 for extent in reach]
    batched = x if x.rank == weight.rank else reshaped(x, [1, *x.shape])
    if not isinstance(padding, int) and any(isinstance(each, Index) for each in padding):
        batched, padding = _with_zeros_around(b, batched, list(padding) * (spatial // len(padding))), (0,)
    operation = Convolution(
        batched.formula,
        weight.formula,
        bias.formula if bias else None,
        stride,
        per_dimension(padding, spatial),
        dilation,
        groups,
    )
    return reshaped(b.add(operation, [batched.shape[0], *b.shape[-spatial - 1 :]], b.dtype), b.shape)


def _with_zeros_around(b: Builder, x: Tensor, padding: Sequence[IndexLike]) -> Tensor:
    def element(sample: Index, channel: Index, *at: Index) -> Value:
        source = [place - amount for place, amount in zip(at, padding, strict=True)]
        real = functools.reduce(operator.and_, map(inside, source, x.shape[2:]))
        return where(real, guarded(x(sample, channel, *source), real), 0)

    sizes = (extent + 2 * as_index(amount) for extent, amount in zip(x.shape[2:], padding, strict=True))
    return b.compute([*x.shape[:2], *sizes], x.dtype, element)


@translates("scaled_dot_product_attention")
def attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: Scalar | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (_shared_heads(x, query.shape[-3]) for x in (key, value))
    dtype, batch = query.formula.value.dtype, b.shape[:-2]
    if scale is None:
        depth = query.shape[-1]
        scale = depth.constant**-0.5 if depth.constant else apply("rsqrt", element_as(depth, dtype))
    query, key, value = (expanded(x, batch + x.shape[-2:]) for x in (query, key, value))
    scores_shape = (*batch, query.shape[-2], key.shape[-2])

    def four_dimensional(x: Tensor) -> Tensor:
        return reshaped(x, [product(batch[:-1]), product(batch[-1:]), *x.shape[-2:]])

    mask = mask and expanded(mask, scores_shape)
    if dropout or dtype == "float64" or query.shape[-1].constant is None or value.shape[-1].constant is None:
        logits = batched_matmul(b, query, transposed(key))
        scores = b.statistic(scores_shape, dtype, lambda *i: attention_score(logits(*i), i, scale, mask, causal))
        return _unfused_attention(b, scores, value, dropout)
    query, key, value = map(four_dimensional, (query, key, value))
    mask = mask and four_dimensional(mask)
    score = formula_of(
        [*query.shape[:3], key.shape[2]], lambda *i: attention_score(Slot("product", ()), i, scale, mask, causal)
    )
    operation = Attend(query.formula, key.formula, value.formula, score, "zeros")
    return reshaped(b.add(operation, [*query.shape[:3], value.shape[3]], b.dtype), b.shape)


def attention_score(product: Value, index: Sequence[Index], scale: Scalar, mask: Tensor | None, causal: bool) -> Value:
    score = product * element_as(scale, product.dtype)
    if mask and mask.dtype == "bool":
        score = where(mask(*index), score, -math.inf)
    elif mask:
        score = score + element_as(mask, product.dtype, index)
    return where(non_negative(index[-2] - index[-1]), score, -math.inf) if causal else score


def _shared_heads(x: Tensor, heads: Index) -> Tensor:
    dimension, sharing = x.rank - 3, heads // x.shape[-3]
    return view(x, replaced(x.shape, dimension, heads), lambda *i: x(*replaced(i, dimension, i[dimension] // sharing)))


def _unfused_attention(b: Builder, scores: Tensor, value: Tensor, dropout: float) -> Tensor:
    probabilities = b.add(Softmax(scores.formula), scores.shape, scores.dtype)
    largest = b.statistic(
        scores.shape[:-1], scores.dtype, lambda *i: b.reduce("max", scores.shape[-1:], lambda j: scores(*i, j))
    )
    draws = drawn(b, scores.shape) if 0 < dropout < 1 else None

    def weight(*index: Index) -> Value:
        p = where(apply("eq", largest(*index[:-1]), -math.inf), 0, probabilities(*index))
        return where(draws(*index) < 1 - dropout, p / (1 - dropout), 0) if draws else p * (1 - dropout)

    return batched_matmul(b, b.compute(scores.shape, b.dtype, weight), value)
