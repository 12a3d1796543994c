"""The front end's driver: from a request to the graph, the raw weights and the reference cases."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch

from buildtool.compiler.frontend.capture.entries import exported_entries
from buildtool.compiler.frontend.capture.padded_sizes import multiples_as_products
from buildtool.compiler.frontend.eager.batching import batching_of
from buildtool.compiler.frontend.eager.cases import STORED_VALUES, reference_cases, with_results
from buildtool.compiler.frontend.eager.model import EagerModel, checked_entries
from buildtool.compiler.frontend.eager.ties import StableOrder, may_meet_ties
from buildtool.compiler.frontend.loading.weights import require_no_nan
from buildtool.compiler.frontend.raw_weight_files import write_weights
from buildtool.compiler.frontend.request import ExportRequest
from buildtool.compiler.frontend.translation.origins import layers_of
from buildtool.compiler.frontend.translation.translate import ExportedEntry, translate
from buildtool.compiler.ir import serialise
from buildtool.compiler.ir.graph import GENERATOR, Graph
from buildtool.reference.cases import WRITTEN, Case, References, write_references


def export_model(
    model: torch.nn.Module, request: ExportRequest, folder: Path, progress: Callable[[str, int, int], None]
) -> None:
    """Writes graph.json, dims.json, batching.json, weights.safetensors and reference.safetensors."""
    entries = exported_entries(model, request, progress) if request.entries else []
    steps, dims = None, request.dims
    if request.generate:
        from buildtool.compiler.frontend.generation.references import generation_cases  # these need transformers
        from buildtool.compiler.frontend.generation.steps import Steps

        progress("trying the model in steps", 0, 0)
        steps = Steps(model, request)
        entries += steps.exported(progress)
        dims += steps.dims
    progress("translating", 0, 0)
    graph, weights = translated(model, entries, replace(request, dims=dims))
    graph = steps.described(graph) if steps else graph
    require_no_nan(model, weights.values())
    eager = EagerModel(model, checked_entries(request), entries, draws_as_compiled=GENERATOR in weights)
    (folder / "graph.json").write_text(serialise.dumps(graph), encoding="utf-8")
    (folder / "dims.json").write_text(json.dumps([asdict(dim) for dim in dims]))
    write_weights(folder / "weights.safetensors", graph, weights)
    ties = may_meet_ties(entry.program for entry in entries)
    with StableOrder() if ties else contextlib.nullcontext():
        cases = (
            reference_cases(eager, request, _written_inputs(graph), _region_sizes(entries), progress)
            if request.entries
            else []
        )
        cases = [_with_sizes_from_data(case, graph) for case in cases]
        (folder / "batching.json").write_text(json.dumps(batching_of(eager, request, graph)))
        for case in generation_cases(steps, len(cases)) if steps else ():
            progress("running eager", 0, 0)
            cases.append(with_results(eager, case, {case.entry: ()}, STORED_VALUES))
    write_references(folder / "reference.safetensors", References(cases, GENERATOR in weights, ties))


def translated(
    model: torch.nn.Module, entries: Sequence[ExportedEntry], request: ExportRequest, watch: bool = False
) -> tuple[Graph, dict[str, torch.Tensor]]:
    with multiples_as_products():
        graph, weights = translate(entries, request.dims, request.operators, watch)
    return replace(graph, layers=layers_of(model)), weights


def _region_sizes(entries: Sequence[ExportedEntry]) -> dict[str, list[dict[str, int]]]:
    sizes: dict[str, list[dict[str, int]]] = defaultdict(list)
    for entry in entries:
        sizes[entry.name] += (entry.region.examples[0], entry.region.examples[-1]) if entry.region else ()
    return sizes


def _written_inputs(graph: Graph) -> dict[str, list[str]]:
    written: dict[str, list[str]] = defaultdict(list)
    for function in graph.functions:
        names = (each.name.removeprefix(WRITTEN) for each in function.mutations if each.name in function.inputs)
        written[function.entry] = list(dict.fromkeys([*written[function.entry], *names]))
    return written


def _with_sizes_from_data(case: Case, graph: Graph) -> Case:
    marked = {
        result.name: replace(case.outputs[result.name], sized_by_data=True)
        for function in graph.functions
        for result in function.outputs * (function.entry == case.entry)
        if any(symbol.from_data for extent in result.formula.shape for symbol in extent.symbols)
    }
    return replace(case, outputs={**case.outputs, **marked})
