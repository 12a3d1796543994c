"""Makes the eager model that a source names."""

from __future__ import annotations

import random
from collections.abc import Callable

import numpy as np
import torch

from buildtool.compiler.frontend import hub, weights
from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.request import ModelSource
from buildtool.compiler.frontend.saved_program import SavedProgram
from buildtool.compiler.frontend.user_code import ImportRecorder, named_in
from buildtool.errors import Error
from buildtool.wording import suggestion


def load_model(
    source: ModelSource, commit: str | None, recorder: ImportRecorder, warn: Callable[[str], None]
) -> torch.nn.Module:
    with blamed_on_model(f"cannot load the model {source.name}"):
        if source.kind == "huggingface":
            model = _from_transformers(source, commit, warn)
        elif source.kind == "timm":
            model = _from_timm(source, commit)
        elif source.kind == "python":
            model = _from_python(source, recorder)
        else:
            assert source.path is not None
            model = SavedProgram(source.path)
        if source.checkpoint and source.kind != "huggingface":
            weights.load_checkpoint(model.module if isinstance(model, SavedProgram) else model, source.checkpoint)
        if source.random:
            weights.perturb(model)
        model.train() if source.train else model.eval()
        return model


def _seed() -> None:
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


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


def _from_timm(source: ModelSource, commit: str | None) -> torch.nn.Module:
    timm = hub.require_extra("timm")
    hub.require_timm_model(source.name)
    name, options = source.name, dict(source.args)
    if commit and ":" in name:
        name = f"{name}@{commit}"
    elif commit:
        pinned = {"hf_hub_id": f"{hub.timm_repository(name)}@{commit}"}
        options["pretrained_cfg_overlay"] = options.get("pretrained_cfg_overlay", {}) | pinned
    _seed()
    return timm.create_model(name, pretrained=source.uses_hub, **options).float()


def _from_transformers(source: ModelSource, commit: str | None, warn: Callable[[str], None]) -> torch.nn.Module:
    transformers = hub.require_extra("transformers")
    if not hasattr(transformers, source.factory):
        classes = [name for name in dir(transformers) if "Model" in name or "For" in name]
        raise Error(f"transformers has no class '{source.factory}'; {suggestion(source.factory, classes, 'classes')}")
    loader = getattr(transformers, source.factory)
    place = str(source.path or source.name)
    access = {"revision": commit, "trust_remote_code": source.trust_remote_code}

    overrides = dict(source.args)
    options = {"dtype": torch.float32}
    if "attn_implementation" in overrides:
        options["attn_implementation"] = overrides.pop("attn_implementation")
    config, unused = transformers.AutoConfig.from_pretrained(place, return_unused_kwargs=True, **access, **overrides)
    for key in sorted(overrides.keys() & unused.keys() - {"use_cache"}):
        hint = suggestion(key, [*config.to_dict(), *config.attribute_map], "settings")
        raise Error(f"model.args: {type(config).__name__} has no setting '{key}'; {hint}")
    config.use_cache = overrides.get("use_cache", False)

    def untrained() -> torch.nn.Module:
        if hasattr(loader, "from_config"):
            return loader.from_config(config, trust_remote_code=source.trust_remote_code, **options)
        return loader._from_config(config, **options)

    _seed()
    if source.random:
        return untrained()
    if source.checkpoint:
        with torch.device("meta"):
            concrete = type(untrained())
        # from_pretrained knows the prefixes and old names under which checkpoints store this class's weights.
        state = weights.read_checkpoint(source.checkpoint)
        model, report = concrete.from_pretrained(
            None, config=config, state_dict=state, output_loading_info=True, **options
        )
        weights.require_fit(source.checkpoint, report["missing_keys"], ())
        return model
    model, report = loader.from_pretrained(place, config=config, output_loading_info=True, **access, **options)
    if missing := sorted(report["missing_keys"]):
        warn(f"{source.name} has no weights for {weights.some_of(missing)}, so they are random; check model.class")
    return model
