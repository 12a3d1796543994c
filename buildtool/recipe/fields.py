"""A checked recipe, with its defaults filled in."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from buildtool.compiler.frontend.loading.locations import MODULES, timm_folder
from buildtool.compiler.frontend.request import (
    CalibrationData,
    EntryRequest,
    ExportRequest,
    GenerateRequest,
    ModelSource,
    OperatorInC,
    Rewrite,
    SourceKind,
    UserFunction,
)
from buildtool.compiler.options import Dim, Folding, Search, TensorInput, VerifyEffort
from buildtool.compiler.precision import Override, Precision
from buildtool.formats.aliases import with_current_keys
from buildtool.formats.schema import PackageFormat
from buildtool.recipe.passes import chosen_passes
from buildtool.recipe.settings import export_settings
from buildtool.recipe.shapes import parse_extent
from buildtool.recipe.tree import KeyPath, Node

AutotuneEffort = Literal["off", "default", "exhaustive"]

SOURCE_KINDS: tuple[SourceKind, ...] = get_args(SourceKind)
_EXHAUSTIVE_TOP_K = 60
# A candidate may spell its settings as Triton's own examples do.
_SETTING_NAMES = {
    "BLOCK_M": "block_rows",
    "BLOCK_N": "block_columns",
    "BLOCK_K": "block_depth",
    "GROUP_M": "group_rows",
}
_SETTING_NAMES |= {"num_warps": "warps", "num_stages": "stages"}


@dataclass(frozen=True)
class Recipe:
    """One package to build. A file with a matrix gives several."""

    file: Path
    coordinates: dict[str, object]  # the matrix's values for this one
    name: str
    version: str
    export: ExportRequest
    depends: tuple[Path, ...]
    labels: dict[Path, str]  # each path that the recipe names, spelt so that it holds in another checkout
    tune: dict[str, tuple[int, ...]]
    precision: Precision
    calibration: CalibrationData | None
    disabled_passes: frozenset[str]
    folding: Folding
    target: str  # may still be `cpu` or `cuda`
    threads: int | None
    cc: tuple[str, ...]
    autotune: AutotuneEffort
    search: Search
    tolerance: float | None
    skip_verify: bool
    verify_effort: VerifyEffort
    alignment: int
    formats: tuple[PackageFormat, ...]
    variant: str
    files: tuple[Path, ...] = ()  # to ship in assets/

    def export_settings(self) -> dict[str, Any]:
        """Everything that the recipe says about the model and how it is called, under the recipe's own names."""
        return export_settings(self.export, self.labels)

    def lowering_settings(self) -> dict[str, Any]:
        disabled, folding = sorted(self.disabled_passes) or None, self.folding if self.folding != "build" else None
        settings = {
            "passes.disable": disabled,
            "constant_folding": folding,
            "calibrated": bool(self.calibration) or None,
        }
        return self.precision.settings() | settings

    def calibration_settings(self) -> dict[str, Any]:
        data = self.calibration
        return {"calibration": data and [f"{self.labels[file]}:{data.function}".rstrip(":") for file in data.files]}


def path_of(node: Node, text: str | None = None) -> Path:
    """The path in a node, relative to wherever the node was written."""
    return Path(os.path.abspath(node.at.folder / os.path.expanduser(text or node.value)))


def is_local_model(node: Node, subfolder: str = "") -> bool:
    names = "config.json", os.path.join(subfolder, "config.json"), MODULES
    return any(os.path.isfile(path_of(node) / name) for name in names)


def is_local_adapter(node: Node) -> bool:
    return os.path.isdir(path_of(node)) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", node.value)


def recipe_from(tree: Node, file: Path, coordinates: dict[str, object]) -> Recipe:
    """`tree` has passed every check."""
    fields = tree.plain()
    labels: dict[Path, str] = {}

    def locate(node: Node, text: str | None = None) -> Path:
        path, written = path_of(node, text), text or node.value
        labels[path] = written if written.startswith(("/", "~")) else os.path.relpath(path, file.parent)
        return path

    dims = dict(sorted(fields.get("dims", {}).items()))
    generate = GenerateRequest(**fields["generate"]) if "generate" in fields else None
    entries = fields.get("entries") or ({} if generate and "inputs" not in fields else {"forward": fields})
    passes, gradients = chosen_passes(tree.find("passes")), fields.get("gradients", {})

    def examples(entry: str) -> UserFunction | None:
        if (node := tree.find("entries", entry, "examples") or tree.find("examples")) is None:
            return None
        file, _, function = node.value.rpartition(":")
        return UserFunction(locate(node, file), function)

    export = ExportRequest(
        _source(tree.value["model"], locate, "" if generate else "AutoModel"),
        tuple(_dim(name, dim) for name, dim in dims.items()),
        tuple(_entry(name, entries[name], gradients, examples(name)) for name in sorted(entries)),
        tuple(locate(node) for _, node in tree.matching("samples.*")),
        tuple(
            OperatorInC(str(path[1]), locate(node.value["source"]), node.value["function"].value)
            for path, node in sorted(tree.matching("operators.*"), key=lambda pair: pair[0])
        ),
        tuple(
            Rewrite(function, locate(node, file) if file else None)
            for name, node in passes.added.items()
            for file, _, function in [name.rpartition(":")]
        ),
        generate,
    )
    target, verify, package, autotune = (fields.get(key, {}) for key in ("target", "verify", "package", "autotune"))
    precision = _precision(fields.get("precision", {}), "calibration" in fields)
    return Recipe(
        file=file,
        coordinates=coordinates,
        name=fields["name"],
        version=fields.get("version", "0.1.0"),
        export=export,
        depends=(
            *(locate(node) for _, node in tree.matching("model.depends.*")),
            *(operator.source for operator in export.operators),
            *(entry.examples.file for entry in export.entries if entry.examples),
            *(each for each in export.source.imports if isinstance(each, Path)),
            *(rewrite.file for rewrite in export.rewrites if rewrite.file),
        ),
        labels=labels,
        tune={name: tuple(sorted(set(dim["tune"]))) for name, dim in dims.items() if "tune" in dim},
        precision=precision,
        calibration=_calibration(tree, locate),
        disabled_passes=frozenset(passes.disabled),
        folding=fields.get("constant_folding", "build"),
        target=target.get("arch", "cpu"),
        threads=target.get("threads"),
        cc=_compiler(tree.find("target", "cc")),
        autotune=autotune.get("effort", "default"),
        search=_search(autotune),
        tolerance=verify.get("tolerance"),
        skip_verify=verify.get("skip", False),
        verify_effort=verify.get("effort", "default"),
        alignment=package.get("alignment", 16384),
        formats=tuple(sorted(package.get("formats", ["dir"]))),
        variant=package.get("variant", precision.default),
        files=tuple(locate(node) for _, node in tree.matching("package.files.*")),
    )


def calibration_files(tree: Node) -> list[tuple[KeyPath, Node, str]]:
    """Each with its path as written, which leaves out the name of a function."""
    single = [(path, node) for path, node in tree.matching("calibration") if isinstance(node.value, str)]
    nodes = single or list(tree.matching("calibration.*"))
    return [(path, node, re.sub(r"(?<=\.py):[\w.]+$", "", str(node.value))) for path, node in nodes]


def _calibration(tree: Node, locate: Any) -> CalibrationData | None:
    if not (named := calibration_files(tree)):
        return None
    function = named[0][1].value.removeprefix(named[0][2]).lstrip(":")
    return CalibrationData(tuple(locate(node, text) for _, node, text in named), function)


def _precision(fields: dict[str, Any], calibrated: bool) -> Precision:
    overrides = tuple(Override(**override) for override in fields.get("overrides", ()))
    return Precision(
        fields.get("default", "fp32"), fields.get("output"), overrides, fields.get("weights", "keep"), calibrated
    )


def _search(fields: dict[str, Any]) -> Search:
    exhaustive = fields.get("effort") == "exhaustive"
    own = tuple(
        tuple(sorted((_SETTING_NAMES.get(name, name), value) for name, value in with_current_keys(candidate.items())))
        for candidate in fields.get("candidates", ())
    )
    top_k = fields.get("top_k", _EXHAUSTIVE_TOP_K if exhaustive else Search.top_k)
    return Search(top_k, exhaustive, fields.get("discard_unpredicted", False), own, fields.get("budget"))


def default_compiler() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CC", ""))) or ("cc",)


def _compiler(node: Node | None) -> tuple[str, ...]:
    if node is None:
        return default_compiler()
    program, *flags = [node.value] if "/" in node.value and os.path.isfile(path_of(node)) else shlex.split(node.value)
    return str(path_of(node, program)) if "/" in program else program, *flags


def _source(model: Node, locate: Any, default_class: str) -> ModelSource:
    fields = model.plain()
    kind = next(kind for kind in SOURCE_KINDS if kind in fields)
    node, name, factory, path = model.value[kind], fields[kind], "", None
    subfolder = fields.get("subfolder") or fields.get("args", {}).get("subfolder") or ""
    if kind == "python":
        name, _, factory = name.rpartition(":")
    elif kind == "huggingface":
        factory = fields.get("class", default_class)
    elif kind == "sentence_transformers":
        factory = "AutoModel"
    if kind == "exported" or (kind == "python" and name.endswith(".py")):
        path = locate(node, name)
    elif kind in ("huggingface", "sentence_transformers") and is_local_model(node, subfolder):
        path = locate(node)
    elif kind == "timm" and (folder := timm_folder(name)):
        path = locate(node, folder)
    random = fields.get("weights", "").lower() == "random"
    adapter = model.find("adapter")
    return ModelSource(
        kind=kind,
        name=path.name if path else name,
        folder=node.at.folder,
        path=path,
        factory=factory,
        args=dict(sorted(fields.get("args", {}).items())),
        revision=fields.get("revision"),
        checkpoint=locate(model.value["weights"]) if "weights" in fields and not random else None,
        random=random,
        trust_remote_code=fields.get("trust_remote_code", False),
        train=fields.get("train", False),
        subfolder=fields.get("subfolder", ""),
        imports=tuple(locate(x) if x.value.endswith(".py") else x.value for _, x in model.matching("imports.*")),
        adapter=locate(adapter) if adapter and is_local_adapter(adapter) else fields.get("adapter"),
    )


def _dim(name: str, fields: dict[str, Any]) -> Dim:
    low, high, step = fields.get("min", 1), fields["max"], fields.get("multiple_of", 1)
    return Dim(name, low + -low % step, high - high % step, step)


def _entry(name: str, fields: dict[str, Any], gradients: dict[str, Any], examples: UserFunction | None) -> EntryRequest:
    inputs, wrt = fields.get("inputs", {}), gradients.get("wrt", "parameters")
    return EntryRequest(
        name=name,
        method=fields.get("method", name),
        tensors=tuple(
            TensorInput(key, spec["dtype"], tuple(filter(None, map(parse_extent, spec["shape"]))))
            for key, spec in inputs.items()
            if "value" not in spec
        ),
        constants={key: inputs[key]["value"] for key in sorted(inputs) if "value" in inputs[key]},
        ranges={key: tuple(spec["range"]) for key, spec in inputs.items() if "range" in spec},
        outputs=tuple(fields["outputs"]) if "outputs" in fields else None,
        loss=gradients.get("loss"),
        wrt=(wrt,) if isinstance(wrt, str) else tuple(wrt),
        examples=examples,
    )
