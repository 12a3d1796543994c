"""Chooses the reference cases that do not depend on tuning, and records eager's results for them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from buildtool.compiler.frontend.blame import blamed_on_model
from buildtool.compiler.frontend.eager.examples import (
    Sizes,
    dims_of,
    generated_case,
    odd_sizes,
    size_of,
    small_sizes,
    smallest_sizes,
    spelled,
    with_others_small,
)
from buildtool.compiler.frontend.eager.model import EagerModel
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest
from buildtool.compiler.frontend.tensors import to_numpy, to_torch
from buildtool.compiler.options import Dim
from buildtool.errors import CompileError, Error
from buildtool.formats.tensor_files import StoredTensor, read_tensors
from buildtool.messages import shown, suggestion
from buildtool.reference.cases import WRITTEN, Case
from buildtool.reference.sketches import FEWEST_SUMS, expected_from

STORED_VALUES = 160_000  # over all cases and outputs, which keeps the file under 1 MB
_MOST_SUMS = 16_384
_VALUES_TO_POOL = 96  # fewer make the ratio of two rounding errors too noisy to gate on
_MOST_EXTRA_CASES, _MOST_EXTRA_ELEMENTS = 12, 1 << 23  # the second, of inputs, bounds the time that they take

Progress = Callable[[str, int, int], None]
Written = Mapping[str, Sequence[str]]  # by entry, the inputs that it writes


def reference_cases(
    model: EagerModel, request: ExportRequest, written: Written, regions: Mapping[str, list[Sizes]], progress: Progress
) -> list[Case]:
    """`regions` gives, for an entry with several graphs, sizes that reach each of them."""
    planned: list[Case] = []
    for entry in request.entries:
        for sizes in _sizes_to_check(dims_of(entry, request.dims), regions[entry.name]):
            planned.append(generated_case(entry, sizes, len(planned)))
    planned += [case for path in request.samples for case in _sample_cases(path, request)]

    cases: list[Case] = []
    has_state, values = False, STORED_VALUES // len(planned)
    for case in planned:
        progress("running eager", len(cases), len(planned))
        cases.append(with_results(model, case, written, values))
        has_state |= model.reset()
    for entry in request.entries:
        sizes = small_sizes(dims_of(entry, request.dims))
        elements = sum(math.prod(size_of(extent, sizes) for extent in tensor.shape) for tensor in entry.tensors)
        affordable = _MOST_EXTRA_ELEMENTS // max(elements, 1) + (not has_state)  # a chain brings cases of its own
        for _ in range(min(_MOST_EXTRA_CASES, affordable)):
            if _fewest_values([case for case in cases if case.entry == entry.name]) >= _VALUES_TO_POOL:
                break
            cases.append(with_results(model, generated_case(entry, sizes, len(cases)), written, values))
            model.reset()
    if has_state:
        chain = _chain(request, regions, len(cases))
        cases += with_eager_results(model, chain, written, STORED_VALUES // (2 * len(chain)), progress)[0]
    return cases


def run_case(
    model: EagerModel,
    case: Case,
    written: Sequence[str],
    convert: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    gradients: bool = True,
    around: Sequence[contextlib.AbstractContextManager[object]] = (),
) -> dict[str, np.ndarray]:
    """The outputs, and then the `written` inputs as the call leaves them.

    `convert` should copy, since torch's own memory is always aligned alike and its sums then always round alike.
    """
    inputs = {name: convert(to_torch(tensor)) for name, tensor in case.tensors().items()}
    with contextlib.ExitStack() as stack:
        for setting in around:
            stack.enter_context(setting)
        results = model.run(case.entry, inputs, gradients)
    return results | {WRITTEN + name: to_numpy(inputs[name]) for name in written}


def with_results(model: EagerModel, case: Case, written: Written, values: int) -> Case:
    """`values` is about how many numbers the case may store."""
    with blamed_on_model(
        f"the model fails in eager at {spelled(case.sizes)} (check 'dims' and the inputs' 'range', or give 'examples')"
    ):
        results = run_case(model, case, written[case.entry])
    count = min(_MOST_SUMS, max(FEWEST_SUMS, values // len(results)))
    return replace(case, outputs={name: expected_from(result, count) for name, result in results.items()})


def with_eager_results(
    model: EagerModel, planned: Sequence[Case], written: Written, values: int, progress: Progress
) -> tuple[list[Case], list[Case]]:
    """The cases that eager can run, with its results; and the others.

    A model may refuse an order of calls, as when its cache is full. That call then begins a new chain.
    """
    cases, refused, is_fresh = [], [], True
    for number, case in enumerate(planned):
        progress("running eager", number, len(planned))
        for continues in (True, False) if case.continues and not is_fresh else (False,):
            if not continues:
                model.reset()
            with contextlib.suppress(CompileError):
                cases.append(with_results(model, replace(case, continues=continues), written, values))
                is_fresh = False
                break
        else:
            refused.append(case)
            is_fresh = True
    model.reset()
    return cases, refused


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
    return generated_case(entry, small_sizes([*dims.values()]) | chosen, 0)


def _sizes_to_check(dims: Sequence[Dim], others: list[Sizes]) -> list[Sizes]:
    """The minimum, an odd size, and each dim at its maximum with the others small."""
    # The first dim is nearly always the batch, where a size adds cost and little else.
    choices = [smallest_sizes(dims), odd_sizes(dims, (3, 37, 11, 5))]
    choices += [with_others_small(dims, {dim.name: dim.max}) for dim in dims] + others
    choices += [
        with_others_small(dims, {dim.name: size}) for dim in dims if not dim.min for size in (0, dim.multiple_of)
    ]
    return [sizes for position, sizes in enumerate(choices) if sizes not in choices[:position]]


def _fewest_values(cases: Sequence[Case]) -> int:
    return min(sum(math.prod(case.outputs[name].shape) for case in cases) for name in cases[0].outputs)


def _chain(request: ExportRequest, regions: Mapping[str, list[Sizes]], seed: int) -> list[Case]:
    """A series of calls without a reset, which is the only way to check that state is written correctly.

    Each entry runs twice in a row, and with each of its dims at the minimum. Every entry then reads what those wrote.
    """
    dims = {entry.name: dims_of(entry, request.dims) for entry in request.entries}
    everyone = [(entry, with_others_small(dims[entry.name], {})) for entry in request.entries]
    calls = list(everyone)
    for entry, small in everyone:
        others = [call for call in everyone if call[0] is not entry]
        least = [smallest_sizes(dims[entry.name]), *(small | {dim.name: dim.min} for dim in dims[entry.name])]
        calls += [(entry, small)] * (1 if calls[-1] == (entry, small) else 2)
        least += regions[entry.name]
        for number, sizes in enumerate(least):
            if sizes != small and sizes not in least[:number]:
                calls += [(entry, sizes), *others, (entry, small)]
        calls += others
    return [
        replace(generated_case(entry, sizes, seed + number), continues=number > 0)
        for number, (entry, sizes) in enumerate(calls)
    ]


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


def _sizes_of_sample(entry: EntryRequest, dims: Sequence[Dim], tensors: dict[str, StoredTensor]) -> Sizes:
    sizes: Sizes = {}
    for spec in entry.tensors:
        dtype, shape = tensors[spec.name].dtype, tensors[spec.name].array.shape
        if dtype != spec.dtype or len(shape) != len(spec.shape):
            raise Error(f"'{spec.name}' is {dtype} of rank {len(shape)}, not {spec.dtype} of rank {len(spec.shape)}")
        for extent, size in zip(spec.shape, shape, strict=True):
            if extent.dim and not extent.factors:
                sizes.setdefault(extent.dim, (size - extent.offset) // extent.scale)
    for spec in entry.tensors:
        for axis, (extent, size) in enumerate(zip(spec.shape, tensors[spec.name].array.shape, strict=True)):
            if size != size_of(extent, sizes):
                raise Error(f"axis {axis} of '{spec.name}' has size {size}, not {size_of(extent, sizes)}")
    for dim in dims_of(entry, dims):
        if sizes[dim.name] not in range(dim.min, dim.max + 1, dim.multiple_of):
            raise Error(f"{dim.name}={sizes[dim.name]} is outside 'dims'")
    return sizes
