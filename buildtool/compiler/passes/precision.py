"""Decides which float32 tensors a 16-bit precision narrows. Only storage changes: arithmetic stays in float32."""

from __future__ import annotations

import math

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Compute, Function, Node, Source, Update, every_node
from buildtool.compiler.ir.index import ONE
from buildtool.compiler.ir.term import find
from buildtool.compiler.ir.value import Apply, Const

_STORAGE = {"bf16": "bfloat16", "fp16": "float16"}


def storage_dtypes(function: Function, precision: str) -> dict[str, str]:
    """The dtype in which each node is kept.

    Only what follows from a parameter or a float input is narrowed. Positions, rotary angles and masks come from
    integers and buffers: they are small, and 16 bits would ruin them.
    """
    storage = {node.name: node.dtype for node in every_node(function.nodes)}
    if (narrow := _STORAGE.get(precision)) is None:
        return storage
    learned: set[str] = set()
    too_large: set[str] = set()
    for node in every_node(function.nodes):
        operation = node.operation
        role = operation.role if isinstance(operation, Source) else None
        if not dtypes.is_float(node.dtype):
            continue
        if role in ("parameter", "input", "state") or not learned.isdisjoint(operation.buffers_read):
            learned.add(node.name)
        if _may_overflow(node, narrow, too_large):
            too_large.add(node.name)
        is_vector = sum(extent is not ONE for extent in node.shape) < 2 and role in ("parameter", "state")
        exempt = node.keeps_precision or node.name in too_large or role == "input" or is_vector
        if node.dtype == "float32" and node.name in learned and not exempt:
            storage[node.name] = narrow
    return storage


def _may_overflow(node: Node, narrow: str, too_large: set[str]) -> bool:
    """Whether the node may hold a mask's `finfo(float32).min`, which would round to infinity."""
    if not isinstance(node.operation, Compute | Update) or any(a.op == "exp" for a in find(Apply, node.operation)):
        return False
    literals = (abs(part.value) for part in find(Const, node.operation) if dtypes.is_float(part.dtype))
    beyond = any(dtypes.LARGEST_FINITE[narrow] < literal < math.inf for literal in literals)
    return beyond or not too_large.isdisjoint(node.operation.buffers_read)
