"""From a loop program to an entry point: kernel fusion, and the memory plan."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from buildtool.compiler.ir.dump import Dump
from buildtool.compiler.ir.loop_program import LoopProgram
from buildtool.compiler.ir.program import EntryPoint, Launch
from buildtool.compiler.ir.verify import verify_written_once
from buildtool.compiler.lowering.rules import Rules
from buildtool.compiler.schedule.concatenations import share_concatenations
from buildtool.compiler.schedule.in_place import write_in_place
from buildtool.compiler.schedule.inlining import inline_producers
from buildtool.compiler.schedule.kernels import launch_of
from buildtool.compiler.schedule.masks import skip_hidden_keys
from buildtool.compiler.schedule.memory import plan_slots
from buildtool.compiler.schedule.merging import attach_epilogues, drop_dead_stores, merge_siblings
from buildtool.compiler.schedule.outputs import hoist_outputs
from buildtool.compiler.schedule.padding import pad_strides

PASSES: dict[str, Callable[[LoopProgram], None]] = {
    "share_concatenations": share_concatenations,
    "write_in_place": write_in_place,
    "inline_producers": inline_producers,
    "attach_epilogues": attach_epilogues,
    "merge_rows": partial(inline_producers, into_rows=True),
    "merge_siblings": merge_siblings,
    "hoist_outputs": hoist_outputs,
    "skip_hidden_keys": skip_hidden_keys,
}
# These go further, since a launch costs a GPU more than a little repeated work does.
_TO_SAVE_LAUNCHES: dict[str, Callable[[LoopProgram], None]] = {
    "attach_epilogues": partial(attach_epilogues, on_gpu=True),
    "merge_rows": partial(inline_producers, into_rows=True, into_blocks=True),
    "merge_siblings": partial(merge_siblings, any_shape=True),
}


def schedule(
    program: LoopProgram, disabled: frozenset[str], rules: Rules, dump: Dump, on_host: bool = False
) -> EntryPoint:
    """`on_host` is for `prepare`, which a CPU runs whatever the target."""
    drop_dead_stores(program)
    passes = PASSES | _TO_SAVE_LAUNCHES if rules.has_costly_launches and not on_host else PASSES
    for name, run in (passes | {"pad_strides": partial(pad_strides, rules=rules)}).items():
        if name not in disabled:
            run(program)
            dump(name, program)
            verify_written_once(program, name)
    steps = tuple(nest.step or launch_of(program, nest) for nest in program.nests)
    names = [port.buffer for port in program.inputs + program.outputs]
    names += [name for step in steps if isinstance(step, Launch) for name in step.arguments]
    buffers = tuple(program.buffers[name] for name in dict.fromkeys(names))
    slots = plan_slots(program.buffers, steps)
    return EntryPoint(program.name, tuple(program.inputs), tuple(program.outputs), buffers, steps, slots)
