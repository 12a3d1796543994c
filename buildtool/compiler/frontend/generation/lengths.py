"""Gives each sequence of a step its own length, where the model took one number from its cache for all of them.

What is computed from that number alone gains an axis of sequences. Where it meets the tokens, they have one already.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from buildtool.compiler.frontend.translation.builder import Unsupported
from buildtool.compiler.frontend.translation.operators.paged import OWN_LENGTH
from buildtool.compiler.ir.graph import Check, Compute, Function, Node, Write
from buildtool.compiler.ir.index import Axis
from buildtool.compiler.ir.term import Term, rewrite
from buildtool.compiler.ir.value import Formula, Load, axes_of, load


def with_own_lengths(function: Function, starts: str) -> Function:
    """`starts` is the input that has the lengths."""
    by_name = {node.name: node for node in function.nodes}
    if OWN_LENGTH not in by_name:
        return function
    (sequences,), widened = by_name[starts].shape, {OWN_LENGTH: starts}

    def reads_length(term: Term) -> bool:
        return not widened.keys().isdisjoint(term.buffers_read)

    def of_sequence(term: Any, axis: Axis) -> Any:
        def moved(part: Term) -> Term:
            if isinstance(part, Load) and part.buffer in widened:
                return load(widened[part.buffer], part.dtype, (axis, *part.index), part.guard)
            return part

        return rewrite(term, moved, reads_length)

    def along_own_axis(term: Term) -> Any:
        if not reads_length(term):
            return term
        axes = [axis for axis in term.axes if axis.extent is sequences] if isinstance(term, Formula | Write) else []
        if len(axes) != 1:
            raise Unsupported("one length for all the sequences of a step")
        return of_sequence(term, axes[0])

    def changed(node: Node) -> Node:
        operation = node.operation
        if not reads_length(operation):
            return node
        if not isinstance(operation, Compute | Check) or sequences.symbols <= operation.symbols:
            return replace(node, operation=operation.map(along_own_axis))
        formula = operation.formula if isinstance(operation, Compute) else operation.holds
        first, *rest = axes = axes_of((sequences, *formula.shape))
        wider = Formula(axes, of_sequence(formula(*rest), first))
        if isinstance(operation, Check):
            return replace(node, operation=Check(wider, operation.message))
        widened[node.name] = node.name
        return replace(node, operation=Compute(wider), shape=wider.shape)

    nodes = tuple(changed(node) for node in function.nodes if node.name != OWN_LENGTH)
    outputs = tuple(replace(result, formula=along_own_axis(result.formula)) for result in function.outputs)
    return replace(function, nodes=nodes, outputs=outputs)
