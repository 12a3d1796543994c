"""Writes the raw weights. Those that a checkpoint holds as they are stay there, behind a link."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from buildtool import archive
from buildtool.compiler.frontend.loading.lazy_weights import Halves, LazyWeight
from buildtool.compiler.ir.graph import Graph
from buildtool.compiler.raw_weights import ELSEWHERE


def write_weights(path: Path, graph: Graph, weights: Mapping[str, torch.Tensor]) -> None:
    tensors, mapped = {}, {}
    for name, value in weights.items():
        value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        stored = value.stored if isinstance(value, LazyWeight) and value.is_whole else None
        if isinstance(stored, Halves) and stored.file:
            mapped[name] = stored
        elif name not in graph.zeroed:
            tensors[name] = stored.values if isinstance(stored, Halves) else value
    if mapped:
        tensors[ELSEWHERE] = torch.frombuffer(bytearray(json.dumps(_linked(mapped, path)).encode()), dtype=torch.uint8)
    specs = [archive.TensorSpec(name, _dtype(value), tuple(value.shape)) for name, value in tensors.items()]
    with archive.create(path, archive.plan_layout(specs)) as places:
        for name, value in tensors.items():
            if value.numel():
                places[name][:] = _bytes(value.widened() if isinstance(value, LazyWeight) else value)


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()


def _linked(mapped: Mapping[str, Halves], beside: Path) -> dict[str, dict[str, Any]]:
    files = dict.fromkeys(each.file for each in mapped.values() if each.file)
    links = {file: f"checkpoint-{number}.safetensors" for number, file in enumerate(files)}
    for file, link in links.items():
        # A relative link survives a move of the whole checkout. If a link breaks, export runs again.
        is_near = Path(os.path.commonpath([file.resolve(), beside.resolve()])).parent.name
        beside.with_name(link).symlink_to(os.path.relpath(file.resolve(), beside.resolve().parent) if is_near else file)

    def place(each: Halves) -> dict[str, Any]:
        content = _bytes(each.values)
        fields = {"file": links[each.file], "offset": each.offset, "bytes": content.nbytes}  # type: ignore[index]
        return fields | {"dtype": _dtype(each.values), "sha256": hashlib.sha256(content.data).hexdigest()}

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return dict(zip(mapped, pool.map(place, mapped.values()), strict=True))
