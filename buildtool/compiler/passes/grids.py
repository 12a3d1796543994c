"""Brings quantisation to the layers that can use it: the model's own, and that with calibrated scales."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import (
    Compute,
    Convolution,
    Dequantise,
    Function,
    Graph,
    Linear,
    Node,
    Quantisation,
    Region,
    Source,
    every_node,
)
from buildtool.compiler.ir.grids import OnGrid
from buildtool.compiler.ir.index import (
    Axis,
    Indirect,
    as_index,
    ceil_divide,
    dense_strides,
    flatten,
    product,
    unflatten,
)
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import (
    Apply,
    Const,
    Formula,
    Load,
    Value,
    apply,
    axes_of,
    cast,
    const,
    indirect,
    inline,
    replace_terms,
)
from buildtool.compiler.ir.weight_formats import BLOCK, WeightFormat
from buildtool.compiler.passes.editing import constant_nodes, edited, readers_of, value_of

ORDER, PLACES = " order", " places"  # after a weight's name: the input behind each stored column, and the inverse
_FEWEST_CHANNELS = 16  # with fewer, there is little to gain and much to lose
_ZERO = const(0, "float32")
_DEEPEST = 1 << 16  # a sum must fit in 32 bits


@dataclass(frozen=True)
class CalibratedLayer:
    weight: str
    kind: Quantisation
    family: str  # the first of the weights that meet the same inputs
    by_channel: bool  # whether each channel of the inputs has a scale of its own
    rounds_residual: bool  # whether the skip connection around the layer takes the rounded inputs too

    @property
    def grid(self) -> str:
        """A raw weight: the inputs' scales, their inverses, zero points and means, with a column for each channel."""
        return f"{self.family} {self.kind} input grid"


def calibrated_layers(graph: Graph) -> list[CalibratedLayer]:
    """For a graph whose nodes have their precisions."""
    uses: dict[tuple[str, Quantisation], set[object]] = defaultdict(set)
    unskipped, convolved = set(), set()
    for function in graph.functions:
        residuals = _residuals(function)
        for node, weight in _candidates(function):
            uses[key := (weight, node.quantised)].add((function.name, node.operation.fields[0]))
            unskipped |= {key} if node.name not in residuals else set()
            convolved |= {key} if isinstance(node.operation, Convolution) and node.quantised == "int8" else set()
    families: dict[object, str] = {}
    return [
        CalibratedLayer(*key, families.setdefault(frozenset(inputs), key[0]), key in convolved, key not in unskipped)
        for key, inputs in uses.items()
    ]


def _residuals(function: Function) -> dict[str, Node]:
    """By convolution, the later sum that is the only other reader of its rectified inputs, as in a ResNet.

    If that sum takes them rounded, they need no copy in floats, which would cost more than the multiplications.
    """
    readers, found = readers_of(function), {}
    for node in function.nodes:
        match readers[node.name]:
            case [Node(operation=Convolution() as layer) as first, Node() as later] if _is_rectified(node):
                is_sum = isinstance(added := value_of(later), Apply) and added.op == "add"
                if is_sum and layer.x is node.formula and node.formula.value in added.arguments:  # type: ignore[union-attr]
                    found[first.name] = later
    return found


def _is_rectified(node: Node) -> bool:
    return isinstance(value := value_of(node), Apply) and value.op == "max" and value.arguments[1] is _ZERO


def _candidates(function: Function) -> Iterator[tuple[Node, str]]:
    constant = constant_nodes(function)
    parameters = {node.name for node in function.nodes if node.operation is Source("parameter")}
    for node in every_node(function.nodes):
        layer = node.operation
        if not (node.quantised and isinstance(layer, Linear | Convolution)) or node.name in constant:
            continue
        weight, is_linear = layer.weight.value, isinstance(layer, Linear)
        is_wide = is_linear or layer.weight.shape[1].bounds[0] >= _FEWEST_CHANNELS
        is_wide = is_wide or (node.quantised == "int8" and reads_pixels(layer))
        is_plain = isinstance(weight, Load) and weight.buffer in parameters and not isinstance(layer.x.value, OnGrid)
        if is_plain and is_wide and multiplies_steps(node):
            yield node, min(weight.buffers_read)


def reads_pixels(layer: Linear | Convolution) -> bool:
    """Whether it is a window over a colour image, which had only 8 bits to begin with."""
    if not isinstance(layer, Convolution) or len(layer.weight.shape) != 4 or set(layer.dilation) != {1}:
        return False
    return layer.weight.shape[1].constant == 3 and layer.weight.shape[-1].bounds[0] > 1


def multiplies_steps(node: Node) -> bool:
    """Whether the layer's shapes and dtype suit an 8-bit GEMM."""
    layer = node.operation
    assert isinstance(layer, Linear | Convolution)
    is_dense = isinstance(layer, Linear) or layer.groups == 1
    fits = not layer.weight.symbols and 0 < product(layer.weight.shape[1:]).at({}) <= _DEEPEST
    return is_dense and fits and dtypes.computed_as(node.dtype) == "float32"


def fix_input_scales(graph: Graph) -> Graph:
    layers = {(each.weight, each.kind): each for each in calibrated_layers(graph)}

    def fixed(function: Function) -> Function:
        changed, grids, residuals = {}, {}, _residuals(function)
        rectified = {node.name for node in every_node(function.nodes) if _is_rectified(node)}
        for node, weight in _candidates(function):
            layer, x = layers[weight, node.quantised], node.operation.fields[0]
            channel = x.axes[-1 if isinstance(node.operation, Linear) else 1]
            grids[layer.grid] = grid = Node(layer.grid, "float32", (as_index(4), channel.extent), Source("constant"))
            rounded = _on_grid(
                x.value, grid.formula, channel, layer, isinstance(x.value, Load) and x.value.buffer in rectified
            )
            changed[node.name] = replace(node, operation=node.operation.with_field("x", Formula(x.axes, rounded)))
            if layer.rounds_residual:
                later = changed.get(residuals[node.name].name, residuals[node.name])
                changed[later.name] = replace(later, operation=replace_terms(later.operation, {x.value: rounded}))
        nodes = _each(function.nodes, lambda node: changed.get(node.name, node))
        return edited(replace(function, nodes=(*grids.values(), *nodes)), ())

    return replace(graph, functions=tuple(map(fixed, graph.functions)))


def _on_grid(x: Value, grid: Formula, channel: Axis, layer: CalibratedLayer, is_positive: bool) -> OnGrid:
    is_fp8, column = layer.kind == "fp8", channel if layer.by_channel else 0
    low, high = (-448, 448) if is_fp8 else (0, 255)
    step, zero = x * grid(1, column), _ZERO if is_fp8 or is_positive else grid(2, 0)
    step = step if is_fp8 else apply("rint", step) if zero is _ZERO else apply("rint", step) + zero
    step = apply("min", apply("max", step, low), high)
    return OnGrid(step, zero, grid(0, column), low, high, is_fp8, grid(3, channel))


def _each(nodes: Sequence[Node], change: Callable[[Node], Node]) -> tuple[Node, ...]:
    return tuple(
        replace(node, operation=node.operation.with_field("nodes", _each(node.operation.nodes, change)))
        if isinstance(node.operation, Region)
        else change(node)
        for node in nodes
    )


def keep_quantised(function: Function) -> Function:
    """A layer whose inputs and weights are both on grids multiplies their steps. Other weights keep their size."""
    constant, nodes = constant_nodes(function), {node.name: node for node in every_node(function.nodes)}
    grids = {
        node.name: node.operation.formula
        for node in nodes.values()
        if isinstance(node.operation, Compute) and isinstance(grid := node.operation.formula.value, OnGrid)
        if grid.fits_a_byte and (grid.scale.buffers_read | grid.zero.buffers_read) <= constant
    }
    if not grids and not any(name.endswith(PLACES) for name in nodes):
        return function

    def on_steps(node: Node) -> Node:
        layer = node.operation
        if not isinstance(layer, Linear | Convolution) or node.name in constant:
            return node
        if isinstance(layer, Linear):
            layer = _in_stored_order(layer, nodes)
        x, weight = (inline(each, grids) for each in (layer.x, layer.weight))
        if weight.buffers_read <= constant and multiplies_steps(node) and _suit_integers(x, weight):
            layer = layer.with_field("x", x).with_field("weight", weight)
        return replace(node, operation=layer)

    function = replace(function, nodes=_each(function.nodes, on_steps))
    outer = [node for node in function.nodes if node.name in grids and node.name in constant]
    kept = {node.name: small for node in outer if (small := _as_dequantise(node, grids[node.name]))}
    views = {name: _shaped_like(nodes[name], small) for name, small in kept.items()}
    return edited(function, kept.values(), views)


def _in_stored_order(linear: Linear, nodes: Mapping[str, Node]) -> Linear:
    """GPTQ may group columns that are not neighbours. They are stored together, so the inputs are reordered."""
    element, depth = linear.weight.value, linear.weight.axes[-1]
    if not isinstance(element, Load) or not isinstance(place := element.index[-1].atom, Indirect):
        return linear
    name = min(place.buffers_read)
    if not name.endswith(PLACES) or element.index[-1] is not indirect(nodes[name].formula(depth), depth.extent):
        return linear
    *rows, last = linear.x.axes
    source = indirect(nodes[name.removesuffix(PLACES) + ORDER].formula(last), last.extent)
    weight = Formula(linear.weight.axes, element.with_field("index", (*element.index[:-1], depth.index)))
    return Linear(Formula(linear.x.axes, linear.x(*rows, source)), weight, linear.bias)


def _suit_integers(x: Formula, weight: Formula) -> bool:
    """One scale for the inputs; and for the weights, signed steps around zero and a scale for each output."""
    inputs, own = x.value, weight.value
    if not isinstance(inputs, OnGrid) or not isinstance(own, OnGrid) or inputs.scale.free_axes | inputs.zero.free_axes:
        return False
    is_centred = isinstance(own.zero, Const) and own.zero.value == 0 and own.high <= 127
    return is_centred and own.scale.free_axes <= {weight.axes[0]}


def _as_dequantise(node: Node, formula: Formula) -> Node | None:
    """As a matrix, if the scales belong to rows, or to groups of whole blocks along them."""
    grid = formula.value
    assert isinstance(grid, OnGrid)
    if len(node.shape) < 2 or find(Indirect, formula):
        return None
    rows, depths = node.shape[0], product(node.shape[1:])
    whole = ceil_divide(depths, BLOCK).at({}) * BLOCK
    for group in (whole, *(size for size in (256, 128, 64, BLOCK) if depths.at({}) % size == 0)):
        row, number, within = axes_of((rows, ceil_divide(depths, group), min(group, depths.at({}))))
        found = formula(row, *unflatten(number.index * group + within, node.shape[1:]))
        assert isinstance(found, OnGrid)
        if within not in found.scale.free_axes | found.zero.free_axes:
            break
    else:
        return None
    is_nibble = -8 <= grid.low <= grid.high <= 7 or 0 <= grid.low <= grid.high <= 15
    shift = grid.to_unsigned // (16 if is_nibble else 1)
    is_centred = isinstance(found.zero, Const) and found.zero.value == 0 and shift
    form = WeightFormat("int4" if is_nibble else "int8", group, "float32", None if is_centred else "float32")
    axes = axes_of((rows, depths))
    element = formula(axes[0], *unflatten(axes[1], node.shape[1:]))
    assert isinstance(element, OnGrid)
    steps, scales = Formula(axes, cast(element.step + shift, "int32")), Formula((row, number), found.scale)
    zeros = None if is_centred else Formula((row, number), found.zero + shift)
    operation = Dequantise(steps, scales, zeros, form, "never")
    return replace(node, name=f"{node.name} small", shape=steps.shape, operation=operation)


def _shaped_like(node: Node, matrix: Node) -> Formula:
    first, *rest = axes = axes_of(node.shape)
    return Formula(axes, matrix.formula(first, flatten([axis.index for axis in rest], dense_strides(node.shape[1:]))))
