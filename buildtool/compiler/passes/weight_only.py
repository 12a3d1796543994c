"""`precision.weights`: chooses the parameters to keep in small numbers, and reads their steps in their place.

The package then computes the model whose parameters have those values, whatever reads them. Only the scales need a
search, so they come from outside as raw weights. The steps follow from them by a formula, which eager repeats exactly.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import (
    Compute,
    Dequantise,
    Function,
    Graph,
    GroupedLinear,
    Linear,
    Node,
    Region,
    Result,
    Source,
    every_node,
)
from buildtool.compiler.ir.index import Axis, Indirect, ceil_divide
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import TRUE, Formula, Load, apply, axes_of, cast, inline
from buildtool.compiler.ir.weight_formats import BLOCK, WeightFormat, WeightKind
from buildtool.compiler.passes.editing import constant_nodes, edited
from buildtool.compiler.passes.precision import module_of
from buildtool.compiler.precision import Assignment, Precision

_DEEPEST = 1 << 17  # a CPU thread's scratch must hold a few rows
_WIDEST_FIRST = ("keep", "int8", "int4")


@dataclass(frozen=True)
class QuantisedParameter:
    name: str
    shape: tuple[int, ...]
    depth: int  # the dimension along which its groups run: one of the last two
    kind: WeightKind
    family: str | None  # where its columns have scales too: the first of the parameters that share them

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(self.kind, BLOCK, "bfloat16", None)

    @property
    def scales(self) -> str:
        """A raw weight, with the shape that the parameter has once its depth is last and in groups."""
        return f"{self.name} scales"

    @property
    def columns(self) -> str | None:
        """A raw weight [depth]. A layer's inputs are multiplied by it, and its weights divided."""
        return self.family and f"{self.family} columns"


@dataclass(frozen=True)
class _Use:
    parameter: str
    depth: int
    module: str
    rows: tuple[str, Formula] | None  # what a linear layer multiplies it by, with its function; None for a lookup


def planned_weights(graph: Graph, precision: Precision) -> list[QuantisedParameter]:
    if not precision.weight_kinds:
        return []
    assignment, uses = Assignment(precision, graph.layers), defaultdict[str, list[_Use]](list)
    for use in (use for function in graph.functions for use in _uses(function)):
        uses[use.parameter].append(use)
    nodes = [node for function in graph.functions for node in every_node(function.nodes)]
    shapes = {node.name: tuple(extent.at({}) for extent in node.shape) for node in nodes if node.name in uses}
    vocabularies = {shapes[name][0] for name in uses if any(use.rows is None for use in uses[name])}
    experts = {node.operation.weight.shape[0].constant for node in nodes if isinstance(node.operation, GroupedLinear)}

    def setting(use: _Use) -> str:
        """Errors in a head reach the logits undiluted, and those in a router send tokens to other experts."""
        (chosen, is_named), shape = assignment.weights_of(use.module), shapes[use.parameter]
        if is_named or use.rows is None or len(shape) != 2:
            return chosen
        outputs = shape[1 - use.depth]
        is_head = outputs in vocabularies and outputs == max(vocabularies)
        return "keep" if outputs in experts else "int8" if is_head and chosen == "int4" else chosen

    planned, families = [], dict[object, str]()
    for name, own in uses.items():
        kind, depth = min(map(setting, own), key=_WIDEST_FIRST.index), own[0].depth
        if kind == "keep" or any(use.depth != depth for use in own) or not 1 < shapes[name][depth] <= _DEEPEST:
            continue
        inputs = frozenset(use.rows for use in own if use.rows)
        family = families.setdefault(inputs, name) if inputs else None
        planned.append(QuantisedParameter(name, shapes[name], depth, kind, family))  # type: ignore[arg-type]
    return planned


def _uses(function: Function) -> Iterator[_Use]:
    constant = constant_nodes(function)
    parameters = {
        node.name: node
        for node in function.nodes
        if node.operation is Source("parameter") and dtypes.computed_as(node.dtype) == "float32"
        if len(node.shape) in (2, 3) and all(extent.constant for extent in node.shape)
    }
    for node in (node for node in every_node(function.nodes) if node.name not in constant):
        operation = node.operation
        if isinstance(operation, Linear | GroupedLinear):
            read, rows = operation.weight, (function.name, operation.x)
        elif isinstance(operation, Compute) and node.origin.operator == "embedding" and find(Indirect, operation):
            read, rows = operation.formula, None
        else:
            continue
        if isinstance(element := read.value, Load) and element.buffer in parameters:
            depth = _depth_of(element, read.axes[-1], parameters[element.buffer])
            if depth is not None:
                yield _Use(element.buffer, depth, module_of(node), rows)


def _depth_of(element: Load, along: Axis, parameter: Node) -> int | None:
    """The one dimension that the axis walks from end to end, if that is one of the last two."""
    varying = [number for number, at in enumerate(element.index) if along in at.free_axes]
    if element.guard is not TRUE or len(varying) != 1 or (depth := varying[0]) < len(parameter.shape) - 2:
        return None
    return depth if element.index[depth] is along.index and parameter.shape[depth] is along.extent else None


def quantise_weights(graph: Graph, precision: Precision) -> tuple[Function, ...]:
    if not (planned := {each.name: each for each in planned_weights(graph, precision)}):
        return graph.functions
    return tuple(_quantised(function, planned) for function in graph.functions)


def _quantised(function: Function, planned: Mapping[str, QuantisedParameter]) -> Function:
    added: list[Node] = []
    plain: dict[str, Formula] = {}  # each parameter as it is stored, without its columns' scales
    whole: dict[str, Formula] = {}
    columns: dict[str, Formula | None] = {}
    parameters = {node.name: node for node in function.nodes if node.name in planned}
    for name, node in parameters.items():
        *sources, dequantise = _nodes_for(node, planned[name])
        added += [*sources, dequantise]
        axes, depth = axes_of(node.shape), planned[name].depth
        plain[name] = Formula(axes, dequantise.formula(*axes[:depth], *axes[depth + 1 :], axes[depth]))
        scales = columns[name] = sources[0].formula if planned[name].columns else None
        whole[name] = Formula(axes, plain[name].value * scales(axes[depth])) if scales else plain[name]

    def rewritten(nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            operation = node.operation
            if isinstance(operation, Region):
                operation = operation.with_field("nodes", tuple(rewritten(operation.nodes)))
            elif isinstance(operation, Linear | GroupedLinear) and isinstance(read := operation.weight.value, Load):
                name, x = read.buffer, operation.x
                if name in plain and _depth_of(read, operation.weight.axes[-1], parameters[name]) is not None:
                    own = columns[name]
                    scaled = Formula(x.axes, x.value * own(x.axes[-1])) if own else x
                    operation = operation.with_field("x", scaled).with_field("weight", inline(operation.weight, plain))
            yield replace(node, operation=operation)

    def reading_steps(result: Result) -> Result:
        return replace(result, formula=inline(result.formula, whole))

    nodes = (replace(node, operation=inline(node.operation, whole)) for node in rewritten(function.nodes))
    outputs, mutations = (tuple(map(reading_steps, each)) for each in (function.outputs, function.mutations))
    return edited(replace(function, nodes=tuple(nodes), outputs=outputs, mutations=mutations), added)


def _nodes_for(parameter: Node, plan: QuantisedParameter) -> list[Node]:
    """The columns' scales if there are any, the groups' scales, the steps, and the dequantised weight."""
    form, depths = plan.format, parameter.shape[plan.depth]
    rows = (*parameter.shape[: plan.depth], *parameter.shape[plan.depth + 1 :])
    axes = *outer, depth = axes_of((*rows, depths))
    scales = Node(plan.scales, form.scales, (*rows, ceil_divide(depths, form.group)), Source("constant"))
    columns = [Node(plan.columns, "float32", (depths,), Source("constant"))] if plan.columns else []
    value = parameter.formula(*outer[: plan.depth], depth, *outer[plan.depth :])
    value = value / columns[0].formula(depth) if columns else value
    rounded = apply("rint", value / scales.formula(*outer, depth.index // form.group)) + form.middle
    clamped = cast(apply("min", apply("max", rounded, 0), (1 << form.bits) - 1), "uint8")
    steps = Node(f"{plan.name} steps", "uint8", (*rows, depths), Compute(Formula(axes, clamped)))
    operation = Dequantise(steps.formula, scales.formula, None, form, "always")
    weight = replace(parameter, name=f"{plan.name} dequantised", shape=steps.shape, operation=operation)
    return [*columns, scales, steps, weight]
