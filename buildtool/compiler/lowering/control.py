"""Nodes that nothing fuses with: sizes read from data, their conditions, branches, loops and the user's own code."""

from __future__ import annotations

from collections.abc import Sequence

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Foreign, Measure, Node, Origin, Require, Result, Triton, Variable
from buildtool.compiler.ir.index import ZERO, Index
from buildtool.compiler.ir.kernel import Store, UserKernel, result_slot
from buildtool.compiler.ir.loop_program import LoopNest
from buildtool.compiler.ir.program import Assert, Bind, Invoke
from buildtool.compiler.ir.value import TRUE, Formula, Load
from buildtool.compiler.lowering.context import Context
from buildtool.errors import CompileError


def lower_measure(context: Context, node: Node, measure: Measure) -> None:
    lower_variable(context, node, Variable(Formula((), measure.value)))
    flag = context.flag(f"{node.name} range", node, measure.message)
    context.program.host_step(Bind(measure.symbol, node.name, measure.limit, flag))


def lower_require(context: Context, node: Node, require: Require) -> None:
    context.program.host_step(Assert(require.margin, context.flag(node.name, node, require.message)))


def lower_foreign(context: Context, node: Node, call: Foreign) -> None:
    if not context.rules.calls_c:
        raise CompileError(
            f"{node.origin.source}: the operator {node.origin.operator} is written in C, so it needs a CPU target; "
            "for a GPU, give it a decomposition and remove it from 'operators'"
        )
    arguments = tuple(min(each.buffers_read) if isinstance(each, Formula) else each for each in call.arguments)
    flag = context.flag(node.name, node, f"the C function {call.function} reported a failure")
    context.program.host_step(Invoke(call.function, call.source, arguments, flag))


def lower_triton(context: Context, node: Node, launch: Triton) -> None:
    if not context.rules.launches_triton:
        raise CompileError(
            f"{node.origin.source}: a Triton kernel needs a GPU target; "
            "for a CPU, launch it from a custom operator and give that a decomposition"
        )
    buffers = [
        context.program.buffers[min(each.buffers_read)] for each in launch.arguments if isinstance(each, Formula)
    ]
    tensors = tuple(
        Load(each.name, dtypes.computed_as(each.dtype), (ZERO,) * len(each.shape), TRUE) for each in buffers
    )
    sizes = tuple(each for each in launch.arguments if isinstance(each, Index))
    stores = tuple(Store(x.buffer, x.index, result_slot(), TRUE, "set") for x in (tensors[at] for at in launch.written))
    body = UserKernel(launch.function, launch.source, tensors, sizes, launch.warps, launch.stages, True, False, stores)
    context.program.nests.append(LoopNest(body, (node.origin,)))


def lower_variable(context: Context, node: Node, variable: Variable) -> None:
    program = context.program
    program.fill(program.allocate(node.name, node.dtype, node.shape), variable.first, node.origin)
    program.whole.remove(node.name)
    program.pinned.add(node.name)


def assign(context: Context, results: Sequence[Result]) -> None:
    """Every new value is taken before any is stored, since one may read what another replaces."""
    replaced = {result.name for result in results}
    new_values = [
        context.stage(result.formula, result.dtype) if replaced & result.formula.buffers_read else result.formula
        for result in results
    ]
    for result, formula in zip(results, new_values, strict=True):
        context.program.fill(context.program.buffers[result.name], formula, Origin())
        context.program.whole.discard(result.name)
