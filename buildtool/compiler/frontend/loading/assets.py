"""Gathers what a hub model needs around its graph: tokenizer, chat template, labels and settings."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from buildtool.compiler.frontend.loading import hub
from buildtool.compiler.frontend.loading.locations import (
    ASSET_PATTERNS,
    MODEL_CARD,
    MODULES,
    TOKENIZER_FILES,
    Commits,
    asset_files,
    subfolder_of,
)
from buildtool.compiler.frontend.request import ModelSource

Files = dict[str, bytes]
_LABELLING = ("id2label", "label2id", "num_labels", "problem_type")


def gather_assets(source: ModelSource, commits: Commits, warn: Callable[[str], None]) -> tuple[Files, str | None]:
    """The files by their names in `assets/`, and the licence that the model's card names."""
    repository = hub.timm_repository(source)[0] if source.kind == "timm" and not source.path else source.name
    root = source.path or _fetched(source, repository, commits.model, warn)
    folders = [root / _inner_folder(source, root)]
    if isinstance(source.adapter, str):
        folders.append(_fetched(source, source.adapter, commits.code[source.adapter], warn))
    elif source.adapter:
        folders.append(source.adapter)
    paths = asset_files(root) if source.kind == "sentence_transformers" else {}
    paths |= asset_files(folders[0])
    # Training may have changed the tokenizer, and then saves it with the adapter.
    if tokenizer := next((each for each in reversed(folders) if asset_files(each).keys() & TOKENIZER_FILES), None):
        paths = {name: path for name, path in paths.items() if tokenizer == folders[0] or name not in TOKENIZER_FILES}
        paths |= asset_files(tokenizer)
    files = {name: path.read_bytes() for name, path in paths.items() if name != MODEL_CARD}
    if tokenizer:
        files |= _as_transformers_reads_it(tokenizer, folders[0], files, source, warn)
    if "config.json" in files and (labels := {key: source.args[key] for key in _LABELLING if key in source.args}):
        files["config.json"] = _relabelled(json.loads(files["config.json"]), labels)
    return files, _licence(root / MODEL_CARD)


def _inner_folder(source: ModelSource, root: Path) -> str:
    if source.kind == "sentence_transformers" and (root / MODULES).is_file():
        return str(json.loads((root / MODULES).read_bytes())[0]["path"])
    return subfolder_of(source)


def _fetched(source: ModelSource, repository: str, commit: str | None, warn: Callable[[str], None]) -> Path:
    from huggingface_hub import constants, snapshot_download

    access = {key: value for key, value in hub.access_in(source).items() if key != "proxies"}
    inner = "0_*" if source.kind == "sentence_transformers" else subfolder_of(source)
    patterns = [*ASSET_PATTERNS, *(f"{inner}/{pattern}" for pattern in ASSET_PATTERNS if inner)]
    try:
        return Path(snapshot_download(repository, revision=commit, allow_patterns=patterns, **access))
    except Exception as error:  # a model that an earlier build fetched must still build without the hub
        cause = str(error).strip().partition("\n")[0]
        warn(f"assets/ holds only those files of {repository} that were fetched before, for lack of the hub: {cause}")
        cache = Path(access.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
        return cache / f"models--{repository.replace('/', '--')}" / "snapshots" / str(commit)


def _as_transformers_reads_it(
    folder: Path, model_folder: Path, files: Files, source: ModelSource, warn: Callable[[str], None]
) -> Files:
    """transformers applies a tokenizer's class and settings on top of its tokenizer.json, which may also be absent."""
    if source.kind == "timm":
        return {}
    import tokenizers
    import transformers

    try:
        options: dict[str, Any] = {"trust_remote_code": source.trust_remote_code}
        if folder != model_folder:
            options["config"] = transformers.AutoConfig.from_pretrained(model_folder, **options)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    except Exception as error:
        warn(f"transformers cannot read the tokenizer, so it ships unchecked: {' '.join(str(error).split())[:300]}")
        return {}
    made = (
        {} if "special_tokens_map.json" in files else {"special_tokens_map.json": _json(tokenizer.special_tokens_map)}
    )
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        warn(f"{type(tokenizer).__name__} has no form for the tokenizers library, so the package takes only token ids")
        return made
    saved = "tokenizer.json" in files and tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).to_str()
    return made if saved == backend.to_str() else made | {"tokenizer.json": backend.to_str().encode()}


def _relabelled(config: dict[str, Any], labels: dict[str, Any]) -> bytes:
    if labels.get("num_labels", count := len(config.get("id2label", ()))) != count or "id2label" in labels:
        config = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
    return _json(config | labels)


def _json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _licence(card: Path) -> str | None:
    """A card begins with YAML between two lines of dashes."""
    with contextlib.suppress(OSError, yaml.YAMLError, TypeError, LookupError):
        text = card.read_text(encoding="utf-8-sig", errors="replace")
        fields = yaml.safe_load(re.findall(r"(?s)\A\s*---[ \t]*\n(.*?)\n---", text)[0])
        named = fields.get("license_name", "other") if fields["license"] == "other" else fields["license"]
        return ", ".join(map(str, named)) if isinstance(named, list) else named and str(named)
    return None
