"""Nodes that become plain loops."""

from __future__ import annotations

import math

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import (
    Check,
    Compute,
    Node,
    Origin,
    Overwrite,
    SafeSoftmax,
    Softmax,
    Source,
    SourceRole,
    Update,
)
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Indirect
from buildtool.compiler.ir.kernel import Store
from buildtool.compiler.ir.program import Role
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Formula, ReduceOp, Value, apply, cast, const, reduce, where
from buildtool.compiler.lowering.context import Context

_ROLES: dict[SourceRole, Role] = {"input": "input", "state": "state", "parameter": "raw", "constant": "raw"}


def lower_source(context: Context, node: Node, source: Source) -> None:
    dtype = context.storage[node.name] if source.role == "input" else node.dtype
    context.program.allocate(node.name, dtype, node.shape, role=_ROLES[source.role])


def lower_compute(context: Context, node: Node, compute: Compute) -> None:
    context.compute(node, compute.formula)


def lower_update(context: Context, node: Node, update: Update) -> None:
    program, model = context.program, update.base or update.writes[0]
    is_whole = len(model.axes) == len(node.shape)
    buffer = context.allocate(node, program.order_like_inputs(model.axes, model.value) if is_whole else None)
    if update.base:
        program.fill(buffer, update.base, node.origin)
        program.whole.remove(node.name)
    for write in update.writes:
        store = Store(node.name, write.index, write.value, write.guard, write.combine)
        collides = write.combine != "set" or bool(find(Indirect, *write.index))
        # A write that covers every element, with a point for each, is a permutation.
        permutes = not update.base and len(update.writes) == 1 and tuple(a.extent for a in write.axes) == node.shape
        program.loop(write.axes, store, node.origin, collides=collides and not permutes)


def lower_overwrite(context: Context, node: Node, overwrite: Overwrite) -> None:
    (pool,), write = overwrite.pool.buffers_read, overwrite.write
    store = Store(pool, write.index, write.value, write.guard, write.combine)
    is_input = context.program.buffers[pool].role == "input"
    context.program.loop(write.axes, store, node.origin, collides=is_input or bool(find(Indirect, *write.index)))


def lower_check(context: Context, node: Node, check: Check) -> None:
    origin, program = node.origin, context.program
    program.allocate(context.flag(node.name, node, check.message), "int32", (ONE,), role="flag")
    store = Store(node.name, (ZERO,), const(1, "int32"), ~check.holds.value, "set")
    program.loop(check.holds.axes, store, Origin("check", origin.module, origin.source))


def lower_softmax(context: Context, node: Node, softmax: Softmax) -> None:
    x = softmax.x
    *rows, column = x.axes
    along = Axis("r", column.extent)

    def statistic(op: ReduceOp, element: Value) -> Value:
        formula = Formula(tuple(rows), reduce(op, [along], element))
        order = context.program.order_like_inputs(rows, formula.value)
        return context.stage(formula, dtypes.computed_as(node.dtype), order, node.origin)(*rows)

    largest = statistic("max", x(*rows, along))
    summed = statistic("add", apply("exp", x(*rows, along) - largest))
    share = apply("exp", x.value - largest) * (1 / summed)
    share = where(apply("eq", largest, -math.inf), 0, share) if isinstance(softmax, SafeSoftmax) else share
    context.compute(node, Formula(x.axes, cast(share, node.dtype)))
