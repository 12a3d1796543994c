"""Normalisations. Their statistics are separate tensors, which are fused back where the layout allows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Element, Tensor, element_as
from buildtool.compiler.frontend.translation.operators.reductions import Reduction
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import along_last, reshaped, transposed
from buildtool.compiler.ir.graph import SafeSoftmax, Softmax
from buildtool.compiler.ir.index import ZERO, Index, product
from buildtool.compiler.ir.value import Value, apply


def _affine(value: Value, weight: Tensor | None, bias: Tensor | None, index: Sequence[Index]) -> Value:
    value = value if weight is None else value * element_as(weight, value.dtype, index)
    return value if bias is None else value + element_as(bias, value.dtype, index)


def _inverse_root(b: Builder, variance: Tensor, epsilon: float) -> Tensor:
    return b.statistic(variance.shape, variance.dtype, lambda *i: apply("rsqrt", variance(*i) + epsilon))


def _standardise(reduction: Reduction, epsilon: float) -> tuple[Tensor, Tensor]:
    mean, variance = reduction.moments()
    return mean, _inverse_root(reduction.b, variance, epsilon)


@translates("layer_norm", "native_layer_norm")
def layer_norm(
    b: Builder,
    x: Tensor,
    shape: Sequence[Any],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    cudnn: bool = True,
) -> Any:
    reduction = Reduction(b, x, range(-len(shape), 0))
    mean, scale = _standardise(reduction, epsilon)
    result = b.result(lambda *i: _affine((x(*i) - mean.broadcast(*i)) * scale.broadcast(*i), weight, bias, i))
    return result if len(b.results) == 1 else (result, reduction.finish(mean, 1), reduction.finish(scale, 2))


@translates("native_layer_norm_backward")
def layer_norm_backward(b: Builder, gradient: Tensor, x: Tensor, shape: Sequence[Any], *rest: Any) -> Any:
    """With no intermediate tensors, so that it is one pass along the rows and one down the columns."""
    (mean, scale, weight, _, wanted), rank = rest, x.rank - len(shape)
    rows, dtype = Reduction(b, x, range(rank, x.rank)), x.formula.value.dtype

    def normalised(*i: Index) -> Value:
        return (x(*i) - element_as(mean, dtype, i)) * element_as(scale, dtype, i)

    def scaled(*i: Index) -> Value:
        return _affine(gradient(*i), weight, None, i)

    def of_parameter(term: Element) -> Tensor:
        return b.statistic(x.shape[rank:], dtype, lambda *j: b.reduce("add", x.shape[:rank], lambda *i: term(*i, *j)))

    shift, slope = rows.mean(dtype, scaled), rows.mean(dtype, lambda *i: scaled(*i) * normalised(*i))

    def of_x(*i: Index) -> Value:
        return (scaled(*i) - shift.broadcast(*i) - normalised(*i) * slope.broadcast(*i)) * element_as(scale, dtype, i)

    found = (
        b.compute(x.shape, x.dtype, of_x),
        of_parameter(lambda *i: gradient(*i) * normalised(*i)),
        of_parameter(gradient),
    )
    return [each if is_wanted else None for each, is_wanted in zip(found, wanted, strict=True)]


def _group_norm(b: Builder, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Any:
    width = x.shape[1] // groups
    grouped = reshaped(x, [x.shape[0], groups, width, *x.shape[2:]])
    reduction = Reduction(b, grouped, range(2, grouped.rank))
    mean, scale = _standardise(reduction, epsilon)

    def element(*index: Index) -> Value:
        group = (index[0], index[1] // width, *[ZERO] * (x.rank - 1))
        return _affine((x(*index) - mean(*group)) * scale(*group), weight, bias, index[1:2])

    result = b.result(element)
    return result if len(b.results) == 1 else (result, reduction.finish(mean, 1), reduction.finish(scale, 2))


@translates("group_norm")
def group_norm(
    b: Builder,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    cudnn: bool = True,
) -> Any:
    return _group_norm(b, x, groups, weight, bias, epsilon)


@translates("native_group_norm")
def native_group_norm(b: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes: Any) -> Any:
    return _group_norm(b, x, sizes[-2], weight, bias, sizes[-1])


@translates("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    b: Builder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> Any:
    root = _inverse_root(b, variance, epsilon)
    dtype = x.formula.value.dtype
    scale = b.statistic(root.shape, dtype, lambda c: _affine(element_as(root, dtype, [c]), weight, None, [c]))
    shift = b.statistic(root.shape, dtype, lambda c: _affine(-element_as(mean, dtype, [c]) * scale(c), None, bias, [c]))
    result = b.result(lambda *i: x(*i) * scale(i[1]) + shift(i[1]))
    if len(b.results) == 1:
        return result
    return result, *(b.result(lambda *_: element_as(0, dtype), number) for number in (1, 2))


@translates("batch_norm", "native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm(b: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    mean, variance, training, momentum, epsilon = rest[:5]
    if not training:
        return frozen_batch_norm(b, x, weight, bias, mean, variance, momentum, epsilon)
    reduction = Reduction(b, x, [0, *range(2, x.rank)])
    centre, spread = reduction.moments()
    scale, count = _inverse_root(b, spread, epsilon), element_as(product(reduction.extents), spread.dtype)

    def track(running: Tensor, current: Tensor, factor: Value | int) -> None:
        def element(channel: Index) -> Value:
            now = reshaped(current, running.shape)(channel) * factor
            return element_as(running, now.dtype, [channel]) * (1 - momentum) + now * momentum

        b.call.changes.append((running, b.compute(running.shape, running.dtype, element, keeps_precision=True)))

    if mean is not None:
        track(mean, centre, 1)
        track(variance, spread, count / (count - 1))
    result = b.result(lambda *i: _affine((x(*i) - centre.broadcast(*i)) * scale.broadcast(*i), weight, bias, i[1:2]))
    return result if len(b.results) == 1 else (result, reduction.finish(centre, 1), reduction.finish(scale, 2))


def _as_result_dtype(b: Builder, x: Tensor) -> Tensor:
    return x if x.dtype == b.dtype else b.result(x)


def _softmax(kind: type[Softmax], b: Builder, x: Tensor, dimension: int, dtype: Any = None) -> Tensor:
    x = _as_result_dtype(b, x)
    last = along_last(x, dimension)
    return reshaped(transposed(b.add(kind(last.formula), last.shape, b.dtype), dimension), b.shape)


translates("softmax.int", "_softmax")(partial(_softmax, Softmax))
translates("_safe_softmax")(partial(_softmax, SafeSoftmax))


@translates("log_softmax.int", "_log_softmax")
def log_softmax(b: Builder, x: Tensor, dimension: int, dtype: Any = None) -> Tensor:
    x = _as_result_dtype(b, x)
    reduction = Reduction(b, x, dimension)
    largest = reduction.combine("max", b.dtype, x)

    def shifted(*index: Index) -> Value:
        return x(*index) - largest.broadcast(*index)

    log_sum = reduction.combine("add", b.dtype, lambda *i: apply("exp", shifted(*i)), lambda s: apply("log", s))
    return b.result(lambda *i: shifted(*i) - log_sum.broadcast(*i))
