"""Tensors as the Open Inference Protocol spells them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from buildtool.errors import Error
from buildtool.loader import TensorInfo

DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_KINDS_TAKEN = {"b": "b", "i": "iu", "u": "iu", "f": "iuf"}


def describe(info: TensorInfo) -> dict[str, Any]:
    shape = [extent if isinstance(extent, int) else -1 for extent in info.shape]
    return {"name": info.name, "datatype": _datatype(info), "shape": shape}


def decode(info: TensorInfo, datatype: str, shape: list[int], content: Any) -> np.ndarray:
    """`content` is bytes, or numbers in a flat or a nested list. The array is the caller's to change."""
    label, count = f"input '{info.name}'", math.prod(shape)
    if datatype != _datatype(info):
        raise Error(f"{label} is {_datatype(info)}, not {datatype[:40]}")
    if not all(0 <= size < 2**31 for size in shape):
        raise Error(f"{label} cannot have the shape {shape}")
    stored = np.dtype("uint16" if info.dtype == "bfloat16" else info.dtype)
    if isinstance(content, memoryview):
        if len(content) != count * stored.itemsize:
            raise Error(f"{label} has {len(content)} bytes, and its shape needs {count * stored.itemsize}")
        values = np.frombuffer(content, np.uint8) != 0 if stored.kind == "b" else np.frombuffer(content, stored).copy()
    else:
        values = _from_numbers(label, content, np.dtype(info.dtype.replace("bfloat16", "float32")))
        if values.shape not in ((count,), tuple(shape)):
            raise Error(f"{label} has data of shape {list(values.shape)}, which does not fill {shape}")
        if info.dtype == "bfloat16":
            bits = values.view(np.uint32)
            values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)  # to the nearest, and ties to even
    try:
        return values.reshape(shape)
    except ValueError:  # an empty one, whose other sizes overflow
        raise Error(f"{label} cannot have the shape {shape}") from None


def _from_numbers(label: str, content: list[Any], dtype: np.dtype[Any]) -> np.ndarray:
    try:
        given = np.array(content)
    except ValueError:
        raise Error(f"{label} has rows of different lengths") from None
    if given.size and given.dtype.kind not in _KINDS_TAKEN[dtype.kind]:
        raise Error(f"{label} has data that is not {dtype.name}")
    with np.errstate(over="ignore"):
        values = given.astype(dtype)
    if not (np.isfinite(values) if dtype.kind == "f" else values == given).all():
        raise Error(f"{label} has a value that {dtype.name} cannot hold")
    return values


def _datatype(info: TensorInfo) -> str:
    if info.dtype not in DATATYPES:
        raise Error(f"'{info.name}' is {info.dtype}, for which the protocol has no datatype")
    return DATATYPES[info.dtype]
