"""Readies a model that its own code has quantised: with torchao's tensors, or torch's modules for fake quantisation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.loading.lazy_weights import LazyWeight
from buildtool.compiler.frontend.loading.steps import Steps
from buildtool.compiler.ir.weight_formats import BLOCK
from buildtool.errors import Error

_PROBES = 16
_SAME = 2e-2  # torchao's own kernels may multiply in bfloat16


def adopt_quantisation(model: torch.nn.Module) -> None:
    adopted: dict[int, torch.nn.Parameter] = {}
    for place, module in list(model.named_modules()):
        if _is_fake_quantiser(module):
            _freeze(module, place)
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if type(weight).__module__.startswith("torchao.") and (steps := _steps_of(weight)):
                lazy = torch.nn.Parameter(LazyWeight.of(steps, None, weight.dtype), False)
                module.register_parameter(name, adopted.setdefault(id(weight), lazy))


def _is_fake_quantiser(module: torch.nn.Module) -> bool:
    return any(kind.__name__ == "FakeQuantize" for kind in type(module).__mro__) and hasattr(module, "observer_enabled")


def _freeze(module: Any, place: str) -> None:
    """Its forward branches on two flags that it keeps in tensors, which export cannot follow."""
    if module.observer_enabled[0]:
        raise Error(
            f"{place or 'the model'} still observes its inputs, so each call would change its scale; "
            "first call model.apply(torch.ao.quantization.disable_observer)"
        )
    limits = module.activation_post_process.quant_min, module.activation_post_process.quant_max
    is_enabled, axis = bool(module.fake_quant_enabled[0]), module.ch_axis if module.is_per_channel else None

    def forward(x: Tensor) -> Tensor:
        if not is_enabled:
            return x
        if axis is None:
            return torch.fake_quantize_per_tensor_affine(x, module.scale, module.zero_point, *limits)
        return torch.fake_quantize_per_channel_affine(x, module.scale, module.zero_point, axis, *limits)

    module.forward = forward


def _steps_of(weight: Any) -> Steps | None:
    """None unless the tensor is only a weight in integers, and multiplies as they say. It is then traced as it is."""
    if (
        weight.ndim != 2
        or getattr(weight, "act_quant_kwargs", None)
        or getattr(weight, "activation_quantization", None)
    ):
        return None
    outputs, depth = weight.shape
    if hasattr(weight, "tensor_impl"):
        codes, scales, zeros = weight.tensor_impl.get_plain()
    else:
        codes, scales, zeros = (getattr(weight, name, None) for name in ("qdata", "scale", "zero_point"))
    height, size = getattr(weight, "block_size", (0, 0))
    if codes is None or scales is None or codes.shape != weight.shape or codes.is_floating_point() or not size:
        return None
    if size % BLOCK and size < depth:
        return None

    def for_each_row(values: Tensor) -> Tensor:
        return values.reshape(outputs // height, -1).repeat_interleave(height, 0)

    is_nibble = _bits_of(weight) <= 4
    shift = (8 if is_nibble else 128) * (codes.dtype == torch.int8 and getattr(weight, "quant_min", None) != 0)
    scales = for_each_row(scales)
    zeros = torch.zeros(scales.shape) if zeros is None or not zeros.numel() else for_each_row(zeros).float()
    if getattr(getattr(weight, "zero_point_domain", None), "name", "") == "FLOAT":  # then it is added last
        zeros = (8 if is_nibble else 128) - zeros / scales.float()
    steps = Steps.of("int4" if is_nibble else "int8", codes.int() + shift, scales, zeros + shift, size)
    probes = torch.randn(_PROBES, depth, generator=torch.Generator().manual_seed(0)).to(weight.dtype)
    theirs, ours = torch.nn.functional.linear(probes, weight).float(), probes.float() @ steps.rows(slice(None)).T
    return steps if (ours - theirs).norm() <= _SAME * theirs.norm() else None


def _bits_of(weight: Any) -> int:
    if (dtype := getattr(weight, "target_dtype", None)) is not None:
        return int(str(dtype).rpartition("int")[2])
    low, high = getattr(weight, "quant_min", None), getattr(weight, "quant_max", None)
    return 8 if low is None or high is None else (high - low).bit_length()
