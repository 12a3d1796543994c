"""From a graph's function to a loop program: every tensor gets a layout, and every node the loops that fill it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from buildtool.compiler.ir import graph
from buildtool.compiler.ir.graph import Function, Node, Origin, Result
from buildtool.compiler.ir.grids import OnGrid, as_arithmetic
from buildtool.compiler.ir.loop_program import LoopProgram
from buildtool.compiler.ir.program import Enter, Leave, Port
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import replace_terms
from buildtool.compiler.lowering import (
    attention,
    control,
    convolution,
    experts,
    layer_norm,
    loops,
    matmul,
    paged_attention,
    routines,
    weight_gradient,
    weight_only,
)
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.fixed_scales import has_fixed_scales, lower_with_fixed_scales
from buildtool.compiler.options import LowerOptions
from buildtool.compiler.passes.editing import constant_nodes
from buildtool.compiler.passes.precision import storage_dtypes


def _lower_region(context: Context, node: Node, region: graph.Region) -> None:
    context.program.host_step(Enter(region.condition) if isinstance(region.condition, str) else region.condition)
    with context.region():
        _lower_nodes(context, region.nodes)
        control.assign(context, _decoded(context, region.assignments))
    context.program.host_step(Leave(region.repeats))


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
    graph.SafeSoftmax: loops.lower_softmax,
    graph.CallRoutine: routines.lower_routine,
    graph.CallKernel: routines.lower_kernel,
    graph.Sort: routines.lower_sort,
    graph.Scan: routines.lower_scan,
    graph.Dequantise: weight_only.lower_dequantise,
    graph.Linear: matmul.lower_linear,
    graph.RowMoments: layer_norm.lower_moments,
    graph.NormalisedLinear: layer_norm.lower_normalised_linear,
    graph.MatMul: matmul.lower_matmul,
    graph.GroupedLinear: experts.lower_grouped_linear,
    graph.Convolution: convolution.lower_convolution,
    graph.WeightGradient: weight_gradient.lower_weight_gradient,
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
    for result in _decoded(context, function.outputs):
        buffer = program.allocate(f"output {result.name}", result.dtype, result.formula.shape, role="output")
        program.outputs.append(Port(result.name, buffer.name))
        program.fill(buffer, result.formula, Origin())
    control.assign(context, _decoded(context, function.mutations))
    return context


def _lower_nodes(context: Context, nodes: Sequence[Node]) -> None:
    for node in nodes:
        behind = (context.inputs_behind[name] for name in node.operation.buffers_read)
        context.inputs_behind.setdefault(node.name, frozenset().union(*behind))
        operation = weight_only.reading_packed_weights(context, node.operation)
        if has_fixed_scales(context, node, operation):
            assert isinstance(operation, graph.Linear | graph.Convolution)
            lower_with_fixed_scales(context, node, operation)
            continue
        if not isinstance(operation, graph.Region) and find(OnGrid, operation):
            operation = as_arithmetic(replace_terms(node.operation, context.decoded))
            operation = weight_only.reading_packed_weights(context, operation)
        _LOWERINGS[type(operation)](context, node, operation)


def _decoded(context: Context, results: Sequence[Result]) -> list[Result]:
    return [replace(each, formula=weight_only.with_weights_decoded(context, each.formula)) for each in results]
