"""Makes the eager model that a source names."""

from __future__ import annotations

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.loading import hub, timm_models, weights
from buildtool.compiler.frontend.loading.adapters import Adapter
from buildtool.compiler.frontend.loading.locations import Commits
from buildtool.compiler.frontend.loading.quantised_modules import adopt_quantisation
from buildtool.compiler.frontend.loading.saved_program import SavedProgram
from buildtool.compiler.frontend.loading.sentence_models import load_sentence_model
from buildtool.compiler.frontend.loading.transformers_models import TransformersLoader
from buildtool.compiler.frontend.loading.user_code import ImportRecorder, named_in
from buildtool.compiler.frontend.request import ModelSource
from buildtool.errors import Error


def load_model(
    source: ModelSource, commit: str | None, recorder: ImportRecorder, warn: Callable[[str], None]
) -> torch.nn.Module:
    """`commit` is the text of the source's `Commits`, if it uses the hub."""
    commits = Commits.parse(commit)
    with blamed_on_model(f"cannot load the model {source.name}"):
        if source.kind == "huggingface":
            model = _from_transformers(source, commits, warn)
        elif source.kind == "sentence_transformers":
            model = load_sentence_model(source, commits, lambda body: _from_transformers(body, commits, warn))
        elif source.kind == "timm":
            hub.require_extra("timm")
            _seed()
            model = timm_models.create(source, commits.model, warn)
        elif source.kind == "python":
            model = _from_python(source, recorder)
        else:
            assert source.path is not None
            for each in source.imports:
                recorder.import_file(each) if isinstance(each, Path) else recorder.import_module(each, source.folder)
            model = SavedProgram(source.path)
        if source.checkpoint and source.kind not in ("huggingface", "sentence_transformers"):
            heads = timm_models.heads_of(model) if source.kind == "timm" else ()
            module = model.module if isinstance(model, SavedProgram) else model
            weights.load_checkpoint(module, source.checkpoint, warn, heads)
        if source.random:
            weights.perturb(model)
        adopt_quantisation(model)
        model.train() if source.train else model.eval()
        return model


def _seed() -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def _from_transformers(source: ModelSource, commits: Commits, warn: Callable[[str], None]) -> torch.nn.Module:
    place = source.adapter
    adapter = Adapter(place, commits.code.get(str(place)), hub.access_in(source)) if place else None
    loader = TransformersLoader(source, commits, warn, adapter.tensors.keys() if adapter else ())
    _seed()
    model = loader.untrained() if source.random else loader.trained()
    return adapter.merged_into(model) if adapter else model  # type: ignore[no-any-return]


def _from_python(source: ModelSource, recorder: ImportRecorder) -> torch.nn.Module:
    _seed()
    module = recorder.import_file(source.path) if source.path else recorder.import_module(source.name, source.folder)
    factory = named_in(module, source.name, source.factory)
    if isinstance(factory, torch.nn.Module):
        raise Error(f"'{source.factory}' is a module already; name its class, or a function that returns it")
    _seed()
    model = factory(**source.args)
    if not isinstance(model, torch.nn.Module):
        raise Error(f"{source.name}:{source.factory} returned a {type(model).__name__}, not an nn.Module")
    return model
