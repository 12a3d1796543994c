"""Loads a transformers model, and checks that it got the checkpoint's weights, all of them and no others."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any

import torch

from buildtool.compiler.frontend.loading import hub, key_names, mapped, transformers_keys
from buildtool.compiler.frontend.loading.checkpoints import State, read_checkpoint
from buildtool.compiler.frontend.loading.key_names import require_fit, some_of
from buildtool.compiler.frontend.loading.lazy_weights import LazyWeight
from buildtool.compiler.frontend.loading.locations import Commits, subfolder_of
from buildtool.compiler.frontend.loading.quantised_checkpoints import with_quantised_weights
from buildtool.compiler.frontend.loading.steps import Steps
from buildtool.compiler.frontend.request import ModelSource
from buildtool.errors import Error
from buildtool.messages import shown, suggestion

Report = dict[str, Any]  # from_pretrained's loading info

# Keywords of from_pretrained that model.args may hold. The rest of it overrides the config.
_NOT_SETTINGS = (*hub.ACCESS, "subfolder", "variant", "code_revision", "attn_implementation")
_WEIGHTS_FILES = (
    "model{}.safetensors",
    "model.safetensors.index{}.json",
    "pytorch_model{}.bin",
    "pytorch_model.bin.index{}.json",
)
_ADVICE = "Check the config and model.class. To cut layers on purpose, set their number in model.args."


class TransformersLoader:
    def __init__(
        self, source: ModelSource, commits: Commits, warn: Callable[[str], None], adapted: Container[str] = ()
    ) -> None:
        """`adapted` names the weights that an adapter will replace."""
        self._adapted = adapted
        self._transformers = transformers = hub.require_extra("transformers")
        if source.factory and not hasattr(transformers, source.factory):
            classes = [name for name in dir(transformers) if "Model" in name or "For" in name]
            hint = suggestion(source.factory, classes, "classes")
            raise Error(f"transformers has no class '{source.factory}'; {hint}")
        self._source, self._commits, self._warn = source, commits, warn
        self._place = str(source.path or source.name)
        self._label = shown(source.checkpoint or Path(source.path or source.name, subfolder_of(source)))
        self._access = {"revision": commits.model, "subfolder": subfolder_of(source), **hub.access_in(source)}
        self._overrides = {key: value for key, value in source.args.items() if key not in _NOT_SETTINGS}
        self._options = {"dtype": torch.float32}
        if "attn_implementation" in source.args:
            self._options["attn_implementation"] = source.args["attn_implementation"]
        self._code = hub.remote_code(source, commits.model)
        self._config = self._configure(self._overrides)
        self._class_name = source.factory or hub.generating_class(self._config)
        self._class = getattr(transformers, self._class_name)
        self._warn_of_ignored_overrides()

    def untrained(self) -> Any:
        return self._construct(self._config)

    def trained(self) -> Any:
        source, file = self._source, self._source.checkpoint or self._weights_file()
        has_adapter = not source.checkpoint and self._has_adapter()
        is_quantised = any(getattr(config, "quantization_config", None) for config in _configs_in(self._config))
        is_mapped = file and ".safetensors" in file.name and not has_adapter
        if file and is_mapped and not source.checkpoint and file.suffix == ".json":
            self._transformers.utils.hub.get_checkpoint_shard_files(self._place, str(file), **self._access)
        saved = read_checkpoint(file, self._warn) if file and (source.checkpoint or is_quantised or is_mapped) else {}
        quantisation = self._take_quantisation(saved)
        is_large = is_mapped and not source.train and mapped.is_large(saved)
        if source.checkpoint or quantisation or is_large:
            saved = mapped.with_lazy_matrices(saved, file) if is_large and file else saved
            model, report = self._from_file(saved, quantisation, has_adapter)
        else:
            model, report = self._from_folder(has_adapter)
        self._require_fit(model, report)
        return model

    def _from_file(self, saved: State, quantisation: Any, has_adapter: bool) -> tuple[Any, Report]:
        with torch.device("meta"):
            skeleton = self.untrained()
        if quantisation:
            if has_adapter:
                raise Error(f"{self._label} is quantised and holds a peft adapter; merge them before quantising")
            saved = with_quantised_weights(saved, quantisation, self._label, self._warn)
            saved = _as_the_layers_hold_them(saved, skeleton)
        model, report = self._from_state(skeleton, saved)
        mapped.settle(model)
        if not self._source.checkpoint and model.can_generate() and (file := self._file("generation_config.json")):
            model.generation_config = self._transformers.GenerationConfig.from_pretrained(file.parent)
        return model, report

    def _configure(self, overrides: dict[str, Any]) -> Any:
        config, unused = self._transformers.AutoConfig.from_pretrained(
            self._place, return_unused_kwargs=True, **self._trust("AutoConfig"), **self._access, **overrides
        )
        for key in sorted(overrides.keys() & unused.keys() - {"use_cache", "dtype", "torch_dtype"}):
            hint = suggestion(key, [*config.to_dict(), *config.attribute_map], "settings")
            raise Error(f"model.args: {type(config).__name__} has no setting '{key}'; {hint}")
        config.use_cache = overrides.get("use_cache", False)
        return config

    def _warn_of_ignored_overrides(self) -> None:
        for key in ("dtype", "torch_dtype"):
            if self._overrides.get(key) not in (None, "auto", "float32"):
                self._warn(f"model.args.{key} has no effect, since the model is read as fp32; set 'precision' instead")
        nested = [key for key in self._config.sub_configs if isinstance(self._overrides.get(key), dict)]
        for key in nested:
            if (saved := getattr(self._configure({}), key, None)) is not None:
                for name in (name for name in self._overrides[key] if not hasattr(saved, name)):
                    hint = suggestion(name, saved.to_dict(), "settings")
                    self._warn(f"model.args.{key}: {type(saved).__name__} has no setting '{name}'; {hint}")

    def _trust(self, auto_class: str) -> dict[str, Any]:
        trust: dict[str, Any] = {"trust_remote_code": self._source.trust_remote_code}
        if auto_class in self._code:
            trust["code_revision"] = self._commits.code.get(self._code[auto_class].repository, self._commits.model)
        return trust

    def _construct(self, config: Any) -> Any:
        if not hasattr(self._class, "from_config"):
            return self._class._from_config(config, **self._options)
        return self._found(self._class.from_config(config, **self._trust(self._class_name), **self._options))

    def _found(self, model: Any) -> Any:
        """Remote code is looked up once: the auto class then knows it, and would hand `code_revision` on to it."""
        if self._class_name in self._code:
            self._class = type(model)
        return model

    def _take_quantisation(self, saved: State) -> Any:
        """Removes the settings from the config, since transformers would act on them."""
        found = [vars(config).pop("quantization_config", None) for config in _configs_in(self._config)]
        is_replaced = self._source.checkpoint and not any(_is_quantised(name, value) for name, value in saved.items())
        return None if is_replaced else next(filter(None, found), None)

    def _has_adapter(self) -> bool:
        return bool(self._file("adapter_config.json") and self._file("adapter_model.safetensors", "adapter_model.bin"))

    def _from_folder(self, has_adapter: bool) -> tuple[Any, Report]:
        if has_adapter and not importlib.util.find_spec("peft"):
            raise Error(
                f"{self._label} holds a peft adapter, which transformers would ignore; install peft, merge it with "
                "merge_and_unload(), or name the weights to build in model.weights"
            )
        model, report = self._class.from_pretrained(
            self._place,
            config=self._config,
            variant=self._source.args.get("variant"),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported
            **self._trust(self._class_name),
            **self._access,
            **self._options,
        )
        self._found(model)
        if has_adapter:
            self._warn(f"transformers applied the peft adapter in {self._label}; the weights under it are not checked")
        is_wrapped = any(
            key_names.unwrapped(key) != key or key.startswith("model.") for key in report["unexpected_keys"]
        )
        if is_wrapped and report["missing_keys"] and not has_adapter and (file := self._weights_file()):
            first = model.to("meta")
            model, report = self._from_state(first, read_checkpoint(file, self._warn))
            if first.can_generate():
                model.generation_config = first.generation_config
        return model, report

    def _file(self, *names: str) -> Path | None:
        for name in names:
            with contextlib.suppress(OSError):
                if found := self._transformers.utils.cached_file(self._place, name, **self._access):
                    return Path(found)
        return None

    def _weights_file(self) -> Path | None:
        """The file that from_pretrained chose."""
        if named := getattr(self._config, "transformers_weights", None):
            return self._file(named)
        variant = f".{self._source.args['variant']}" if self._source.args.get("variant") else ""
        return self._file(*(form.format(variant) for form in _WEIGHTS_FILES))

    def _from_state(self, skeleton: Any, saved: State) -> tuple[Any, Report]:
        """Loads through from_pretrained, which knows the legacy names of a class's weights."""

        def load(matched: key_names.PrefixMatch) -> tuple[Any, Report]:
            state = {name: value for name, value in matched.state.items() if isinstance(value, torch.Tensor)}
            options = {"output_loading_info": True, "ignore_mismatched_sizes": True, **self._options}
            return type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, **options)

        best = None
        for matched in key_names.prefix_matches(saved, skeleton.state_dict()):
            model, report = load(matched)
            if best is None or len(report["missing_keys"]) < len(best[2]["missing_keys"]):
                best = matched, model, report
            if not report["missing_keys"]:
                break
        assert best is not None
        matched, model, report = best
        matched.accept(self._label, model, self._warn)
        return model, report

    def _require_fit(self, model: Any, report: Report) -> None:
        if mismatched := sorted(each for each in report["mismatched_keys"] if each[0] not in self._adapted):
            sizes = some_of(f"{name} is {list(saved)}, not {list(own)}" for name, saved, own in mismatched)
            cause = key_names.diagnosis(report["unexpected_keys"])
            raise Error(f"{self._label} does not fit the model: size mismatch: {sizes}{cause}")
        missing = sorted(report["missing_keys"])
        needed = missing if self._source.checkpoint else transformers_keys.missing_in_body(model, missing)
        unused = report["unexpected_keys"]
        # What a checkpoint holds in place of missing weights shows what went wrong, wherever it belongs.
        unused = unused if needed else transformers_keys.unused_in_body(model, unused, missing, self._alternatives)
        require_fit(self._label, needed, unused, _ADVICE)
        if missing := [name for name in missing if name not in self._adapted]:
            self._warn(
                f"{self._source.name} has no weights for {some_of(missing)}, so they are random; check model.class"
            )

    def _alternatives(self) -> list[Any]:
        """The model without model.args, and with each of their numbers lowered, to show which layers they remove."""
        models = []
        trials: list[dict[str, Any]] = [{}, *_each_lowered(self._overrides)] if self._overrides else []
        for overrides in trials:
            with contextlib.suppress(Exception), torch.device("meta"):  # a config refuses many such values
                models.append(self._construct(self._configure(overrides)))
        return models


def _each_lowered(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from (value | {key: lowered} for key, item in value.items() for lowered in _each_lowered(item))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], lowered, *value[index + 1 :]] for lowered in _each_lowered(item))
    elif type(value) is int and value > 0:
        yield value - 1


def _configs_in(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if hasattr(inner := getattr(config, key, None), "sub_configs"):
            yield from _configs_in(inner)


def _is_quantised(name: str, value: Any) -> bool:
    is_narrow = isinstance(value, torch.Tensor) and name.endswith("weight") and value.element_size() == 1
    return is_narrow or bool(key_names.QUANTISED.search(name))


def _as_the_layers_hold_them(saved: State, skeleton: Any) -> State:
    """Quantised layers are all saved alike. But GPT-2's are transposed, and the first tools gave every one a bias."""
    modules, prefix, state = dict(skeleton.named_modules()), skeleton.base_model_prefix, dict(saved)
    for key, weight in saved.items():
        if isinstance(weight, LazyWeight) and isinstance(weight.stored, Steps):
            name = key.removesuffix(".weight")
            module = next(
                filter(None, map(modules.get, (name, f"{prefix}.{name}", name.removeprefix(f"{prefix}.")))), None
            )
            state[key] = weight.T if type(module).__name__ == "Conv1D" else weight
            if getattr(module, "bias", 0) is None and not saved.get(f"{name}.bias", torch.ones(1)).any():
                del state[f"{name}.bias"]
    return state
