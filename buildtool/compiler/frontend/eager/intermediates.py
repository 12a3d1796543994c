"""For the debugger: the graph with its intermediates exposed, and eager's value of each operator for one call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.capture.entries import exported_entries
from buildtool.compiler.frontend.capture.size_search import holds_at
from buildtool.compiler.frontend.eager.mixed_precision import Rounding
from buildtool.compiler.frontend.eager.model import EagerModel
from buildtool.compiler.frontend.eager.ties import StableOrder
from buildtool.compiler.frontend.export import translated
from buildtool.compiler.frontend.raw_weight_files import write_weights
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest
from buildtool.compiler.frontend.tensors import to_numpy, to_torch
from buildtool.compiler.frontend.torch_internals import without_dispatch_modes
from buildtool.compiler.frontend.translation.normalise import normalise
from buildtool.compiler.ir import serialise
from buildtool.compiler.precision import Precision
from buildtool.formats.tensor_files import write_tensors
from buildtool.reference import Case, relative_error

# Looser than the gate, since one case of one small tensor is a noisy sample.
_FLOOR, _TIMES_EAGER = 1e-3, 5


def export_intermediates(
    model: torch.nn.Module,
    request: ExportRequest,
    entry: EntryRequest,
    case: Case,
    precision: Precision,
    folder: Path,
    progress: Callable[[str, int, int], None],
) -> dict[str, float]:
    """Writes graph.json, weights.safetensors and eager.npz. Returns the error to allow in each value."""
    exported = [
        replace(each, program=normalise(each.program))
        for each in exported_entries(model, request, progress)
        if each.name != entry.name or not each.region or holds_at(each.region.condition, case.sizes)
    ]
    inputs = case.tensors()
    graph, weights = translated(model, exported, request, watch=True)
    (folder / "graph.json").write_text(serialise.dumps(graph), encoding="utf-8")
    write_weights(folder / "weights.safetensors", graph, weights)
    eager = EagerModel(model, request.entries, [replace(each, is_rewritten=True) for each in exported], True)

    def values(rounding: Any) -> dict[str, np.ndarray]:
        found = {}

        def observe(node: torch.fx.Node, result: Any) -> None:
            if isinstance(result, torch.Tensor):
                result = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result.resolve_neg()
                with without_dispatch_modes():
                    found[node.name] = to_numpy(result).copy()

        eager.reset()
        with blamed_on_model("the model fails in eager"), StableOrder(), rounding:
            outputs = eager.run(entry.name, {name: to_torch(each) for name, each in inputs.items()}, observe=observe)
        return found | {f"output {name}": value.copy() for name, value in outputs.items()}

    progress("running eager", 0, 0)
    exact = values(contextlib.nullcontext())
    write_tensors(folder / "eager.npz", exact)
    rough = values(Rounding(eager, precision, {}).watching()) if precision.used != {"fp32"} else exact
    own = {
        name: relative_error(rough[name], value) for name, value in exact.items() if rough[name].shape == value.shape
    }
    # Eager never rounds an input on its own, where the library may copy one to a narrow dtype.
    narrow = precision.used != {"fp32"} or precision.output not in (None, "fp32")
    return {name: max(_TIMES_EAGER * error, 10 * _FLOOR if narrow else _FLOOR) for name, error in own.items()}
