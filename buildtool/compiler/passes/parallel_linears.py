"""Merges linear layers that read the same input, such as attention's query, key and value, into one GEMM."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from buildtool.compiler.ir.graph import Compute, Dequantise, Function, Linear, Node, Update, Write, dequantised_rows
from buildtool.compiler.ir.grids import OnGrid
from buildtool.compiler.ir.index import ZERO, total
from buildtool.compiler.ir.value import TRUE, Formula, axes_of, const, load
from buildtool.compiler.passes.editing import constant_nodes, dequantised_nodes, edited, readers_of

Family = list[tuple[Node, Linear]]


def merge_parallel_linears(functions: Sequence[Function]) -> list[Function]:
    """Weights are stacked only with those that they meet at every use, so that the archive holds each one once."""
    families = [_families(function) for function in functions]
    uses: dict[Formula, list[tuple[int, int]]] = defaultdict(list)
    without_epilogue: dict[Formula, bool] = defaultdict(lambda: True)
    for place, function in enumerate(functions):
        readers = readers_of(function)
        for number, family in enumerate(families[place]):
            for node, linear in family:
                uses[linear.weight].append((place, number))
                fuses = all(reader is None or isinstance(reader.operation, Compute) for reader in readers[node.name])
                without_epilogue[linear.weight] &= not fuses
    order = {weight: number for number, weight in enumerate(uses)}

    def mergeable(family: Family) -> Iterator[Family]:
        parts: dict[object, Family] = defaultdict(list)
        for node, linear in sorted(family, key=lambda each: order[each[1].weight]):
            parts[frozenset(uses[linear.weight])].append((node, linear))
        for part in parts.values():
            # A pair, such as a gate and what it gates, gains more from its epilogues than from sharing its input.
            if len(part) > 2 or (len(part) == 2 and all(without_epilogue[linear.weight] for _, linear in part)):
                yield part

    return [
        _merged(function, [part for family in own for part in mergeable(family)])
        for function, own in zip(functions, families, strict=True)
    ]


def _families(function: Function) -> list[Family]:
    """The linear layers with constant weights, by their input."""
    constant, known = constant_nodes(function), dequantised_nodes(function)
    families: dict[tuple[object, ...], Family] = defaultdict(list)
    for node in function.nodes:
        if isinstance(linear := node.operation, Linear) and node.name not in constant:
            if isinstance(linear.weight.value, OnGrid):
                continue
            parts = [part for part in (linear.weight, linear.bias) if part]
            if all(part.buffers_read <= constant and not part.symbols for part in parts):
                form = (rows := dequantised_rows(linear.weight, known)) and (rows.format, rows.rounds_inputs)
                families[linear.x, node.dtype, node.precision, node.quantised, form].append((node, linear))
    return list(families.values())


def _merged(function: Function, families: Sequence[Family]) -> Function:
    added, views, known = [], {}, dequantised_nodes(function)
    for family in families:
        first, model = family[0]
        *parts, weight = _stacked_weights(first, [linear.weight for _, linear in family], known)
        zeros = [Formula(axes_of(linear.weight.shape[:1]), const(0, model.x.value.dtype)) for _, linear in family]
        bias = _stacked(first, "biases", [linear.bias or zero for (_, linear), zero in zip(family, zeros, strict=True)])
        operation = Linear(model.x, weight.formula, bias.formula if any(linear.bias for _, linear in family) else None)
        shape = (*first.shape[:-1], weight.shape[0])
        merged = replace(first, name=f"{first.name} merged", shape=shape, operation=operation)
        added += [*parts, weight, bias, merged]
        start = ZERO
        for node, _ in family:
            axes = axes_of(node.shape)
            views[node.name] = Formula(axes, load(merged.name, node.dtype, (*axes[:-1], start + axes[-1])))
            start += node.shape[-1]
    return edited(function, added, views) if added else function


def _stacked_weights(like: Node, weights: Sequence[Formula], known: Mapping[str, Dequantise]) -> list[Node]:
    """The stack, after the nodes that it reads."""
    if not (pieces := [rows for weight in weights if (rows := dequantised_rows(weight, known))]):
        return [_stacked(like, "weights", weights)]
    parts, whole = [], pieces[0]
    for field in ("steps", "scales", "zeros"):
        if formula := getattr(whole, field):
            stack = _stacked(like, field, [getattr(piece, field) for piece in pieces])
            parts.append(replace(stack, dtype=formula.value.dtype))
            whole = whole.with_field(field, parts[-1].formula)
    return [*parts, replace(like, name=f"{like.name} weights", shape=whole.steps.shape, operation=whole)]


def _stacked(like: Node, what: str, pieces: Sequence[Formula]) -> Node:
    writes = []
    for number, piece in enumerate(pieces):
        first, *others = (axis.index for axis in piece.axes)
        start = total(earlier.shape[0] for earlier in pieces[:number])
        writes.append(Write(piece.axes, (start + first, *others), piece.value, TRUE, "set"))
    shape = (total(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])
    return replace(like, name=f"{like.name} {what}", shape=shape, operation=Update(None, tuple(writes)))
