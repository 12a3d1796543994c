"""Sampling at the end of a generating step, so that a GPU sends back a token for each row and not its logits."""

from __future__ import annotations

import math
from pathlib import Path

from buildtool.compiler.ir.graph import Origin
from buildtool.compiler.ir.index import ONE, ZERO, Axis, as_index
from buildtool.compiler.ir.kernel import Store, UserKernel, result_slot
from buildtool.compiler.ir.loop_program import LoopNest, LoopProgram, contents
from buildtool.compiler.ir.program import Port
from buildtool.compiler.ir.value import TRUE, Formula, Load, axes_of, guarded, inside, reduce, where

_KERNEL = Path(__file__).parents[1] / "backends" / "gpu" / "device" / "sampling.py"
_SEGMENT, _TILE = 32, 256  # logits, and segments
_DRAW_WORDS = 6  # in the runtime's bt_draw


def add_sampling(program: LoopProgram, token_limit: int) -> None:
    """Adds the input `draws` and the output `chosen`. A head may be wider than the embedding, hence `token_limit`."""
    logits, origin = program.buffers[program.outputs[0].buffer], Origin("sample")
    rows, width = logits.shape
    limit = min(width.at({}), token_limit)
    segments = math.ceil(limit / _SEGMENT)
    room = 1 << (segments - 1).bit_length()

    row, segment = axes = axes_of((rows, as_index(segments)))
    lane = Axis("r", as_index(_SEGMENT))
    token = segment.index * _SEGMENT + lane
    exists = inside(token, as_index(limit))
    largest = reduce("max", [lane], where(exists, guarded(contents(logits)(row, token), exists), -math.inf))
    maxima = program.allocate("sampling maxima", "float32", (rows, as_index(segments)))
    program.fill(maxima, Formula(axes, largest), origin)
    program.whole.remove(maxima.name)

    draws = program.allocate("input draws", "int32", (rows, as_index(_DRAW_WORDS)), role="input")
    listed = program.allocate("sampling listed", "int32", (rows, as_index(room)))
    masses = program.allocate("sampling masses", "float32", (rows, as_index(room)))
    chosen = program.allocate("output chosen", "int32", (rows,), role="output")
    program.pinned |= {listed.name, masses.name}  # only this kernel reads them
    program.inputs.append(Port("draws", draws.name))
    program.outputs.append(Port("chosen", chosen.name))
    buffers = logits, maxima, draws, listed, masses, chosen
    tensors = tuple(Load(each.name, each.dtype, (ZERO,) * len(each.shape), TRUE) for each in buffers)
    stores = tuple(Store(each.buffer, each.index, result_slot(), TRUE, "set") for each in tensors[3:])
    arguments = ", ".join(f"tensors[{number}]" for number in range(len(tensors)))
    call = f"sample(block, {arguments}, {width}, {(limit, _SEGMENT, room, min(_TILE, room))})"
    warps = min(max(room // 256, 1), 16)
    body = UserKernel(call, _KERNEL.read_text(), tensors, (rows, ONE, ONE), warps, 1, False, False, stores)
    program.nests.append(LoopNest(body, (origin,)))
