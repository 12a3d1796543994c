"""Which precision each of a model's layers gets. The compiler and eager's stand-in for it both ask here."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal, cast

if TYPE_CHECKING:
    from buildtool.compiler.ir.graph import FloatPrecision, Layer, Quantisation

    PrecisionName = FloatPrecision | Quantisation

WeightSetting = Literal["int8", "int4", "keep"]

QUANTISED = ("int8", "fp8")
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Override:
    use: PrecisionName | None = None
    type: str | None = None
    module: str | None = None
    min_in: int | None = None
    max_in: int | None = None
    min_out: int | None = None
    max_out: int | None = None
    weights: WeightSetting | None = None

    def matches(self, layer: Layer) -> bool:
        # The dot lets `*.head` find a head at the top level too.
        named = self.module is None or any(fnmatchcase(name, self.module) for name in (layer.name, f".{layer.name}"))
        sized = _within(layer.inputs, self.min_in, self.max_in) and _within(layer.outputs, self.min_out, self.max_out)
        return named and sized and (self.type is None or self.type in layer.types)

    def __str__(self) -> str:
        return "{" + ", ".join(f"{key}: {value}" for key, value in vars(self).items() if value is not None) + "}"


def _within(size: int | None, low: int | None, high: int | None) -> bool:
    return (low, high) == (None, None) or (size is not None and (low or 0) <= size <= (high or math.inf))


@dataclass(frozen=True)
class Precision:
    default: PrecisionName = "fp32"
    output: str | None = None
    overrides: tuple[Override, ...] = ()
    weights: WeightSetting = "keep"
    calibrated: bool = False  # so that int8 and fp8 have fixed scales for their inputs, and cover convolutions

    @property
    def used(self) -> set[str]:
        return {self.default, *(override.use for override in self.overrides if override.use)}

    @property
    def weight_kinds(self) -> set[WeightSetting]:
        return {self.weights, *(override.weights or "keep" for override in self.overrides)} - {"keep"}

    def without_outside_scales(self) -> Precision:
        """What needs neither calibration nor a search."""
        kept = (each for each in self.overrides if each.use and not (self.calibrated and each.use in QUANTISED))
        return Precision(self.default, self.output, tuple(replace(each, weights=None) for each in kept))

    def settings(self) -> dict[str, object]:
        """Under the recipe's own names."""
        overrides = [str(override) for override in self.overrides] or None
        settings = {"precision": self.default, "precision.output": self.output, "precision.overrides": overrides}
        return settings | {"precision.weights": None if self.weights == "keep" else self.weights}


class Assignment:
    """An override holds for the modules that it matches and for all inside them."""

    def __init__(self, precision: Precision, layers: Iterable[Layer]) -> None:
        self._precision, self._layers = precision, {layer.name: layer for layer in layers}

    def overrides(self, module: str) -> list[Override]:
        around = [self._layers[name] for name in _enclosing(module) if name in self._layers]
        return [override for override in self._precision.overrides if any(map(override.matches, around))]

    def of(self, module: str) -> tuple[FloatPrecision, Quantisation]:
        """How the module's floats are stored and multiplied; and how its linear layers are quantised, if they are."""
        chosen = [self._precision.default, *(override.use for override in self.overrides(module) if override.use)]
        floats = next((each for each in reversed(chosen) if each not in QUANTISED), "fp32")
        return cast("FloatPrecision", floats), cast("Quantisation", chosen[-1] if chosen[-1] in QUANTISED else "")

    def weights_of(self, module: str) -> tuple[WeightSetting, bool]:
        """How the module's weights are stored, and whether an override says so."""
        chosen = [override.weights for override in self.overrides(module) if override.weights]
        return chosen[-1] if chosen else self._precision.weights, bool(chosen)


def _enclosing(module: str) -> Iterator[str]:
    parts = module.split(".") if module else []
    return (".".join(parts[:length]) for length in range(len(parts) + 1))


def owner(module: str, weight: str) -> str:
    """The layer that a matmul belongs to. A module may use a child's weight itself, as MultiheadAttention does."""
    holder = weight.rpartition(".")[0]
    return holder if module in _enclosing(holder) else module
