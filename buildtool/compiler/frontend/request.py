"""Which model to read and how to call it. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from buildtool.compiler.options import Dim, Extent, TensorInput

SourceKind = Literal["huggingface", "timm", "python", "exported", "sentence_transformers"]


@dataclass(frozen=True)
class ModelSource:
    kind: SourceKind
    name: str  # a hub id, a timm name or a module's name; with `path`, that file's name
    folder: Path  # the recipe's, where a module's name is looked up first
    path: Path | None = None  # the local file or folder, where there is one
    factory: str = ""  # the name inside the Python module, or the transformers class; without one, that which generates
    args: dict[str, Any] = field(default_factory=dict)
    revision: str | None = None
    checkpoint: Path | None = None
    random: bool = False
    trust_remote_code: bool = False
    train: bool = False
    subfolder: str = ""
    imports: tuple[Path | str, ...] = ()  # files, and modules' names
    adapter: Path | str | None = None  # a folder, or a hub id

    @property
    def uses_hub(self) -> bool:
        if self.kind == "timm":
            has_hub_config = self.name.lower().startswith(("hf-hub:", "hf_hub:"))
            return self.path is None and (has_hub_config or (not self.random and self.checkpoint is None))
        # The config in a folder may name code on the hub.
        is_remote = self.path is None or self.trust_remote_code or isinstance(self.adapter, str)
        return self.kind in ("huggingface", "sentence_transformers") and is_remote


@dataclass(frozen=True)
class UserFunction:
    file: Path
    name: str


@dataclass(frozen=True)
class EntryRequest:
    name: str
    method: str
    tensors: tuple[TensorInput, ...]  # empty only for a .pt2 file, which then supplies them
    constants: dict[str, Any] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    outputs: tuple[str, ...] | None = None
    loss: str | None = None  # the output whose gradients are returned too, if the entry has it
    function: Callable[..., Any] | None = None  # one of ours in place of `method`; it takes the model and the tensors
    wrt: tuple[str, ...] = ("parameters",)  # and the names of inputs
    examples: UserFunction | None = None


@dataclass(frozen=True)
class OperatorInC:
    name: str  # as in `namespace::name`
    source: Path
    function: str


@dataclass(frozen=True)
class Rewrite:
    """An FX pass: a built-in one, or a function in the user's file."""

    function: str
    file: Path | None = None


@dataclass(frozen=True)
class GenerateRequest:
    max_length: int | None = None
    max_sequences: int = 16
    max_encoder_length: int | None = None


@dataclass(frozen=True)
class CalibrationData:
    files: tuple[Path, ...]  # of tensors; or the one that defines `function`
    function: str = ""


@dataclass(frozen=True)
class ExportRequest:
    source: ModelSource
    dims: tuple[Dim, ...]
    entries: tuple[EntryRequest, ...]
    samples: tuple[Path, ...] = ()
    operators: tuple[OperatorInC, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    generate: GenerateRequest | None = None

    @property
    def has_half_inputs(self) -> bool:
        return any(tensor.dtype in ("float16", "bfloat16") for entry in self.entries for tensor in entry.tensors)


def spell_extent(extent: Extent) -> int | str:
    """As a recipe writes it."""
    if extent.dim is None:
        return extent.offset
    scaled = "*".join([str(extent.scale)] * (extent.scale != 1) + [*extent.dims])
    return f"{scaled}{extent.offset:+}" if extent.offset else scaled
