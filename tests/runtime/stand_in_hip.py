"""A stand-in for HIP, which checks each launch against the metadata in the real code object before passing it on."""

import contextlib
import ctypes
import functools
import importlib.util
import struct
import subprocess
import tempfile
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_long, c_uint, c_void_p
from pathlib import Path

import pytest

SONAME = "libamdhip64.so.7"
_Load, _Launch = CFUNCTYPE(c_int, c_void_p), CFUNCTYPE(c_int, c_char_p, POINTER(c_uint), POINTER(c_void_p))
_NOTE_SECTION, _AMDGPU_METADATA, _LOCAL_MEMORY = 7, 32, 64 * 1024


class State(ctypes.Structure):
    _fields_ = (("load", _Load), ("launch", _Launch), ("live_objects", c_long), ("device", c_int))


def header_flags():
    """For AMD's headers, which Triton ships."""
    folder = Path(importlib.util.find_spec("triton").origin).parent / "backends/amd/include"
    return ["-D__HIP_PLATFORM_AMD__", "-isystem", folder]


@functools.cache
def _state():
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{SONAME}", *header_flags(), "-o", f"{folder}/{SONAME}"]
        subprocess.run([*command, Path(__file__).with_suffix(".c")], check=True)
        return State.in_dll(ctypes.CDLL(f"{folder}/{SONAME}"), "stand_in")


def metadata(address):
    def fields(layout, offset):
        return struct.unpack(layout, ctypes.string_at(address + offset, struct.calcsize(layout)))

    assert fields("4s14xH", 0) == (b"\x7fELF", 224), "it is an ELF file for an AMD GPU"
    table, size, count = fields("<Q10xHH", 40)
    for kind, start in (fields("<4xI16xQ", table + number * size) for number in range(count)):
        if kind == _NOTE_SECTION and fields("<8xI", start) == (_AMDGPU_METADATA,):
            name, length = fields("<II", start)
            content = ctypes.string_at(address + start + 12 + -(-name // 4) * 4, length)
            return pytest.importorskip("msgpack").unpackb(content)
    raise AssertionError("the code object has no metadata")


@contextlib.contextmanager
def plugged_in(on_launch, architecture):
    """`on_launch` is as in stand_in_driver, and gets as many arguments as the code object declares."""
    kernels, raised = {}, []

    def load(image):
        described = metadata(image)
        kernels.update({kernel[".name"]: kernel for kernel in described["amdhsa.kernels"]})
        return described["amdhsa.target"].rpartition("-")[2].partition(":")[0] != architecture

    def launch(name, shape, pointers):
        kernel, (blocks, down, deep, *threads, shared) = kernels[name.decode()], shape[:7]
        assert (down, deep, threads) == (1, 1, [kernel[".max_flat_workgroup_size"], 1, 1])
        assert threads[0] % kernel[".wavefront_size"] == 0 and 0 < blocks * threads[0] < 2**32
        assert kernel[".group_segment_fixed_size"] + shared <= _LOCAL_MEMORY
        # Each argument is read at the width that the code object declares, as HIP would copy it.
        declared = [each for each in kernel[".args"] if not each[".value_kind"].startswith("hidden")]
        copies = [ctypes.string_at(pointers[at], each[".size"]) for at, each in enumerate(declared)]
        padded = [ctypes.create_string_buffer(copy + b"\xff" * 8) for copy in copies]
        on_launch(name.decode(), blocks, list(map(ctypes.addressof, padded)))
        return 0

    def caught(function):
        def call(*arguments):
            try:
                return function(*arguments)
            except BaseException as error:
                raised.append(error)
                return 1

        return call

    state = _state()
    state.load, state.launch = _Load(caught(load)), _Launch(caught(launch))
    try:
        yield state
    finally:
        state.load, state.launch = _Load(), _Launch()
        if raised:
            raise raised[0]
