"""Simulates each layer's precision in eager, where casting the whole model cannot."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from buildtool.compiler.frontend.eager.matmuls import GROUPED_MATMULS
from buildtool.compiler.frontend.eager.model import EagerModel
from buildtool.compiler.frontend.eager.shipped import AS_LOADED, Shipped
from buildtool.compiler.frontend.loading.lazy_weights import LazyWeight, storage_key
from buildtool.compiler.frontend.loading.steps import Steps
from buildtool.compiler.frontend.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    next_autograd_sequence_number,
    pytree,
    running_autograd_sequence_number,
    schema_of,
    without_dispatch_modes,
)
from buildtool.compiler.frontend.translation.origins import layers_of
from buildtool.compiler.precision import Assignment, Precision, owner

aten = torch.ops.aten

MATMULS = (
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten.mv,
    aten.addmv,
    aten.dot,
    aten.convolution,
    aten.convolution_backward,
)
_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16, "amp": torch.bfloat16}
_QUANTISABLE = (torch.float32, torch.bfloat16, torch.float16)
_MOST_KEPT = 1 << 28  # quantised weights, of two bytes each

QuantisedWeights = dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]]


class Rounding(TorchDispatchMode):  # type: ignore[misc]
    """The model stays in fp32. Operands and results are rounded on their way in and out of each operator."""

    supports_higher_order_operators = True

    def __init__(
        self,
        eager: EagerModel,
        precision: Precision,
        quantised: QuantisedWeights,
        shipped: Shipped = AS_LOADED,
        is_reference: bool = False,
    ) -> None:
        """`quantised` saves work between calls of one model. A reference has only the roundings to 8 bits."""
        super().__init__()
        self._quantised, self._is_reference = quantised, is_reference
        self._is_noisy = shipped.rounds_layers and not is_reference
        self._grids = {(storage_key(weight), x.kind): grid for weight, x, grid in shipped.grids(eager.model)}
        self._skipped = {each.weight for each in shipped.plan.layers if each.rounds_residual}
        self._small = {storage_key(eager.model.get_parameter(each.name)) for each in shipped.plan.parameters}
        self._parameters = {name for name, _ in eager.model.named_parameters()}
        self._eager, self._assignment = eager, Assignment(precision, layers_of(eager.model))
        self._modules = [""]
        self._steps: dict[int, str] = {}  # the module behind each autograd node, by its sequence number
        weights = (*eager.model.named_buffers(), *eager.model.named_parameters())
        self._weights = {storage_key(tensor): name for name, tensor in weights}
        self._small |= {storage_key(x) for _, x in weights if isinstance(getattr(x, "stored", None), Steps)}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, module in self._eager.model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: self._modules.append(name)))
                hooks.enter_context(module.register_forward_hook(lambda *_: self._modules.__delitem__(-1)))
            with self:
                yield

    def _module(self) -> str:
        if (step := running_autograd_sequence_number()) is not None:
            return self._steps.get(step, "")
        module = self._eager.runner.current_module if self._eager.runner else self._modules[-1]
        self._steps.setdefault(next_autograd_sequence_number() - 1, module)
        return module

    def _quantised_weight(self, name: str, view: torch.Tensor, kind: str) -> torch.Tensor:
        key = name, kind, view.dtype, view.shape, view.stride(), view.storage_offset()
        if key not in self._quantised:
            room = _MOST_KEPT - sum(steps.numel() for steps, _ in self._quantised.values())
            if name not in self._parameters or not 0 < view.numel() <= room:  # a buffer may be state
                return _quantised(view, -2, kind)
            self._quantised[key] = _steps_and_scale(view.detach(), -2, kind)
        return _scaled(*self._quantised[key]).to(view.dtype)

    def _in_eight_bits(
        self, x: torch.Tensor, weight: torch.Tensor, name: str, kind: str, grid: Any, is_convolution: bool
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The two operands, and the correction of a calibrated layer's bias."""
        # Any other order of sums moves some inputs to a neighbouring step. This moves more of them.
        x = _rounded(x, "bf16") if self._is_noisy else x
        exact = weight.flatten(1).T if is_convolution else weight
        if grid is None:
            return _quantised(x, -1, kind), self._quantised_weight(name, exact, kind), None
        scales, _, _, means = grid.repeat_interleave(exact.shape[-2] // grid.shape[1], 1).to(exact.dtype)[..., None]
        if is_convolution and kind == "int8":
            matrix = self._quantised_weight(name, exact * scales, kind) / scales
        else:
            matrix = self._quantised_weight(name, exact, kind)
        x = _on_grid(x, grid.view(4, -1, *[1] * (x.ndim - 2) * is_convolution), kind)
        bias = (means * (exact - matrix)).sum(-2, True)
        if is_convolution:
            return x, matrix.T.reshape(weight.shape), bias.view(-1, *[1] * (weight.ndim - 2))
        return x, matrix, bias

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, module = kwargs or {}, self._module()
        if not isinstance(operator, OpOverload) or operator.is_view or kwargs.get("out") is not None:
            return operator(*args, **kwargs)
        is_grouped, is_convolution = operator.name() in GROUPED_MATMULS, operator.overloadpacket is aten.convolution
        is_matmul = is_grouped or operator.overloadpacket in MATMULS
        last = args[1] if is_grouped or is_convolution else args[-1] if is_matmul else None
        key = storage_key(last) if isinstance(last, torch.Tensor) else 0
        weight = self._weights.get(key) if key else None
        floats, quantised = self._assignment.of(owner(module, weight) if weight else module)
        floats = "fp32" if self._is_reference else floats
        grid, at = self._grids.get((key, quantised)), 1 if is_grouped or is_convolution else len(args) - 1
        is_layer = weight and key not in self._small and (grid is not None or not is_convolution) and last is args[at]
        if quantised and weight and is_layer and args[at].dim() > 1 and args[at].dtype in _QUANTISABLE:
            with without_dispatch_modes():  # the search for near ties must not take these roundings for the model's
                x, matrix, bias = self._in_eight_bits(args[at - 1], args[at], weight, quantised, grid, is_convolution)
                if weight in self._skipped:
                    args[0].data.copy_(x)
            result = operator(*args[: at - 1], x, matrix, *args[at + 1 :], **kwargs)
            result = result if bias is None else result + bias
            return _rounded(result, floats) if floats in ("bf16", "fp16") else result
        multiplies = is_matmul or operator.overloadpacket in _ATTENTION
        if floats == "fp32" or (floats in ("tf32", "amp") and not multiplies):
            return operator(*args, **kwargs)
        if multiplies:
            args = pytree.tree_map_only(torch.Tensor, lambda tensor: _rounded(tensor, floats), args)
        result = operator(*args, **kwargs)
        if floats == "tf32" or torch.Tag.nondeterministic_seeded in operator.tags or schema_of(operator).is_mutable:
            return result
        return pytree.tree_map_only(torch.Tensor, lambda tensor: _rounded(tensor, floats), result)


def _rounded(tensor: torch.Tensor, precision: str) -> torch.Tensor:
    if tensor.dtype != torch.float32 or isinstance(tensor, LazyWeight):
        return tensor
    if precision == "tf32":  # tensor cores drop the low 13 bits of the significand
        return (tensor.view(torch.int32) & ~0x1FFF).view(torch.float32)
    narrow = tensor.to(_HALVES[precision]).float()
    # A mask's lowest number must not become infinite, nor a value that the model has upcast itself.
    return torch.where(narrow.isinf(), tensor, narrow)


def _on_grid(x: torch.Tensor, grid: torch.Tensor, kind: str) -> torch.Tensor:
    scales, inverses, zeros, _ = grid
    steps = x.float() * inverses
    if kind == "fp8":
        return (steps.clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)
    return (steps.round().clamp(-zeros, 255 - zeros) * scales).to(x.dtype)


def _quantised(tensor: torch.Tensor, depth: int, kind: str) -> torch.Tensor:
    if not tensor.numel():
        return tensor
    return _scaled(*_steps_and_scale(tensor, depth, kind)).to(tensor.dtype)


def _steps_and_scale(tensor: torch.Tensor, depth: int, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """bfloat16 holds every step of both kinds exactly, and is far quicker to widen than fp8."""
    scale = tensor.float().abs().amax(depth, keepdim=True).clamp_min(1e-30) / (127 if kind == "int8" else 448)
    steps = (tensor / scale).round() if kind == "int8" else (tensor / scale).to(torch.float8_e4m3fn)
    return steps.bfloat16(), scale


def _scaled(steps: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return steps.float().mul_(scale)
