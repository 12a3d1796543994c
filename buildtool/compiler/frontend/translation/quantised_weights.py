"""Weights that came quantised, as nodes of the graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from buildtool.compiler.frontend.loading.lazy_weights import LazyWeight
from buildtool.compiler.frontend.loading.steps import Steps
from buildtool.compiler.frontend.translation.builder import Builder, Tensor, formula_of
from buildtool.compiler.ir.graph import Dequantise, Function, Node, Region
from buildtool.compiler.ir.grids import OnGrid
from buildtool.compiler.ir.index import Index, as_index
from buildtool.compiler.ir.term import Term, find, rewrite
from buildtool.compiler.ir.value import Apply, Load, Value, cast, const, from_index, indirect
from buildtool.compiler.passes.grids import ORDER, PLACES

AddSource = Callable[[torch.Tensor, str], Tensor]


def dequantised(b: Builder, name: str, steps: Steps, weight: LazyWeight, source: AddSource) -> Tensor:
    is_transposed, dtype = not weight.is_whole, str(weight.dtype).removeprefix("torch.")
    codes, scales = source(steps.codes, f"{name} codes"), source(steps.scales, f"{name} scales")
    zeros = None if steps.zeros is None else source(steps.zeros, f"{name} zeros").formula

    def step(*i: Index) -> Value:
        if steps.kind != "int4":
            return codes(*i)
        return codes(*i[:-1], i[-1] // 2) >> cast(from_index(i[-1] % 2 * 4), "uint8") & 15

    operation = Dequantise(formula_of(steps.shape, step), scales.formula, zeros, steps.format, "in 16 bits")
    shape = tuple(map(as_index, steps.shape))
    stored = b.nodes.setdefault(name, Node(name, dtype, shape, operation)).formula
    places = None
    if steps.order is not None:
        stem = min(source(steps.order, name + ORDER).formula.buffers_read).removesuffix(ORDER)
        places = source(steps.places, stem + PLACES)

    def element(*i: Index) -> Value:
        *rows, column = i[::-1] if is_transposed else i
        return stored(*rows, indirect(places(column), shape[-1]) if places else column)

    return Tensor(dtype, formula_of(shape[::-1] if is_transposed else shape, element))


def without_idle_zero_points(function: Function, weights: Mapping[str, torch.Tensor]) -> Function:
    """Symmetric weights come with a tensor of zeros, which would keep them from the 8-bit GEMMs."""

    def simplified(part: Term) -> Term:
        if not isinstance(part, OnGrid):
            return part
        zero = part.zero.arguments[0] if isinstance(part.zero, Apply) and part.zero.op == "cast" else part.zero
        is_idle = isinstance(zero, Load) and zero.buffer in weights and not weights[zero.buffer].any()
        return part.with_field("zero", const(0, "float32")) if is_idle else part

    def changed(node: Node) -> Node:
        has_grid = not isinstance(node.operation, Region) and find(OnGrid, node.operation)
        return replace(node, operation=rewrite(node.operation, simplified)) if has_grid else node

    return replace(function, nodes=tuple(map(changed, function.nodes)))
