"""Readies a model that its own code has quantised: with torchao's tensors, or torch's modules for fake quantisation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.loading.lazy_weights import LazyWeight
from buildtool.compiler.frontend.loading.steps import Steps
from buildtool.compiler.ir.weight_formats import BLOCK
from buildtool.errors import Error

_PROBES = 16
_SAME = 2e-2  # torchao's own kernels may multiply in bfloat16
_ROUNDING_FIELDS = "act_quant_kwargs", "activation_quantization", "input_quant_func"


def adopt_quantisation(model: torch.nn.Module) -> None:
    adopted: dict[int, torch.nn.Parameter] = {}
    for place, module in list(model.named_modules()):
        if _is_fake_quantiser(module):
            _freeze(module, place)
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if type(weight).__module__.startswith("torchao."):
                steps, rounding = _understood(weight, f"{place}.{name}".lstrip("."), module)
                lazy = torch.nn.Parameter(LazyWeight.of(steps, None, weight.dtype), False)
                module.register_parameter(name, adopted.setdefault(id(weight), lazy))
                if rounding:
                    module.register_forward_pre_hook(rounding)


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


@dataclass(frozen=True)
class _RowRounding:
    """A hook that rounds each row of a linear layer's input to 8 bits."""

    low: int
    is_symmetric: bool

    def __call__(self, _: object, arguments: tuple[Tensor]) -> Tensor:
        (x,) = arguments
        least, most = x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=0)
        span = 2 * torch.maximum(-least, most) if self.is_symmetric else most - least
        scale = (span / (127 - self.low)).clamp(min=torch.finfo(torch.float32).eps)
        zero = 0 if self.is_symmetric else (self.low - (least / scale).round()).clamp(self.low, 127)
        return (((x * (1 / scale)).round() + zero).clamp(self.low, 127) - zero) * scale


def _understood(weight: Any, name: str, module: torch.nn.Module) -> tuple[Steps, _RowRounding | None]:
    """The tensor's steps, and what it does to the inputs. Its own product decides, since its fields keep changing."""
    if steps := _steps_of(getattr(weight, "original_weight_tensor", weight)):
        probes = torch.randn(_PROBES, steps.shape[1], generator=torch.Generator().manual_seed(0))
        probes = (probes * torch.logspace(-2, 0, _PROBES)[:, None]).to(weight.dtype)
        theirs, matrix = torch.nn.functional.linear(probes, weight).float(), steps.rows(slice(None)).T

        def error(rounding: _RowRounding | None) -> float:
            ours = (rounding(module, (probes,)) if rounding else probes).float() @ matrix
            return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)).median())

        rounds = any(getattr(weight, field, None) for field in _ROUNDING_FIELDS)
        known = _RowRounding(-128, True), _RowRounding(-127, True), _RowRounding(-128, False)
        best = min(known, key=error) if rounds and isinstance(module, torch.nn.Linear) else None
        if error(best) <= (_SAME if weight.dtype != torch.float32 or not rounds else 1e-4):
            return steps, best
    raise Error(
        f"{name} is a torchao {type(weight).__name__} in a form that buildtool cannot read. It reads matrices of "
        f"integers in groups of a multiple of {BLOCK}, whose inputs are kept or rounded row by row. "
        "Build from the unquantised model, and set 'precision'"
    )


def _steps_of(weight: Any) -> Steps | None:
    if weight.ndim != 2:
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
    return Steps.of("int4" if is_nibble else "int8", codes.int() + shift, scales, zeros + shift, size)


def _bits_of(weight: Any) -> int:
    if (dtype := getattr(weight, "target_dtype", None)) is not None:
        return int(str(dtype).rpartition("int")[2])
    low, high = getattr(weight, "quant_min", None), getattr(weight, "quant_max", None)
    return 8 if low is None or high is None else (high - low).bit_length()
