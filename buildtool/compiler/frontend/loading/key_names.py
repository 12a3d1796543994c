"""Matches a checkpoint's keys to a model's, despite the prefixes that wrappers such as DDP add."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import torch

from buildtool.compiler.frontend.loading.checkpoints import State
from buildtool.errors import Error

# From DataParallel, torch.compile, activation checkpointing and FSDP. Any of them can wrap a part of a model, too.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PREFIXES = _WRAPPERS | {"model"}  # Lightning's, by convention
ADAPTER = re.compile(r"(^|\.)(lora[_.]|ia3_|base_layer\.|modules_to_save\.)")
QUANTISED = re.compile(
    r"(^|\.)(qweight|qzeros|g_idx|scales|SCB|absmax|quant_state|_packed_params|zero_point|scale_weight"
    r"|(weight|input)_(packed|scale\w*|zero_point))($|\.)"
)


@dataclass(frozen=True)
class PrefixMatch:
    """A checkpoint's keys, matched to the model's after removing one prefix."""

    prefix: str
    state: State  # what is under the prefix, by the model's names
    outside: State
    clashes: list[str]  # names that several keys map to

    def accept(self, label: str, model: torch.nn.Module, warn: Callable[[str], None]) -> None:
        """Raises if the checkpoint is ambiguous, or has weights for the model outside the prefix."""
        if self.clashes:
            raise Error(
                f"{label} is ambiguous: it holds {some_of(self.clashes)} under several names, with other values"
            )
        state, outside = ({unwrapped(k): v for k, v in part.items()} for part in (self.state, self.outside))
        weights = {name: value for name, value in state.items() if getattr(value, "ndim", 0)}
        anchor = next(iter(weights), "")
        for prefix in (name.removesuffix(anchor) for name in outside if f".{name}".endswith(f".{anchor}")):
            twins = [(value, outside.get(prefix + name)) for name, value in weights.items()]
            if all(getattr(twin, "shape", None) == value.shape for value, twin in twins):
                if not all(same_values(value, twin) for value, twin in twins):
                    raise Error(
                        f"{label} is ambiguous: both '{self.prefix}*' and '{prefix}*' fit the model; "
                        "save the one to build in a file of its own"
                    )
                outside = {name: value for name, value in outside.items() if name.removeprefix(prefix) not in state}
        parts = dict(model.named_children())
        require_fit(label, (), [name for name in outside if name.split(".")[0] in parts or ADAPTER.search(name)])
        if outside:
            warn(f"{label} holds the model under '{self.prefix}'; not built: {some_of(outside)}")


def prefix_matches(saved: State, own: Collection[str]) -> Iterator[PrefixMatch]:
    """One match for each prefix that wrappers could have added, the shortest first."""
    prefixes = {""}
    for name in saved:
        prefix = ""
        for part in name.split(".")[:-1]:
            if part not in _PREFIXES:
                break
            prefixes.add(prefix := f"{prefix}{part}.")
    # The model itself may be wrapped, or have a part that is called `module`.
    own_names = {unwrapped(name): name for name in own}
    for prefix in sorted(prefixes, key=lambda prefix: (len(prefix), prefix)):
        matched = PrefixMatch(prefix, {}, {}, [])
        for key, value in saved.items():
            name = key.removeprefix(prefix)
            name = name if name in own else own_names.get(unwrapped(name), unwrapped(name))
            if not isinstance(value, torch.Tensor) and name not in own:
                continue  # an epoch's number, say
            if not key.startswith(prefix):
                matched.outside[key] = value
            elif name in matched.state and not same_values(matched.state[name], value):
                matched.clashes.append(name)
            else:
                matched.state[name] = value
        yield matched


def unwrapped(name: str) -> str:
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])


def same_values(first: object, second: object) -> bool:
    if not isinstance(first, torch.Tensor) or not isinstance(second, torch.Tensor) or first.shape != second.shape:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def require_fit(label: str, missing: Iterable[str], unused: Iterable[str], advice: str = "") -> None:
    missing, unused = sorted(missing), sorted(unused)
    groups = {"it lacks": missing, "the model has no": unused}
    if faults := [f"{phrase} {some_of(names)}" for phrase, names in groups.items() if names]:
        cause = diagnosis(unused) or _other_prefix(missing, unused) or (advice and f"\n{advice}")
        raise Error(f"{label} does not fit the model: {'; '.join(faults)}{cause}")


def diagnosis(unused: Collection[str]) -> str:
    if any(map(ADAPTER.search, unused)):
        return "\nThose are an adapter's weights, such as LoRA's. Merge them first, as peft's merge_and_unload() does."
    if any(map(QUANTISED.search, unused)):
        return "\nThe checkpoint is quantised in a form that buildtool cannot read; build from the unquantised one."
    return ""


def _other_prefix(missing: list[str], unused: list[str]) -> str:
    prefixes = {name.removesuffix(lost) for lost in missing[:1] for name in unused if name.endswith(f".{lost}")}
    return f"\nIts keys begin with {' or '.join(map(repr, sorted(prefixes)))}; save them without." if prefixes else ""


def some_of(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:4]) + (f" and {len(listed) - 4} more" if len(listed) > 4 else "")
