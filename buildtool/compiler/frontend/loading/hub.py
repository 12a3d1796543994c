"""Pins a hub model, and the remote code that it runs, to commits."""

from __future__ import annotations

import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool.compiler.frontend.loading.locations import (
    ADAPTER_CONFIG,
    MODULES,
    Commits,
    split_timm_name,
    subfolder_of,
)
from buildtool.compiler.frontend.request import ModelSource
from buildtool.errors import Error
from buildtool.messages import shown, suggestion

ACCESS = ("token", "cache_dir", "force_download", "local_files_only", "proxies")
GENERATING_CLASSES = (
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForImageTextToText",
)


@dataclass(frozen=True)
class RemoteCode:
    repository: str
    file: str


def require_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        name = name.replace("_", "-")
        raise Error(
            f"this model needs {name} ({error}); install buildtool with its '{name}' extra, or run: pip install {name}"
        ) from None


def generating_class(config: Any) -> str:
    """The auto class that generates from this config."""
    causal, *others = GENERATING_CLASSES
    transformers, remote = require_extra("transformers"), getattr(config, "auto_map", None) or ()
    candidates = others if config.is_encoder_decoder else []
    fitting = (
        name for name in candidates if name in remote or type(config) in getattr(transformers, name)._model_mapping
    )
    return next(fitting, causal)


def access_in(source: ModelSource) -> dict[str, Any]:
    """What model.args says about how to reach the hub."""
    return {key: source.args[key] for key in ACCESS if key in source.args}


def timm_repository(source: ModelSource) -> tuple[str, str | None]:
    """The repository that timm would read, and the revision."""
    prefix, place = split_timm_name(source.name)
    require_timm_model(source.name)
    if not prefix:
        place = source.args.get("pretrained_cfg_overlay", {}).get("hf_hub_id") or _listed_repository(source)
    repository, _, revision = place.partition("@")
    return repository, source.revision or revision or None


def _listed_repository(source: ModelSource) -> str:
    timm, architecture, chosen = require_extra("timm"), source.name.partition(".")[0], source.args.get("pretrained_cfg")
    name = f"{architecture}.{chosen}" if isinstance(chosen, str) else source.name
    try:
        repository = timm.models.get_pretrained_cfg(name).hf_hub_id
    except RuntimeError:
        tagged = timm.list_pretrained(f"{architecture}.*")
        raise Error(f"timm has no weights named '{name}'; {suggestion(name, tagged, 'weights')}") from None
    if not repository:
        raise Error(f"timm has no weights for '{name}' on the hub; set model.weights to a checkpoint, or to random")
    return repository


def require_timm_model(name: str) -> None:
    timm = require_extra("timm")
    if ":" not in name and not timm.is_model(name):
        raise Error(f"timm has no model '{name}'; {suggestion(name.partition('.')[0], timm.list_models(), 'models')}")


def resolve_commit(source: ModelSource, known: Commits | None = None) -> str:
    """The text of the `Commits` that the revisions name now; without a network, those that were last fetched."""
    commit, code = (known.model, dict(known.code)) if known else (None, {})
    if source.kind == "timm":
        repository, revision = timm_repository(source)
        return commit or _commit_of(_fetch(source, repository, "config.json", revision))
    if importlib.util.find_spec("transformers") is None:
        require_extra("transformers")
    if source.path is None and commit is None:
        listing = source.kind == "sentence_transformers" and file_if_any(source, source.name, MODULES, source.revision)
        commit = _commit_of(listing or config_file(source, source.revision))
    if isinstance(source.adapter, str) and source.adapter not in code:
        code[source.adapter] = _commit_of(_fetch(source, source.adapter, ADAPTER_CONFIG, None))
    revision = source.args.get("code_revision")
    for each in remote_code(source, commit).values():
        follows_model = each.repository == source.name and source.path is None and revision is None
        if not follows_model and each.repository not in code and not os.path.isdir(each.repository):
            code[each.repository] = _commit_of(_fetch(source, each.repository, each.file, revision))
    return Commits(commit, code).text()


def config_file(source: ModelSource, revision: str | None) -> Path:
    name = Path(subfolder_of(source), "config.json")
    return source.path / name if source.path else _fetch(source, source.name, name.as_posix(), revision)


def remote_code(source: ModelSource, commit: str | None) -> dict[str, RemoteCode]:
    """The code that the config names for the auto classes in use, as `repository--module.Class` or `module.Class`."""
    if not source.trust_remote_code:
        return {}
    file = config_file(source, commit)
    try:
        references = json.loads(file.read_bytes()).get("auto_map", {}) | source.args.get("auto_map", {})
        return {
            auto_class: RemoteCode(repository or str(source.path or source.name), f"{name.rpartition('.')[0]}.py")
            for auto_class in ("AutoConfig", *([source.factory] if source.factory else GENERATING_CLASSES))
            if auto_class in references
            for repository, _, name in [references[auto_class].rpartition("--")]
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise Error(f"cannot read the auto_map of {shown(file)}: {error}") from None


def file_if_any(source: ModelSource, repository: str, file: str, revision: str | None) -> Path | None:
    try:
        return _fetch(source, repository, file, revision)
    except Error:
        return None


def _fetch(source: ModelSource, repository: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    access = {key: value for key, value in access_in(source).items() if key != "proxies"}
    try:
        return Path(hf_hub_download(repository, file, revision=revision, **access))
    except Exception as error:
        at = f" at revision '{revision}'" if revision else ""
        raise Error(
            f"cannot get '{repository}'{at} from the Hugging Face hub: {file}: {str(error).strip().splitlines()[0]}\n"
            "Check the name, the network and your access, or name a local folder with a config.json instead."
        ) from None


def _commit_of(cached: Path) -> str:
    """The hub's cache keeps a file in models--NAME/snapshots/COMMIT/."""
    return next(
        folder.name
        for folder in cached.parents
        if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    )
