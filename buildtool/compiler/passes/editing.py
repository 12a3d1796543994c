"""Queries and edits that the passes share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from buildtool.compiler.ir.graph import (
    EFFECTS,
    Attend,
    AttendBackward,
    CallKernel,
    Compute,
    Dequantise,
    Function,
    Node,
    Source,
    Variable,
    WeightGradient,
    every_node,
)
from buildtool.compiler.ir.value import Formula, Value, inline


def readers_of(function: Function) -> dict[str, list[Node | None]]:
    """Who reads each node. None stands for a result of the function."""
    readers: dict[str, list[Node | None]] = defaultdict(list)
    for node in function.nodes:
        for name in node.operation.buffers_read:
            readers[name].append(node)
    for result in function.outputs + function.mutations:
        for name in result.formula.buffers_read:
            readers[name].append(None)
    return readers


def value_of(node: Node) -> Value | None:
    """Its element, if a formula gives that."""
    return node.operation.formula.value if isinstance(node.operation, Compute) else None


def constant_nodes(function: Function) -> set[str]:
    """The nodes that depend on nothing but weights. Kinds that have no form as loops cannot be folded."""
    constant: set[str] = set()
    for node in every_node(function.nodes):
        operation = node.operation
        if isinstance(operation, (*EFFECTS, Variable, Attend, AttendBackward, WeightGradient, CallKernel)):
            continue
        if isinstance(operation, Source):
            if operation.role in ("parameter", "constant"):
                constant.add(node.name)
        elif operation.buffers_read <= constant and not operation.symbols:
            constant.add(node.name)
    return constant


def dequantised_nodes(function: Function) -> dict[str, Dequantise]:
    return {node.name: node.operation for node in every_node(function.nodes) if isinstance(node.operation, Dequantise)}


def edited(
    function: Function, nodes: Iterable[Node], views: Mapping[str, Formula] | None = None, keeps_values: bool = False
) -> Function:
    """Adds `nodes`, in place of any of the same name, and reads each of `views` where its namesake was read."""
    added = {node.name: node for node in nodes}
    watches = tuple(watch for watch in function.watches if keeps_values or watch.formula.buffers_read.isdisjoint(added))
    by_name = {node.name: node for node in function.nodes} | added
    function = replace(function, nodes=tuple(by_name.values()), watches=watches)
    return _in_order(_changed(function, lambda term: inline(term, views or {})))


def tidy(function: Function) -> Function:
    """Common subexpression and dead code elimination."""
    first: dict[tuple[object, ...], Node] = {}
    twins: dict[str, Formula] = {}
    nodes = []
    for node in function.nodes:
        node = replace(node, operation=inline(node.operation, twins))
        twin = first.setdefault((node.operation, node.dtype, node.shape, node.precision, node.quantised), node)
        if twin is node or isinstance(node.operation, Source | Variable):
            nodes.append(node)
        else:
            twins[node.name] = twin.formula
    return edited(replace(function, nodes=tuple(nodes)), (), twins)


def _changed(function: Function, change: Callable[[Any], Any]) -> Function:
    return replace(
        function,
        nodes=tuple(replace(node, operation=change(node.operation)) for node in function.nodes),
        outputs=tuple(replace(result, formula=change(result.formula)) for result in function.outputs),
        mutations=tuple(replace(result, formula=change(result.formula)) for result in function.mutations),
        watches=tuple(replace(result, formula=change(result.formula)) for result in function.watches),
    )


def _in_order(function: Function) -> Function:
    """The needed nodes, each after those that it reads, and otherwise in the order they had."""
    by_name = {node.name: node for node in function.nodes}
    position = {name: number for number, name in enumerate(by_name)}
    pending = [*function.inputs, *(node.name for node in function.nodes if isinstance(node.operation, EFFECTS))]
    pending += [name for result in function.outputs + function.mutations for name in result.formula.buffers_read]
    pending += [result.name for result in function.mutations]
    needed: set[str] = set()
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending.extend(by_name[name].operation.buffers_read)
    placed: dict[str, Node] = {}

    def place(name: str) -> None:
        if name not in placed:
            for read in sorted(by_name[name].operation.buffers_read, key=position.__getitem__):
                place(read)
            placed[name] = by_name[name]

    for name in sorted(needed, key=position.__getitem__):
        place(name)
    return replace(function, nodes=tuple(placed.values()))
