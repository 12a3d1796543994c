"""The hot path of a call. Whatever depends only on the inputs' layouts is computed once, and cached as a `Plan`."""

from __future__ import annotations

import ctypes
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from ctypes import byref, c_void_p
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from buildtool.errors import Error
from buildtool.loader import abi, tensors
from buildtool.loader.dlpack import DeviceTensor
from buildtool.loader.files import ARCHIVE_METADATA_BYTES, LoadedFile
from buildtool.loader.library import Library, Signature, TensorInfo, failure, when_collected
from buildtool.loader.signals import SignalPoll
from buildtool.loader.tensors import HOST, KINDS, Layout, NeedsCopy

MAX_PLANS = 1024  # for each context

_WORDS_PER_TENSOR = ctypes.sizeof(abi.CTensor) // 8


class ForkSafeLock:
    """A forked child gets a new `lock`, since the thread that held the old one is not there to release it."""

    def __init__(self) -> None:
        self.renew()
        _locks.add(self)

    def renew(self) -> None:
        self.lock = threading.RLock()
        self.is_in_use = False  # lets the holder detect re-entry from a signal handler


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _after_fork() -> None:
    for lock in _locks:
        lock.renew()


os.register_at_fork(after_in_child=_after_fork)


class ModelHandle:
    """Owns a `buildtool_model` of the C API."""

    def __init__(self, library: Library, weights: Path, options: abi.ModelOptions) -> None:
        self.library = library
        self.pointer = c_void_p()
        self.weights = LoadedFile.of(weights, ARCHIVE_METADATA_BYTES)
        library.call("model_open", os.fsencode(weights), byref(options), byref(self.pointer))
        when_collected(self, library.call, "model_close", self.pointer)
        self.device: int = options.device
        self._options = options
        self._updating = ForkSafeLock()

    def __reduce__(self) -> tuple[Any, ...]:
        weights = self.weights
        weights.require_unchanged()
        return _open_again, (self.library, weights, self._options)

    def update_weights(self, path: Path) -> None:
        with self._updating.lock:  # so that `weights` names the update that came last
            weights = LoadedFile.of(path, ARCHIVE_METADATA_BYTES)
            self.library.call("model_update_weights", self.pointer, os.fsencode(path))
            self.weights = weights

    def new_tensor(self, dtype: str, shape: tuple[int, ...]) -> DeviceTensor:
        buffer = _Buffer(self, math.prod(shape) * abi.DTYPES[dtype][1] // 8)
        return DeviceTensor(buffer, buffer.address, dtype, shape, (self.library.device_type, self.device))


def _open_again(library: Library, weights: LoadedFile, options: abi.ModelOptions) -> ModelHandle:
    try:
        return ModelHandle(library, weights.path, options)
    finally:
        weights.require_unchanged()


class _Buffer:
    def __init__(self, model: ModelHandle, size: int) -> None:
        data = c_void_p()
        model.library.call("buffer_allocate", model.pointer, ctypes.c_uint64(size), byref(data))
        when_collected(self, model.library.call, "buffer_free", model.pointer, data)
        self.address = data.value or 0


class ContextHandle:
    """Owns a `buildtool_context`, and its cached plans. One thread at a time may use it."""

    def __init__(self, model: ModelHandle, options: abi.ContextOptions) -> None:
        self.model = model
        self.pointer = c_void_p()
        model.library.call("context_create", model.pointer, byref(options), byref(self.pointer))
        when_collected(self, model.library.call, "context_destroy", self.pointer)
        self._plans: dict[Hashable, Plan] = {}
        self.was_used = True

    def cancel(self) -> None:
        self.model.library.call("context_cancel", self.pointer)

    def run(self, signature: Signature, values: Sequence[Any], seconds: Any = None) -> dict[str, Any]:
        """Calls an entry. `seconds` is a C array that receives each launch's time."""
        try:
            plan = self._plans[(signature.index, *[KINDS[type(value)].key(value) for value in values])]
        except (KeyError, RuntimeError):  # torch raises the latter for a tensor that has no strides
            pass
        else:
            return plan.run(values, seconds)
        plan, values = self._plan(signature, values)
        return plan.run(values, seconds)

    def _plan(self, signature: Signature, given: Sequence[Any]) -> tuple[Plan, list[Any]]:
        values, layouts = [], []
        for info, value in zip(signature.inputs, given, strict=True):
            value = tensors.adopt(info.name, value)
            try:
                layout = KINDS[type(value)].layout(info.name, value)
            except NeedsCopy as needed:
                if info.written:
                    raise Error(f"input '{info.name}' is changed in place, which this view does not allow") from None
                value = needed.copy
                layout = KINDS[type(value)].layout(info.name, value)
            values.append(value)
            layouts.append(layout)

        key = (signature.index, *[KINDS[type(value)].key(value) for value in values])
        if key not in self._plans:
            self._plans[key] = Plan(self.model, self.pointer, signature, values, layouts)
            if len(self._plans) > MAX_PLANS:
                del self._plans[next(iter(self._plans))]
        return self._plans[key], values


class Plan:
    """A call's C structs, complete but for the tensors' addresses and the stream."""

    def __init__(
        self, model: ModelHandle, context: c_void_p, signature: Signature, values: list[Any], layouts: list[Layout]
    ) -> None:
        inputs, outputs = len(signature.inputs), len(signature.outputs)
        self._signature = signature
        self._structs = structs = (abi.CTensor * (inputs + outputs))()
        # Assigning through a memoryview is several times as fast as through a ctypes field.
        self._words = memoryview(structs).cast("B").cast("Q") if len(structs) else memoryview(b"")
        for index, layout in enumerate(layouts):
            struct = structs[index]
            struct.dtype, struct.device = abi.DType(*layout.dtype), abi.Device(*layout.device)
            struct.ndim, struct.shape = len(layout.shape), _int64s(layout.shape)
            if layout.strides is not None:
                struct.strides = _int64s(layout.strides)
        self._shapes = [_int64s(info.max_shape) for info in signature.outputs]
        for index, shape in enumerate(self._shapes, inputs):
            structs[index].shape = shape
        first_output = ctypes.cast(byref(structs, inputs * ctypes.sizeof(abi.CTensor)), ctypes.POINTER(abi.CTensor))
        self._call = abi.CCall(
            entry=signature.index,
            inputs=structs,
            outputs=first_output,
            input_count=inputs,
            output_count=outputs,
            flags=abi.WAIT,
        )
        model.library.call("output_shapes", context, byref(self._call))
        self._bounds = [tuple(shape) for shape in self._shapes]
        self._error = abi.ErrorBuffer()
        self._invoke = partial(model.library.function("run"), context, byref(self._call), byref(self._error))
        self._poll = SignalPoll() if signature.depends_on_data and model.library.can_cancel else None

        kinds = [KINDS[type(value)] for value in values]
        self._inputs = [(index * _WORDS_PER_TENSOR, kind.address) for index, kind in enumerate(kinds)]
        self._written = [(i, kinds[i].writable) for i, info in enumerate(signature.inputs) if info.written]
        self._plan_outputs(model, values, layouts)

    def _plan_outputs(self, model: ModelHandle, values: list[Any], layouts: list[Layout]) -> None:
        """Outputs are torch's if any input is, and on the GPU if any input is."""
        signature = self._signature
        on_gpu = [layout.device[0] in abi.GPUS for layout in layouts]
        from_torch = [tensors.is_torch(value) for value in values]
        device = (model.library.device_type, model.device) if model.library.on_gpu and any(on_gpu) else HOST
        torch_out = any(from_torch)

        self._current_stream: Callable[[], int] | None = None
        self._foreign_on_gpu = any(gpu and not torch for gpu, torch in zip(on_gpu, from_torch, strict=True))
        if device != HOST and torch_out:
            self._current_stream = tensors.torch_stream_reader(model.device)
        elif device != HOST:
            self._call.stream = abi.LEGACY_STREAM
        self._device = model.device

        def maker(info: TensorInfo, shape: tuple[int, ...]) -> tuple[Callable[[], Any], Callable[[Any], int]]:
            if torch_out:
                return tensors.torch_maker(info.dtype, shape, device), sys.modules["torch"].Tensor.data_ptr
            if device == HOST:
                return tensors.numpy_maker(info.name, info.dtype, shape), tensors.NUMPY.address
            return partial(model.new_tensor, info.dtype, shape), attrgetter("address")

        self._outputs = []
        for index, (info, shape) in enumerate(zip(signature.outputs, self._bounds, strict=True), len(values)):
            self._structs[index].device = abi.Device(*device)
            self._outputs.append((info.name, index * _WORDS_PER_TENSOR, *maker(info, shape)))
        numpy_out = not torch_out and device == HOST
        self._widened = [info.name for info in signature.outputs if numpy_out and info.dtype == "bfloat16"]

    def run(self, values: Sequence[Any], seconds: Any) -> dict[str, Any]:
        words = self._words
        for index, writable in self._written:
            if not writable(values[index]):
                raise Error(f"input '{self._signature.inputs[index].name}' is changed in place, but is read-only")
        outputs = {}
        try:
            for (word, address), value in zip(self._inputs, values):  # noqa: B905 (a keyword costs 0.2 µs)
                words[word] = address(value)
            for name, word, make, address in self._outputs:
                outputs[name] = output = make()
                words[word] = address(output)
        except (MemoryError, RuntimeError) as error:
            raise Error(f"cannot prepare the tensors of {self._signature.name}: {error}") from error
        if self._current_stream is not None:
            self._call.stream = self._current_stream() or abi.LEGACY_STREAM
            if self._foreign_on_gpu:  # their DLPack producer has synchronised only with the default stream
                sys.modules["torch"].cuda.default_stream(self._device).synchronize()

        if seconds is not None or self._signature.depends_on_data:
            self._invoke_and_restore(outputs, seconds)
        elif status := self._invoke():
            raise failure(status, self._error)
        for name in self._widened:
            outputs[name] = tensors.widen_bfloat16(outputs[name])
        return outputs

    def _invoke_and_restore(self, outputs: dict[str, Any], seconds: Any) -> None:
        """For profiling and data-dependent entries. The run changes the structs, so they are restored after it."""
        poll = self._poll if threading.get_ident() == threading.main_thread().ident else None
        try:
            self._call.launch_seconds = seconds
            self._call.should_stop = poll and poll.address()
            if status := self._invoke():
                raise poll.raised.pop() if poll and poll.raised else failure(status, self._error)
            for name, shape, bound in zip(outputs, self._shapes, self._bounds, strict=True):
                if tuple(shape) != bound:
                    outputs[name] = _shrink(outputs[name], tuple(shape))
        finally:
            self._call.launch_seconds = None
            for shape, bound in zip(self._shapes, self._bounds, strict=True):
                shape[:] = bound


def _int64s(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _shrink(output: Any, shape: tuple[int, ...]) -> Any:
    """The result at the start of a buffer that was sized for its upper bound."""
    if isinstance(output, DeviceTensor):
        output.shape = shape
        return output
    is_small = 2 * math.prod(shape) < math.prod(output.shape)  # a view would keep the whole buffer alive
    if tensors.is_torch(output):
        return output.resize_(shape).clone() if is_small else output.resize_(shape)
    result = output.reshape(-1)[: math.prod(shape)].reshape(shape)
    return result.copy() if is_small else result
