"""PyTorch leaves open the order of ties, and the signs of eigenvectors. This makes eager choose as our kernels do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from buildtool.compiler.frontend.translation.normalise import calls
from buildtool.compiler.frontend.translation.operators.linear_algebra import orientation, oriented_bases

_OPEN = "sort", "argsort", "topk", "kthvalue", "linalg_eigh", "linalg_svd", "svd"
_SORTS = (torch.sort, torch.Tensor.sort, torch.argsort, torch.Tensor.argsort)


def may_meet_ties(programs: Iterable[ExportedProgram]) -> bool:
    names = (getattr(node.target, "__name__", "") for program in programs for node in calls(program.graph_module))
    return any(name.partition(".")[0] in _OPEN for name in names)


def _stable_sort(function: Any, input: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return function(input, dim=dim, descending=descending, stable=True)


def _stable_top_k(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    parts = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk([part.narrow(dim, 0, k).contiguous() if input.dim() else part for part in parts])


def _stable_kth(input: Any, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    torch.kthvalue(input, k, dim)  # for its errors
    parts = [part.narrow(dim, k - 1, 1) if input.dim() else part for part in input.sort(dim=dim, stable=True)]
    return torch.return_types.kthvalue([part if keepdim else part.squeeze(dim) for part in parts])


def _oriented(function: Any, found: Any) -> Any:
    if function is torch.linalg.eigh:
        return type(found)((found[0], found[1] * orientation(found[1])))
    left, values, right = found if function is not torch.linalg.svd else (*found[:2], found[2].mT)
    count = values.shape[-1]
    if not right.any():  # `torch.svd` was asked for no vectors
        return found
    left, right = oriented_bases(left[..., :count], right[..., :count], left.shape[-1] != right.shape[-1])
    return type(found)((left, values, right.mT if function is torch.linalg.svd else right))


class StableOrder(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        if not keywords.keys() & {"out", "axis"}:
            if function in _SORTS:
                return _stable_sort(function, *args, **keywords)
            if function in (torch.topk, torch.Tensor.topk):
                return _stable_top_k(*args, **keywords)
            if function in (torch.kthvalue, torch.Tensor.kthvalue):
                return _stable_kth(*args, **keywords)
            if function in (torch.linalg.eigh, torch.linalg.svd, torch.svd, torch.Tensor.svd):
                found = function(*args, **keywords)
                return found if any(each.is_complex() for each in found) else _oriented(function, found)
        return function(*args, **keywords)
