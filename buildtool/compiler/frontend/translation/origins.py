"""Where in the user's model an exported operator came from."""

from __future__ import annotations

import re
from pathlib import Path

import torch
from torch.fx import Node

from buildtool.compiler.ir.graph import Layer, Origin

WIDENED = "buildtool widened"  # in a node's custom metadata, which torch's passes keep

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in [^\n]*\n[ \t]*(?P<code>(?!File ")[^\n]*)')
_NOT_THE_MODEL = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<")
# What modules call their input and output widths. The last is transformers' Conv1D.
_WIDTHS = (("in_features", "out_features"), ("in_channels", "out_channels"), ("nx", "nf"))


def model_frame(node: Node) -> re.Match[str] | None:
    frames = reversed(list(_FRAME.finditer(node.meta.get("stack_trace") or "")))
    return next((frame for frame in frames if not frame["file"].startswith(_NOT_THE_MODEL)), None)


def origin_of(node: Node) -> Origin:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    module = modules[-1][0] if modules else ""
    frame = model_frame(node)
    return Origin(
        node.target.__name__.split(".")[0].strip("_").replace("scaled_dot_product_", ""),
        "" if module == "model" else module.removeprefix("model."),
        f"{Path(frame['file']).name}:{frame['line']}" if frame else "",
        node.meta.get("custom", {}).get(WIDENED, ()),
    )


def layers_of(model: torch.nn.Module) -> tuple[Layer, ...]:
    layers = []
    for name, module in model.named_modules(remove_duplicate=False):
        pairs = ([vars(module).get(key) for key in keys] for keys in _WIDTHS)
        widths = next((pair for pair in pairs if all(isinstance(width, int) for width in pair)), ())
        layers.append(Layer(name, tuple(kind.__name__ for kind in type(module).__mro__[:-1]), *widths))
    return tuple(layers)
