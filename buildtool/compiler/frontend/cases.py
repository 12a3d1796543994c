"""Chooses the reference cases and takes eager's results for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.eager import EagerModel
from buildtool.compiler.frontend.examples import (
    Sizes,
    dims_of,
    generated_inputs,
    odd_sizes,
    size_of,
    small_sizes,
    spelled,
)
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest
from buildtool.compiler.frontend.tensors import to_torch
from buildtool.compiler.options import Dim
from buildtool.errors import CompileError, Error
from buildtool.reference import SMALLEST_SAMPLE, Case, Expected, sample_of
from buildtool.tensor_files import Tensor, read_tensors
from buildtool.wording import shown, suggestion

_STORED_VALUES = 160_000  # over all cases and outputs, which keeps the file under 1 MB
_LARGEST_SAMPLE = 16_384
_VALUES_TO_POOL = 96  # fewer make the ratio of two honest errors too noisy to gate on
_MOST_EXTRA_CASES, _MOST_EXTRA_ELEMENTS = 12, 1 << 23  # the second, of inputs, bounds the time that they take


def reference_cases(model: EagerModel, request: ExportRequest, progress: Callable[[str, int, int], None]) -> list[Case]:
    planned: list[Case] = []
    for entry in request.entries:
        for sizes in _sizes_to_check(dims_of(entry, request.dims)):
            planned.append(_generated_case(entry, sizes, len(planned)))
    planned += [case for path in request.samples for case in _sample_cases(path, request)]

    cases: list[Case] = []
    has_state = False
    for case in planned:
        progress("running eager", len(cases), len(planned))
        cases.append(_with_results(model, case, len(planned)))
        has_state |= model.reset()
    for entry in request.entries:
        sizes = small_sizes(dims_of(entry, request.dims))
        elements = sum(math.prod(size_of(extent, sizes) for extent in tensor.shape) for tensor in entry.tensors)
        for _ in range(min(_MOST_EXTRA_CASES, 1 + _MOST_EXTRA_ELEMENTS // max(elements, 1))):
            if _fewest_values([case for case in cases if case.entry == entry.name]) >= _VALUES_TO_POOL:
                break
            cases.append(_with_results(model, _generated_case(entry, sizes, len(cases)), len(planned)))
            model.reset()
    if has_state:
        cases += _chain(model, request, len(cases))
        model.reset()
    return cases


def chosen_case(request: ExportRequest, chosen: Sizes, file: Path | None) -> Case:
    """Inputs for the request's one entry: a file's, or generated ones that are small where no size is chosen."""
    if file:
        return next(_sample_cases(file, request))
    (entry,) = request.entries
    dims = {dim.name: dim for dim in dims_of(entry, request.dims)}
    for name, size in chosen.items():
        if name not in dims:
            raise Error(f"there is no dim '{name}'; {suggestion(name, dims, 'dims')}")
        if size not in range(dims[name].min, dims[name].max + 1, dims[name].multiple_of):
            raise Error(f"{name}={size} is outside 'dims'")
    return _generated_case(entry, small_sizes([*dims.values()]) | chosen, 0)


def _sizes_to_check(dims: Sequence[Dim]) -> list[Sizes]:
    """The minimum, an odd size, and each dim at its maximum with the others small."""
    smallest = {dim.name: dim.min for dim in dims}
    # The first dim is nearly always the batch, where a size adds cost and little else.
    choices = [smallest, odd_sizes(dims, (3, 37, 11, 5))]
    for dim in dims:
        others = {other.name: min(other.min + other.multiple_of, other.max) for other in dims}
        choices.append(others | {dim.name: dim.max})
    return [sizes for position, sizes in enumerate(choices) if sizes not in choices[:position]]


def _generated_case(entry: EntryRequest, sizes: Sizes, seed: int) -> Case:
    return Case(entry.name, sizes, dict(generated_inputs(entry, sizes, seed)), {})


def _fewest_values(cases: Sequence[Case]) -> int:
    return min(sum(math.prod(case.outputs[name].shape) for case in cases) for name in cases[0].outputs)


def _with_results(model: EagerModel, case: Case, case_count: int) -> Case:
    with blamed_on_model(f"the model fails in eager at {spelled(case.sizes)} (check 'dims' and the inputs' 'range')"):
        results = model.run(case.entry, {name: to_torch(tensor) for name, tensor in case.tensors().items()})
    count = min(_LARGEST_SAMPLE, max(SMALLEST_SAMPLE, _STORED_VALUES // (case_count * len(results))))
    return replace(case, outputs={name: Expected(v.shape, sample_of(v, count)) for name, v in results.items()})


def _chain(model: EagerModel, request: ExportRequest, seed: int) -> list[Case]:
    """Calls that follow each other without a reset, which alone can show that state is written correctly."""
    chain: list[Case] = []
    for entry in request.entries * 2:
        sizes = {dim.name: min(dim.min + dim.multiple_of, dim.max) for dim in dims_of(entry, request.dims)}
        case = replace(_generated_case(entry, sizes, seed + len(chain)), continues=bool(chain))
        try:
            chain.append(_with_results(model, case, 4 * seed))
        except CompileError:
            break  # the model does not allow this order of calls, as when a cache is full
    return chain


def _sample_cases(path: Path, request: ExportRequest) -> Iterator[Case]:
    tensors = read_tensors(path)
    entries = [entry for entry in request.entries if {tensor.name for tensor in entry.tensors} == tensors.keys()]
    if not entries:
        wanted = " or ".join(", ".join(tensor.name for tensor in entry.tensors) for entry in request.entries)
        raise Error(
            f"the sample {shown(path)} holds {', '.join(sorted(tensors)) or 'nothing'}; it should hold {wanted}"
        )
    faults = []
    for entry in entries:
        try:
            sizes = _sizes_of_sample(entry, request.dims, tensors)
        except Error as fault:
            faults.append(fault)
        else:
            yield Case(entry.name, sizes, {tensor.name: tensors[tensor.name] for tensor in entry.tensors}, {})
    if len(faults) == len(entries):
        raise Error(f"the sample {shown(path)} does not fit the recipe: {faults[0]}")


def _sizes_of_sample(entry: EntryRequest, dims: Sequence[Dim], tensors: dict[str, Tensor]) -> Sizes:
    sizes: Sizes = {}
    for spec in entry.tensors:
        dtype, shape = tensors[spec.name].dtype, tensors[spec.name].array.shape
        if dtype != spec.dtype or len(shape) != len(spec.shape):
            raise Error(f"'{spec.name}' is {dtype} of rank {len(shape)}, not {spec.dtype} of rank {len(spec.shape)}")
        for axis, (extent, size) in enumerate(zip(spec.shape, shape, strict=True)):
            if extent.dim:
                sizes.setdefault(extent.dim, (size - extent.offset) // extent.scale)
            if size != size_of(extent, sizes):
                raise Error(f"axis {axis} of '{spec.name}' has size {size}, not {size_of(extent, sizes)}")
    for dim in dims_of(entry, dims):
        if sizes[dim.name] not in range(dim.min, dim.max + 1, dim.multiple_of):
            raise Error(f"{dim.name}={sizes[dim.name]} is outside 'dims'")
    return sizes
