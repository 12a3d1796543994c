"""Pads the rows of a GEMM's left operand to a stride that the target reads faster."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import ONE, Axis, Index, dense_strides, flatten, lies_below
from buildtool.compiler.ir.kernel import Gemm, Store
from buildtool.compiler.ir.loop_program import LoopProgram
from buildtool.compiler.ir.program import Buffer
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.term import walk
from buildtool.compiler.ir.value import Load
from buildtool.compiler.lowering.rules import Rules


def pad_strides(program: LoopProgram, rules: Rules) -> None:
    accesses: dict[str, list[Load | Store]] = defaultdict(list)
    for nest in program.nests:
        for part in walk(nest.body):
            if isinstance(part, Load | Store):
                accesses[part.buffer].append(part)
    dense = {
        name
        for nest in program.nests
        if nest.body.operands and not nest.body.axes
        for name in nest.body.buffers_touched
    }
    operands = (nest.body.left.buffer for nest in program.nests if isinstance(nest.body, Gemm))
    for buffer in map(program.buffers.__getitem__, dict.fromkeys(operands)):
        if (
            buffer.role != "scratch"
            or buffer.name in program.pinned
            or buffer.name in dense
            or not (padded := _padded(buffer, rules))
        ):
            continue
        if all(is_no_harder(access, buffer, padded) for access in accesses[buffer.name]):
            program.buffers[buffer.name] = padded


def _padded(buffer: Buffer, rules: Rules) -> Buffer | None:
    wide = [at for at, extent in enumerate(buffer.shape) if extent is not ONE]
    order = sorted(wide, key=lambda at: (buffer.strides[at] is ONE, -typical(buffer.strides[at])))
    if len(order) < 2 or (width := buffer.shape[order[-1]].constant) is None:
        return None
    size = dtypes.BYTES[buffer.dtype]
    extra = rules.row_padding(width * size)
    shape = tuple(extent + extra // size * (at == order[-1]) for at, extent in enumerate(buffer.shape))
    units = [at for at in range(len(shape)) if at not in wide]
    return replace(buffer, shape=shape, strides=dense_strides(shape, [*units, *order])) if extra else None


def is_no_harder(access: Load | Store, before: Buffer, after: Buffer) -> bool:
    """An access that runs on from one row into the next relies on their having no gap."""
    dimensions = zip(access.index, before.shape, before.strides, after.strides, strict=True)
    within = all(lies_below(at, extent) for at, extent, old, new in dimensions if old is new)
    return within and _compounds(flatten(access.index, after.strides)) <= _compounds(
        flatten(access.index, before.strides)
    )


def _compounds(offset: Index) -> set[object]:
    return {atom for atom in offset.atoms if atom.free_axes and not isinstance(atom, Axis)}
