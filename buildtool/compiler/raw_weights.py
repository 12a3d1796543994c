"""The raw weights that export leaves: an archive, which may refer to the checkpoint's own files for the large ones."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from buildtool import archive
from buildtool.formats.tensor_files import storage_dtype

# A JSON object in the archive. By name, it gives a tensor's `dtype`, `bytes` and `sha256`; and the `file` beside the
# archive that holds it, with its `offset`. The hashes make the archive's own hash that of all the weights.
ELSEWHERE = "weights in other files"
_HALVES: dict[np.dtype, str] = {np.dtype("uint16"): "bfloat16", np.dtype("float16"): "float16"}


class RawWeights(Mapping[str, np.ndarray]):
    """Each name gives flat bytes; or flat 16-bit floats, which the graph may take for float32."""

    def __init__(self, *paths: Path) -> None:
        self._tensors: dict[str, np.ndarray] = {}
        for path in paths:
            stored = archive.read(path)
            self._tensors |= {name: _typed(stored[name], spec.dtype) for name, spec in stored.specs.items()}
            elsewhere = json.loads(self._tensors.pop(ELSEWHERE).tobytes()) if ELSEWHERE in stored else {}
            files = {
                name: np.memmap(path.with_name(name), mode="r") for name in {x["file"] for x in elsewhere.values()}
            }
            for name, place in elsewhere.items():
                self._tensors[name] = _typed(files[place["file"]][place["offset"] :][: place["bytes"]], place["dtype"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def floats(self, name: str) -> np.ndarray:
        """As `widened` takes them."""
        return stored if half_dtype(stored := self[name]) else stored.view(np.float32)


def _typed(content: np.ndarray, dtype: str) -> np.ndarray:
    return np.asarray(content).view(storage_dtype(dtype) if dtype in _HALVES.values() else np.uint8)


def half_dtype(stored: np.ndarray) -> str | None:
    return _HALVES.get(stored.dtype)


def widened(stored: np.ndarray) -> np.ndarray:
    if half_dtype(stored) == "bfloat16":
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)
