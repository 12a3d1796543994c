"""Takes a few very long reductions in two stages, so that every core or multiprocessor has a part of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from dataclasses import replace

from buildtool.compiler.ir.graph import Compute, Function, Linear, MatMul, Node, Softmax
from buildtool.compiler.ir.index import ZERO, Axis, as_index, ceil_divide, product
from buildtool.compiler.ir.ranges import points, typical
from buildtool.compiler.ir.term import Term, substitute
from buildtool.compiler.ir.value import (
    Apply,
    Formula,
    Load,
    Reduce,
    ReduceOp,
    Value,
    apply,
    axes_of,
    cast,
    guarded,
    inside,
    reduce,
    replace_terms,
    where,
)
from buildtool.compiler.passes.editing import constant_nodes, edited, tidy

_LONG, _MANY_ROWS, _SHORTEST_PART, _PART = 1 << 14, 1 << 12, 128, 2048
_FEW_SOFTMAX_ROWS, _FEW_RESULTS = 64, 64


def split_reductions(function: Function) -> Function:
    constant = constant_nodes(function)
    spelled = [each for node in function.nodes if _is_long_softmax(node) for each in _as_formulas(node)]
    spelled += [each for node in function.nodes for each in _as_sums(node, constant)]
    if spelled:
        return split_reductions(edited(function, spelled, keeps_values=True))
    changed = []
    for node in function.nodes:
        if not isinstance(node.operation, Compute) or node.name in constant:
            continue
        formula, totals = node.operation.formula, dict[Term, Term]()
        for reduction in dict.fromkeys(_outermost(formula.value)):
            rows = [axis for axis in formula.axes if axis in reduction.free_axes]
            if points(reduction.axes) >= _LONG and points(rows) < _MANY_ROWS and not reduction.limits:
                parts = _parts(node, f"{node.name} parts {len(totals)}", reduction, rows)
                added, term = _of_variance(node, parts, reduction, rows) or ([parts], parts.formula)
                along = axes_of(parts.shape[: len(parts.shape) - len(rows)], "part")
                totals[reduction] = reduce(reduction.op, along, term(*along, *rows))
                changed += added
        if totals:
            changed.append(replace(node, operation=replace_terms(node.operation, totals)))
    return tidy(edited(function, changed, keeps_values=True)) if changed else function


def _of_variance(
    node: Node, parts: Node, reduction: Reduce, rows: list[Axis]
) -> tuple[list[Node], Callable[..., Value]] | None:
    """A variance's parts need not wait for the whole mean, if each is taken about its own, as in Chan's method.

    Gives the parts' sums, which the mean has too, and their squares; and each part's term of the whole. At 16 bits the
    squares are about the part's first element, so that one pass makes both. That can cost 12 of float32's 24 bits.
    """
    match reduction.body, parts.operation:
        case Apply("mul", (Apply("sub", (x, centre)) as gap, again)), Compute(
            Formula(axes, Reduce("add", inner, Apply("mul", (Apply("sub", (element, _)), _))))
        ) if gap is again and isinstance(centre, Load) and centre.free_axes.isdisjoint(reduction.axes):
            count = product(axis.extent for axis in inner).constant
        case _:
            return None
    if not count:
        return None
    sums = _parts(node, f"{parts.name} sums", Reduce("add", reduction.axes, x), rows)
    mean = sums.formula(*axes) / count
    is_coarse = node.precision in ("bf16", "fp16") and node.dtype != "float64" and count <= 2 * _PART
    origin = substitute(element, dict.fromkeys(inner, ZERO)) if is_coarse else mean
    squares = Formula(axes, Reduce("add", inner, (element - origin) * (element - origin)))
    found = parts.formula(*axes)
    own = Formula(axes, apply("max", found - (mean - origin) * (mean - origin) * count, 0) if is_coarse else found)

    def term(*index: Axis) -> Value:
        distance: Value = sums.formula(*index) / count - centre
        return own(*index) + distance * distance * count

    return [sums, replace(parts, operation=Compute(squares))], term


def _as_sums(node: Node, constant: Set[str]) -> list[Node]:
    """A long matmul with so few results that a GEMM would be one tile, and mostly padding."""
    match node.operation:
        case MatMul(left, right):
            results = product(node.shape[-2:])
        case Linear(left, weight, None):
            results, right = product(node.shape), Formula(weight.axes[::-1], weight.value)
        case _:
            return []
    if typical(left.shape[-1]) < _LONG or results.bounds[1] > _FEW_RESULTS or right.buffers_read <= constant:
        return []
    axes, along = axes_of(node.shape), Axis("r", left.shape[-1])
    total = reduce("add", [along], left(*axes[:-1], along) * right(*axes[: len(right.axes) - 2], along, axes[-1]))
    return [replace(node, operation=Compute(Formula(axes, cast(total, node.dtype))))]


def _is_long_softmax(node: Node) -> bool:
    is_long = type(node.operation) is Softmax and typical(node.shape[-1]) >= _LONG
    return is_long and typical(product(node.shape[:-1])) < _FEW_SOFTMAX_ROWS


def _as_formulas(node: Node) -> list[Node]:
    assert isinstance(node.operation, Softmax)
    x, along = node.operation.x, Axis("r", node.shape[-1])
    rows = x.axes[:-1]

    def statistic(op: ReduceOp, element: Value) -> Node:
        operation, name = Compute(Formula(rows, reduce(op, [along], element))), f"{node.name} {op}"
        return replace(
            node, name=name, dtype=element.dtype, shape=node.shape[:-1], operation=operation, keeps_precision=True
        )

    largest = statistic("max", x(*rows, along))
    summed = statistic("add", apply("exp", x(*rows, along) - largest.formula(*rows)))
    share = apply("exp", x.value - largest.formula(*rows)) * (1 / summed.formula(*rows))
    return [largest, summed, replace(node, operation=Compute(Formula(x.axes, cast(share, node.dtype))))]


def _outermost(term: Term) -> Iterator[Reduce]:
    seen, pending = set(), [term]
    while pending:
        if isinstance(part := pending.pop(), Reduce):
            yield part
        elif part not in seen:
            seen.add(part)
            pending += part.children


def _parts(node: Node, name: str, reduction: Reduce, rows: list[Axis]) -> Node:
    count = max(at for at in range(len(reduction.axes)) if points(reduction.axes[at:]) >= _SHORTEST_PART)
    outer, inner, body = [*reduction.axes[:count]], [*reduction.axes[count:]], reduction.body
    if points(inner[:1]) > 2 * _PART:
        whole = inner[0]
        size = next((each for each in range(_PART, _PART // 3, -16) if whole.extent.divisor % each == 0), _PART)
        outer.append(Axis(f"{whole.name}_part", ceil_divide(whole.extent, size)))
        inner[0] = Axis(f"{whole.name}_step", as_index(size))
        position = outer[-1].index * size + inner[0]
        real = inside(position, whole.extent)
        body = where(real, guarded(substitute(body, {whole: position}), real), reduction.neutral)
    named = Formula((*outer, *rows), reduce(reduction.op, inner, body))
    axes = axes_of(named.shape)
    operation = Compute(Formula(axes, named(*axes)))
    return replace(node, name=name, dtype=reduction.dtype, shape=named.shape, operation=operation, keeps_precision=True)
