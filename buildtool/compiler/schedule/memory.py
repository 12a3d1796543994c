"""Plans one arena. Buffers that are never alive together share a slot, which is as large as the largest of them."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

from buildtool.compiler.ir.program import Bind, Buffer, Enter, Invoke, Launch, Leave, Opening, Step
from buildtool.compiler.ir.ranges import typical


def lifetimes(buffers: Mapping[str, Buffer], steps: Sequence[Step]) -> dict[str, tuple[int, int]]:
    """The first and the last step that needs each scratch buffer."""
    spans: dict[str, tuple[int, int]] = {}
    entered = []
    for number, step in enumerate(steps):
        if isinstance(step, Launch | Invoke):
            touched = tuple(argument for argument in step.arguments if isinstance(argument, str))
        else:
            touched = (step.buffer,) if isinstance(step, Bind | Enter) else ()
        if isinstance(step, Opening):
            entered.append(number)
        elif isinstance(step, Leave):
            start = entered.pop()
            if step.repeats:  # the next round reads again whatever came from outside
                touched += tuple(name for name, (first, last) in spans.items() if first < start <= last)
        for name in touched:
            if buffers[name].role == "scratch":
                spans[name] = spans.get(name, (number, number))[0], number
    return spans


def plan_slots(buffers: Mapping[str, Buffer], steps: Sequence[Step]) -> tuple[tuple[str, ...], ...]:
    spans = lifetimes(buffers, steps)
    slots: list[list[tuple[int, int, str]]] = []
    for name in sorted(spans, key=lambda name: -typical(buffers[name].bytes)):
        first, last = spans[name]
        for slot in slots:
            at = bisect.bisect(slot, (first,))
            if (at == 0 or slot[at - 1][1] < first) and (at == len(slot) or last < slot[at][0]):
                slot.insert(at, (first, last, name))
                break
        else:
            slots.append([(first, last, name)])
    return tuple(tuple(name for _, _, name in slot) for slot in slots)
