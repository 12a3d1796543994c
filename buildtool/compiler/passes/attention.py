"""Recognises attention that was written out as a matmul, a softmax and another matmul."""

from __future__ import annotations

from dataclasses import replace

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Attend, Compute, Function, MatMul, Node, SafeSoftmax, Softmax
from buildtool.compiler.ir.index import Index, dense_strides, flatten, product, unflatten
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import (
    TRUE,
    Apply,
    Const,
    Formula,
    Load,
    Reduce,
    Slot,
    Value,
    axes_of,
    inline,
    load,
    replace_terms,
)
from buildtool.compiler.passes.editing import edited, readers_of


def recognise_attention(function: Function) -> Function:
    nodes = {node.name: node for node in function.nodes}
    read_once = {name for name, readers in readers_of(function).items() if len(readers) == 1}
    added, views = [], {}
    for node in function.nodes:
        if attend := _match(node, nodes, read_once):
            shape = (*attend.query.shape[:3], node.shape[-1])
            fused = replace(
                node,
                name=f"{node.name} attention",
                shape=shape,
                operation=attend,
                origin=replace(node.origin, operator="attention"),
            )
            *batch, row, column = axes = axes_of(node.shape)
            outer = flatten(batch[:-1], dense_strides(node.shape[:-3]))
            added.append(fused)
            views[node.name] = Formula(axes, load(fused.name, node.dtype, (outer, batch[-1], row, column)))
    return edited(function, added, views) if added else function


def _match(node: Node, nodes: dict[str, Node], read_once: set[str]) -> Attend | None:
    second = node.operation
    if not isinstance(second, MatMul) or dtypes.computed_as(node.dtype) != "float32" or node.shape[-1].symbols:
        return None
    *batch_shape, queries, keys = second.left.shape
    axes = outer, head, row, key = axes_of((product(batch_shape[:-1]), batch_shape[-1], queries, keys))
    batch = (*unflatten(outer, batch_shape[:-1]), head.index)
    shares = second.left(*batch, row, key)
    if not isinstance(shares, Load) or shares.buffer not in read_once or shares.buffer in second.right.buffers_read:
        return None
    softmax = nodes[shares.buffer].operation
    if not isinstance(softmax, Softmax) or softmax.x.shape[-1] is not keys or not _ends_with(shares, key.index):
        return None

    score = softmax.x(*shares.index)
    while private := _private_formulas(score, nodes, read_once):
        score = inline(score, private)
    matmuls = [part for part in find(Load, score) if isinstance(nodes[part.buffer].operation, MatMul)]
    for matmul_load in matmuls:
        first = nodes[matmul_load.buffer].operation
        assert isinstance(first, MatMul)
        rest = replace_terms(score, {matmul_load: Slot("product", ())})
        depth = first.left.shape[-1]
        alone = matmul_load.buffer in read_once and matmul_load.buffer not in rest.buffers_read
        if alone and not depth.symbols and _ends_with(matmul_load, row.index, key.index):
            leading = matmul_load.index[:-2]
            # Axes of these shapes are named alike, so the batch indices still mean the same.
            query, keyed, valued = (
                axes_of((outer.extent, head.extent, length, size))
                for length, size in ((queries, depth), (keys, depth), (keys, node.shape[-1]))
            )
            left, left_scale = _unscaled(first.left(*leading, query[2], query[3]), nodes, read_once)
            right, right_scale = _unscaled(first.right(*leading, keyed[3], keyed[2]), nodes, read_once)
            if (scale := left_scale * right_scale) != 1:
                rest = replace_terms(score, {matmul_load: Slot("product", ()) * scale})
            return Attend(
                Formula(query, left),
                Formula(keyed, right),
                Formula(valued, second.right(*batch, valued[2], valued[3])),
                Formula(axes, rest),
                "zeros" if isinstance(softmax, SafeSoftmax) else "plain",
            )
    return None


def _unscaled(element: Value, nodes: dict[str, Node], read_once: set[str]) -> tuple[Value, float]:
    """An operand without its constant factor, which would cost a copy of it, and that factor."""
    if isinstance(element, Load) and element.guard is TRUE and element.buffer in read_once:
        node = nodes[element.buffer]
        match node.operation.formula(*element.index) if isinstance(node.operation, Compute) else None:
            case Apply("mul" | "div" as op, (Load() as plain, Const(factor))) if 1e-3 < factor < 1e3:
                if nodes[plain.buffer].dtype == node.dtype:
                    return plain, factor if op == "mul" else 1 / factor
    return element, 1


def _ends_with(element: Load, *last: Index) -> bool:
    """Whether the load's last indices are these, and the others do not vary with them."""
    leading, varying = element.index[: -len(last)], frozenset().union(*(index.free_axes for index in last))
    separate = all(varying.isdisjoint(index.free_axes) for index in leading)
    return element.guard is TRUE and element.index[-len(last) :] == last and separate


def _private_formulas(score: Value, nodes: dict[str, Node], read_once: set[str]) -> dict[str, Formula]:
    """The pointwise nodes between a matmul and `score`."""

    def leads_to_product(name: str) -> bool:
        operation = nodes[name].operation
        if name not in read_once or not isinstance(operation, Compute) or find(Reduce, operation):
            return name in read_once and isinstance(operation, MatMul)
        return any(leads_to_product(read) for read in operation.buffers_read)

    operations = {name: nodes[name].operation for name in score.buffers_read if leads_to_product(name)}
    return {name: operation.formula for name, operation in operations.items() if isinstance(operation, Compute)}
