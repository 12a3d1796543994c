"""Pins a hub model to a commit."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from buildtool.compiler.frontend.request import ModelSource
from buildtool.errors import Error
from buildtool.wording import suggestion


def require_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Error(
            f"this model needs {name} ({error}); install buildtool with its '{name}' extra, or run: pip install {name}"
        ) from None


def timm_repository(name: str) -> str:
    timm = require_extra("timm")
    if name.startswith(("hf-hub:", "hf_hub:")):
        return name.partition(":")[2]
    require_timm_model(name)
    try:
        repository = timm.models.get_pretrained_cfg(name).hf_hub_id
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise Error(f"timm has no weights named '{name}'; {suggestion(name, tagged, 'weights')}") from None
    if not repository:
        raise Error(f"timm has no weights for '{name}' on the hub; set model.weights to a checkpoint, or to random")
    return repository


def require_timm_model(name: str) -> None:
    timm = require_extra("timm")
    if ":" not in name and not timm.is_model(name):
        raise Error(f"timm has no model '{name}'; {suggestion(name.partition('.')[0], timm.list_models(), 'models')}")


def resolve_commit(source: ModelSource) -> str:
    """The commit that the revision names now; without a network, the one that it named when it was last fetched."""
    repository = timm_repository(source.name) if source.kind == "timm" else source.name
    if source.kind == "huggingface" and importlib.util.find_spec("transformers") is None:
        require_extra("transformers")
    from huggingface_hub import hf_hub_download

    try:
        config = hf_hub_download(repository, "config.json", revision=source.revision)
    except Exception as error:
        revision = f" at revision '{source.revision}'" if source.revision else ""
        raise Error(
            f"cannot get '{repository}'{revision} from the Hugging Face hub: {str(error).strip().splitlines()[0]}\n"
            "Check the name, the network and your access, or name a local folder with a config.json instead."
        ) from None
    return Path(config).parent.name
