"""Gives each node its precision, and decides which float32 tensors are narrowed. Arithmetic stays in float32."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import (
    Compute,
    Convolution,
    Dequantise,
    FloatPrecision,
    Function,
    Graph,
    GroupedLinear,
    Linear,
    Node,
    Overwrite,
    PagedAttend,
    Region,
    Result,
    Source,
    Update,
    every_node,
)
from buildtool.compiler.ir.index import ONE
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Apply, Const, Formula, cast
from buildtool.compiler.precision import DTYPES, QUANTISED, Assignment, Precision, owner
from buildtool.errors import CompileError
from buildtool.formats.generation import DECODE, ENCODE, STEPS
from buildtool.messages import suggestion


def assign_precision(graph: Graph, precision: Precision) -> Graph:
    assignment = Assignment(precision, graph.layers)
    steps = STEPS if graph.generation else ()  # the generator reads their logits as fp32
    functions = tuple(_assigned(f, assignment, None if f.name in steps else precision.output) for f in graph.functions)
    functions = tuple(_storing_as_decoded(f, functions) if steps and f.name == ENCODE else f for f in functions)
    nodes = [node for function in functions for node in every_node(function.nodes)]
    reached = {(module_of(node), _can_be_quantised(node, precision)) for node in nodes if node.origin.operator}
    for override in precision.overrides:
        quantises = override.use in QUANTISED
        if not any(override in assignment.overrides(module) for module, linear in reached if linear or not quantises):
            types = sorted({layer.types[0] for layer in graph.layers})
            hint = f"; {suggestion(kind, types, 'types')}" if (kind := override.type) and kind not in types else ""
            what = "module" if not quantises else "linear layer" + " or convolution" * precision.calibrated
            raise CompileError(f"precision.overrides: {override} matches no {what} that the model runs{hint}")
    return replace(graph, functions=functions)


def idle_quantisation(graph: Graph, precision: Precision) -> str | None:
    """A warning, where the default precision asks for quantisation and no layer gets it."""
    if precision.default not in QUANTISED:
        return None
    assignment = Assignment(precision, graph.layers)
    for function in graph.functions:
        varying: set[str] = set()
        for node in every_node(function.nodes):
            operation = node.operation
            has_weights = _can_be_quantised(node, precision) and varying.isdisjoint(operation.fields[1].buffers_read)
            if has_weights and assignment.of(module_of(node))[1]:
                return None
            if getattr(operation, "role", "") in ("input", "state") or not varying.isdisjoint(operation.buffers_read):
                varying.add(node.name)
    layers = "linear layers and convolutions" if precision.calibrated else "linear layers"
    return f"precision: {precision.default} quantises only {layers} and finds none, so the model stays in fp32"


def _can_be_quantised(node: Node, precision: Precision) -> bool:
    kinds = Linear | GroupedLinear | Convolution if precision.calibrated else Linear | GroupedLinear
    return isinstance(node.operation, kinds)


def module_of(node: Node) -> str:
    weights = node.operation.weight.buffers_read if isinstance(node.operation, Linear | Convolution) else ()
    return owner(node.origin.module, min(weights)) if len(weights) == 1 else node.origin.module


def _assigned(function: Function, assignment: Assignment, output: str | None) -> Function:
    of_readers: dict[str, set[FloatPrecision]] = defaultdict(set)

    def assigned(nodes: Sequence[Node]) -> tuple[Node, ...]:
        done = []
        for node in reversed(nodes):
            operation, (floats, quantised) = node.operation, assignment.of(module_of(node))
            floats = "fp32" if floats in node.origin.widened else floats
            quantised = "" if quantised in node.origin.widened else quantised
            if isinstance(operation, Region):
                operation = operation.with_field("nodes", assigned(operation.nodes))
            elif isinstance(operation, Source) and operation.role == "parameter" and (wanted := of_readers[node.name]):
                floats = wanted.pop() if len(wanted) == 1 else "fp32"
            else:
                for name in operation.buffers_read:
                    of_readers[name].add(floats)
            origin = replace(node.origin, widened=())
            done.append(replace(node, operation=operation, origin=origin, precision=floats, quantised=quantised))
        return tuple(reversed(done))

    def converted(result: Result) -> Result:
        if output is None or not dtypes.is_float(result.dtype):
            return result
        formula = result.formula
        return Result(result.name, DTYPES[output], Formula(formula.axes, cast(formula.value, DTYPES[output])))

    return replace(function, nodes=assigned(function.nodes), outputs=tuple(map(converted, function.outputs)))


def storage_dtypes(function: Function) -> dict[str, str]:
    """The dtype in which each node is kept.

    Only what follows from a parameter or a float input is narrowed. Positions, rotary angles and masks come from
    integers and buffers: they are small, and 16 bits would ruin them.
    """
    storage = {node.name: node.dtype for node in every_node(function.nodes)}
    learned: set[str] = set()
    largest: dict[str, float] = {}
    for node in every_node(function.nodes):
        operation, narrow = node.operation, DTYPES.get(node.precision, "float32")
        role = operation.role if isinstance(operation, Source) else None
        if not dtypes.is_float(node.dtype):
            continue
        is_source = role in ("parameter", "input", "state") or isinstance(operation, Dequantise)
        if is_source or not learned.isdisjoint(operation.buffers_read):
            learned.add(node.name)
        largest[node.name] = _largest_literal(node, largest)
        too_large = largest[node.name] > dtypes.LARGEST_FINITE.get(narrow, math.inf)
        is_vector = sum(extent is not ONE for extent in node.shape) < 2 and role in ("parameter", "state")
        exempt = node.keeps_precision or too_large or role == "input" or is_vector
        if node.dtype == "float32" and node.name in learned and not exempt:
            storage[node.name] = narrow
    return storage | _cache_dtype(function)


def _cache_precision(function: Function) -> FloatPrecision:
    """The KV cache is narrow if all its layers are."""
    precisions = {node.precision for node in function.nodes if isinstance(node.operation, PagedAttend)}
    wanted: set[FloatPrecision] = {"bf16" if each == "amp" else each for each in precisions}
    return wanted.pop() if len(wanted) == 1 else "fp32"


def _storing_as_decoded(encode: Function, functions: Sequence[Function]) -> Function:
    """An encoder writes its keys in the dtype in which the steps read them."""
    precision = next(_cache_precision(each) for each in functions if each.name == DECODE)
    nodes = (
        replace(node, precision=precision) if isinstance(node.operation, Overwrite) else node for node in encode.nodes
    )
    return replace(encode, nodes=tuple(nodes))


def _cache_dtype(function: Function) -> dict[str, str]:
    """The KV cache is an input that only the runtime sees. Recurrent state stays in float32."""
    pools = {}
    for node in function.nodes:
        if isinstance(node.operation, Overwrite) and function.name == ENCODE:
            pools[node.operation.pool] = node.precision
        elif isinstance(node.operation, PagedAttend) and node.operation.cache not in pools:
            pools[node.operation.cache] = _cache_precision(function)
    return {name: DTYPES.get(precision, "float32") for pool, precision in pools.items() for name in pool.buffers_read}


def _largest_literal(node: Node, of_earlier: dict[str, float]) -> float:
    """A node may hold a mask's `finfo(float32).min`, which 16 bits would round to infinity."""
    if not isinstance(node.operation, Compute | Update) or any(a.op == "exp" for a in find(Apply, node.operation)):
        return 0
    literals = [abs(part.value) for part in find(Const, node.operation) if dtypes.is_float(part.dtype)]
    literals += [of_earlier.get(name, 0) for name in node.operation.buffers_read]
    return max(filter(math.isfinite, literals), default=0)
