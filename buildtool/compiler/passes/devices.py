"""Keeps the nodes for one kind of device, where the graph has a way for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from buildtool.compiler.ir.graph import ByDevice, Compute, Device, Function, Node, Region


def for_device(function: Function, device: Device) -> Function:
    def kept(nodes: Sequence[Node]) -> Iterator[Node]:
        for node in (node for node in nodes if node.origin.device in (None, device)):
            operation = node.operation
            if isinstance(operation, ByDevice):
                operation = Compute(operation.cpu if device == "cpu" else operation.gpu)
            elif isinstance(operation, Region):
                operation = operation.with_field("nodes", tuple(kept(operation.nodes)))
            yield replace(node, operation=operation, origin=replace(node.origin, device=None))

    return replace(function, nodes=tuple(kept(function.nodes)))
