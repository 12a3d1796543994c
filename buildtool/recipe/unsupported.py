"""Fields and values that are reserved for features which this release lacks. They are refused, never ignored.

To support one, remove it here and describe it in schemas/recipe.schema.json.
"""

from __future__ import annotations

from collections.abc import Iterator

from buildtool.recipe.spelling import squeezed
from buildtool.recipe.tree import KeyPath, Mistake, Node, dotted

FIELDS = (
    "autotune.budget",
    "autotune.candidates",
    "autotune.discard_unpredicted",
    "gradients",
    "model.train",
    "passes",
    "precision.output",
    "precision.overrides",
    "target.libraries",
)

VALUES = {
    "constant_folding": ("load", "off"),
    "precision.default": ("fp8",),
    "target.arch": ("gfx90a", "gfx942"),
}


def unsupported(tree: Node) -> Iterator[tuple[KeyPath, Mistake]]:
    for field in FIELDS:
        for path, node in tree.matching(field):
            yield path, Mistake(node.key_at or node.at, f"{dotted(path)} is not supported yet; remove it")
    for field, values in VALUES.items():
        for path, node in tree.matching(field):
            if node.text and squeezed(node.text) in map(squeezed, values):
                yield path, Mistake(node.at, f"{path[0]}: '{node.text}' is not supported yet")
