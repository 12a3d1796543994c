"""Packs the weights that stay in small numbers, in one layout for GEMMs, GEMVs and lookups."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from operator import or_

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Dequantise, GroupedLinear, Linear, Node, Operation, Region, dequantised_rows
from buildtool.compiler.ir.index import Index, dense_strides, flatten, product, unflatten
from buildtool.compiler.ir.term import T
from buildtool.compiler.ir.value import Formula, Load, Value, apply, axes_of, cast, guarded, inline, inside, where
from buildtool.compiler.ir.weight_formats import BLOCK, Dequantised, Packing
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.rules import FP32_OPERANDS, Operands

_DEEPEST_ROUNDED = 1 << 15  # a thread's scratch must hold a band of rounded rows


def lower_dequantise(context: Context, node: Node, dequantise: Dequantise) -> None:
    """It gets no buffer. Its readers decode what they need."""
    context.dequantised[node.name] = dequantise


def packed_weight(context: Context, weight: Dequantise) -> Formula:
    """The weight, as read from its packed copies."""
    *leading, columns, depths = weight.steps.shape
    form, packing = weight.format, Packing(weight.format.bits, context.rules.packs_panels)
    if form.zeros == "uint8" and form.group > BLOCK and not packing.in_panels:
        form = form.with_field("zeros", "float16")  # Triton pipelines only loads of four bytes or more

    def element(source: Formula, matrix: Index, column: Index, at: Index) -> Value:
        real = inside(column, columns) & inside(at, source.shape[-1])
        return where(real, guarded(source(*unflatten(matrix, leading), column, at), real), 0)

    def word(matrix: Index, column: Index, at: Index) -> Value:
        steps = (element(weight.steps, matrix, column, packing.depth_at(at, n)) for n in range(32 // form.bits))
        return reduce(or_, (apply("shift_left", cast(step, "int32"), n * form.bits) for n, step in enumerate(steps)))

    def stored(value: Callable[..., Value], dtype: str, length: Index, at: Index) -> Load:
        places = axes_of(packing.shape(product(leading), columns, length))
        packed = cast(value(*packing.source(tuple(axis.index for axis in places))), dtypes.computed_as(dtype))
        read = context.stage(Formula(places, packed), dtype)(*packing.place(matrix, column, at))
        assert isinstance(read, Load)
        return read

    def of_group(source: Formula, dtype: str) -> Load:
        return stored(partial(element, source), dtype, source.shape[-1], depth // form.group)

    axes = axes_of(weight.steps.shape)
    *outer, column, depth = (axis.index for axis in axes)
    matrix, (at, shift) = flatten(outer, dense_strides(tuple(leading))), packing.word_and_shift(depth)
    words, scale = stored(word, "int32", packing.words(depths), at), of_group(weight.scales, form.scales)
    zero = of_group(weight.zeros, form.zeros) if weight.zeros and form.zeros else None
    return Formula(axes, Dequantised(words, shift, scale, zero, form))


def with_weights_decoded(context: Context, term: T) -> T:
    """For any reader that is not a GEMM of whole rows, such as a lookup."""
    names = sorted(term.buffers_read & context.dequantised.keys())
    return inline(term, {name: packed_weight(context, context.dequantised[name]) for name in names}) if names else term


def reading_packed_weights(context: Context, operation: Operation) -> Operation:
    """A linear layer gets a copy of just its own rows. A region's nodes are lowered in their turn."""
    if isinstance(operation, Linear | GroupedLinear) and (
        rows := dequantised_rows(operation.weight, context.dequantised)
    ):
        operation = operation.with_field("weight", weight := packed_weight(context, rows))
        context.whole_rows[weight] = rows
    return operation if isinstance(operation, Region) else with_weights_decoded(context, operation)


def weight_only_operands(context: Context, node: Node, weight: Dequantise, plain: Operands) -> Operands:
    """`plain` is how the layer would multiply weights that are floats."""
    if not context.rules.packs_panels:
        return plain
    is_narrow = node.precision in ("bf16", "fp16", "amp")
    rounds = {"never": False, "in 16 bits": is_narrow, "always": True}[weight.rounds_inputs]
    rounds = rounds and weight.steps.shape[-1].bounds[1] <= _DEEPEST_ROUNDED
    return Operands("int8", "float32", "int32") if rounds and weight.format.kind != "fp8" else FP32_OPERANDS
