"""Chooses reference cases for a tuned program: one for each configuration that ships, and more within a budget.

The budget is in estimated work and never in time, so the same build always has the same cases.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from buildtool.compiler.frontend.eager.examples import (
    Sizes,
    dims_of,
    generated_case,
    small_sizes,
    smallest_sizes,
    spelled,
    with_others_small,
)
from buildtool.compiler.frontend.request import EntryRequest, ExportRequest
from buildtool.compiler.ir.index import ONE, Index, total
from buildtool.compiler.ir.kernel import Gemm, Kernel
from buildtool.compiler.ir.program import Configuration, EntryPoint, Launch, Program, Tuning, bucketed_rows
from buildtool.compiler.ir.ranges import largest
from buildtool.compiler.options import Dim, VerifyEffort
from buildtool.formats.generation import DECODE, ENCODE, ENCODER_TOKENS, LOGITS, POOL_DIMS, PREFILL, SEQUENCES, TOKENS
from buildtool.reference import Case, Generated
from buildtool.reference.cases import Padding
from buildtool.reference.generation import CaseMaker

# Work is counted in a matmul's operations. These are the costs of a byte that a kernel is given, of generating
# an element of an input, of sketching one of an output, and of a launch and a call in eager's Python.
_BYTE, _INPUT, _OUTPUT, _LAUNCH, _CALL = 4, 2500, 300, 1e7, 1e8
# The default budget: a part of what any build takes, of compiling each kernel, and of running export's cases.
_FOR_A_BUILD, _FOR_A_KERNEL, _SHARE_OF_EXPORT = 1.5e10, 3e8, 0.1
_STEPS_PER_DOUBLING = 8
_PADDINGS: tuple[Padding, ...] = ("right", "left", "none")


@dataclass(frozen=True)
class _Effort:
    times_budget: int
    sizes_between: int  # the most, for an entry
    widest_gap: float  # the ratio between a dim's neighbouring sizes at which no more are added
    fresh_inputs: int  # cases at small sizes, which differ only in their values
    memory: int  # the most bytes of tensors in one case


_EFFORTS = {"default": _Effort(1, 12, 1.6, 0, 4 << 30), "thorough": _Effort(50, 100, 1.05, 8, 16 << 30)}


@dataclass
class Plan:
    cases: list[Case] = field(default_factory=list)
    required: list[Case] = field(default_factory=list)  # those that a tuning point or a configuration needs
    unchecked: list[str] = field(default_factory=list)


def planned_cases(
    request: ExportRequest, known: Sequence[Case], program: Program, tuning: Tuning, effort: VerifyEffort
) -> Plan:
    """The cases to add to the `known` ones, still without results."""
    by_name = {entry.name: entry for entry in program.entries}
    entries = {
        entry.name: _EntryPlanner(entry, dims_of(entry, request.dims), by_name[entry.name], tuning, _EFFORTS[effort])
        for entry in request.entries
    }
    own = [case for case in known if case.entry in entries]
    for case in own:
        entries[case.entry].sizes.append(case.sizes)
    spent = sum(entries[case.entry].work(case.sizes) for case in own)
    budget = _FOR_A_BUILD + _FOR_A_KERNEL * len(program.kernel_names) + _SHARE_OF_EXPORT * spent
    budget *= _EFFORTS[effort].times_budget / max(len(entries), 1)

    # What a call wrote to the state shows only in a later one.
    readers = list(entries.values()) if any(case.continues for case in known) else []
    plan, seeds = Plan(), itertools.count(len(known))

    def add(entry: _EntryPlanner, sizes: Sizes, padding: Padding = "", continues: bool = False) -> Case:
        case = generated_case(entry.request, sizes, next(seeds))
        inputs = {name: _padded(x, padding) if isinstance(x, Generated) else x for name, x in case.inputs.items()}
        plan.cases.append(replace(case, inputs=inputs, continues=continues))
        return plan.cases[-1]

    for entry in entries.values():
        required = list(entry.required(plan.unchecked))
        optional = list(entry.optional(budget))
        paddings: Iterator[Padding] = itertools.cycle((*_PADDINGS, ""))
        for number, sizes in enumerate([*required, *optional]):
            case = add(entry, sizes, next(paddings))
            plan.required += [case] * (number < len(required))
            for reader in readers if number <= len(required) else ():
                add(reader, with_others_small(reader.dims, {}), continues=True)
    if generation := program.generation:
        for shape in _generation_shapes(program, tuning, effort, plan.unchecked):
            plan.required.append(CaseMaker.of(generation).case(next(seeds), *shape))
            plan.cases.append(plan.required[-1])
    return plan


def _generation_shapes(
    program: Program, tuning: Tuning, effort: VerifyEffort, unchecked: list[str]
) -> Iterator[tuple[int, int, int, int, int]]:
    """Sequences and lengths, as `CaseMaker` takes them, that select each configuration of the steps."""
    assert program.generation
    ranges = {dim.name: Dim(dim.name, dim.low, dim.high) for dim in program.dims}
    pools = [Dim(name, size, size) for name, size in tuning.points[0] if name in POOL_DIMS]
    varied = {PREFILL: (TOKENS, LOGITS), DECODE: (SEQUENCES,), ENCODE: (ENCODER_TOKENS,)}
    for entry in program.entries:
        if dims := [ranges[name] for name in varied.get(entry.name, ()) if name in ranges]:
            planner = _EntryPlanner(EntryRequest(entry.name, "", ()), dims + pools, entry, tuning, _EFFORTS[effort])
            for sizes in planner.required(unchecked):
                size = {SEQUENCES: 1, TOKENS: 7, LOGITS: 1, ENCODER_TOKENS: 5} | sizes
                yield size[SEQUENCES], size[TOKENS], size[LOGITS], 1, size[ENCODER_TOKENS]
    if effort == "thorough":
        yield ranges[SEQUENCES].max, program.generation.max_length, 2, 3, program.generation.encoder_length


def _padded(item: Generated, padding: Padding) -> Generated:
    # True often means padding, and a row of nothing else has no defined result.
    if not item.may_be_mask or (padding == "none" and item.dtype == "bool"):
        return item
    return replace(item, padding=padding)


class _EntryPlanner:
    def __init__(
        self, request: EntryRequest, dims: list[Dim], entry: EntryPoint, tuning: Tuning, effort: _Effort
    ) -> None:
        self.request, self.dims, self._tuning, self._effort = request, dims, tuning, effort
        self.sizes: list[Sizes] = []  # of its cases so far
        buffer, costs = entry.buffer, list[Index]()
        self._kernels: dict[Index, list[Kernel]] = {}  # by whether their graph runs
        for when, steps in entry.graphs:
            runs, launches = when.holds if when else ONE, [step for step in steps if isinstance(step, Launch)]
            self._kernels[runs] = list(dict.fromkeys(launch.kernel for launch in launches))
            # A weight's cost is in its matmul's operations, and a lookup reads little of its table.
            used = (buffer[name] for launch in launches for name in launch.arguments)
            moved = total(_BYTE * each.bytes for each in used if each.role != "weight")
            costs.append(runs * (total(launch.kernel.body.flops for launch in launches) + moved))
        inputs, outputs = ([buffer[port.buffer] for port in ports] for ports in (entry.inputs, entry.outputs))
        costs += [_INPUT * each.elements for each in inputs] + [_OUTPUT * each.elements for each in outputs]
        self._work, self._overhead = largest(total(costs), entry.limits), _CALL + _LAUNCH * len(launches)
        self._held = [[entry.most_bytes(name) for name in slot] for slot in entry.slots]
        self._held += [[largest(each.bytes, entry.limits)] for each in (*inputs, *outputs)]

    def work(self, sizes: Sizes) -> float:
        return self._work.at(sizes) + self._overhead

    def _fits(self, sizes: Sizes) -> bool:
        return sum(max(each.at(sizes) for each in slot) for slot in self._held) <= self._effort.memory

    def _take(self, sizes: Sizes) -> Sizes:
        self.sizes.append(sizes)
        return sizes

    def required(self, unchecked: list[str]) -> Iterator[Sizes]:
        """Every tuning point, and the cheapest sizes that select each configuration which those leave out."""
        points = [{dim.name: dict(point)[dim.name] for dim in self.dims} for point in self._tuning.points]
        for point in points:
            if point not in self.sizes and self._fits(point):
                yield self._take(point)
        covered = {each for sizes in self.sizes for each in self._selected(sizes)}
        candidates = [*self._growing(), *(sizes for point in points for sizes in self._growing(point))]
        cheapest: dict[tuple[str, Configuration], Sizes] = {}
        for sizes in sorted(candidates, key=self.work):
            for each in self._selected(sizes):
                cheapest.setdefault(each, sizes)
        for each, sizes in reversed(cheapest.items()):
            if each not in covered:
                covered.update(self._selected(sizes))
                if self._fits(sizes):
                    yield self._take(sizes)
                else:
                    unchecked.append(f"the kernels of {self.request.name} at {spelled(sizes)}, which is too large")

    def _selected(self, sizes: Sizes) -> Iterator[tuple[str, Configuration]]:
        """Each kernel's configuration, as the library chooses it."""

        def distance(number: int) -> float:
            pairs = ((max(size, 1), max(dict(self._tuning.points[number])[name], 1)) for name, size in sizes.items())
            return math.prod(max(pair) / min(pair) for pair in pairs)

        point = min(range(len(self._tuning.points)), key=distance)
        for kernel in (each for runs, kernels in self._kernels.items() if runs.at(sizes) for each in kernels):
            choice, body = self._tuning.by_kernel[kernel.digest], kernel.body
            if not choice.row_buckets:
                yield kernel.digest, choice.configurations[point]
            elif isinstance(body, Gemm) and all(symbol.name in sizes for symbol in bucketed_rows(body).symbols):
                rows = bucketed_rows(body).at(sizes)
                yield kernel.digest, choice.row_buckets[sum(rows > most for most, _ in choice.row_buckets[:-1])][1]

    def _growing(self, end: Sizes | None = None) -> list[Sizes]:
        """From the least sizes to `end`, or to the largest: all dims at once, and one dim after another."""
        start, end = smallest_sizes(self.dims), end or {dim.name: dim.max for dim in self.dims}
        path = self._line(start, end)
        for order in (self.dims, self.dims[::-1]):
            corner = start
            for dim in order:
                path += self._line(corner, corner := corner | {dim.name: end[dim.name]})
        return path

    def _line(self, start: Sizes, end: Sizes) -> list[Sizes]:
        """A geometric progression of sizes."""
        ratios = {name: max(end[name], 1) / max(start[name], 1) for name in start}
        steps = max(math.ceil(_STEPS_PER_DOUBLING * math.log2(math.prod(ratios.values()))), 1)
        line = [
            {dim.name: _allowed(dim, max(start[dim.name], 1) * ratios[dim.name] ** (step / steps)) for dim in self.dims}
            for step in range(steps + 1)
        ]
        return [sizes for sizes, before in zip(line, [None, *line], strict=False) if sizes != before]

    def optional(self, budget: float) -> Iterator[Sizes]:
        """Further sizes, most useful first, skipping those that the budget no longer covers."""
        left = budget

        def affords(sizes: Sizes, share: float = 1) -> bool:
            return self.work(sizes) <= share * left and self._fits(sizes)

        def spend(sizes: Sizes) -> Sizes:
            nonlocal left
            left -= self.work(sizes)
            return self._take(sizes)

        small, most = small_sizes(self.dims), {dim.name: dim.max for dim in self.dims}
        if len(self.dims) > 1:
            together = [sizes for sizes in self._line(small, most) if affords(sizes, 1 / 2)]
            if self._effort.times_budget > 1 and most not in (*self.sizes, *together) and self._fits(most):
                yield self._take(most)
            if together and not any(all(old[name] >= together[-1][name] for name in old) for old in self.sizes):
                yield spend(together[-1])
            for sizes in (small | {dim.name: dim.min} for dim in self.dims):
                if sizes not in self.sizes and affords(sizes):
                    yield spend(sizes)

        tried = {dim.name: {dim.min, dim.max, *(sizes[dim.name] for sizes in self.sizes)} for dim in self.dims}
        for number in range(self._effort.sizes_between):
            if not (gap := _widest_gap(self.dims, tried, self._effort.widest_gap)):
                break
            dim, low, high = gap
            size = _between(dim, low, high, is_round=number % 3 == 2)
            tried[dim.name].add(size)
            # The other dims vary over their own ranges, where that is cheap.
            spread = {
                other.name: _allowed(other, other.max * ((number + 1) * (0.618 + 0.137 * position) % 1))
                for position, other in enumerate(self.dims)
            }
            chosen = {dim.name: size}
            choices = [(spread | chosen, 1 / 8), (with_others_small(self.dims, chosen), 1 / 2)]
            choices.append((smallest_sizes(self.dims) | chosen, 1))
            if found := next((sizes for sizes, share in choices if affords(sizes, share)), None):
                yield spend(found)

        inputs = generated_case(self.request, small, 0).inputs.values()
        has_mask = any(isinstance(item, Generated) and item.may_be_mask for item in inputs)
        for _ in range(max(self._effort.fresh_inputs, len(_PADDINGS) * has_mask)):
            if affords(small):
                yield spend(small)


def _allowed(dim: Dim, size: float) -> int:
    return min(max(dim.min + round((size - dim.min) / dim.multiple_of) * dim.multiple_of, dim.min), dim.max)


def _widest_gap(dims: Sequence[Dim], tried: dict[str, set[int]], narrowest: float) -> tuple[Dim, int, int] | None:
    gaps = [
        (dim, low, high)
        for dim in dims
        for low, high in itertools.pairwise(sorted(tried[dim.name]))
        if high - low > dim.multiple_of and high > narrowest * low
    ]
    return max(gaps, key=lambda gap: gap[2] / max(gap[1], 1), default=None)


def _between(dim: Dim, low: int, high: int, is_round: bool) -> int:
    """Near the middle by ratio: an odd count of steps, which leaves a tail in every loop, or a power of two."""
    middle = math.sqrt(max(low, 1) * high) / dim.multiple_of
    counts = (2 ** round(math.log2(middle)),) * is_round + (int(middle) | 1, round(middle))
    sizes = (_allowed(dim, count * dim.multiple_of) for count in counts)
    return next((size for size in sizes if low < size < high), low + dim.multiple_of)
