"""Semantic checks, which a schema cannot express: how fields agree with each other and with the files on disk."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from buildtool.compiler.frontend.loading.locations import ADAPTER_CONFIG, MODULES, TIMM_PREFIXES, split_timm_name
from buildtool.formats.generation import DIMS, GENERATE, STEPS
from buildtool.messages import shown, suggestion
from buildtool.recipe.fields import SOURCE_KINDS, calibration_files, is_local_adapter, is_local_model, path_of
from buildtool.recipe.passes import is_own_pass, unknown_passes
from buildtool.recipe.shapes import parse_extent
from buildtool.recipe.tree import KeyPath, Mistake, Node, dotted
from buildtool.targets import TARGETS, why_not_quantised

MAX_INPUT_ELEMENTS = 1 << 36  # with every dim at its maximum
MAX_TUNING_POINTS = 64

_APPLIES_TO = {
    "class": ("huggingface",),
    "subfolder": ("huggingface",),
    "trust_remote_code": ("huggingface", "sentence_transformers"),
    "adapter": ("huggingface", "sentence_transformers"),
    "revision": ("huggingface", "timm", "sentence_transformers"),
    "args": ("huggingface", "timm", "python", "sentence_transformers"),
    "train": ("huggingface", "timm", "python"),
    "imports": ("exported",),
}
_NOT_IN_ARGS = {
    "revision": "write this as model.revision",
    "trust_remote_code": "write this as model.trust_remote_code",
    "gguf_file": "buildtool cannot read GGUF files; build from the model's safetensors",
}
_CHECKPOINT_SUFFIXES = (".safetensors", ".json", ".pt", ".pth", ".bin", ".ckpt", ".tar")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_INTEGER_LIMITS = {
    "bool": (0, 1),
    "uint8": (0, 255),
    **{f"int{bits}": (-(1 << bits - 1), (1 << bits - 1) - 1) for bits in (8, 16, 32, 64)},
}


def semantic_mistakes(tree: Node, unreliable: Iterable[KeyPath]) -> list[Mistake]:
    """Checks all but the `unreliable` paths, whose faults are already reported."""
    checker = _Checker(tree, set(unreliable))
    checker.check_model()
    checker.check_files()
    checker.check_dims()
    checker.check_entries()
    checker.check_generation()
    checker.check_precision()
    checker.check_quantisation()
    checker.check_passes()
    checker.check_settings()
    return checker.mistakes


class _Checker:
    def __init__(self, tree: Node, unreliable: set[KeyPath]) -> None:
        self.tree = tree
        self.unreliable = unreliable
        self.mistakes: list[Mistake] = []
        self.used_dims: set[str] = set()
        self.every_shape_read = True

    def get(self, *path: str | int, default: Any = None) -> Any:
        """A field's value; None where it cannot be relied on."""
        if any(path[:length] in self.unreliable for length in range(1, len(path) + 1)):
            return None
        node = self.tree.find(*path)
        return default if node is None else node.value

    def each(self, pattern: str) -> list[tuple[KeyPath, Node]]:
        return [(path, node) for path, node in self.tree.matching(pattern) if self.get(*path) is not None]

    def report(self, path: KeyPath, message: str) -> None:
        node = self.tree.find(*path) or self.tree
        at = node.key_at if isinstance(node.value, dict) and node.key_at else node.at
        self.mistakes.append(Mistake(at, f"{dotted(path)}: {message}" if path else message))

    def check_model(self) -> None:
        model = self.get("model")
        if model is None:
            return
        kinds = [kind for kind in SOURCE_KINDS if kind in model]
        if len(kinds) != 1:
            found = f"found {' and '.join(kinds)}" if kinds else "found none"
            self.report(("model",), f"give exactly one of {', '.join(SOURCE_KINDS)}; {found}")
            return
        for key, allowed in _APPLIES_TO.items():
            if key in model and kinds[0] not in allowed:
                self.report(("model", key), f"this applies only to {' and '.join(allowed)} models; remove it")
        for path, node in self.each("model.huggingface") + self.each("model.sentence_transformers"):
            self.check_huggingface(path, node, model)
        for path, node in self.each("model.adapter"):
            if is_local_adapter(node):
                self.require_file(path, path_of(node) / ADAPTER_CONFIG)
        for path, node in self.each("model.timm"):
            self.check_timm(path, node, model)

    def check_huggingface(self, path: KeyPath, node: Node, model: dict[str, Node]) -> None:
        for key, message in _NOT_IN_ARGS.items():
            if self.tree.find("model", "args", key):
                self.report(("model", "args", key), message)
        spellings = self.each("model.subfolder") + self.each("model.args.subfolder")
        for where, written in spellings:
            if not isinstance(written.value, str) or written.value.startswith("/") or ".." in written.value.split("/"):
                return self.report(where, "expected a path inside the repository or folder, such as text_encoder")
            if Path(written.value) != Path(spellings[0][1].value):
                return self.report(where, "model.subfolder names another folder; remove this one")
        if any(where[:2] in (("model", "subfolder"), ("model", "args")) for where in self.unreliable):
            return
        subfolder = spellings[0][1].value if spellings else ""
        folder, is_local = path_of(node) / subfolder, is_local_model(node, subfolder)
        if is_local and "revision" in model:
            self.report(("model", "revision"), "a model in a folder has no revisions; remove it")
        if os.path.isfile(folder / ADAPTER_CONFIG) and not os.path.isfile(folder / "config.json"):
            self.report(path, f"{shown(folder)} is a peft adapter; name its model here, and it in model.adapter")
        elif path[1] == "sentence_transformers" and os.path.isfile(folder / MODULES):
            return
        elif is_local or not _HUB_ID.fullmatch(node.value):
            self.require_file(spellings[0][0] if is_local and spellings else path, folder / "config.json")

    def check_timm(self, path: KeyPath, node: Node, model: dict[str, Node]) -> None:
        prefix, place = split_timm_name(node.value)
        if prefix not in ("", *TIMM_PREFIXES) or not place:
            self.report(path, "expected a name such as resnet50.a1_in1k, or hf-hub:ID, or local-dir:FOLDER")
        elif prefix == "local-dir":
            self.require_file(path, path_of(node, place) / "config.json")
            if "revision" in model:
                self.report(("model", "revision"), "a model in a folder has no revisions; remove it")
        elif prefix == "hf-hub":
            if "@" in place and self.get("model", "revision") not in (None, place.partition("@")[2]):
                self.report(("model", "revision"), "model.timm names another revision; remove one of them")
        elif "revision" in model and "weights" in model:
            self.report(("model", "revision"), "nothing is read from the hub when 'weights' is given; remove it")

    def check_files(self) -> None:
        for path, node in self.each("model.python"):
            module = node.value.rpartition(":")[0]
            if module.endswith(".py"):
                self.require_file(path, path_of(node, module))
            elif not all(part.isidentifier() for part in module.split(".")):
                self.report(path, f"'{module}' is neither a .py file nor a module's name")
        for path, node in self.each("examples") + self.each("entries.*.examples"):
            self.require_file(path, path_of(node, node.value.rpartition(":")[0]))
        for path, node in self.each("model.imports.*"):
            if node.value.endswith(".py"):
                self.require_file(path, path_of(node))
        for path, node in self.each("model.weights"):
            if node.value.lower() == "random":
                continue
            if node.value.endswith(_CHECKPOINT_SUFFIXES):
                self.require_file(path, path_of(node))
            else:
                self.report(path, "expected 'random', a .safetensors file, a sharded .index.json or a .pt file")
        files = ("model.exported", "samples.*", "model.depends.*", "operators.*.source", "package.files.*")
        for path, node in (found for field in files for found in self.each(field)):
            if path[:2] not in (("model", "depends"), ("package", "files")) or not os.path.isdir(path_of(node)):
                self.require_file(path, path_of(node))
        shipped: dict[str, Path] = {}
        for path, node in self.each("package.files.*"):
            if shipped.setdefault(name := path_of(node).name, path_of(node)) != path_of(node):
                self.report(path, f"{shown(shipped[name])} also ships as assets/{name}; rename one, or name a folder")

    def require_file(self, path: KeyPath, file: Path) -> None:
        if not os.path.isfile(file):
            readable = os.path.isdir(file.parent) and os.access(file.parent, os.R_OK)
            hint = suggestion(file.name, os.listdir(file.parent) if readable else ())
            self.report(path, f"there is no file {shown(file)}" + (f"; {hint}" if hint.endswith("?") else ""))

    def bounds(self, dim: str) -> tuple[int, int, int] | None:
        low, high = self.get("dims", dim, "min", default=1), self.get("dims", dim, "max")
        step = self.get("dims", dim, "multiple_of", default=1)
        return None if None in (low, high, step) else (low + -low % step, high - high % step, step)

    def check_dims(self) -> None:
        points = 1
        for path, node in self.each("dims.*"):
            if (bounds := self.bounds(str(path[1]))) is None:
                continue
            low, high, step = bounds
            if low > high:
                self.report(path, "min is above max" if step == 1 else f"no multiple of {step} lies in min..max")
                continue
            sizes = [(where, size.value) for where, size in node.matching("tune.*") if self.get(*path, *where)]
            points *= len({size for _, size in sizes}) or 1
            for where, size in sizes:
                if not low <= size <= high or size % step:
                    multiples = f" that is a multiple of {step}" if step > 1 else ""
                    self.report((*path, *where), f"{size} cannot occur; give a size in {low}..{high}{multiples}")
        if points > MAX_TUNING_POINTS:
            self.report(("dims",), f"the tune lists cross to {points} points, and the limit is {MAX_TUNING_POINTS}")

    def check_entries(self) -> None:
        given = self.tree.value
        is_exported = self.tree.find("model", "exported") is not None
        if "entries" in given:
            for key in ("inputs", "outputs", "examples"):
                if key in given:
                    self.report((key,), "with 'entries', move this into the entry that it belongs to")
            if is_exported:
                self.report(("entries",), "a .pt2 file has one entry point; use 'inputs' and 'outputs'")
        elif "inputs" not in given and "generate" in given:
            for key in sorted({"dims", "outputs", "samples", "examples"} & given.keys()):
                self.report((key,), "this is for forward(), which needs 'inputs'; generation needs neither")
        elif "inputs" not in given and not is_exported:
            self.report((), "'inputs' is missing; describe the arguments of the model's forward()")
        groups = self.each("inputs") + self.each("entries.*.inputs")
        for path, inputs in groups:
            self.check_inputs(path, inputs.value)
        floats = {
            name for path, inputs in groups for name in inputs.value if "float" in str(self.get(*path, name, "dtype"))
        }
        for path, node in self.each("gradients.wrt.*") if groups else ():
            if node.value not in (known := sorted({*floats, "parameters"})):
                self.report(
                    path, f"no input of floats is called '{node.value}'; {suggestion(node.value, known, 'names')}"
                )
        signature_is_sound = not any(path[0] in ("inputs", "entries") for path in self.unreliable)
        if groups and signature_is_sound and self.every_shape_read:
            for path, _ in self.each("dims.*"):
                if path[1] not in self.used_dims:
                    self.report(path, "no input's shape uses this dim; use it or remove it")

    def check_generation(self) -> None:
        if self.tree.find("generate") is None:
            return
        for kind in ("timm", "exported", "sentence_transformers"):
            if self.tree.find("model", kind):
                self.report(("generate",), f"this needs a transformers model, and model.{kind} gives none")
        for path in (("gradients",), ("model", "train"), ("passes", "add")):
            if self.get(*path):
                self.report(path, "this cannot go with 'generate'; build it as a package of its own")
        for path in (*(("dims", name) for name in DIMS), *(("entries", name) for name in (*STEPS, GENERATE))):
            if self.tree.find(*path):
                self.report(path, "'generate' uses this name; choose another")

    def check_inputs(self, path: KeyPath, inputs: dict[str, Node]) -> None:
        if inputs and all(node.find("value") for node in inputs.values()):
            self.report(path, "at least one input must be a tensor")
        for name in inputs:
            fields = self.get(*path, name)
            if fields is None:
                continue
            parts = name.split(".")
            for length in range(1, len(parts)):
                parent = ".".join(parts[:length])
                if parent in inputs:
                    self.report((*path, name), f"'{parent}' is an input too, so it cannot also hold this one")
            if "value" in fields and len(fields) > 1:
                self.report((*path, name), "give either 'value' or a tensor's dtype and shape, not both")
            self.check_shape((*path, name, "shape"))
            self.check_range((*path, name))

    def check_shape(self, path: KeyPath) -> None:
        elements = 1
        for axis in range(len(self.get(*path) or ())):
            if (entry := self.get(*path, axis)) is None:
                continue
            extent = parse_extent(entry)
            declared = self.get("dims", default={})
            if extent is None:
                self.every_shape_read = False
                self.report((*path, axis), f"cannot read '{entry}'; write 8, seq, 4*seq, seq+1 or h*w")
                continue
            self.used_dims.update(extent.dims)
            for name in dict.fromkeys(extent.dims):
                if declared is not None and name not in declared:
                    self.every_shape_read = False
                    hint = suggestion(name, declared, "dims")
                    self.report((*path, axis), f"'{name}' is not declared under 'dims'; {hint}")
                elif extent.factors and name not in self.plain_dims(path[:-2]):
                    self.report((*path, axis), f"a product cannot tell a call's {name}; give an input an axis of it")
            if None in (bounds := {name: self.bounds(name) for name in extent.dims}).values():
                continue
            low, high = ({name: each[end] for name, each in bounds.items() if each} for end in (0, 1))
            if extent.at(low) < (least := 0 if 0 in low.values() else 1):
                self.report((*path, axis), f"'{entry}' can be below {least}; raise the dim's min")
            elements *= max(1, extent.at(high))
        if elements > MAX_INPUT_ELEMENTS:
            self.report(path, f"this can reach {elements:,} elements, and the limit is 2^36; lower a dim's max")

    def plain_dims(self, inputs: KeyPath) -> set[str | None]:
        entries = (node.value for path, node in self.each(f"{dotted(inputs)}.*.shape.*"))
        return {extent.dim for extent in map(parse_extent, entries) if extent and not extent.factors}

    def check_range(self, path: KeyPath) -> None:
        if not self.get(*path, "range"):
            return
        low, high, dtype = self.get(*path, "range", 0), self.get(*path, "range", 1), self.get(*path, "dtype")
        if low is None or high is None:
            return
        if not (math.isfinite(low) and math.isfinite(high) and low <= high):
            self.report((*path, "range"), "expected two finite numbers, the lower one first")
        elif dtype in _INTEGER_LIMITS:
            least, most = _INTEGER_LIMITS[dtype]
            if low != int(low) or high != int(high) or low < least or high > most:
                self.report((*path, "range"), f"{dtype} holds whole numbers in {least}..{most}")

    def check_precision(self) -> None:
        name = self.get("target", "arch", default="cpu")
        target = TARGETS.get("x86-64-v2" if name == "cpu" else name)  # `cuda` is checked once it is known
        for path, node in self.each("precision.default") + self.each("precision.overrides.*.use"):
            if reason := target and why_not_quantised(node.value, target):
                self.report(path, reason)
        for path, node in self.each("precision.overrides.*"):
            if not node.value.keys() & {"use", "weights"}:
                self.report(path, "'use' is missing; say what it changes, with use or weights")
            elif node.value.keys() <= {"use", "weights"}:
                self.report(path, "say where it applies, with type, module or a bound such as min_in")
        if self.tree.find("model", "exported") and self.get("precision", "overrides"):
            self.report(("precision", "overrides"), "a .pt2 file has no modules to match; name the model's source")

    def check_quantisation(self) -> None:
        weights = self.each("precision.weights") + self.each("precision.overrides.*.weights")
        for path, node in weights if self.tree.find("gradients") else ():
            if node.value != "keep":
                self.report(path, "weights that are rounded have no gradients; remove this or 'gradients'")
        if not self.get("calibration"):
            return
        for path, node, text in calibration_files(self.tree):
            if self.get(*path):
                self.require_file(path, path_of(node, text))

    def check_passes(self) -> None:
        lists = ("passes.add.*", "passes.disable.*", "passes.presets.*.add.*", "passes.presets.*.disable.*")
        names = [found for field in lists for found in self.each(field)]
        for path, message in unknown_passes(names, list(self.get("passes", "presets") or ())):
            self.report(path, message)
        for path, node in names:
            if is_own_pass(node.value):
                self.require_file(path, path_of(node, node.value.rpartition(":")[0]))

    def check_settings(self) -> None:
        if (budget := self.get("autotune", "budget")) and not math.isfinite(budget):
            self.report(("autotune", "budget"), "must be finite; without it there is no bound")
        if (alignment := self.get("package", "alignment")) and alignment & (alignment - 1):
            self.report(("package", "alignment"), f"must be a power of two, such as {1 << alignment.bit_length()}")
        if (tolerance := self.get("verify", "tolerance")) and not math.isfinite(tolerance):
            self.report(("verify", "tolerance"), "must be finite; 'skip: true' turns the gate off")
        if cc := self.get("target", "cc"):
            try:
                if not shlex.split(cc):
                    raise ValueError("it is empty")
            except ValueError as error:
                self.report(("target", "cc"), f"cannot read this command: {error}")
