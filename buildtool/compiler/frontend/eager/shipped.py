"""Gives eager the very weights that a package ships, so that the gate's limits need no room for quantisation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from buildtool.compiler.frontend.eager.matmuls import LayerInputs
from buildtool.compiler.frontend.loading.lazy_weights import Halves, LazyWeight, Rows, Stored
from buildtool.compiler.frontend.loading.steps import Steps
from buildtool.compiler.ir.graph import Generation
from buildtool.compiler.ir.kernel import Gemm
from buildtool.compiler.ir.program import Program
from buildtool.compiler.ir.weight_formats import BLOCK, Dequantised
from buildtool.compiler.passes.grids import CalibratedLayer
from buildtool.compiler.passes.weight_only import QuantisedParameter
from buildtool.compiler.quantising import QuantisationPlan


@dataclass(frozen=True)
class Shipped:
    """How a package departs from its model, by design."""

    plan: QuantisationPlan = field(default_factory=QuantisationPlan)
    scales: Mapping[str, np.ndarray] = field(default_factory=dict)  # raw weights
    rounds_layers: bool = False  # whether the references have the rounding of int8 and fp8 layers too
    rounds_blocks: bool = False  # a CPU's kernels, of the inputs that meet small weights
    generation: Generation | None = None

    @property
    def changes_references(self) -> bool:
        return bool(self.plan.parameters) or self.rounds_layers

    def _floats(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(self.scales[name].view(np.uint8).copy()).view(dtype)

    def grids(self, model: torch.nn.Module) -> list[tuple[Tensor, CalibratedLayer, Tensor]]:
        """Each calibrated layer with its weight, and with the raw weight that describes its inputs."""
        return [
            (model.get_parameter(each.weight), each, self._floats(each.grid).view(4, -1)) for each in self.plan.layers
        ]

    def give_weights_to(self, model: torch.nn.Module) -> None:
        for each in self.plan.parameters:
            parameter, columns = model.get_parameter(each.name), self._floats(each.columns) if each.columns else None
            source = parameter.stored if isinstance(parameter, LazyWeight) else Halves(parameter.detach().contiguous())
            rounded = _Rounded(source, each, self._floats(each.scales, torch.bfloat16), columns)
            if isinstance(parameter, LazyWeight):
                parameter.stored = rounded
            else:
                parameter.data = rounded.rows(slice(None)).view(parameter.shape).to(parameter.dtype)

    def kernels_rounding(self, model: torch.nn.Module) -> list[Any]:
        """The dispatch modes that round as the kernels may."""
        if not self.rounds_blocks:
            return []
        columns = {each.name: self._floats(each.columns) for each in self.plan.parameters if each.columns}
        weights = [(each.name, model.get_parameter(each.name)) for each in self.plan.parameters]
        weights += [(name, x) for name, x in model.named_parameters() if isinstance(getattr(x, "stored", None), Steps)]
        return [LayerInputs(weights, lambda name, x: _rounded_by_block(x, columns.get(name)))]


AS_LOADED = Shipped()


def rounds_blocks(program: Program) -> bool:
    gemms = (kernel.body for kernel in program.kernel_names if isinstance(kernel.body, Gemm))
    return any(isinstance(gemm.right, Dequantised) and gemm.arithmetic == "int8" for gemm in gemms)


@dataclass(frozen=True, eq=False)
class _Rounded:
    """The formula of `passes/weight_only.py`, in the same order of operations."""

    source: Stored
    plan: QuantisedParameter
    scales: Tensor
    columns: Tensor | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def rows(self, chosen: Rows) -> Tensor:
        values, middle = self.source.rows(chosen).to(torch.float32, copy=True), self.plan.format.middle
        depth, length = self.shape[self.plan.depth], self.shape[-1]
        groups, columns = -(-depth // BLOCK), self.columns
        if self.plan.depth < len(self.shape) - 1:
            numbers = torch.arange(np.prod(self.shape[:-1]).item())[chosen]
            scales = self.scales.view(-1, length, groups)[numbers // depth, :, numbers % depth // BLOCK].float()
            columns, blocks = None if columns is None else columns[numbers % depth, None], values
        elif depth % BLOCK:
            scales, blocks = self.scales.view(-1, groups)[chosen].float().repeat_interleave(BLOCK, 1)[:, :depth], values
        else:
            scales, blocks = self.scales.view(-1, groups, 1)[chosen].float(), values.view(-1, groups, BLOCK)
        if columns is not None:
            values /= columns
        blocks.div_(scales).round_().clamp_(-middle, middle - 1).mul_(scales)
        return values if columns is None else values.mul_(columns)


def _rounded_by_block(x: Tensor, columns: Tensor | None) -> Tensor:
    depth = x.shape[-1]
    columns = columns if columns is not None and len(columns) == depth else torch.ones(())
    blocks = torch.nn.functional.pad(x.float() * columns, (0, -depth % BLOCK)).unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (((blocks / scales).round() * scales).flatten(-2)[..., :depth] / columns).to(x.dtype)
