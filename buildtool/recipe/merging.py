"""Combines trees: `extends`, `--set` and `matrix`."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from buildtool.messages import shown
from buildtool.recipe.tree import MAX_DEPTH, Location, Mistake, Node, parse_tree, read_tree, refuse

MAX_COMBINATIONS = 256
MAX_ANCESTORS = 16

# `target: cpu` is short for `target: {arch: cpu}`. Spelling it out lets one layer set a key and keep the others.
SHORTHANDS = {"target": "arch", "precision": "default", "autotune": "effort"}


def inherited_tree(path: Path, mistakes: list[Mistake], descendants: tuple[Path, ...] = ()) -> Node:
    """A recipe merged over those that it extends."""
    tree = _spell_out(read_tree(path, mistakes))
    extends = tree.value.pop("extends", None)
    if extends is None or extends.value is None:
        return _merge(None, tree)
    if not extends.text:
        raise refuse(extends.at, "extends: expected the path of one recipe")
    parent = Path(os.path.abspath(path.parent / os.path.expanduser(extends.text)))
    chain = (*descendants, path)
    if not os.path.isfile(parent):
        raise refuse(extends.at, f"extends: there is no file {shown(parent)}")
    if any(parent.samefile(link) for link in chain):
        raise refuse(extends.at, f"extends: a cycle: {' -> '.join(map(shown, (*chain, parent)))}")
    if len(chain) > MAX_ANCESTORS:
        raise refuse(extends.at, f"extends: a recipe may have at most {MAX_ANCESTORS} ancestors")
    return _merge(inherited_tree(parent, mistakes, chain), tree)


def apply_setting(tree: Node, setting: str, mistakes: list[Mistake]) -> Node:
    """Applies one `--set a.b=value`. Setting a field that the matrix varies pins it."""
    origin = Location(f"--set {setting}", Path.cwd())
    field, equals, text = setting.partition("=")
    field = field.strip()
    if not equals or not all(field.split(".")):
        raise refuse(origin, "expected FIELD=VALUE, such as precision=bf16 or dims.batch.max=8")
    if field == "extends":
        raise refuse(origin, "extends can only be set in the recipe")
    matrix = tree.find("matrix")
    if matrix and isinstance(matrix.value, dict):
        free = {axis: values for axis, values in matrix.value.items() if _in_full(axis) != _in_full(field)}
        tree = replace(tree, value=tree.value | {"matrix": replace(matrix, value=free)})
    return _assign(tree, field, parse_tree(text, origin, mistakes))


def combinations(tree: Node, mistakes: list[Mistake]) -> Iterator[tuple[Node, dict[str, object]]]:
    """Each of the matrix's recipes, with its value on each axis."""
    matrix = tree.find("matrix")
    base = replace(tree, value={key: node for key, node in tree.value.items() if key != "matrix"})
    axes: dict[str, list[Node]] = {}
    if matrix and not isinstance(matrix.value, dict):
        mistakes.append(Mistake(matrix.at, "matrix: expected a mapping, such as {precision: [fp32, bf16]}"))
    elif matrix:
        for axis, values in sorted(matrix.value.items()):
            if axis.split(".")[0] in ("matrix", "extends", "format"):
                mistakes.append(Mistake(values.key_at or values.at, f"matrix: '{axis}' cannot vary"))
            elif not isinstance(values.value, list) or not values.value:
                mistakes.append(Mistake(values.at, f"matrix.{axis}: expected a list of one or more values"))
            else:
                axes[axis] = [replace(item, key_at=values.key_at) for item in values.value]
        if (count := math.prod(map(len, axes.values()))) > MAX_COMBINATIONS:
            raise refuse(matrix.at, f"matrix: {count:,} combinations, and the limit is {MAX_COMBINATIONS}")
    for choice in itertools.product(*axes.values()):
        combined = base
        for axis, node in zip(axes, choice, strict=True):
            combined = _assign(combined, axis, node)
        yield combined, {axis: node.plain() for axis, node in zip(axes, choice, strict=True)}


def without_replaced_dims(tree: Node) -> Node:
    """A layer that fixes the shape of another's input need not also remove the dims that it had."""
    dims, used, replaced = tree.find("dims"), set(), set()
    for _, given in (*tree.matching("inputs.*"), *tree.matching("entries.*.inputs.*")):
        if shape := given.find("shape"):
            used |= set(re.findall(r"[A-Za-z_]\w*", str(shape.plain())))
            replaced |= {given.at.source} - {shape.at.source}
    if not dims or not isinstance(dims.value, dict):
        return tree
    kept = {name: dim for name, dim in dims.value.items() if name in used or dim.at.source not in replaced}
    return replace(tree, value=tree.value | {"dims": replace(dims, value=kept)})


def _in_full(field: str) -> str:
    return f"{field}.{SHORTHANDS[field]}" if field in SHORTHANDS else field


def _assign(tree: Node, field: str, value: Node) -> Node:
    steps = field.split(".")
    if len(steps) > MAX_DEPTH:
        raise refuse(value.at, f"a recipe may be nested at most {MAX_DEPTH} deep")
    for step in reversed(_join_dotted_keys(tree, steps)):
        value = Node({step: value}, value.at, key_at=value.key_at)
    return _merge(tree, _spell_out(value))


def _join_dotted_keys(tree: Node | None, steps: list[str]) -> list[str]:
    """Input names and matrix axes may hold dots themselves, so keys that exist are matched whole."""
    if tree is None or not steps:
        return steps
    if steps[0] == "matrix" and len(steps) > 1:
        return ["matrix", ".".join(steps[1:])]
    length = next((n for n in range(len(steps), 1, -1) if tree.find(".".join(steps[:n]))), 1)
    key = ".".join(steps[:length])
    return [key, *_join_dotted_keys(tree.find(key), steps[length:])]


def _spell_out(tree: Node) -> Node:
    fields = dict(tree.value)
    for key, inner in SHORTHANDS.items():
        node = fields.get(key)
        if node and node.value is not None and not isinstance(node.value, dict):
            fields[key] = Node({inner: node}, node.at, key_at=node.key_at)
    return replace(tree, value=fields)


def _merge(base: Node | None, over: Node, path: tuple[str, ...] = ()) -> Node:
    is_constant = path[-1:] == ("value",) and path[-3:-2] == ("inputs",)
    if not isinstance(over.value, dict) or is_constant:
        return over
    if base is None or not isinstance(base.value, dict):
        base = replace(over, value={})
    fields = dict(base.value)
    for key, node in over.value.items():
        null_is_a_value = path[:2] == ("model", "args") or (key == "value" and path[-2:-1] == ("inputs",))
        if node.value is None and not null_is_a_value:
            fields.pop(key, None)
        else:
            fields[key] = _merge(fields.get(key), node, (*path, key))
    return replace(base, value=fields)
