"""A manifest as rows of text, for `inspect` and the HTML report."""

from __future__ import annotations

from typing import Any

from buildtool.package.accuracy import cost_text
from buildtool.package.manifest import settings_text, tensor_text

_GENERATES = "up to {max_length} tokens in a sequence, and {max_sequences} sequences in a step"


def facts(manifest: dict[str, Any]) -> list[tuple[str, str]]:
    source, needs, accuracy = manifest["source"], manifest["requires"], manifest["accuracy"]
    model = f"{source['name']} ({source['kind']})" + (f" at {source['commit'][:12]}" if source["commit"] else "")
    weights = {"random": ", with random weights", "checkpoint": ", with a checkpoint's weights"}
    requirements = [needs["machine"], *(f"{key} {needs[key]} or later" for key in ("glibc", "driver") if needs[key])]
    note = f": {accuracy['note']}" if "note" in accuracy else ""
    return [
        ("package", f"{manifest['name']} {manifest['version']}"),
        ("target", manifest["target"] + (f", {manifest['threads']} threads" if manifest["threads"] else "")),
        ("precision", manifest["precision"]),
        ("model", model + weights.get(source["weights"], "")),
        *([("licence", source["license"])] if "license" in source else []),
        *([("assets", ", ".join(manifest["assets"]))] if "assets" in manifest else []),
        *([("generates", _GENERATES.format(**manifest["generation"]))] if "generation" in manifest else []),
        ("requires", ", ".join(requirements)),
        ("tuning", "timed on the target" if manifest["tuning"]["timed"] else "not timed: the cost model's choices"),
        ("verified", ("yes" if accuracy["verified"] else "no") + note),
        *([("quantisation", cost_text(accuracy["quantisation"]))] if "quantisation" in accuracy else []),
        ("built with", ", ".join(_tool(*item) for item in manifest["built_with"].items())),
    ]


def _tool(name: str, version: str) -> str:
    return version if name == "cc" else f"{name} {version}"  # a compiler's version line names it already


def signature(entry: dict[str, Any]) -> list[tuple[str, str, str]]:
    return [(role, tensor["name"], tensor_text(tensor)) for role in ("input", "output") for tensor in entry[f"{role}s"]]


def batching(entry: dict[str, Any]) -> str:
    """What a server does with the entry's concurrent requests."""
    if "batch_dim" not in entry:
        return f"run one request at a time: {entry.get('why_not_batched', 'the package is older than batching')}"
    if "padding" in entry:
        return f"batched along {entry['batch_dim']}, and padded along {entry['padding']['dim']}"
    return f"batched along {entry['batch_dim']} where their shapes are equal: {entry['why_not_padded']}"


def memory(manifest: dict[str, Any]) -> list[tuple[str, int]]:
    cache = manifest.get("generation")
    return [
        ("library", manifest["sizes"]["library"]),
        ("weights", manifest["sizes"]["weights"]),
        *([("state of a context", manifest["state_bytes"])] if manifest["state_bytes"] else []),
        *([("KV cache, for each token", cache["page_bytes"] // cache["page_tokens"])] if cache else []),
        *([("recurrent state of a sequence", cache["state_bytes"])] if cache and cache.get("state_bytes") else []),
        *((f"workspace of {entry['name']}, at most", entry["max_arena_bytes"]) for entry in manifest["entries"]),
    ]


def configurations(manifest: dict[str, Any], kernel: dict[str, Any]) -> list[str]:
    """One line; or where they differ, one for each tuning point or row bucket."""
    if len(row_buckets := kernel.get("by_rows", ())) > 1:
        return [settings_text(bucket).replace("up_to=", "rows<=") for bucket in row_buckets]
    texts = [settings_text(configuration) or "-" for configuration in kernel["configurations"]]
    if len(set(texts)) <= 1:
        return texts[:1] or ["-"]
    return [f"{settings_text(point)}: {text}" for point, text in zip(manifest["tuning"]["points"], texts, strict=False)]
