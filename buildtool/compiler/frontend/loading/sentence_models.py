"""Loads a sentence-transformers model: a transformers body, and the library's own modules after it."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from buildtool.compiler.frontend.loading import hub
from buildtool.compiler.frontend.loading.locations import MODULES, Commits
from buildtool.compiler.frontend.request import ModelSource
from buildtool.errors import Error

_PROBE = "a short text, to compare with the library"


class SentenceModel(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, after: list[torch.nn.Module]) -> None:
        super().__init__()
        self.model, self.after, self.config = model, torch.nn.ModuleList(after), model.config

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> dict[str, Any]:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        inputs |= {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        outputs = dict(self.model(**inputs))
        features = inputs | {"token_embeddings": outputs["last_hidden_state"]}
        features |= {"all_layer_embeddings": outputs["hidden_states"]} if "hidden_states" in outputs else {}
        for module in self.after:
            features = module(features)
        return outputs | {"sentence_embedding": features["sentence_embedding"]}


def load_sentence_model(source: ModelSource, commits: Commits, load_body: Callable[[ModelSource], Any]) -> Any:
    """The body is loaded again by `load_body`, since the library would accept a checkpoint that does not fit."""
    whole = hub.require_extra("sentence_transformers").SentenceTransformer(
        str(source.path or source.name),
        device="cpu",
        revision=commits.model,
        trust_remote_code=source.trust_remote_code,
        model_kwargs={"dtype": torch.float32},
    )
    first, *after = whole.eval()
    if not hasattr(first, "auto_model") or not _agrees(whole, SentenceModel(first.auto_model, after)):
        kinds = ", ".join(type(module).__name__ for module in whole)
        raise Error(
            f"{source.name} is more than a transformers model of text and a pooling of all its tokens ({kinds}); "
            "wrap it in a module of your own, and name that in model.python"
        )
    name = type(first.auto_model).__name__
    factory = name if hasattr(hub.require_extra("transformers"), name) else "AutoModel"
    body = replace(source, kind="huggingface", factory=factory, subfolder=body_folder(source, commits.model))
    return SentenceModel(load_body(body), after)


def modules_of(source: ModelSource, commit: str | None) -> list[dict[str, Any]]:
    """The list in modules.json. Without that file, the library takes the mean of the tokens."""
    file: Path | None = source.path / MODULES if source.path else hub.file_if_any(source, source.name, MODULES, commit)
    return json.loads(file.read_bytes()) if file and file.is_file() else []  # type: ignore[no-any-return]


def body_folder(source: ModelSource, commit: str | None) -> str:
    return next((module["path"] for module in modules_of(source, commit)), "")


@torch.no_grad()
def _agrees(whole: Any, ours: SentenceModel) -> bool:
    prompt = whole.prompts.get(whole.default_prompt_name) or ""
    tokens = whole.tokenizer([prompt + _PROBE], return_tensors="pt")
    found = ours(tokens["input_ids"], tokens["attention_mask"], tokens.get("token_type_ids"))["sentence_embedding"]
    wanted = whole.encode([_PROBE], convert_to_tensor=True, show_progress_bar=False)
    return found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-4, atol=1e-5)
