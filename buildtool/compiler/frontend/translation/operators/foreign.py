"""A custom operator written in C. Its tensors are copied into contiguous arrays, and the host calls it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from buildtool.compiler.frontend.translation.builder import UNBOUNDED, Builder, Tensor, Unsupported, filled, view
from buildtool.compiler.ir.graph import Foreign
from buildtool.compiler.ir.index import Index, as_index, maximum, product
from buildtool.compiler.ir.value import const

_LEAST_ROOM = 4096  # along a size from data that has no stated bound


def call_c(function: str, source: str, schema: Any, b: Builder, *arguments: Any, **keywords: Any) -> Any:
    """A size from data is one more result. The tensors that have it get room for its largest value."""
    if schema.is_mutable or not (outlines := b.call.outlines()):
        raise Unsupported("a C function that changes an argument or returns no tensor; return the new values")
    given = dict(zip((parameter.name for parameter in schema.arguments), arguments, strict=False)) | keywords
    ranges = [size for _, sizes in outlines for size in sizes if isinstance(size, tuple)]
    low, room = max(ranges[0][0], 0) if ranges else 0, as_index(ranges[0][1] if ranges else 0)
    if room.bounds[1] >= UNBOUNDED:
        counts = (product(each.shape) for each in given.values() if isinstance(each, Tensor))
        room = functools.reduce(maximum, counts, as_index(_LEAST_ROOM))

    def shape(sizes: Sequence[Index | tuple[int, int]], unknown: Index) -> list[Index]:
        return [unknown if isinstance(size, tuple) else size for size in sizes]

    results = [b.variable(filled(shape(sizes, room), dtype, 0)) for dtype, sizes in outlines]
    counted = [b.variable(filled((), "int64", 0))] if ranges else []
    passed = [_passed(b, each, given.get(each.name, each.default_value)) for each in schema.arguments]
    b.add(Foreign(function, source, (*(result.formula for result in (*results, *counted)), *passed)), (0,), "bool")
    if ranges:
        count = b.measure(counted[0](), low, room, f"the C function {function} gave a size outside {low} to {room}")
        results = [view(each, shape(sizes, count), each) for each, (_, sizes) in zip(results, outlines, strict=True)]
    return results if len(results) > 1 else results[0]


def _passed(b: Builder, parameter: Any, value: Any) -> Any:
    kind = str(parameter.type)
    if kind == "Tensor" and isinstance(value, Tensor):
        return b.variable(value).formula
    if kind in ("int", "SymInt", "bool") and isinstance(value, int | Index):
        return as_index(value)
    if kind == "float" and isinstance(value, int | float):
        return const(value, "float64")
    raise Unsupported(f"its argument {parameter.name}: a C function takes tensors, ints, bools and constant floats")
