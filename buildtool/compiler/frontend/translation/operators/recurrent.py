"""LSTM, GRU and plain RNN layers, as one matmul for all the inputs and then a loop over time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, element_as, filled, formula_of, view
from buildtool.compiler.frontend.translation.counted_loops import scan
from buildtool.compiler.frontend.translation.operators.registry import decomposes, translates
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import CallKernel, Linear
from buildtool.compiler.ir.index import Index, power_of_two
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.value import Value, apply, from_index, guarded, inside, non_negative, where

KINDS = "lstm", "gru", "rnn_tanh", "rnn_relu"
_WIDEST_IN_REGISTERS, _MOST_BLOCKS = 128, 1024


@torch.library.custom_op("buildtool::recurrent", mutates_args=())
def recurrent(
    kind: str,
    x: torch.Tensor,
    states: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    batch_sizes: torch.Tensor | None,
    reverse: bool,
) -> list[torch.Tensor]:
    """One direction of one layer, over [time, batch, features]. Its results are the outputs and the last states.

    At each time, only the first of `batch_sizes` rows move on, as in a packed sequence.
    """
    layer, outputs, current = getattr(torch, kind), [], [each[None] for each in states]
    for time in range(len(x))[:: -1 if reverse else 1]:
        given = current if kind == "lstm" else current[0]
        _, *new = layer(x[time, None], given, weights, len(weights) > 3, 1, 0.0, False, False, False)
        moves = torch.arange(x.shape[1])[:, None] < (x.shape[1] if batch_sizes is None else batch_sizes[time])
        current = [torch.where(moves, *pair) for pair in zip(new, current, strict=True)]
        outputs.append(current[0])
    return [torch.cat(outputs[:: -1 if reverse else 1]), *(each[0].clone() for each in current)]


@recurrent.register_fake
def _(kind: str, x: torch.Tensor, states: Sequence[torch.Tensor], *_: object) -> list[torch.Tensor]:
    return [x.new_empty(x.shape[0], *states[0].shape), *(each.new_empty(each.shape) for each in states)]


def stacked_layers(
    kind: str,
    x: torch.Tensor,
    hidden: torch.Tensor | Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    batch_sizes: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    """With the arguments of `torch.lstm` and its kin."""
    states, directions = [hidden] if isinstance(hidden, torch.Tensor) else hidden, 1 + bidirectional
    x, count, last = x.transpose(0, 1) if batch_first else x, len(weights) // layers // directions, []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, True) if layer and train and dropout else x, []
        for at in range(layer * directions, (layer + 1) * directions):
            own = weights[at * count : (at + 1) * count]
            output, *ends = recurrent(kind, x, [each[at] for each in states], own, batch_sizes, at % directions == 1)
            outputs.append(output)
            last.append(ends)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *(torch.stack(each) for each in zip(*last, strict=True))


for _kind in KINDS:
    decomposes(f"{_kind}.input")(partial(stacked_layers, _kind))


@translates("buildtool::recurrent")
def one_layer(
    b: Builder,
    kind: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    dtype, width = dtypes.computed_as(x.dtype), states[-1].shape[1]
    input_bias, hidden_bias = weights[2:4] if len(weights) > 3 else (None, None)

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, stays_wide: bool) -> Tensor:
        operation = Linear(rows.formula, weight.formula, bias.formula if bias else None)
        return b.add(operation, [*rows.shape[:-1], weight.shape[0]], dtype, stays_wide)

    from_inputs = linear(x, weights[0], input_bias, False)

    def step(time: Index, *before: Tensor) -> list[Tensor]:
        from_hidden = linear(before[0], weights[1], hidden_bias, True)

        def parts(number: int, row: Index, column: Index) -> tuple[Value, Value]:
            return from_inputs(time, row, number * width + column), from_hidden(row, number * width + column)

        def gate(number: int, function: str, *at: Index) -> Value:
            return apply(function, apply("add", *parts(number, *at)))

        def element(*at: Index) -> Value:
            if kind == "lstm":
                return gate(1, "sigmoid", *at) * before[1](*at) + gate(0, "sigmoid", *at) * gate(2, "tanh", *at)
            if kind == "gru":
                candidate = apply("tanh", parts(2, *at)[0] + gate(0, "sigmoid", *at) * parts(2, *at)[1])
                return (before[0](*at) - candidate) * gate(1, "sigmoid", *at) + candidate
            return gate(0, "tanh", *at) if kind == "rnn_tanh" else apply("max", apply("add", *parts(0, *at)), 0)

        new = [cell := b.statistic(before[-1].shape, dtype, element)]
        if kind == "lstm":
            output = b.statistic(cell.shape, dtype, lambda *at: gate(3, "sigmoid", *at) * apply("tanh", cell(*at)))
            new.insert(0, linear(output, weights[-1], None, True) if len(weights) % 2 else output)

        def kept(fresh: Tensor, old: Tensor) -> Tensor:
            if batch_sizes is None:
                return fresh
            moves = lambda row: from_index(row) < batch_sizes(time)  # noqa: E731
            return b.statistic(old.shape, dtype, lambda *at: where(moves(at[0]), fresh(*at), old(*at)))

        new = list(map(kept, new, before))
        return [*new, new[0]]

    def loop() -> list[Tensor]:
        *last, outputs = scan(b, x.shape[0], [b.statistic(each.shape, dtype, each) for each in states], step, reverse)
        return [outputs, *last]

    is_narrow = 0 < (width.constant or 0) <= _WIDEST_IN_REGISTERS and typical(x.shape[1]) <= _MOST_BLOCKS
    if not is_narrow or len(weights) % 2 or dtype != "float32":
        return loop()
    return b.by_device(loop, partial(_in_registers, b, kind, from_inputs, states, weights, batch_sizes, reverse))


def _in_registers(
    b: Builder,
    kind: str,
    inputs: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None,
    reverse: bool,
) -> list[Tensor]:
    """One kernel for the whole loop, since the launches of a turn would take ten times as long as its work."""
    (times, batch, gated), width = inputs.shape, states[0].shape[1].at({})
    bias = weights[3] if len(weights) > 3 else filled([gated], "float32", 0)
    first = formula_of([2, batch, width], lambda n, *i: where(non_negative(n - 1), states[-1](*i), states[0](*i)))
    moving = formula_of([times], lambda time: element_as(batch_sizes or batch, "float32", [time]))
    padded = power_of_two(max(width, 32))

    def weight(term: Index, unit: Index, quarter: Index, gate: Index) -> Value:
        real = inside(hidden := 4 * term + quarter, width) & inside(unit, width) & inside(gate, gated // width)
        return where(real, guarded(weights[1](gate * width + unit, hidden), real), 0)

    tensors = inputs.formula, formula_of([padded // 4, padded, 4, 4], weight), bias.formula, first, moving
    constants = (width, padded, gated.at({}) // width, int(reverse)), kind
    streams = padded == _WIDEST_IN_REGISTERS  # half of its weights
    call = CallKernel("recurrent.run_layer", tensors, (times, batch), constants, batch, padded // 8, streams)
    found = b.add(call, [times + len(states), batch, width], "float32", keeps_precision=True)
    last = (view(found, [batch, width], partial(found, times + number)) for number in range(len(states)))
    return [view(found, [times, batch, width], found), *last]
