"""Tensors of positions whose range is known, and permutations whose inverse is."""

from __future__ import annotations

from buildtool.compiler.frontend.translation.builder import Builder, Element, Tensor, view
from buildtool.compiler.ir.graph import Update, Write
from buildtool.compiler.ir.index import Index, Indirect
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import TRUE, Formula, Load, axes_of, from_index, indirect


def below(positions: Tensor, extent: Index) -> Tensor:
    """The same positions as indices, so that the simplifier knows their range and drops the checks on them."""
    return view(positions, positions.shape, lambda *i: from_index(indirect(positions(*i), extent)))


def order_by_rank(b: Builder, x: Tensor, rank: Element) -> Tensor:
    """The permutation of each row of `x` that takes every element to its `rank`."""
    ranks, axes = b.compute(x.shape, "int64", rank), axes_of(x.shape)
    place = *(axis.index for axis in axes[:-1]), indirect(ranks(*axes), x.shape[-1])
    return b.add(Update(None, (Write(axes, place, from_index(axes[-1]), TRUE, "set"),)), x.shape, "int64")


def inverse_of(b: Builder, order: Tensor) -> Tensor | None:
    """The ranks, if `order` is all of what `order_by_rank` made. A scatter along it is a gather along them."""
    for load in find(Load, order.formula)[:1] if find(Indirect, order.formula) else ():
        node = b.nodes[load.buffer]
        if not isinstance(node.operation, Update) or node.operation.base or len(node.operation.writes) != 1:
            continue
        (write,), whole = node.operation.writes, Tensor(node.dtype, node.formula)
        if write.axes and write.value is from_index(write.axes[-1]) and order == below(whole, node.shape[-1]):
            return Tensor("int64", Formula(write.axes, from_index(write.index[-1])))
    return None
