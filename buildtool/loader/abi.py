"""The C API's types in ctypes, as compiler/runtime/api_types.h and api_generation.h declare them."""

from __future__ import annotations

import ctypes
from ctypes import (
    POINTER,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

VERSION = 1
CPU, CUDA, CUDA_HOST, CUDA_MANAGED, ROCM = 1, 2, 3, 13, 10
GPUS = (CUDA, CUDA_MANAGED, ROCM)
WAIT = 1
UNSUPPORTED, OUT_OF_MEMORY, CANCELLED = 3, 4, 8
LEGACY_STREAM = 1  # CUDA's name for its default stream, in the driver API and in DLPack

# torch's name for each dtype, and DLPack's code and bits.
DTYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
}


class ErrorBuffer(ctypes.Structure):
    _fields_ = (("message", c_char * 1024),)


class Device(ctypes.Structure):
    _fields_ = (("device_type", c_int32), ("device_id", c_int32))


class DType(ctypes.Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))


class CTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", Device),
        ("ndim", c_int32),
        ("dtype", DType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Sized(ctypes.Structure):
    """A struct whose first field is its own size."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class PackageInfo(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("abi_version", c_uint32),
        ("name", c_char_p),
        ("version", c_char_p),
        ("target", c_char_p),
        ("precision", c_char_p),
        ("device_type", c_int32),
        ("dim_count", c_int32),
        ("entry_count", c_int32),
        ("has_state", c_int32),
    )


class DimInfo(Sized):
    _fields_ = (("size", c_uint32), ("name", c_char_p), ("min", c_int64), ("max", c_int64), ("multiple_of", c_int64))


class EntryInfo(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("launch_count", c_int32),
        ("name", c_char_p),
        ("launch_names", POINTER(c_char_p)),
        ("depends_on_data", c_int64),
    )


class TensorInfo(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("dtype", DType),
        ("ndim", c_int32),
        ("written", c_int32),
        ("name", c_char_p),
        ("dtype_name", c_char_p),
        ("shape_text", POINTER(c_char_p)),
        ("max_shape", POINTER(c_int64)),
    )


class ModelOptions(Sized):
    _fields_ = (("size", c_uint32), ("threads", c_int32), ("device", c_int32), ("check_weights", c_int32))


class ContextOptions(Sized):
    _fields_ = (("size", c_uint32), ("threads", c_int32), ("seed", c_uint64))


class CCall(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("entry", c_int32),
        ("inputs", POINTER(CTensor)),
        ("outputs", POINTER(CTensor)),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("stream", c_void_p),
        ("flags", c_uint64),
        ("launch_seconds", POINTER(c_double)),
        ("should_stop", c_void_p),
        ("should_stop_data", c_void_p),
    )


class GenerationInfo(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("max_length", c_int32),
        ("max_sequences", c_int32),
        ("vocabulary", c_int32),
        ("page_tokens", c_int32),
        ("stop_count", c_int32),
        ("stop", POINTER(c_int32)),
        ("first_entry", c_int32),
        ("first_dim", c_int32),
        ("is_recurrent", c_int32),
        ("encoder_entry", c_int32),
        ("start_token", c_int32),
        ("max_encoder_length", c_int32),
    )


class GeneratorOptions(Sized):
    _fields_ = (("size", c_uint32), ("threads", c_int32), ("cache_tokens", c_int64))


class Addition(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("token_count", c_int32),
        ("sequence", c_void_p),
        ("tokens", c_void_p),
        ("logits", c_void_p),
        ("all_logits", c_int32),
        ("status", c_int32),
    )


class Request(Sized):
    _fields_ = (
        ("size", c_uint32),
        ("token_count", c_int32),
        ("tokens", c_void_p),
        ("max_new_tokens", c_int32),
        ("temperature", c_float),
        ("top_k", c_int32),
        ("top_p", c_float),
        ("seed", c_uint64),
        ("stop", c_void_p),
        ("stop_count", c_int32),
        ("forgets", c_int32),
    )
