"""Folds a frozen batch norm, or any other constant scale and shift per channel, into the convolution before it."""

from __future__ import annotations

from dataclasses import replace

from buildtool.compiler.ir.graph import Compute, Convolution, Function
from buildtool.compiler.ir.value import Apply, Formula, Load, Value
from buildtool.compiler.passes.editing import constant_nodes, edited, readers_of


def fold_batch_norm(function: Function) -> Function:
    nodes = {node.name: node for node in function.nodes}
    readers, constant = readers_of(function), constant_nodes(function)
    folded, views = [], {}
    for node in function.nodes:
        if not isinstance(node.operation, Compute) or not (parts := _scaled_and_shifted(node.operation.formula.value)):
            continue
        x, scale, shift = parts
        source = nodes[x.buffer]
        convolution = source.operation
        if not isinstance(convolution, Convolution) or len(readers[x.buffer]) > 1:
            continue
        if x is not source.formula.value or (source.shape, source.dtype) != (node.shape, node.dtype):
            continue
        channel, weight = node.operation.formula.axes[1], convolution.weight
        if any(part.symbols or not part.buffers_read <= constant for part in (scale, shift, weight)):
            continue
        if not scale.free_axes | shift.free_axes <= {channel}:
            continue
        scaled = Formula(weight.axes, weight.value * Formula((channel,), scale)(weight.axes[0]))
        bias = Formula((channel,), convolution.bias(channel) * scale + shift if convolution.bias else shift)
        folded.append(replace(source, operation=Convolution(convolution.x, scaled, bias, *convolution.fields[3:])))
        views[node.name] = source.formula
    return edited(function, folded, views) if folded else function


def _scaled_and_shifted(value: Value) -> tuple[Load, Value, Value] | None:
    match value:
        case Apply("add", (Apply("mul", (Load() as x, scale)), shift)):
            return x, scale, shift
    return None
