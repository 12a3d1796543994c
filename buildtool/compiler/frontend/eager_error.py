"""Measures the error that eager PyTorch itself makes at a precision. The accuracy gate's limit follows from it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.eager import EagerModel, to_torch
from buildtool.compiler.frontend.request import EntryRequest
from buildtool.errors import CompileError
from buildtool.reference import Case, Errors, pooled_errors

aten = torch.ops.aten

# The references are fp32, so fp32's own error shows against fp64.
_DTYPES = {"fp32": torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16, "amp": torch.bfloat16}
_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot, aten.convolution)
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu


def eager_errors(
    model: torch.nn.Module,
    entries: Sequence[EntryRequest],
    cases: Sequence[Case],
    precision: str,
    progress: Callable[[str, int, int], None],
) -> Errors:
    """Casts `model` in place."""

    def measure(input_dtype: torch.dtype, setting: Any, widen: bool = False) -> Errors:
        eager = EagerModel(model, entries)
        products = contextlib.nullcontext() if widen else _Products(precision, model)
        remaining = iter(range(len(cases)))

        def run(case: Case) -> dict[str, np.ndarray]:
            progress(f"running eager for {precision}", next(remaining), len(cases))
            if not case.continues:
                eager.reset()
            inputs = {name: to_torch(tensor) for name, tensor in case.tensors().items()}
            changed = (*_HALVES, torch.float32) if widen else (torch.float32,)
            inputs = {name: t.to(input_dtype) if t.dtype in changed else t for name, t in inputs.items()}
            with blamed_on_model(f"the model fails in eager at {precision}"), setting, products:
                return eager.run(case.entry, inputs)

        try:
            return pooled_errors(cases, run)
        finally:
            eager.reset()

    declared = {getattr(torch, port.dtype) for entry in entries for port in entry.tensors}
    if declared.isdisjoint(_HALVES):
        return _at_precision(model, precision, measure)
    # With 16-bit inputs the references are rounded themselves, and that shows only against a wider run.
    narrow = _at_precision(model, precision, measure) if precision != "fp32" else {}
    model.float()
    wide = measure(torch.float32, contextlib.nullcontext(), widen=True)
    return {
        entry: {output: max(error, narrow.get(entry, {}).get(output, 0)) for output, error in outputs.items()}
        for entry, outputs in wide.items()
    }


def _at_precision(model: torch.nn.Module, precision: str, measure: Callable[[torch.dtype, Any], Errors]) -> Errors:
    if precision not in _DTYPES:
        return measure(torch.float32, contextlib.nullcontext())
    dtype = _DTYPES[precision]
    if precision != "amp":
        model.to(dtype)
        try:
            return measure(dtype, contextlib.nullcontext())
        except CompileError:
            if precision == "fp32":
                raise
        # Some models make fp32 tensors of their own and mix them with their weights, which only autocast allows.
        model.float()
    return measure(torch.float32, torch.autocast("cpu", dtype))


class _Products(TorchDispatchMode):
    """Computes products as hardware for the precision does: rounded operands, fp32 sums, one rounding at the end.

    Few CPUs have such hardware, and torch's fallback for the others is too slow for a build.
    """

    def __init__(self, precision: str, model: torch.nn.Module) -> None:
        super().__init__()
        self.precision = precision
        self._weights = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.overloadpacket is aten._assert_tensor_metadata:
            return None  # a .pt2 file asserts the dtypes with which it was exported
        if self.precision == "tf32" and operator.overloadpacket is _ATTENTION:
            return operator(*map(_rounded_to_tf32, args[:3]), *args[3:], **kwargs)
        if operator.overloadpacket not in _PRODUCTS or kwargs.get("out") is not None:
            return operator(*args, **kwargs)
        if self.precision == "tf32":
            return operator(*tree_map_only(torch.Tensor, _rounded_to_tf32, args), **kwargs)
        if self.precision == "int8":
            *added, rows, weight = args
            if operator.overloadpacket is aten.convolution or weight.dim() < 2 or weight.dtype != torch.float32:
                return operator(*args, **kwargs)
            if weight.untyped_storage().data_ptr() in self._weights:
                rows, weight = _rounded_to_int8(rows, -1), _rounded_to_int8(weight, -2)
            return operator(*added, rows, weight, **kwargs)
        dtype = _DTYPES[self.precision]
        if not any(isinstance(operand, torch.Tensor) and operand.dtype == dtype for operand in args):
            return operator(*args, **kwargs)
        wide = torch.promote_types(dtype, torch.float32)
        return operator(*tree_map_only(torch.Tensor, lambda t: t.to(dtype).to(wide), args), **kwargs).to(dtype)


def _rounded_to_tf32(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    # Tensor cores drop the low 13 bits of the significand.
    return (tensor.view(torch.int32) & ~0x1FFF).view(torch.float32)


def _rounded_to_int8(tensor: torch.Tensor, depth: int) -> torch.Tensor:
    if not tensor.numel():
        return tensor
    scale = tensor.abs().amax(depth, keepdim=True).clamp_min(1e-30) / 127
    return (tensor / scale).round() * scale
