"""Finds out whether a server may run several requests in one call, and pad them to one length.

Two kinds of evidence must agree. The graph must have no operation that reads across rows, which covers those that
matter only for rare values. And eager must give each row the same result alone, which covers the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from buildtool.compiler.frontend.eager.examples import Sizes, dims_of, example_inputs, odd_sizes
from buildtool.compiler.frontend.eager.model import EagerModel
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest
from buildtool.compiler.ir import graph as ir
from buildtool.compiler.ir.index import Binary, Index, Indirect, Symbol
from buildtool.compiler.ir.term import Term, find, walk
from buildtool.compiler.ir.value import FromIndex, NonNegative, Reduce
from buildtool.compiler.options import Dim, Extent

MASK = "attention_mask"
_MOST_DIFFERENCE = 3e-5  # relative L2. Eager's sums change their order with the sizes
_PADDING = 23  # tokens

Tensors = Mapping[str, torch.Tensor]


class _NotShown(Exception):
    pass


def batching_of(eager: EagerModel, request: ExportRequest, graph: ir.Graph) -> dict[str, dict[str, Any]]:
    """For each entry, its fields in the manifest."""
    found: dict[str, dict[str, Any]] = {}
    for entry in request.entries:
        fields = found[entry.name] = {}
        try:
            evidence = _Evidence(eager, entry, dims_of(entry, request.dims), graph)
            fields["batch_dim"] = evidence.independent_rows()
            fields["padding"] = evidence.harmless_padding()
        except _NotShown as reason:
            fields["why_not_padded" if fields else "why_not_batched"] = str(reason)
    return found


class _Evidence:
    def __init__(self, eager: EagerModel, entry: EntryRequest, dims: list[Dim], graph: ir.Graph) -> None:
        self._eager, self._entry, self._dims = eager, entry, {dim.name: dim for dim in dims}
        self._functions = [function for function in graph.functions if function.entry == entry.name]
        self._small = odd_sizes(dims, (3, 7, 5))
        if any(function.mutations for function in self._functions) or entry.loss:
            raise _NotShown("a call changes state or an input, or returns gradients")

    def independent_rows(self) -> str:
        first = self._entry.tensors[0].shape[:1]
        batch = self._dims.get(first[0].dim or "") if first else None
        if batch is None or batch.min > 1 or batch.multiple_of > 1 or batch.max < 2:
            raise _NotShown("the first axis is not a dim that takes every size from 1")
        self._batch = batch.name
        if any(axes != [0] for axes in self._axes(batch.name).values()):
            raise _NotShown(f"an input or an output does not have '{batch.name}' as its first axis, and there alone")
        for function in self._functions:
            for node in _crossing(function, batch.name):
                raise _NotShown(f"{node.origin.operator or node.name} reads across the rows of '{batch.name}'")
        for rows in {self._small[batch.name], *([batch.max] if self._size_matters(batch.name) else [])}:
            inputs = example_inputs(self._entry, self._small | {batch.name: rows}, 0)
            together = self._run(inputs)
            for row in (slice(0, 1), slice(rows - 1, rows)):
                alone = self._run({name: value[row] for name, value in inputs.items()})
                _require_same(alone, {name: value[row] for name, value in together.items()}, "the other rows")
        return batch.name

    def harmless_padding(self) -> dict[str, Any]:
        """On the right, with zeros in the mask."""
        mask = next((tensor.shape for tensor in self._entry.tensors if tensor.name == MASK), ())
        if len(mask) != 2 or (dim := self._dims.get(mask[1].dim or "")) is None:
            raise _NotShown(f"it has no {MASK} of a dynamic length")
        axes, pad = self._axes(dim.name), getattr(getattr(self._eager.model, "config", None), "pad_token_id", None)
        padded = [tensor.name for tensor in self._entry.tensors if axes[tensor.name]]
        if any(axes[name] != [1] for name in padded) or any(-1 in each for each in axes.values()):
            raise _NotShown(f"a shape is computed from '{dim.name}'")
        values = {name: max(pad, 0) if name == "input_ids" and isinstance(pad, int) else 0 for name in padded}
        short = min(self._small[dim.name], dim.max - dim.multiple_of)
        if short < max(dim.min, 1):
            raise _NotShown(f"'{dim.name}' has one size")
        longer = min(short + _PADDING * dim.multiple_of, dim.max)
        for length in {longer, *([dim.max] if self._size_matters(dim.name) else [])}:
            inputs = self._with_masks(self._small | {self._batch: 2, dim.name: short})
            plain = self._run(inputs)
            for name, value in values.items():
                shape = (2, length - short, *inputs[name].shape[2:])
                inputs[name] = torch.cat([inputs[name], inputs[name].new_full(shape, value)], 1)
            cropped = {
                name: value[
                    tuple(slice(short if axis in axes[f"output {name}"] else None) for axis in range(value.ndim))
                ]
                for name, value in self._run(inputs).items()
            }
            _require_same(plain, cropped, "padding")
        return {"dim": dim.name, "mask": MASK, "values": values}

    def _with_masks(self, sizes: Sizes) -> dict[str, torch.Tensor]:
        """A whole row, and one that its caller has padded already."""
        inputs = example_inputs(self._entry, sizes, 1)
        inputs[MASK] = torch.ones_like(inputs[MASK])
        inputs[MASK][1, max(inputs[MASK].shape[1] // 2, 1) :] = 0
        return inputs

    def _axes(self, dim: str) -> dict[str, list[int]]:
        """For each tensor, the axes whose size is the dim; and -1 for each whose size is computed from it."""
        axes = {
            tensor.name: [
                axis if extent == Extent(dim, 1, 0) else -1
                for axis, extent in enumerate(tensor.shape)
                if dim in extent.dims
            ]
            for tensor in self._entry.tensors
        }
        for function in self._functions:
            for result in function.outputs:
                axes[f"output {result.name}"] = [
                    axis if isinstance(size.atom, Symbol) and size.atom.name == dim else -1
                    for axis, size in enumerate(result.formula.shape)
                    if _has(size, dim) or any(symbol.from_data for symbol in size.symbols)
                ]
        if any(function.when and _has(function.when.holds, dim) for function in self._functions):
            raise _NotShown(f"the model branches on '{dim}'")
        return axes

    def _size_matters(self, dim: str) -> bool:
        """Whether a value is computed from the size itself, as in `x * (len(x) > 16)`."""
        roots = [node.operation for function in self._functions for node in ir.every_node(function.nodes)]
        roots += [result.formula for function in self._functions for result in function.outputs]  # type: ignore[misc]
        return any(_names(term.index, dim) for term in walk(*roots) if isinstance(term, FromIndex | NonNegative))

    def _run(self, inputs: Tensors) -> dict[str, np.ndarray]:
        try:
            outputs = self._eager.run(self._entry.name, {name: value.clone() for name, value in inputs.items()})
            return {name: value.copy() for name, value in outputs.items()}
        except Exception as error:
            raise _NotShown(f"eager fails on a part of a batch, with {type(error).__name__}") from None
        finally:
            self._eager.reset()


def _crossing(function: ir.Function, batch: str) -> Iterator[ir.Node]:
    """The nodes on the way to an output in which one row may reach another."""
    from_inputs, needed = set(function.inputs), set().union(*(each.formula.buffers_read for each in function.outputs))
    for node in ir.every_node(function.nodes):
        if isinstance(node.operation, ir.Variable) or node.operation.buffers_read & from_inputs:
            from_inputs.add(node.name)
    for node in reversed(list(ir.every_node(function.nodes))):
        if node.name not in needed and not isinstance(node.operation, ir.Region | ir.Foreign | ir.Measure):
            continue
        needed |= node.operation.buffers_read
        if isinstance(node.operation, ir.Foreign | ir.Measure) or _reads_across(node.operation, batch, from_inputs):
            yield node
    for result in function.outputs:
        if _reads_across(result.formula, batch, from_inputs):
            yield ir.Node(result.name, result.dtype, (), ir.Compute(result.formula))


def _reads_across(term: Term, batch: str, from_inputs: set[str]) -> bool:
    along = [axis.extent for each in find(Reduce, term) if each.buffers_read & from_inputs for axis in each.axes]
    along += [each.extent for each in find(Indirect, term) if each.buffers_read & from_inputs]
    match term:
        case ir.Softmax(x) | ir.Sort(x) | ir.Scan(_, x) | ir.Linear(x) | ir.MatMul(x):
            along += x.shape[-1:]
        case ir.Attend(_, key):
            along += key.shape[2:]
        case ir.Convolution(x):
            along += x.shape[1:]
        case ir.GroupedLinear(x):
            along += x.shape
    return any(_has(size, batch) for size in along)


def _has(size: Index, dim: str) -> bool:
    return any(symbol.name == dim for symbol in size.symbols)


def _names(index: Index, dim: str) -> bool:
    """Unlike `_has`, not counting a loop's axis that merely runs up to the dim."""
    return any(
        _names(atom.left, dim) or _names(atom.right, dim)
        if isinstance(atom, Binary)
        else isinstance(atom, Symbol) and atom.name == dim
        for atom in index.atoms
    )


def _require_same(wanted: Mapping[str, np.ndarray], found: Mapping[str, np.ndarray], cause: str) -> None:
    for name, value in wanted.items():
        other = found[name]
        if other.shape == value.shape and value.dtype.kind == "f":
            finite = np.isfinite(value)
            difference = np.linalg.norm(other[finite].astype(float) - value[finite])
            is_close = difference <= _MOST_DIFFERENCE * np.linalg.norm(value[finite].astype(float))
            if is_close and np.array_equal(other[~finite], value[~finite], equal_nan=True):
                continue
        if not np.array_equal(other, value):
            raise _NotShown(f"'{name}' changes with {cause}")
