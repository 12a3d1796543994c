"""Merges a peft adapter into a model's weights, and checks that every part of it found its place."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from buildtool.compiler.frontend.loading import hub
from buildtool.compiler.frontend.loading.key_names import some_of
from buildtool.compiler.frontend.loading.lazy_weights import Halves, LazyWeight
from buildtool.errors import Error
from buildtool.messages import shown

_WRAPPED = "base_model.model."  # peft's prefix for the model's own names
_ADVICE = "Check that the recipe names the model, and the class, that it was trained on."


class Adapter:
    def __init__(self, place: Path | str, commit: str | None, access: dict[str, Any]) -> None:
        self._peft = hub.require_extra("peft")
        self._label = shown(place) if isinstance(place, Path) else place
        access = {} if isinstance(place, Path) else {"revision": commit, **access}
        self.config = self._peft.PeftConfig.from_pretrained(str(place), **access)
        if self.config.is_prompt_learning or self.config.is_adaption_prompt:
            raise Error(f"{self._label} learns a prompt ({self.config.peft_type.value}), which no weights can hold")
        self._state = self._peft.load_peft_weights(str(place), device="cpu", **access)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """By the model's own names. They include whole layers that were trained with it, such as a classifier."""
        return {name.removeprefix(_WRAPPED): value for name, value in self._state.items()}

    def merged_into(self, model: Any) -> Any:
        try:
            wrapped = self._peft.get_peft_model(model, self.config)
            self._make_writable(wrapped)
            report = self._peft.set_peft_model_state_dict(wrapped, dict(self._state))
        except (ValueError, RuntimeError, KeyError, AttributeError) as error:
            cause = " ".join(str(error).split())[:400]
            raise Error(f"the adapter {self._label} does not fit the model: {cause}\n{_ADVICE}") from None
        missing = [name.removeprefix(_WRAPPED) for name in report.missing_keys if "default" in name.split(".")]
        unused = [name.removeprefix(_WRAPPED) for name in report.unexpected_keys]
        faults = [f"it lacks {some_of(missing)}"] if missing else []
        faults += [f"nothing takes its {some_of(unused)}"] if unused else []
        if faults:
            raise Error(f"the adapter {self._label} does not fit the model: {', and '.join(faults)}\n{_ADVICE}")
        return wrapped.merge_and_unload(safe_merge=True)

    def _make_writable(self, wrapped: torch.nn.Module) -> None:
        """Each adapted layer gets a weight of its own, or merging would also change a layer that is tied to it."""
        for path, module in wrapped.named_modules():
            if {"base_layer", "modules_to_save"}.isdisjoint(path.split(".")):
                continue
            for name, weight in list(module.named_parameters(recurse=False)):
                if isinstance(weight, LazyWeight) and not isinstance(weight.stored, Halves):
                    raise Error(f"the adapter {self._label} cannot be merged into quantised weights; merge it first")
                values = weight.widened() if isinstance(weight, LazyWeight) else weight.detach().clone()
                module.register_parameter(name, torch.nn.Parameter(values))
