"""`buildtool init`: a first recipe for a model."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import yaml

from buildtool.compiler.frontend.loading.locations import TIMM_PREFIXES, split_timm_name, timm_folder
from buildtool.errors import Error, UsageError
from buildtool.messages import shown
from buildtool.recipe import read_recipes

_INPUT = re.compile(r"([\w.]+)=(\w+)\[((?:\w+,)*\w*)\]")
_ENDING = """
precision: fp32  # or tf32, bf16, fp16, amp, int8, fp8
target: cpu      # this machine's; `buildtool targets` lists the others
"""


def init(options: Namespace) -> None:
    place, _, factory = options.model.rpartition(":") if ".py:" in options.model else (options.model, "", "")
    place = os.path.expanduser(place)
    name = options.name or _package_name(split_timm_name(place)[1].partition("@")[0] if _is_prefixed(place) else place)
    file = options.output or Path(f"{_package_name(name)}.yaml")
    if os.path.lexists(file):
        raise UsageError(f"{shown(file)} exists already; choose another file with -o")

    fields = _describe(place, factory, options.subfolder, dict(map(_parse_input, options.input)))
    if folder := timm_folder(fields["model"].get("timm", "")):
        fields["model"]["timm"] = f"local-dir:{os.path.relpath(folder, file.parent)}"
    elif "python" in fields["model"]:
        factory = fields["model"]["python"].removeprefix(str(Path(place)))
        fields["model"]["python"] = os.path.relpath(place, file.parent) + factory
    for key in fields["model"].keys() & {"huggingface", "sentence_transformers", "adapter"}:
        if os.path.isdir(fields["model"][key]):
            fields["model"][key] = os.path.relpath(fields["model"][key], file.parent)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(_text({"name": name, "version": "0.1.0"}, fields), encoding="utf-8")
    try:
        read_recipes([file])
    except Error:
        file.unlink()
        raise
    print(shown(file))


def _package_name(place: str) -> str:
    stem = Path(os.path.abspath(place)).name.removesuffix(".py")
    name = re.sub(r"[^a-z0-9_]+", "-", stem.lower())[:58].strip("-")
    return name if name[:1].isalpha() else f"model-{name}".strip("-")


def _parse_input(text: str) -> tuple[str, dict[str, Any]]:
    match = _INPUT.fullmatch(text.replace(" ", ""))
    if not match:
        raise UsageError(f"--input: expected NAME=DTYPE[SHAPE], such as 'x=float32[batch,16]', not '{text}'")
    shape = [int(extent) if extent.isdecimal() else extent for extent in match[3].split(",") if extent]
    return match[1], {"dtype": match[2], "shape": shape}


def _describe(place: str, factory: str, subfolder: str, inputs: dict[str, Any]) -> dict[str, Any]:
    if place.endswith(".py") and not os.path.isfile(place):
        raise UsageError(f"there is no file {place}")
    from buildtool.compiler.frontend.loading import probing

    is_timm = not os.path.isdir(place) and (
        place.startswith(("timm/", "timm:")) or _is_prefixed(place) or _is_timm_model(place)
    )
    if subfolder and (is_timm or place.endswith(".py")):
        raise UsageError("--subfolder applies only to Hugging Face models")
    if place.endswith(".py"):
        return probing.describe_python(Path(place), factory, inputs)
    if is_timm:
        return probing.describe_timm(re.sub("^timm[/:]", "", place), inputs)
    return probing.describe_hub_model(place, subfolder, inputs, lambda text: print(f"warning: {text}", file=sys.stderr))


def _is_prefixed(name: str) -> bool:
    return split_timm_name(name)[0] in TIMM_PREFIXES


def _is_timm_model(name: str) -> bool:
    return "/" not in name and bool(importlib.util.find_spec("timm")) and importlib.import_module("timm").is_model(name)


def _text(heading: dict[str, str], fields: dict[str, Any]) -> str:
    def dump(value: Any, flow: bool | None) -> str:
        return yaml.safe_dump(value, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=200)

    sections = [dump(heading, False), dump({"model": fields["model"]}, False)]
    for key in ("dims", "inputs"):
        rows = [f"  {name}: {dump(value, True)}" for name, value in fields.get(key, {}).items()]
        sections += ["".join([f"{key}:\n", *rows])] if rows else []
    if "outputs" in fields:
        sections[-1] += dump({"outputs": fields["outputs"]}, None)
    if "generate" in fields:
        sections.append("generate: {}  # text generation over a KV cache; it takes max_length and max_sequences\n")
    return "\n".join(sections) + _ENDING
