"""An export request as the settings of a stamp or a lock file, under the recipe's own names.

Every field of the request's classes becomes a setting, so a new one cannot be forgotten. It is named after its place
and its attribute, or by `field(metadata={"recipe": NAME})`, and left out at its default, so that older lock files hold.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from buildtool.compiler.frontend.request import EntryRequest, ExportRequest, ModelSource, spell_extent
from buildtool.compiler.options import Extent

Settings = dict[str, Any]


def export_settings(request: ExportRequest, labels: Mapping[Path, str]) -> Settings:
    return _Speller(labels).request(request)


class _Speller:
    """Each method converts the fields that a recipe writes differently, and leaves the others to `_with_rest`."""

    def __init__(self, labels: Mapping[Path, str]) -> None:
        self._labels = labels

    def request(self, request: ExportRequest) -> Settings:
        added = [
            f"{self._labels[each.file]}:{each.function}" if each.file else each.function for each in request.rewrites
        ]
        operators: Settings = {}
        dims: Settings = {}
        entries: Settings = {}
        for operator in request.operators:
            place = f"operators.{operator.name}"
            spelt = {place: self._plain([operator.source, operator.function])}
            operators |= self._with_rest(operator, f"{place}.", name={}, source=spelt, function={})
        for dim in request.dims:
            place = f"dims.{dim.name}."
            dims |= self._with_rest(dim, place, name={}, multiple_of={f"{place}multiple_of": dim.multiple_of})
        for entry in request.entries:
            entries |= self._entry(entry)
        rewrites: Settings = {"passes.add": added or None}
        for name, rewrite in zip(added, request.rewrites, strict=True):
            rewrites |= self._with_rest(rewrite, f"passes.add.{name}.", function={}, file={})
        return self._with_rest(
            request,
            "",
            source=self._source(request.source),
            rewrites=rewrites,
            samples={"samples": self._plain(request.samples)},
            operators=operators,
            dims=dims,
            entries=entries,
        )

    def _source(self, source: ModelSource) -> Settings:
        return self._with_rest(
            source,
            "model.",
            kind={f"model.{source.kind}": self._plain(source.path or source.name)},
            name={},
            path={},
            folder={},  # where the recipe is, which may change
            factory={"model.class": source.factory or None},
            checkpoint={"model.weights": self._plain(source.checkpoint) or ("random" if source.random else None)},
            random={},
            trust_remote_code={"model.trust_remote_code": source.trust_remote_code},
            args={f"model.args.{key}": json.dumps(value) for key, value in source.args.items()},
        )

    def _entry(self, entry: EntryRequest) -> Settings:
        prefix = "" if entry.name == "forward" else f"entries.{entry.name}."
        tensors: Settings = {f"{prefix}inputs": [tensor.name for tensor in entry.tensors]}
        for tensor in entry.tensors:
            tensors |= self._with_rest(tensor, f"{prefix}inputs.{tensor.name}.", name={})
        return self._with_rest(
            entry,
            prefix,
            name={},
            tensors=tensors,
            constants={f"{prefix}inputs.{name}.value": json.dumps(value) for name, value in entry.constants.items()},
            ranges={f"{prefix}inputs.{name}.range": bounds for name, bounds in entry.ranges.items()},
            loss={"gradients.loss": entry.loss},
            wrt={"gradients.wrt": list(entry.wrt)} if entry.wrt != EntryRequest.wrt else {},
        )

    def _with_rest(self, item: Any, prefix: str, /, **spelt: Settings) -> Settings:
        settings = {key: value for group in spelt.values() for key, value in group.items()}
        for each in dataclasses.fields(item):
            default = each.default if each.default_factory is dataclasses.MISSING else each.default_factory()
            if each.name not in spelt and (value := getattr(item, each.name)) != default:
                settings[each.metadata.get("recipe", prefix + each.name)] = self._plain(value)
        return settings

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Path):
            return self._labels[value]
        if isinstance(value, Extent):
            return spell_extent(value)
        if dataclasses.is_dataclass(value):
            return self._with_rest(value, "")
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, tuple | list | frozenset):
            return [self._plain(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
        return value
