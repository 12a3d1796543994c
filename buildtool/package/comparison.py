"""Compares two manifests, and says whether the version number follows semantic versioning."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from buildtool.messages import byte_count
from buildtool.package.accuracy import error_text, output_name
from buildtool.package.manifest import dim_text, tensor_text, without_generator

Manifest = dict[str, Any]


@dataclass(frozen=True)
class Change:
    topic: Literal["package", "signature", "weights", "accuracy", "size", "kernels"]
    text: str
    breaks_callers: bool = False
    changes_weights: bool = False


def changes(old: Manifest, new: Manifest) -> list[Change]:
    return [*_package(old, new), *_signature(old, new), *_accuracy(old, new), *_sizes(old, new), *_kernels(old, new)]


def version_for_breaking_change(old: str, new: str) -> str | None:
    """The version that a breaking change from `old` needs, or None if `new` will do."""
    major, minor = _release(old)[:2]
    needed = (major + 1, 0, 0) if major else (0, minor + 1, 0)
    # A pre-release promises nothing about the later ones of its own version.
    settles_prerelease = "-" in old.partition("+")[0] and new != old and _release(new) == _release(old)
    return None if _release(new) >= needed or settles_prerelease else ".".join(map(str, needed))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _by_name(items: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {item["name"]: item for item in items}


def _package(old: Manifest, new: Manifest) -> Iterator[Change]:
    for key in ("name", "version", "target", "precision"):
        if old[key] != new[key]:
            yield Change("package", f"{key}: {old[key]} -> {new[key]}", breaks_callers=key == "name")
    for group in ("source", "requires", "built_with"):
        for key in {**old[group], **new[group]}:
            if key not in ("cpu_features", "weights_sha256") and old[group].get(key) != new[group].get(key):
                yield Change("package", f"{group}.{key}: {old[group].get(key)} -> {new[group].get(key)}")
    before, after = old.get("assets", {}), new.get("assets", {})
    for name in (name for name in sorted(before | after) if before.get(name) != after.get(name)):
        change = "is new" if name not in before else "changed" if name in after else "is gone"
        yield Change("package", f"assets/{name} {change}")


def _signature(old: Manifest, new: Manifest) -> Iterator[Change]:
    yield from _generation(old.get("generation"), new.get("generation"))
    old, new = without_generator(old), without_generator(new)
    before, after = _by_name(old["entries"]), _by_name(new["entries"])
    renames = _dim_renames(old, new)
    for name in {**before, **after}:
        if name not in before or name not in after:
            yield Change("signature", f"entry {name} was {'removed' if name in before else 'added'}", name in before)
            continue
        for role in ("input", "output"):
            label = role if name == "forward" else f"{name}: {role}"
            yield from _tensors(label, _by_name(before[name][f"{role}s"]), _by_name(after[name][f"{role}s"]), renames)
    dims = _by_name(new["dims"])
    for was in old["dims"]:
        if now := dims.get(renames.get(was["name"], was["name"])):
            if now["name"] != was["name"]:
                yield Change("signature", f"dim {was['name']} is now called {now['name']}")
            narrowed = (
                now["min"] > was["min"] or now["max"] < was["max"] or was["multiple_of"] % now["multiple_of"] != 0
            )
            if dim_text(was) != dim_text(now):
                yield Change("signature", f"dim {now['name']}: {dim_text(was)} -> {dim_text(now)}", narrowed)


def _generation(old: dict[str, Any] | None, new: dict[str, Any] | None) -> Iterator[Change]:
    if old and new:
        breaks = {"max_length": new["max_length"] < old["max_length"], "vocabulary": True, "max_sequences": False}
        encoded, now_encoded = (each.get("max_encoder_length", 0) for each in (old, new))
        breaks |= {"max_encoder_length": not 0 < encoded <= now_encoded, "start_token": False}
        for key, does in (breaks | {"stop": False}).items():
            if old.get(key) != new.get(key):
                yield Change("signature", f"generation: {key}: {old.get(key)} -> {new.get(key)}", does)
    elif old or new:
        yield Change("signature", f"generation was {'removed' if old else 'added'}", bool(old))


def _dim_renames(old: Manifest, new: Manifest) -> dict[str, str]:
    """Callers pass tensors and never name a dim, so a new name on the same axis breaks nothing."""
    gone, added = (_by_name(a["dims"]).keys() - _by_name(b["dims"]).keys() for a, b in ((old, new), (new, old)))
    before, after = (
        {
            (entry["name"], tensor["name"], axis): extent
            for entry in manifest["entries"]
            for tensor in entry["inputs"]
            for axis, extent in enumerate(tensor["shape"])
        }
        for manifest in (old, new)
    )
    renames = {was: after[place] for place, was in before.items() if was in gone and after.get(place) in added}
    return renames if len(set(renames.values())) == len(renames) else {}


def _tensors(label: str, old: dict[str, Any], new: dict[str, Any], renames: dict[str, str]) -> Iterator[Change]:
    for name in {**old, **new}:
        if name not in new:
            yield Change("signature", f"{label} {name} was removed", True)
        elif name not in old:
            comes_last = list(new).index(name) >= len(old.keys() & new.keys())
            yield Change("signature", f"{label} {name} was added", label.endswith("input") or not comes_last)
        else:
            shape = [re.sub(r"\w+", lambda word: renames.get(word[0], word[0]), str(e)) for e in old[name]["shape"]]
            if tensor_text(old[name] | {"shape": shape}) != tensor_text(new[name]):
                yield Change("signature", f"{label} {name}: {tensor_text(old[name])} -> {tensor_text(new[name])}", True)
    if [name for name in old if name in new] != [name for name in new if name in old]:
        yield Change("signature", f"the {label}s are in another order: {', '.join(new)}", True)


def _accuracy(old: Manifest, new: Manifest) -> Iterator[Change]:
    if old["accuracy"]["verified"] != new["accuracy"]["verified"]:
        yield Change("accuracy", "now verified" if new["accuracy"]["verified"] else "no longer verified")
    before, after = ({output_name(r): error_text(r["error"]) for r in m["accuracy"]["outputs"]} for m in (old, new))
    for name, error in after.items():
        if before.get(name, error) != error:
            yield Change("accuracy", f"error of {name}: {before[name]} -> {error}")


def _sizes(old: Manifest, new: Manifest) -> Iterator[Change]:
    before, after = (
        m["sizes"] | {"state": m["state_bytes"], "workspace": max(e["max_arena_bytes"] for e in m["entries"])}
        for m in (old, new)
    )
    for part, size in after.items():
        if before.get(part, size) != size:
            growth = f"{'+' if size > before[part] else ''}{byte_count(size - before[part])}"
            yield Change("size", f"{part}: {byte_count(before[part])} -> {byte_count(size)} ({growth})")


def _kernels(old: Manifest, new: Manifest) -> Iterator[Change]:
    before, after = ({kernel["hash"]: kernel for kernel in manifest["kernels"]} for manifest in (old, new))
    groups = {
        "removed": [kernel for key, kernel in before.items() if key not in after],
        "added": [kernel for key, kernel in after.items() if key not in before],
        "tuned differently": [
            kernel
            for key, kernel in after.items()
            if key in before and before[key]["configurations"] != kernel["configurations"]
        ],
    }
    for what, kernels in groups.items():
        if kernels:
            names = ", ".join(kernel["name"] for kernel in kernels[:6]) + (", ..." if len(kernels) > 6 else "")
            yield Change("kernels", f"{len(kernels)} {what}: {names}")
