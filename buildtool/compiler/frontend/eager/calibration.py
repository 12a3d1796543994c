"""Runs the model on calibration data, and gathers what quantisation needs to know of its layers' inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.eager.cases import Progress
from buildtool.compiler.frontend.eager.examples import dims_of, example_inputs, odd_sizes
from buildtool.compiler.frontend.eager.matmuls import LayerInputs
from buildtool.compiler.frontend.eager.model import EagerModel
from buildtool.compiler.frontend.loading.user_code import user_function
from buildtool.compiler.frontend.request import CalibrationData, ExportRequest
from buildtool.compiler.frontend.tensors import to_torch
from buildtool.compiler.ir.graph import Generation
from buildtool.compiler.passes.grids import CalibratedLayer
from buildtool.compiler.quantising import QuantisationPlan
from buildtool.compiler.quantising.statistics import Statistics
from buildtool.errors import Error
from buildtool.formats.tensor_files import read_tensors
from buildtool.messages import shown

_FP8_LARGEST = 240  # the smaller of the two kinds
_HEADROOM = 1.25  # floats lose nothing by it, and a single channel's extremes vary much between images
_LEAST_RANGE = 0.1  # of the widest channel's: one that calibration hardly excites may be large for other inputs


@dataclass
class _Inputs:
    """Of one layer. There are extremes for each channel of a convolution's images, and for a linear layer's calls."""

    lows: list[Tensor] = field(default_factory=list)
    highs: list[Tensor] = field(default_factory=list)
    sums: Tensor | int = 0  # for each channel
    count: int = 0

    def add(self, x: Tensor, is_convolution: bool) -> None:
        samples, rows = (x.flatten(2), x.movedim(1, -1)) if is_convolution else (x.reshape(1, 1, -1), x)
        self.lows.append(samples.amin(2).float())
        self.highs.append(samples.amax(2).float())
        self.sums = self.sums + rows.sum(tuple(range(rows.ndim - 1)), dtype=torch.float64)
        self.count += rows.numel() // rows.shape[-1]

    def grid(self, layer: CalibratedLayer) -> tuple[float, float, Tensor]:
        """The scale, the zero point and each channel's share of the scale.

        Integers span the mean extremes, which leaves rare outliers to be clipped. As in SmoothQuant, the inputs and the
        weights each bear half of the difference between the channels' ranges.
        """
        lows, highs = torch.cat(self.lows).clamp(max=0), torch.cat(self.highs).clamp(min=0)
        ranges, shares, room = torch.cat([-lows, highs]).amax(0).clamp(min=1e-20), torch.ones(1), 1.0
        if layer.kind == "fp8":
            return float(ranges.max() * _HEADROOM / _FP8_LARGEST), 0, shares
        if layer.by_channel:
            shares, room = (ranges / ranges.max()).clamp(min=_LEAST_RANGE).sqrt(), _HEADROOM
        low, high = (lows / shares).amin(1).mean() * room, (highs / shares).amax(1).mean() * room
        scale = ((high - low) / 255).clamp(min=1e-20)
        return float(scale), float((-low / scale).round()), shares


def calibrate(
    model: torch.nn.Module,
    request: ExportRequest,
    plan: QuantisationPlan,
    data: CalibrationData | None,
    generation: Generation | None,
    progress: Progress,
) -> Statistics:
    """Without `data`, the model's own text or generated inputs still show which columns are large."""
    families = {each.name: each for each in plan.parameters if each.family}
    layers = {each.weight: each.family for each in plan.layers}
    squares: dict[str, Tensor] = {}
    inputs: dict[str, _Inputs] = defaultdict(_Inputs)

    def observe(name: str, x: Tensor) -> Tensor:
        if layers.get(name) == name and x.numel():
            inputs[name].add(x, model.get_parameter(name).ndim > 2)
        elif (own := families.get(name)) and own.family == name and x.shape[-1] == own.shape[own.depth]:
            squares[name] = squares.get(name, 0) + x.flatten(0, -2).double().nan_to_num(0, 0, 0).square().sum(0)
        return x

    eager, calls = EagerModel(model, request.entries), 0
    weights = [(name, model.get_parameter(name)) for name in (*families, *layers)]
    for calls, (label, call) in enumerate(_calls(eager, request, data, generation), 1):
        progress("calibrating", calls, 0)
        with blamed_on_model(f"the model fails on {label}"), torch.no_grad(), LayerInputs(weights, observe):
            call()
        eager.reset()
    if not calls:
        raise Error("calibration: it gives no inputs")
    seen = Statistics()
    for name, sums in squares.items():
        seen.set_mean_squares(name, sums.numpy())
    for layer in plan.layers:
        if not (found := inputs[layer.family]).count:
            raise Error(f"calibration: no input reaches {layer.weight}; add some that do, or exempt it by an override")
        if not (means := torch.as_tensor(found.sums) / found.count).isfinite().all():
            raise Error(f"calibration: NaN or infinity reaches {layer.weight}; check the inputs")
        scale, zero, shares = found.grid(layer)
        seen.set_grid(layer.grid, scale, zero, shares.expand_as(means).numpy(), means.numpy())
    return seen


def _calls(
    eager: EagerModel, request: ExportRequest, data: CalibrationData | None, generation: Generation | None
) -> Iterator[tuple[str, Any]]:
    if data:
        for label, tensors in _inputs(data):
            yield label, _call_for(eager, request, label, tensors)
        return
    if generation:
        from buildtool.compiler.frontend.eager.sampled_text import SampledText  # needs transformers

        yield "its own text", SampledText(eager.model, generation, 0).log_probabilities
        return
    for entry, seed in ((entry, seed) for entry in request.entries for seed in range(2)):
        inputs = example_inputs(entry, odd_sizes(dims_of(entry, request.dims), (3, 37, 11, 5)), seed)
        yield "generated inputs", partial(eager.run, entry.name, inputs, False)


def _inputs(data: CalibrationData) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if not data.function:
        for path in data.files:
            yield shown(path), {name: to_torch(tensor) for name, tensor in read_tensors(path).items()}
        return
    torch.manual_seed(0)
    name = f"{shown(data.files[0])}:{data.function}"
    with blamed_on_model(f"calibration: {name} fails"):
        for number, item in enumerate(user_function(data.files[0], data.function)(), 1):
            if not isinstance(item, Mapping):
                raise Error(f"calibration: {name} must yield dicts of tensors, and gave a {type(item).__name__}")
            yield f"item {number} of {name}", {key: torch.as_tensor(value).clone() for key, value in item.items()}


def _call_for(eager: EagerModel, request: ExportRequest, label: str, tensors: dict[str, Tensor]) -> Any:
    """Sizes need not lie within `dims`, and keys that no input has, such as labels, are left out."""
    for entry in sorted(request.entries, key=lambda entry: -len(entry.tensors)):
        if all(spec.name in tensors for spec in entry.tensors):
            for spec in entry.tensors:
                given = tensors[spec.name]
                if given.ndim != len(spec.shape) or given.is_floating_point() != ("float" in spec.dtype):
                    found = f"{str(given.dtype).removeprefix('torch.')} of rank {given.ndim}"
                    raise Error(
                        f"calibration: '{spec.name}' in {label} is {found}, not {spec.dtype} of rank {len(spec.shape)}"
                    )
            inputs = {spec.name: tensors[spec.name].to(getattr(torch, spec.dtype)) for spec in entry.tensors}
            return partial(eager.run, entry.name, inputs, False)
    main = getattr(eager.model, "main_input_name", "input_ids")
    if request.generate and main in tensors:
        rows = {
            name: x[None] if x.ndim == 1 else x.float() if x.is_floating_point() else x for name, x in tensors.items()
        }
        return partial(eager.model, **rows, use_cache=False)
    wanted = [", ".join(spec.name for spec in entry.tensors) for entry in request.entries] + [main] * bool(
        request.generate
    )
    raise Error(
        f"calibration: {label} holds {', '.join(sorted(tensors)) or 'nothing'}; it should hold {' or '.join(wanted)}"
    )
