"""An encoder's inputs, from what a tokenizer or a feature extractor gives to an array without padding for each row."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from buildtool.errors import Error
from buildtool.loader import abi
from buildtool.loader.library import TensorInfo

_MASK = "attention_mask"


def batch_of_inputs(spec: TensorInfo | None, given: Mapping[str, Any]) -> list[np.ndarray] | None:
    """None for a model without an encoder. Rows of tokens may differ in length."""
    if not (spec := _checked(spec, given)):
        return None
    rows = _rows(spec.name, given[spec.name])
    masks = [None] * len(rows) if given.get(_MASK) is None else _rows(_MASK, given[_MASK])
    if len(masks) != len(rows):
        raise Error(f"{_MASK} has {len(masks)} rows, and {spec.name} has {len(rows)}")
    return [_prepared(spec, f"row {n} of {spec.name}", *pair) for n, pair in enumerate(zip(rows, masks, strict=True))]


def single_input(spec: TensorInfo | None, given: Mapping[str, Any]) -> np.ndarray | None:
    """It may also come as a batch of one."""
    if not (spec := _checked(spec, given)):
        return None
    row, mask = _array(spec.name, given[spec.name]), given.get(_MASK)
    if row.ndim == len(spec.shape) and len(row) == 1:
        return _prepared(spec, spec.name, row[0], None if mask is None else _array(_MASK, mask).reshape(-1))
    return _prepared(spec, spec.name, row, mask)


def as_tensor(array: np.ndarray) -> abi.CTensor:
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    dtype = abi.DType(*abi.DTYPES[array.dtype.name], 1)
    return abi.CTensor(array.ctypes.data, abi.Device(abi.CPU, 0), array.ndim, dtype, shape)


def _checked(spec: TensorInfo | None, given: Mapping[str, Any]) -> TensorInfo | None:
    for name in given:
        if spec is None or name not in (spec.name, _MASK):
            encoder = f"the encoder takes {spec.name}" if spec else "the model has no encoder"
            raise Error(f"there is no argument '{name}'; {encoder}")
    if spec and given.get(spec.name) is None:
        raise Error(f"the model is an encoder-decoder, so give its encoder's input by name: {spec.name}=...")
    return spec


def _rows(name: str, batch: Any) -> list[Any]:
    try:
        return list(batch)
    except TypeError:
        raise Error(f"{name} must have a row for each sequence, not {batch!r:.80}") from None


def _array(name: str, values: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        array = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
        if array.dtype.kind in "biuf":
            return array
    raise Error(f"{name} must be an array of numbers, not {values!r:.80}")


def _prepared(spec: TensorInfo, name: str, values: Any, mask: Any) -> np.ndarray:
    """An input of a fixed shape is encoded whole, padding included, as transformers does for Whisper."""
    row = _array(name, values)
    if spec.dtype != "int64":
        if row.shape != tuple(spec.max_shape[1:]) or row.dtype.kind != "f":
            raise Error(f"{name} must be floats of shape {list(spec.max_shape[1:])}, not {row.dtype} {list(row.shape)}")
    elif row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
        raise Error(f"{name} must be a list of token ids, not {values!r:.80}")
    elif mask is not None:
        kept = np.flatnonzero(mask := _array(_MASK, mask))
        if mask.shape != row.shape or (kept.size and kept[-1] - kept[0] >= kept.size):
            raise Error(f"the {_MASK} for {name} must be as long as it is, and have its zeros only at the ends")
        row = row[kept]
    return np.ascontiguousarray(row[None], spec.dtype)
