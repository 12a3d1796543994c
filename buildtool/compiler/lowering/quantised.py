"""Linear layers in int8: weights are scaled for each output channel, and activations for each row as they arrive."""

from __future__ import annotations

from buildtool.compiler.ir.graph import Node, Origin
from buildtool.compiler.ir.index import ONE, Axis, Index, ceil_divide
from buildtool.compiler.ir.kernel import Loop, Store
from buildtool.compiler.ir.value import TRUE, Formula, Value, apply, cast, guarded, inside, reduce, where
from buildtool.compiler.lowering.context import Context
from buildtool.compiler.lowering.draft import Nest, contents

LARGEST = 127
UNSIGNED_ZERO = 128
_TINY = 1e-30  # keeps a row of zeros from being divided by zero
_DEPTH_MULTIPLE = 16


def padded_depth(depth: Index) -> Index:
    """Integer products take several elements at a time, and a GPU wants rows on 16-byte boundaries."""
    return ceil_divide(depth, _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE


def _scale(x: Formula) -> Value:
    *rows, last = x.axes
    along = Axis("r", last.extent)
    return apply("max", reduce("max", [along], apply("abs", x(*rows, along))), _TINY) / LARGEST


def _steps(x: Formula, scale: Value, zero: int) -> Formula:
    """`x / scale` as whole float32 numbers, padded with zeros."""
    *rows, last = x.axes
    padded = Axis(last.name, padded_depth(last.extent))
    real = inside(padded, last.extent)
    whole = apply("rint", where(real, guarded(x(*rows, padded), real), 0) * (1 / scale))
    whole = whole + zero if zero else whole
    return Formula((*rows, padded), apply("min", apply("max", whole, zero - LARGEST), zero + LARGEST))


def quantise_weight(context: Context, weight: Formula) -> tuple[Formula, Formula, Formula]:
    """The steps, the scale of each output channel, and the sum of its steps."""
    channel, _ = weight.axes
    scales = context.stage(Formula((channel,), _scale(weight)), "float32")
    steps = _steps(weight, scales(channel), 0)
    along = Axis("r", steps.shape[1])
    sums = context.stage(Formula((channel,), reduce("add", [along], steps(channel, along))), "float32")
    return Formula(steps.axes, cast(steps.value, "int8")), scales, sums


def quantise_rows(context: Context, node: Node, x: Formula, dtype: str) -> tuple[Formula, Formula]:
    """The steps and the scale of each row, from one kernel. Layers that read the same rows share it."""
    draft, name = context.draft, f"{context.draft.name} quantised {x.digest}"
    if name not in draft.buffers:
        scale = _scale(x)
        steps = _steps(x, scale, UNSIGNED_ZERO if dtype == "uint8" else 0)
        draft.allocate(name, dtype, steps.shape)
        draft.allocate(f"{name} scales", "float32", x.shape[:-1])
        index = tuple(axis.index for axis in steps.axes)
        stores = (
            Store(name, index, cast(steps.value, dtype), TRUE, "set"),
            Store(f"{name} scales", index[:-1], scale, TRUE, "set"),
        )
        axes = tuple(axis for axis in steps.axes if axis.extent is not ONE)
        draft.nests.append(
            Nest(Loop(axes, False, stores), (Origin("quantise", node.origin.module, node.origin.source),))
        )
    return contents(draft.buffers[name]), contents(draft.buffers[f"{name} scales"])
