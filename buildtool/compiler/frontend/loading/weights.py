"""Gives a model its weights, from a checkpoint or at random, and checks them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from buildtool.compiler.frontend.loading import key_names
from buildtool.compiler.frontend.loading.checkpoints import State, holds_skipped, read_checkpoint
from buildtool.compiler.frontend.loading.key_names import require_fit, some_of
from buildtool.compiler.frontend.loading.lazy_weights import Halves, LazyWeight, storage_key
from buildtool.errors import Error
from buildtool.messages import shown

STATISTICS = ("running_mean", "running_var")


def load_checkpoint(
    model: torch.nn.Module, path: Path, warn: Callable[[str], None], heads: tuple[str, ...] = ()
) -> None:
    """`heads` are the prefixes of keys that the model may have dropped."""
    label, own, saved = shown(path), model.state_dict(keep_vars=True), read_checkpoint(path, warn)

    def misfit(matched: key_names.PrefixMatch) -> tuple[int, int]:
        return len(own.keys() - matched.state.keys()), len(matched.state.keys() - own.keys())

    matched = min(key_names.prefix_matches(saved, own), key=misfit)
    state = matched.state
    if unread := [name for name, value in state.items() if holds_skipped(value)]:
        raise Error(f"in {label}, {some_of(unread)} must hold only tensors and Python's plain values")
    _require_ties_agree(label, state, own)
    try:
        result = model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise Error(
            f"{label} does not fit the model: {error}{key_names.diagnosis(state.keys() - own.keys())}"
        ) from None
    # A checkpoint may store tied weights once.
    loaded = {id(own[name]) for name in state if name in own}
    missing = [name for name in result.missing_keys if id(own[name]) not in loaded]
    dropped = tuple(head for head in heads if not any(name.startswith(head) for name in own))
    require_fit(label, missing, [name for name in result.unexpected_keys if not name.startswith(dropped)])
    matched.accept(label, model, warn)


def _require_ties_agree(label: str, state: State, own: State) -> None:
    first: dict[int, str] = {}
    for name, value in state.items():
        if isinstance(own.get(name), torch.Tensor) and isinstance(value, torch.Tensor):
            other = first.setdefault(id(own[name]), name)
            if other != name and not key_names.same_values(state[other], value):
                raise Error(f"{label} does not fit the model: {other} and {name} differ, but the model ties them")


@torch.no_grad()
def perturb(model: torch.nn.Module, seed: int = 0) -> None:
    """Makes every layer of an untrained model affect its output.

    Initialisers leave biases at 0, scales at 1 and the last scale of a residual block at 0, all of which hide faults.
    """
    generator = torch.Generator().manual_seed(seed)

    def normal(like: torch.Tensor, deviation: float) -> torch.Tensor:
        return torch.randn(like.shape, generator=generator) * deviation

    def uniform(like: torch.Tensor, low: float, high: float) -> torch.Tensor:
        return torch.rand(like.shape, generator=generator) * (high - low) + low

    for name, value in model.named_parameters():
        if not value.is_floating_point() or not value.numel():
            continue
        if "bias" in name.rpartition(".")[2]:
            value += normal(value, 0.05)
        elif value.min() != value.max():
            continue
        elif value.abs().max() >= 1e-3:
            value *= uniform(value, 0.75, 1.25)
        else:
            # Small scales keep the activations of a deep residual network within fp16's range.
            value += uniform(value, 0.15, 0.35) if value.dim() <= 1 else normal(value, 0.02)
    for name, value in model.named_buffers():
        if name.endswith("running_mean"):
            value += normal(value, 0.1)
        elif name.endswith("running_var"):
            value *= uniform(value, 0.75, 1.25)


def require_no_nan(model: torch.nn.Module, used: Iterable[torch.Tensor]) -> None:
    """Checks the parameters and running statistics that the graph reads. Other buffers may hold NaN on purpose."""
    read = {storage_key(tensor) for tensor in used}
    statistics = [(name, value) for name, value in model.named_buffers() if name.endswith(STATISTICS)]
    faulty = [
        name
        for name, value in (*model.named_parameters(), *statistics)
        if not torch.nn.parameter.is_lazy(value) and value.layout == torch.strided
        if storage_key(value) in read and _has_nan(value)
    ]
    if faulty:
        raise Error(
            f"the model's weights hold NaN, in {some_of(faulty)}; "
            "its training diverged, its checkpoint is damaged, or they were never initialised"
        )


def _has_nan(tensor: torch.Tensor) -> bool:
    """A maximum is NaN if any value is, and finding it takes a tenth of the time of a mask."""
    if isinstance(tensor, LazyWeight) and isinstance(tensor.stored, Halves):
        tensor = tensor.stored.values
    has_maximum = tensor.numel() and tensor.is_floating_point() and tensor.element_size() > 1
    return bool((tensor.detach().amax() if has_maximum else tensor).isnan().any())
