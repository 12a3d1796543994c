"""Maps a large checkpoint's 16-bit matrices where they lie, as lazy weights."""

from __future__ import annotations

import json
from pathlib import Path

import torch

from buildtool.compiler.frontend.loading.checkpoints import State
from buildtool.compiler.frontend.loading.lazy_weights import Halves, LazyWeight
from buildtool.compiler.frontend.loading.steps import Steps

LARGE = 1 << 28  # elements of all the matrices. A smaller model is quicker to widen once
_SMALLEST = 1 << 12  # elements of one


def _safetensors_files(path: Path) -> dict[Path, set[str] | None]:
    """Each with the keys that an index gives it. Empty for any other kind of checkpoint."""
    if path.suffix != ".json":
        return {path: None} if path.suffix == ".safetensors" else {}
    owners = json.loads(path.read_bytes())["weight_map"]
    files = {path.parent / shard: {key for key in owners if owners[key] == shard} for shard in set(owners.values())}
    return dict(sorted(files.items())) if all(file.suffix == ".safetensors" for file in files) else {}


def _stays(value: object) -> bool:
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return is_half and value.ndim in (2, 3) and value.numel() >= _SMALLEST  # type: ignore[attr-defined]


def is_large(state: State) -> bool:
    return sum(value.numel() for value in state.values() if _stays(value)) >= LARGE


def with_lazy_matrices(state: State, path: Path) -> State:
    """`state` is what `read_checkpoint` has mapped from `path`."""
    places: dict[str, tuple[Path, int]] = {}
    for file, keys in _safetensors_files(path).items():
        with file.open("rb") as stream:
            header = json.loads(stream.read(length := int.from_bytes(stream.read(8), "little")))
        for key in header.keys() & (keys or state.keys()):
            places[key] = file, 8 + length + header[key]["data_offsets"][0]
    return {
        key: LazyWeight.of(Halves(value.contiguous(), *places.get(key, ()))) if _stays(value) else value
        for key, value in state.items()
    }


def is_transposed_steps(weight: LazyWeight) -> bool:
    return (
        isinstance(weight.stored, Steps)
        and weight.ndim == 2
        and weight.stored.shape == weight.shape[::-1]
        and weight.stride(0) == 1
    )


def settle(model: torch.nn.Module) -> None:
    """After loading, only whole parameters stay lazy. transformers may have split or transposed some."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if isinstance(buffer, LazyWeight):
                setattr(module, name, buffer.widened())
    settled: dict[int, torch.nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(parameter, LazyWeight) and not (parameter.is_whole or is_transposed_steps(parameter)):
                values = parameter.widened().contiguous()
                if isinstance(stored := parameter.stored, Halves):
                    values = LazyWeight.of(Halves(values.to(stored.values.dtype))) if values.ndim > 1 else values
                module.register_parameter(name, settled.setdefault(id(parameter), torch.nn.Parameter(values, False)))
