"""Chooses sizes, and makes inputs of those sizes."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.loading.user_code import user_function
from buildtool.compiler.frontend.request import EntryRequest
from buildtool.compiler.frontend.tensors import to_torch
from buildtool.compiler.options import Dim, Extent
from buildtool.errors import Error
from buildtool.formats.tensor_files import StoredTensor
from buildtool.messages import shown
from buildtool.reference import Case, Generated

Sizes = dict[str, int]


def dims_of(entry: EntryRequest, dims: Sequence[Dim]) -> list[Dim]:
    """The dims that an entry uses, in the order in which its inputs mention them."""
    by_name = {dim.name: dim for dim in dims}
    names = dict.fromkeys(name for tensor in entry.tensors for extent in tensor.shape for name in extent.dims)
    return [by_name[name] for name in names]


def size_of(extent: Extent, sizes: Mapping[str, int]) -> int:
    return int(extent.at(sizes))


def odd_sizes(dims: Sequence[Dim], floors: Sequence[int]) -> Sizes:
    """Sizes that differ from each other and, where the dims allow, are odd multiples of at least `floors`."""
    sizes: Sizes = {}
    for position, dim in enumerate(dims):
        count = max(floors[min(position, len(floors) - 1)], dim.min // dim.multiple_of + 1) | 1
        while count * dim.multiple_of in sizes.values():
            count += 2
        sizes[dim.name] = min(count * dim.multiple_of, dim.max)
    return sizes


def small_sizes(dims: Sequence[Dim]) -> Sizes:
    return odd_sizes(dims, (3, 5))


def smallest_sizes(dims: Sequence[Dim]) -> Sizes:
    return {dim.name: dim.min for dim in dims}


def with_others_small(dims: Sequence[Dim], chosen: Mapping[str, int]) -> Sizes:
    """A dim that is not `chosen` is one step above its minimum, since a size of 1 hides wrong strides."""
    return {
        dim.name: chosen.get(dim.name, min((dim.min or dim.multiple_of) + dim.multiple_of, dim.max)) for dim in dims
    }


def generated_case(entry: EntryRequest, sizes: Sizes, seed: int) -> Case:
    inputs = _examples(entry, sizes, seed) if entry.examples else _generated_inputs(entry, sizes, seed)
    return Case(entry.name, sizes, dict(inputs), {})


def example_inputs(entry: EntryRequest, sizes: Sizes, seed: int) -> dict[str, torch.Tensor]:
    return {name: to_torch(tensor) for name, tensor in generated_case(entry, sizes, seed).tensors().items()}


def _examples(entry: EntryRequest, sizes: Sizes, seed: int) -> dict[str, StoredTensor]:
    assert entry.examples
    label = f"examples: {shown(entry.examples.file)}:{entry.examples.name}"
    with blamed_on_model(f"{label} fails at {spelled(sizes)}"), _seeded(seed):
        given = user_function(entry.examples.file, entry.examples.name)(dict(sizes))
        if not isinstance(given, Mapping) or given.keys() != {spec.name for spec in entry.tensors}:
            raise Error(f"{label} must return a dict of {', '.join(spec.name for spec in entry.tensors)}")
        tensors = {name: torch.as_tensor(value).detach().contiguous() for name, value in given.items()}
    stored = {}
    for spec in entry.tensors:
        tensor, shape = tensors[spec.name], [size_of(extent, sizes) for extent in spec.shape]
        if (found := f"{tensor.dtype}{list(tensor.shape)}".removeprefix("torch.")) != f"{spec.dtype}{shape}":
            raise Error(f"{label} gives '{spec.name}' as {found} at {spelled(sizes)}, and not as {spec.dtype}{shape}")
        array = (tensor.view(torch.uint16) if spec.dtype == "bfloat16" else tensor).numpy()
        stored[spec.name] = StoredTensor(spec.dtype, array.copy())
    return stored


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The model's own draws go on as if there had been no call."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=()):
        for seeding in (torch.manual_seed, np.random.seed, random.seed):
            seeding(seed)
        yield
    np.random.set_state(numpy_state)
    random.setstate(python_state)


def _generated_inputs(entry: EntryRequest, sizes: Mapping[str, int], seed: int) -> dict[str, Generated]:
    return {
        tensor.name: Generated(
            tensor.dtype,
            tuple(size_of(extent, sizes) for extent in tensor.shape),
            entry.ranges.get(tensor.name),
            seed * len(entry.tensors) + position,
        )
        for position, tensor in enumerate(entry.tensors)
    }


def spelled(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "its fixed shapes"
