"""Grouped linear layers, as in MegaBlocks: the experts' runs of rows are cut into pieces, one GEMM's groups."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from buildtool.compiler.ir.graph import GroupedLinear, Node, Origin
from buildtool.compiler.ir.index import ONE, ZERO, Axis, Index, Indirect, Shape, as_index, ceil_divide, minimum
from buildtool.compiler.ir.kernel import GroupedGemm, Store, result_slot
from buildtool.compiler.ir.loop_program import contents
from buildtool.compiler.ir.term import find, substitute
from buildtool.compiler.ir.value import (
    TRUE,
    Formula,
    Load,
    Value,
    apply,
    cast,
    const,
    from_index,
    guarded,
    indirect,
    inside,
    non_negative,
    reduce,
    where,
)
from buildtool.compiler.ir.weight_formats import Dequantised
from buildtool.compiler.lowering import quantised
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.matmul import (
    choose_operands,
    gemm_axes,
    packed_operand,
    quantisation_of,
    suits_gemm,
    summed,
)
from buildtool.compiler.lowering.weight_only import weight_only_operands

_RUN, _FIRST_ROW, _ROWS = _FIELDS = range(3)  # of a group, in the table of groups


@dataclass(frozen=True)
class _Runs:
    """The experts' runs of rows, and then one more for the rows that are left."""

    ends: Formula
    rows: Index

    @property
    def experts(self) -> Index:
        return self.ends.shape[0]

    def end(self, run: Index) -> Value:
        is_expert = non_negative(self.experts - 1 - run)
        return where(is_expert, cast(guarded(self.ends(run), is_expert), "int64"), from_index(self.rows))

    def start(self, run: Index) -> Value:
        return cast(guarded(self.ends(run - 1), non_negative(run - 1)), "int64")

    def count(self, holds: Callable[[Index], Value]) -> Value:
        """Of the experts' runs."""
        run = Axis("run", self.experts)
        return cast(reduce("add", [run], cast(holds(run.index), "int32")), "int64")

    @property
    def are_valid(self) -> Value:
        def is_bad(run: Index) -> Value:
            return (self.end(run) < self.start(run)) | (self.end(run) > from_index(self.rows))

        return apply("eq", self.count(is_bad), 0)


def lower_grouped_linear(context: Context, node: Node, linear: GroupedLinear) -> None:
    (experts, columns, depths), rows = linear.weight.shape, linear.x.shape[0]
    runs = _Runs(linear.ends, rows)
    if not suits_gemm(context, node, depths, experts):
        _sum_by_rows(context, node, linear, runs)
        return
    height = context.rules.rows_in_group
    table = context.stage(_table_of_groups(runs, height), "int32", origin=node.origin)
    _check(context, node, Formula(table.axes, table.value >= 0))

    quantisation, narrow = quantisation_of(context, node, linear.weight), context.whole_rows.get(linear.weight)
    depths = quantised.padded_depth(depths) if quantisation else depths
    group, row, column, tap, depth = gemm_axes(table.shape[0], minimum(rows, height), columns, ONE, depths)
    run, first_row, count = (cast(table(group, field), "int64") for field in _FIELDS)
    matrix, rows_end = indirect(run, experts), indirect(count, as_index(height + 1))
    own_row, is_real = indirect(first_row + from_index(row), rows), non_negative(rows_end - 1 - row)
    x, x_row = _source_of_rows(context, linear.x, own_row)

    expert = Axis("expert", experts)
    result: Value = result_slot(group, row, column)
    if quantisation:
        operands = context.rules.quantised_operands(quantisation)
        x, row_scales = quantised.quantise_rows(context, node, x, operands.left)
        steps, scales, sums = quantised.quantise_weight(context, _stacked(linear.weight), operands.right)
        channel, weight = matrix * columns + column, steps(expert.index * columns + column, depth)
        result = result - sums(channel) * quantised.UNSIGNED_ZERO if operands.left == "uint8" else result
        result = result * scales(channel) * row_scales(*x_row)
    else:
        operands = choose_operands(context, node, depths)
        operands = weight_only_operands(context, node, narrow, operands) if narrow else operands
        x, weight = context.operand(x, operands.left), linear.weight(expert, column, depth)
    left = x(*x_row, depth)
    packed = weight if narrow else packed_operand(context, Formula((expert, column, tap, depth), weight), operands)
    right = substitute(packed, {expert: matrix})
    assert isinstance(left, Load) and isinstance(right, Load | Dequantised)

    context.allocate(node)
    value = cast(where(run < from_index(experts), result, 0), node.dtype)
    stores = (Store(node.name, (own_row, column.index), value, is_real, "set"),)
    gemm = group, row, column, tap, depth, left.with_field("guard", is_real), right, operands.arithmetic, stores
    typical_rows = minimum(ceil_divide(rows, experts), height)
    context.anchor(node, GroupedGemm(*gemm, rows_end, typical_rows, matrix, experts))


def _table_of_groups(runs: _Runs, height: int) -> Formula:
    """Each group's run, first row and number of rows. All are -1 if the runs are not valid.

    A run's groups follow from where it starts, so no scan is needed, at the price of some empty groups. Run `r` has
    those from `start // height + r` on. With few rows it takes fewer groups to give each piece its first row's number.
    """
    spaced = runs.rows // height + runs.experts + 1
    group, field = Axis("i0", minimum(runs.rows, spaced)), Axis("i1", as_index(len(_FIELDS)))
    by_row, number = non_negative(spaced - runs.rows), from_index(group)

    def first_group(start: Value, run: Value) -> Value:
        return where(by_row, start, apply("quotient", start, height) + run)

    run = runs.count(lambda earlier: first_group(runs.end(earlier), from_index(earlier + 1)) <= number)
    start, end = (edge(indirect(run, runs.experts + 1)) for edge in (runs.start, runs.end))
    skipped = (number - first_group(start, run)) * where(by_row, const(1, "int64"), height)
    left = apply("min", apply("max", end - start - skipped, 0), height)
    count = where(apply("eq", apply("rest", skipped, height), 0), left, 0)
    entry = where(inside(field.index - _RUN, 1), run, where(inside(field.index - _ROWS, 1), count, start + skipped))
    return Formula((group, field), cast(where(runs.are_valid, entry, -1), "int32"))


def _check(context: Context, node: Node, holds: Formula) -> None:
    message = "the ends of a grouped matmul's groups must not fall, and must lie within its rows"
    flag = context.program.allocate(context.flag(f"{node.name} ends", node, message), "int32", (ONE,), role="flag")
    store = Store(flag.name, (ZERO,), const(1, "int32"), ~holds.value, "set")
    context.program.loop(holds.axes, store, Origin("check", node.origin.module, node.origin.source))


def _source_of_rows(context: Context, x: Formula, row: Index) -> tuple[Formula, Shape]:
    """A tensor and an index for one row of `x`. Rows that are looked up are read where they are, without a copy."""
    element = x.value
    if isinstance(element, Load) and element.guard is TRUE and find(Indirect, element):
        *leading, last = element.index
        source = contents(context.program.buffers[element.buffer])
        is_whole_row = last is x.axes[1].index and source.shape[-1] is x.shape[1]
        if is_whole_row and not any(x.axes[1] in at.free_axes for at in leading):
            return source, tuple(substitute(at, {x.axes[0]: row}) for at in leading)
    return x, (row,)


def _stacked(weight: Formula) -> Formula:
    """All the experts' output channels, as one matrix."""
    experts, columns, _ = weight.shape
    channel, depth = Axis("channel", experts * columns), weight.axes[2]
    return Formula((channel, depth), weight(channel.index // columns, channel.index % columns, depth))


def _sum_by_rows(context: Context, node: Node, linear: GroupedLinear, runs: _Runs) -> None:
    row = Axis("i0", runs.rows)
    run_of = context.stage(Formula((row,), runs.count(lambda run: runs.end(run) <= from_index(row))), "int64")
    _check(context, node, Formula((), runs.are_valid))

    def term(at: Index, column: Index, depth: Index) -> Value:
        has_expert = run_of(at) < from_index(runs.experts)
        weight = guarded(linear.weight(indirect(run_of(at), runs.experts), column, depth), has_expert)
        return where(has_expert, linear.x(at, depth) * weight, 0)

    summed(context, node, linear.x.shape[1:], term)
