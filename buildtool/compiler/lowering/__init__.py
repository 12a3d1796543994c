"""From a graph's function to a loop program: every tensor gets a layout, and every node the loops that fill it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from buildtool.compiler.ir import graph
from buildtool.compiler.ir.graph import Function, Node, Origin
from buildtool.compiler.ir.loop_program import LoopProgram
from buildtool.compiler.ir.program import Enter, Leave, Port
from buildtool.compiler.lowering import attention, control, convolution, experts, loops, matmul, paged_attention
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.options import LowerOptions
from buildtool.compiler.passes.editing import constant_nodes
from buildtool.compiler.passes.precision import storage_dtypes


def _lower_region(context: Context, node: Node, region: graph.Region) -> None:
    context.program.host_step(Enter(region.condition))
    with context.region():
        _lower_nodes(context, region.nodes)
        control.assign(context, region.assignments)
    context.program.host_step(Leave(region.condition, region.repeats))


_LOWERINGS: dict[type, Callable[[Context, Node, Any], None]] = {
    graph.Source: loops.lower_source,
    graph.Compute: loops.lower_compute,
    graph.Update: loops.lower_update,
    graph.Overwrite: loops.lower_overwrite,
    graph.Check: loops.lower_check,
    graph.Measure: control.lower_measure,
    graph.Require: control.lower_require,
    graph.Foreign: control.lower_foreign,
    graph.Triton: control.lower_triton,
    graph.Variable: control.lower_variable,
    graph.Region: _lower_region,
    graph.Softmax: loops.lower_softmax,
    graph.Linear: matmul.lower_linear,
    graph.MatMul: matmul.lower_matmul,
    graph.GroupedLinear: experts.lower_grouped_linear,
    graph.Convolution: convolution.lower_convolution,
    graph.Attend: attention.lower_attention,
    graph.PagedAttend: paged_attention.lower_paged_attention,
    graph.AttendBackward: attention.lower_attention_backward,
}


def lower_function(function: Function, options: LowerOptions) -> Context:
    program = LoopProgram(function.name)
    context = Context(program, options, storage_dtypes(function), constant_nodes(function))
    program.inputs = [Port(name.removeprefix("input "), name) for name in function.inputs]
    context.inputs_behind = {port.buffer: frozenset([port.name]) for port in program.inputs}
    _lower_nodes(context, function.nodes)
    for result in function.outputs:
        buffer = program.allocate(f"output {result.name}", result.dtype, result.formula.shape, role="output")
        program.outputs.append(Port(result.name, buffer.name))
        program.fill(buffer, result.formula, Origin())
    control.assign(context, function.mutations)
    return context


def _lower_nodes(context: Context, nodes: Sequence[Node]) -> None:
    for node in nodes:
        behind = (context.inputs_behind[name] for name in node.operation.buffers_read)
        context.inputs_behind.setdefault(node.name, frozenset().union(*behind))
        _LOWERINGS[type(node.operation)](context, node, node.operation)
