"""From a draft to an entry point: which nests share a kernel, and where each buffer lives."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from buildtool.compiler.ir.program import Entry, Launch
from buildtool.compiler.ir.verify import verify_written_once
from buildtool.compiler.lowering.draft import Draft
from buildtool.compiler.schedule.concatenations import share_concatenations
from buildtool.compiler.schedule.in_place import write_in_place
from buildtool.compiler.schedule.inlining import inline_producers
from buildtool.compiler.schedule.kernels import launch_of
from buildtool.compiler.schedule.masks import skip_hidden_keys
from buildtool.compiler.schedule.memory import plan_slots
from buildtool.compiler.schedule.merging import attach_epilogues, drop_dead_stores, merge_siblings
from buildtool.compiler.schedule.padding import pad_strides
from buildtool.targets import Target

PASSES: dict[str, Callable[[Draft], None]] = {
    "share_concatenations": share_concatenations,
    "write_in_place": write_in_place,
    "inline_producers": inline_producers,
    "attach_epilogues": attach_epilogues,
    "merge_rows": partial(inline_producers, into_rows=True),
    "merge_siblings": merge_siblings,
    "skip_hidden_keys": skip_hidden_keys,
}
# These go further, since a launch costs a GPU more than a little repeated work does.
_ON_A_GPU: dict[str, Callable[[Draft], None]] = {
    "attach_epilogues": partial(attach_epilogues, to_rows=True),
    "merge_rows": partial(inline_producers, into_rows=True, into_blocks=True),
    "merge_siblings": partial(merge_siblings, any_shape=True),
}


def schedule(draft: Draft, disabled: frozenset[str], target: Target, on_gpu: bool = False) -> Entry:
    drop_dead_stores(draft)
    passes = PASSES | _ON_A_GPU if on_gpu else PASSES
    for name, run in (passes | {"pad_strides": partial(pad_strides, target=target)}).items():
        if name not in disabled:
            run(draft)
            verify_written_once([nest.body for nest in draft.nests], draft.whole, name)
    steps = tuple(nest.step or launch_of(draft, nest) for nest in draft.nests)
    names = [port.buffer for port in draft.inputs + draft.outputs]
    names += [name for step in steps if isinstance(step, Launch) for name in step.arguments]
    buffers = tuple(draft.buffers[name] for name in dict.fromkeys(names))
    slots = plan_slots(draft.buffers, steps)
    return Entry(draft.name, tuple(draft.inputs), tuple(draft.outputs), buffers, steps, slots)
