"""Graphs, programs and tunings as JSON. The same object always gives the same bytes."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from buildtool.compiler.ir import graph, grids, index, kernel, program, value, weight_formats
from buildtool.compiler.ir.term import deep_recursion

_CLASSES = {
    name: member
    for module in (index, value, weight_formats, grids, graph, kernel, program)
    for name, member in vars(module).items()
    if isinstance(member, type) and dataclasses.is_dataclass(member)
}


@deep_recursion()
def dumps(root: Any) -> str:
    """A list of records, each after those that it refers to, so that shared terms are written once."""
    records: list[str] = []
    numbers: dict[str, int] = {}
    encoded: dict[int, dict[str, int]] = {}

    def encode(item: Any) -> Any:
        if isinstance(item, tuple):
            return [encode(part) for part in item]
        if isinstance(item, float) and not math.isfinite(item):
            return {"float": repr(item)}
        if not dataclasses.is_dataclass(item):
            return item
        if id(item) not in encoded:
            fields = [encode(getattr(item, field.name)) for field in dataclasses.fields(item)]
            record = json.dumps([type(item).__name__, *fields], separators=(",", ":"))
            if record not in numbers:
                numbers[record] = len(records)
                records.append(record)
            encoded[id(item)] = {"at": numbers[record]}
        return encoded[id(item)]

    encode(root)
    return "[\n" + ",\n".join(records) + "\n]\n"


def loads(text: str, *others: type) -> Any:
    """`others` are the classes from outside the IR that the text may hold."""
    classes = _CLASSES | {kind.__name__: kind for kind in others}
    built: list[Any] = []

    def decode(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(decode(part) for part in item)
        if isinstance(item, dict):
            return float(item["float"]) if "float" in item else built[item["at"]]
        return item

    for kind, *fields in json.loads(text):
        built.append(classes[kind](*map(decode, fields)))
    return built[-1] if built else None
