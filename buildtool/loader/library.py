"""A package's shared library, and the signature that it reports."""

from __future__ import annotations

import ctypes
import os
import struct
import weakref
from collections.abc import Callable
from ctypes import byref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from buildtool.errors import CancelledError, Error, OutOfMemoryError, UnsupportedError
from buildtool.loader import abi
from buildtool.loader.files import LoadedFile

_ELF_HEADER = struct.Struct("<6s34xQ10xHH")
_ERRORS = {abi.UNSUPPORTED: UnsupportedError, abi.OUT_OF_MEMORY: OutOfMemoryError, abi.CANCELLED: CancelledError}


@dataclass(frozen=True)
class Dim:
    """A dynamic size and its limits."""

    name: str
    min: int
    max: int
    multiple_of: int


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. Each extent of `shape` is a number, or an expression such as `4*seq`."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    max_shape: tuple[int, ...]
    written: bool  # an input that the model changes in place


@dataclass(frozen=True)
class Signature:
    """An entry point."""

    index: int
    name: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    launches: tuple[str, ...]
    depends_on_data: bool


@dataclass(frozen=True)
class Generation:
    """The limits of a package that generates text."""

    max_length: int
    max_sequences: int
    vocabulary: int
    page_tokens: int
    stop: tuple[int, ...]
    is_recurrent: bool  # a sequence can be truncated only to nothing
    # An encoder-decoder's:
    start_token: int | None = None
    encoder_input: str = ""  # its name
    max_encoder_length: int = 0


def when_collected(owner: object, release: Callable[..., object], *arguments: object) -> None:
    """Calls `release` once `owner` is gone, but not at exit, when a daemon thread may still be inside a call."""
    weakref.finalize(owner, release, *arguments).atexit = False


def failure(status: int, error: abi.ErrorBuffer) -> Error:
    return _ERRORS.get(status, Error)(error.message.decode(errors="replace"))


class Library:
    """The loaded code. It is unloaded when nothing refers to it."""

    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._prefix = name.replace("-", "_")
        self._file = LoadedFile.of(path)
        try:
            _check_length(path)
            self._code = ctypes.CDLL(_name_for_dlopen(path), mode=os.RTLD_LOCAL)
        except OSError as error:
            raise Error(f"cannot load {path}: {error.strerror or str(error).split(': ', 1)[-1]}") from None
        when_collected(self, _dlclose, self._code._handle)

        info = self._describe("package", abi.PackageInfo())
        if info.abi_version > abi.VERSION:
            raise Error(f"{path} has ABI version {info.abi_version}, which is newer than this buildtool's; upgrade it")
        self.version, self.target, self.precision = info.version.decode(), info.target.decode(), info.precision.decode()
        self.device_type, self.on_gpu = info.device_type, info.device_type != abi.CPU
        self.has_state = bool(info.has_state)
        self.can_cancel = hasattr(self._code, f"{self._prefix}_context_cancel")
        dims = [self._describe("dim", abi.DimInfo(), index) for index in range(info.dim_count)]
        self.dims = {dim.name.decode(): Dim(dim.name.decode(), dim.min, dim.max, dim.multiple_of) for dim in dims}
        self.signatures = [self._signature(index) for index in range(info.entry_count)]
        self.generation: Generation | None = None
        if hasattr(self._code, f"{self._prefix}_describe_generation"):
            self._describe_generation()

    def __reduce__(self) -> tuple[Any, ...]:
        self._file.require_unchanged()
        return _load_again, (self._file, self._prefix)

    def address_of(self, variable: str) -> int:
        return ctypes.addressof(ctypes.c_char.in_dll(self._code, variable))

    def function(self, name: str) -> Any:
        """A function of the C API. It is valid only while this library is alive."""
        try:
            return getattr(self._code, f"{self._prefix}_{name}")
        except (AttributeError, ValueError):
            raise Error(f"{self._path} is not the library of a package named {self._prefix}") from None

    def call(self, name: str, *arguments: object) -> None:
        """Calls a function of the C API, and raises its error."""
        error = abi.ErrorBuffer()
        if status := self.function(name)(*arguments, byref(error)):
            raise failure(status, error)

    def _describe(self, what: str, info: abi.Sized, *indices: int) -> Any:
        self.call(f"describe_{what}", *indices, byref(info))
        return info

    def _describe_generation(self) -> None:
        """The generator's own entries and dims are left out of the signature."""
        info = self._describe("generation", abi.GenerationInfo())
        stop = tuple(info.stop[index] for index in range(info.stop_count))
        limits = info.max_length, info.max_sequences, info.vocabulary, info.page_tokens, stop, bool(info.is_recurrent)
        self.encoder_input = self.signatures[info.encoder_entry].inputs[0] if info.encoder_entry >= 0 else None
        encoder = (info.start_token, self.encoder_input.name, info.max_encoder_length) if self.encoder_input else ()
        self.generation = Generation(*limits, *encoder)
        self.signatures, self.steps = self.signatures[: info.first_entry], self.signatures[info.first_entry :]
        self.dims = dict(list(self.dims.items())[: info.first_dim])

    def _signature(self, index: int) -> Signature:
        info = self._describe("entry", abi.EntryInfo(), index)
        return Signature(
            index,
            info.name.decode(),
            tuple(self._tensor("input", index, i) for i in range(info.input_count)),
            tuple(self._tensor("output", index, i) for i in range(info.output_count)),
            tuple(info.launch_names[i].decode() for i in range(info.launch_count)),
            bool(info.depends_on_data),
        )

    def _tensor(self, role: Literal["input", "output"], entry: int, index: int) -> TensorInfo:
        info = self._describe(role, abi.TensorInfo(), entry, index)
        texts = [info.shape_text[axis].decode() for axis in range(info.ndim)]
        shape = tuple(int(text) if text.isdecimal() else text for text in texts)
        max_shape = tuple(info.max_shape[axis] for axis in range(info.ndim))
        return TensorInfo(info.name.decode(), info.dtype_name.decode(), shape, max_shape, bool(info.written))


def _load_again(file: LoadedFile, name: str) -> Library:
    library = Library(file.path, name)
    file.require_unchanged()
    return library


def _check_length(path: Path) -> None:
    """dlopen raises SIGBUS on a truncated file. The section header table is the last thing in a complete one."""
    with path.open("rb") as file:
        header, length = file.read(_ELF_HEADER.size), os.fstat(file.fileno()).st_size
    if len(header) == _ELF_HEADER.size:
        magic, table, entry_bytes, entries = _ELF_HEADER.unpack(header)
        if magic == b"\x7fELF\x02\x01" and length < (whole := table + entry_bytes * entries):
            raise Error(f"{path} is truncated: it has {length} bytes, and should have {whole}")


def _name_for_dlopen(path: Path) -> str:
    """A path string that is unique to the file that is there now.

    dlopen returns the old code for a name that it has seen, even after a rebuild has replaced the file. So the name
    carries the file's inode number, written in binary with path components that change nothing.
    """
    path = path.resolve()
    marks = "".join(".//" if bit == "1" else "./" for bit in f"{path.stat().st_ino:b}")
    return f"{path.parent}/{marks}{path.name}"


def _dlclose(handle: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))
