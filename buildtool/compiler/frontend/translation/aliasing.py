"""Functionalisation: the graph has only values, so an in-place write gives every alias a new value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, Unsupported, formula_of, view
from buildtool.compiler.frontend.translation.operators.views import permuted, reshaped
from buildtool.compiler.ir.graph import Update, Write
from buildtool.compiler.ir.index import ONE, ZERO, Index, Shape, flatten, product
from buildtool.compiler.ir.value import TRUE, Load, inside, load

Derivation = Callable[[Tensor], Tensor]
_WHOLE = "the whole storage"


@dataclass(eq=False)
class Storage:
    """`strides` and `offset` are those that PyTorch gave `contents`. Only `as_strided` needs them."""

    contents: Tensor
    strides: Sequence[Any]
    offset: Any


class Reference:
    """A view of a storage, as the model holds it. `traced` is its fake tensor."""

    def __init__(self, traced: Any, value: Tensor, storage: Storage | None = None, derive: Derivation | None = None):
        self.traced = traced
        self.storage = storage or Storage(value, *_layout(traced))
        self._derive: Derivation = derive or (lambda contents: contents)
        self._value, self._derived_from = value, self.storage.contents

    def read(self) -> Tensor:
        if self._derived_from is not self.storage.contents:
            self._value, self._derived_from = self._derive(self.storage.contents), self.storage.contents
        return self._value

    def viewed(self, traced: Any, value: Tensor, step: Derivation) -> Reference:
        """A view of this tensor. It is `value` now, and `step` derives it again after a write."""
        return Reference(traced, value, self.storage, lambda contents: step(self._derive(contents)))

    def write(self, b: Builder, new: Tensor) -> None:
        old, before = self.storage.contents, self.read()
        if ZERO in new.shape or new == before:
            return
        whole = Tensor(old.dtype, formula_of(old.shape, lambda *i: load(_WHOLE, old.dtype, i)))
        window = self._derive(whole)
        if window == whole:
            self.storage.contents = new
            return
        if not isinstance(window.formula.value, Load) or window.dtype != old.dtype:
            raise Unsupported("a change through a view as another dtype; clone the view first")

        def moved(write: Write) -> Write:
            place = window(*write.index)
            assert isinstance(place, Load)
            return Write(write.axes, place.index, write.value, write.guard, write.combine)

        # A scatter into part of a cache goes straight to the cache, without a copy of that part.
        scatter = _writes_onto(b, new, before)
        axes = new.formula.axes
        writes = scatter or [Write(axes, tuple(axis.index for axis in axes), new.formula.value, TRUE, "set")]
        self.storage.contents = b.add(Update(old.formula, tuple(map(moved, writes))), old.shape, old.dtype)
        if not scatter:
            self._value, self._derived_from = new, self.storage.contents

    def strided(self, b: Builder, traced: Any, index: Callable[[Any], Index]) -> Reference:
        """What `as_strided` gives: the storage, read with the strides of `traced`."""
        storage = self.storage
        steps, offset = _layout(traced)
        shape, strides = tuple(map(index, (*traced.shape, 2)[: len(steps)])), tuple(map(index, steps))
        if ZERO in shape:
            return Reference(traced, b.compute(shape, storage.contents.dtype, storage.contents))
        order = _memory_order(storage.contents.shape, tuple(map(index, storage.strides)))
        start, elements = index(offset) - index(storage.offset), product(storage.contents.shape)
        last = start + flatten([extent - 1 for extent in shape], strides)
        fits = (inside(start, elements) & inside(last, elements)) | inside(product(shape), 1)
        if not fits.symbols and fits is not TRUE:
            raise Unsupported("elements outside its tensor")
        b.require(fits, "as_strided reaches outside its tensor")

        def derive(contents: Tensor) -> Tensor:
            memory = reshaped(permuted(contents, order), [elements])
            return view(memory, shape, lambda *i: memory(start + flatten(i, strides)))

        return Reference(traced, derive(storage.contents), storage, derive)


def _layout(traced: Any) -> tuple[Sequence[Any], Any]:
    """Its strides and offset, in real numbers."""
    if traced.is_complex():
        return (*(2 * stride for stride in traced.stride()), 1), 2 * traced.storage_offset()
    return traced.stride(), traced.storage_offset()


def _writes_onto(b: Builder, new: Tensor, before: Tensor) -> Sequence[Write]:
    """The writes that turn `before` into `new`, if that is how it was made."""
    element = new.formula.value
    node = b.nodes[element.buffer] if isinstance(element, Load) else None
    if node and node.formula is new.formula and isinstance(node.operation, Update):
        return node.operation.writes if node.operation.base is before.formula else ()
    return ()


def _memory_order(shape: Shape, strides: Shape) -> list[int]:
    order, step = [d for d, extent in enumerate(shape) if extent is ONE], ONE
    while len(order) < len(shape):
        inner = next((d for d, stride in enumerate(strides) if d not in order and stride is step), None)
        if inner is None:
            raise Unsupported("a tensor that has gaps in memory; make it contiguous first")
        order.insert(0, inner)
        step = step * shape[inner]
    return order
