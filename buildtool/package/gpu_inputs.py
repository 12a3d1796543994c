"""Puts a benchmark's inputs on the GPU, as a caller would, since copying them can take longer than the model."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from buildtool.errors import Error
from buildtool.targets import GpuTarget
from buildtool.tensor_files import Tensor


def on_gpu(tensors: Mapping[str, Tensor], target: GpuTarget) -> dict[str, torch.Tensor] | None:
    """None where this build of torch cannot use the target's kind of GPU."""
    if not torch.cuda.is_available() or bool(torch.version.hip) != target.is_amd:
        return None
    try:
        return {
            name: torch.tensor(array).view(getattr(torch, dtype)).cuda() for name, (dtype, array) in tensors.items()
        }
    except RuntimeError as error:
        raise Error(f"cannot put the inputs on the GPU: {error}\n--host-inputs leaves them in host memory") from None
