"""Finds out whether a model of images takes other heights and widths, by tracing it with them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from buildtool.compiler.frontend.capture.entries import exported_entries
from buildtool.compiler.frontend.export import translated
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest, ModelSource
from buildtool.compiler.options import Dim, Extent, TensorInput

Fields = dict[str, Any]

MOST_TRIED_PARAMETERS = 200e6
_SIDES, _SMALLEST, _LARGEST = ("height", "width"), 64, 1024
_STEPS = 1, 32  # any size; or whole strides, as a model with skip connections needs


def with_dynamic_sides(fields: Fields, make: Callable[[], torch.nn.Module]) -> Fields:
    """A recipe's fields, unchanged unless one graph serves every size. A large model is not tried."""
    images = [name for name, spec in fields["inputs"].items() if spec["dtype"] == "float32" and len(spec["shape"]) == 4]
    if len(images) != 1:
        return fields
    spec = fields["inputs"][images[0]]
    inputs, sides = fields["inputs"] | {images[0]: spec | {"shape": [*spec["shape"][:2], *_SIDES]}}, spec["shape"][2:]
    for step in (step for step in _STEPS if not any(side % step for side in sides)):
        dims = fields.get("dims", {}) | {
            name: {"min": min(_SMALLEST, side), "max": max(_LARGEST, side), "tune": [side]}
            | ({"multiple_of": step} if step > 1 else {})
            for name, side in zip(_SIDES, sides, strict=True)
        }
        with contextlib.suppress(Exception), torch.random.fork_rng([]):  # however it fails, the sides stay fixed
            with torch.device("meta"):
                if sum(each.numel() for each in make().parameters()) > MOST_TRIED_PARAMETERS:
                    return fields
            model, request = make().eval().requires_grad_(False), _request(dims, inputs)
            if len(entries := exported_entries(model, request, lambda *_: None)) == 1:
                translated(model, entries, request)
                return fields | {"dims": dims, "inputs": inputs}
    return fields


def _request(dims: Fields, inputs: Fields) -> ExportRequest:
    def extent(size: int | str) -> Extent:
        return Extent(size, 1, 0) if isinstance(size, str) else Extent(None, 0, size)

    tensors = tuple(TensorInput(name, x["dtype"], tuple(map(extent, x["shape"]))) for name, x in inputs.items())
    ranges = {name: tuple(spec["range"]) for name, spec in inputs.items() if "range" in spec}
    declared = tuple(Dim(name, x.get("min", 1), x["max"], x.get("multiple_of", 1)) for name, x in dims.items())
    entry = EntryRequest("forward", "forward", tensors, ranges=ranges)
    return ExportRequest(ModelSource("python", "", Path()), declared, (entry,))
