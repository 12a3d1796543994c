"""A snapshot of everything that is reachable from a model, to find what a call changed and to undo it."""

from __future__ import annotations

import array
import operator
import random
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from buildtool.compiler.frontend.capture.places import MISSING, Place, contents, refill
from buildtool.compiler.frontend.torch_internals import is_view, version_of

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_OPAQUE = (Iterator, bytearray, array.array, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@dataclass(frozen=True)
class Change:
    """`old` is `new` where a tensor, an array or a container was changed in place."""

    place: Place
    old: Any
    new: Any

    @property
    def keeps_type(self) -> bool:
        """Whether this is a tensor, other than a parameter, whose shape and dtype stay."""
        return same_type(self.old, self.new) and not isinstance(self.old, torch.nn.Parameter)


def same_type(first: Any, second: Any) -> bool:
    are_tensors = isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)
    return are_tensors and (first.dtype, str(first.shape)) == (second.dtype, str(second.shape))


def checksum(value: torch.Tensor | np.ndarray) -> int:
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    return zlib.crc32(bytes_of(value).numpy())


def checksums(tensors: Collection[torch.Tensor]) -> list[int]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(checksum, tensors))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().resolve_conj().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


class _SavedTensor:
    def __init__(self, tensor: torch.Tensor, copied: bool) -> None:
        self.value, self._data, self._version = tensor, tensor.data, version_of(tensor)
        self.copy = tensor.detach().clone() if copied else None

    def changed(self) -> bool:
        now, then = self.value, self._data
        if (now.data_ptr(), now.shape, now.dtype) != (then.data_ptr(), then.shape, then.dtype):
            return True
        if self.copy is None:
            return version_of(now) != self._version
        # A write that leaves these values as they were may change them in another call.
        was_written = version_of(now) != self._version and not isinstance(now, torch.nn.Parameter)
        return was_written or not torch.equal(bytes_of(now), bytes_of(self.copy))

    def restore(self) -> None:
        if self.value.grad_fn is not None and not is_view(self.value):
            self.value.detach_()
        with torch.inference_mode(self.value.is_inference()), torch.no_grad():
            self.value.data = self._data
            if self.copy is not None and not torch.equal(bytes_of(self._data), bytes_of(self.copy)):
                self._data.copy_(self.copy)
        self._version = version_of(self.value)


class _SavedArray:
    def __init__(self, value: np.ndarray) -> None:
        self.value, self.copy = value, value.copy()

    def changed(self) -> bool:
        return self.value.tobytes() != self.copy.tobytes()

    def restore(self) -> None:
        self.value[...] = self.copy


class Snapshot:
    """Parameters are too large to copy, so a change in place is undone only for those in `copied`."""

    def __init__(self, root: Any, copied: Collection[torch.Tensor] = ()) -> None:
        self.root = root
        self.places: dict[int, list[Place]] = defaultdict(list)  # of each tensor and array, by its id
        self.opaque: list[Place] = []  # of objects with hidden mutable state, such as iterators
        self._holders: dict[int, tuple[Place, Any, dict[Any, Any]]] = {}
        self._values: dict[int, _SavedTensor | _SavedArray] = {}
        pending, copied_ids = deque([(Place(), root)]), set(map(id, copied))
        while pending:
            place, value = pending.popleft()
            if is_dense(value) or (isinstance(value, np.ndarray) and value.flags.writeable):
                self.places[id(value)].append(place)
                if id(value) not in self._values:
                    is_copied = not isinstance(value, torch.nn.Parameter) or id(value) in copied_ids
                    saved = _SavedArray(value) if isinstance(value, np.ndarray) else _SavedTensor(value, is_copied)
                    self._values[id(value)] = saved
            elif isinstance(value, _OPAQUE):
                self.opaque.append(place)
            elif id(value) not in self._holders and (held := contents(value)) is not None:
                if is_lazy(value):
                    continue  # its first call gives it weights and another class, which cannot be undone
                self._holders[id(value)] = place, value, held
                pending += ((place.child(value, key), item) for key, item in held.items() if type(item) not in _PLAIN)

    def changes(self) -> list[Change]:
        found = [
            Change(place, saved.value, saved.value)
            for key, saved in self._values.items()
            if saved.changed()
            for place in self.places[key]
        ]
        return [*found, *self.assignments()]

    def assignments(self) -> Iterator[Change]:
        """The changes other than those inside a tensor or an array."""
        for place, holder, held in self._holders.values():
            if not _identical(held, contents(holder)):
                yield from self._between(place, holder, holder, set())

    def restore(self) -> bool:
        """Undoes all changes, and returns whether a tensor was among them."""
        had_changed = any(change.keeps_type for change in self.changes())
        for _, holder, held in self._holders.values():
            if not _identical(held, contents(holder)):
                refill(holder, held)
        for saved in self._values.values():
            if saved.changed():
                saved.restore()
        return had_changed

    def held_by(self, holder: Any) -> dict[Any, Any]:
        return self._holders[id(holder)][2]

    def value_at(self, place: Place) -> Any:
        """The value that the place had. For a tensor, the saved copy."""
        value = self.root
        for key in place.keys:
            value = self.held_by(value).get(key, MISSING) if id(value) in self._holders else MISSING
        saved = self._values.get(id(value))
        return value if saved is None or saved.copy is None else saved.copy

    def _between(self, place: Place, old: Any, new: Any, seen: set[tuple[int, int]]) -> Iterator[Change]:
        """Compares two holders key by key, so that `self.state = (h, c)` is a change of two tensors."""
        now = contents(new) if type(old) is type(new) and id(old) in self._holders else None
        if now is None or (isinstance(new, list | tuple | deque | set) and now.keys() != self.held_by(old).keys()):
            if not (type(old) is type(new) and isinstance(old, _PLAIN) and old == new):
                yield Change(place, old, new)
        elif (id(old), id(new)) not in seen:
            seen.add((id(old), id(new)))
            then = self.held_by(old)
            for key in then | now:
                if (before := then.get(key, MISSING)) is not (after := now.get(key, MISSING)):
                    yield from self._between(place.child(new, key), before, after, seen)


def _identical(first: dict[Any, Any], second: dict[Any, Any] | None) -> bool:
    if second is None or len(first) != len(second):
        return False
    return not first or (all(map(operator.is_, first.values(), second.values())) and list(first) == list(second))


def is_dense(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_plain and value.is_cpu and not value.is_quantized and not value.is_nested


def is_lazy(value: Any) -> bool:
    """Whether this is a lazy module that has not been called, even if a checkpoint has given it weights."""
    return isinstance(value, torch.nn.modules.lazy.LazyModuleMixin) and "_initialize_hook" in vars(value)
