"""Folds a layer norm into the GEMMs around it: the one before sums its rows, and those after apply the result.

With `mean` and `scale` for each row, `((x - mean) * scale * gain + shift) @ W` is
`(x @ W' - mean * sum(W')) * scale + shift @ W`, where `W'` has the gains folded in.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from buildtool.compiler.ir.graph import Compute, Function, Linear, Node, NormalisedLinear, RowMoments
from buildtool.compiler.ir.index import ONE, ZERO, Axis, dense_strides, flatten, product
from buildtool.compiler.ir.kernel import RUN
from buildtool.compiler.ir.term import find, substitute
from buildtool.compiler.ir.value import TRUE, Apply, Const, Formula, Load, Reduce, Value, const, inline, reduce
from buildtool.compiler.passes.editing import constant_nodes, dequantised_nodes, edited, readers_of, value_of
from buildtool.compiler.passes.precision import storage_dtypes

_LONGEST_ROW = 2048  # each tile of a later GEMM holds all the partial sums of its rows
_MOST_ROWS = 512  # with more, a launch matters less than the longer epilogues, which lose warp specialisation


@dataclass(frozen=True)
class _Norm:
    node: Node
    source: Node
    epsilon: float
    gain: Formula
    shift: Formula
    linears: tuple[Node, ...] = ()


def fold_layer_norms(functions: Sequence[Function]) -> list[Function]:
    """A weight that anything else reads is left alone, since the archive would hold it twice."""
    norms = [list(_foldable(function)) for function in functions]
    reads = Counter(name for function in functions for node in function.nodes for name in node.operation.buffers_read)
    reads.subtract(name for own in norms for norm in own for name in _weights_of(norm))
    return [
        _folded(function, [norm for norm in own if not any(reads[name] for name in _weights_of(norm))])
        for function, own in zip(functions, norms, strict=True)
    ]


def _weights_of(norm: _Norm) -> list[str]:
    return [name for node in norm.linears for name in node.operation.fields[1].buffers_read]


def _foldable(function: Function) -> Iterator[_Norm]:
    """Only in bfloat16. Its rounding hides what the variance loses in one pass, and small gains cannot underflow."""
    nodes, readers = {node.name: node for node in function.nodes}, readers_of(function)
    constant, storage = constant_nodes(function) - dequantised_nodes(function).keys(), storage_dtypes(function)
    for node in function.nodes:
        if not (norm := _as_norm(node, nodes)) or not norm.gain.buffers_read | norm.shift.buffers_read <= constant:
            continue
        linears = [each for each in readers[node.name] if each and _takes_all_rows(each, node, constant)]
        others = [each for each in readers[node.name] if each not in linears]
        # The first GEMM leaves the moments, from which one later reader can normalise for itself.
        has_room = linears[:1] == readers[node.name][:1] and len(others) <= 1
        has_room = has_room and all(each and _is_pointwise(each) and each.shape == node.shape for each in others)
        width, rows = node.shape[-1].constant or 1, product(node.shape[:-1])
        fits = width % RUN == 0 and RUN < width <= _LONGEST_ROW and 1 < rows.bounds[1] <= _MOST_ROWS
        is_narrow = all(storage[each.name] == "bfloat16" for each in (norm.source, *linears))
        if linears and has_room and fits and is_narrow and _follows_gemm(norm.source, nodes):
            yield replace(norm, linears=tuple(linears))


def _is_pointwise(node: Node) -> bool:
    return isinstance(node.operation, Compute) and not find(Reduce, node.operation)


def _as_norm(node: Node, nodes: Mapping[str, Node]) -> _Norm | None:
    if not (value := value_of(node)) or len(node.shape) < 2 or node.operation.fields[0].axes != node.formula.axes:
        return None
    *rows, last = node.formula.axes
    affine: dict[str, Value] = {"add": const(0, "float32"), "mul": const(1, "float32")}
    for op in affine:
        if isinstance(value, Apply) and value.op == op and value.arguments[1].free_axes == {last}:
            value, affine[op] = value.arguments
    match value:
        case Apply("mul", (Apply("sub", (Load() as x, Load() as mean)), Load() as scale)) if x.buffer in nodes:
            kept = (*(axis.index for axis in rows), ZERO)
            if x is not nodes[x.buffer].formula.value or not mean.index == scale.index == kept:
                return None
        case _:
            return None
    match value_of(nodes[scale.buffer]):
        case Apply("rsqrt", (Apply("add", (Load(index=index) as variance, Const(epsilon))),)) if index == kept:
            is_norm = _averages(nodes[mean.buffer], x, last) and _averages(
                nodes[variance.buffer], (x - mean) * (x - mean), last
            )
            gain, shift = (Formula((last,), affine[op]) for op in ("mul", "add"))
            return _Norm(node, nodes[x.buffer], epsilon, gain, shift) if is_norm else None
    return None


def _averages(node: Node, element: Value, along: Axis) -> bool:
    match value_of(node):
        case Apply("div", (Reduce("add", (axis,), body), Const(count))):
            return axis.extent.constant == count == along.extent.constant and body is substitute(
                element, {along: axis.index}
            )
    return False


def _takes_all_rows(reader: Node, norm: Node, constant: set[str]) -> bool:
    linear = reader.operation
    if not isinstance(linear, Linear) or reader.quantised or not isinstance(x := linear.x.value, Load):
        return False
    in_order = flatten(linear.x.axes, dense_strides(linear.x.shape))
    is_whole = x.buffer == norm.name and x.guard is TRUE and flatten(x.index, dense_strides(norm.shape)) is in_order
    is_whole = is_whole and linear.x.shape[-1] is norm.shape[-1] and product(linear.x.shape) is product(norm.shape)
    parts = [part for part in (linear.weight, linear.bias) if part]
    return is_whole and all(part.buffers_read <= constant and not part.symbols for part in parts)


def _follows_gemm(node: Node, nodes: Mapping[str, Node], steps: int = 3) -> bool:
    """Whether it will probably be a GEMM's epilogue. Otherwise its sums would cost a kernel, as the norm does."""
    if not (steps and _is_pointwise(node)):
        return isinstance(node.operation, Linear)
    read = (nodes[name] for name in node.operation.buffers_read if name in nodes)
    return any(product(each.shape) is product(node.shape) and _follows_gemm(each, nodes, steps - 1) for each in read)


def _folded(function: Function, norms: Sequence[_Norm]) -> Function:
    added, views = [], {}
    for norm in norms:
        x, (*rows, last) = norm.source.formula, norm.node.formula.axes
        operation, shape = RowMoments(x, norm.epsilon), (*norm.node.shape[:-1], ONE + 1)
        moments = replace(norm.node, name=f"{norm.node.name} moments", shape=shape, operation=operation)
        added.append(moments := replace(moments, keeps_precision=True))
        mean, scale = (moments.formula(*rows, number) for number in range(2))
        views[norm.node.name] = Formula(x.axes, (x.value - mean) * scale * norm.gain(last) + norm.shift(last))
        for node in norm.linears:
            linear = node.operation
            assert isinstance(linear, Linear)
            output, depth = linear.weight.axes
            along = Axis("r", depth.extent)
            shifted = reduce("add", [along], linear.weight(output, along) * norm.shift(along))
            bias = Formula((output,), shifted + linear.bias(output) if linear.bias else shifted)
            weight = Formula(linear.weight.axes, linear.weight.value * norm.gain(depth))
            rows_of_x = inline(linear.x, {norm.node.name: x})
            added.append(replace(node, operation=NormalisedLinear(rows_of_x, weight, bias, moments.formula)))
    return edited(function, added, views, keeps_values=True) if added else function
