"""Traces `assert` on a tensor's values, and an `if` whose only effect is to raise, as checks at run time."""

from __future__ import annotations

import contextlib
import dis
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from buildtool.compiler.frontend.blame import is_models_file, line_of
from buildtool.compiler.frontend.torch_internals import assert_async, check, compares_floats, depends_on_data

_LEAVING = ("RETURN", "YIELD", "FOR_ITER")


@contextlib.contextmanager
def assertions_as_checks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in (torch.Tensor, torch.SymBool):
            stack.enter_context(patch.object(kind, "__bool__", _checking(kind.__bool__)))
        yield


def _checking(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def truth(value: Any) -> bool:
        frame = sys._getframe(1)
        if isinstance(value, torch.SymBool) and frame.f_back:  # the recorder of guards stands between
            frame = frame.f_back
        if not (depends_on_data(value) and is_models_file(frame.f_code.co_filename)):
            return original(value)
        if (passing := _passing_outcome(frame)) is None:
            return original(value)
        if isinstance(value, torch.SymBool) and compares_floats(value):  # torch 2.11 would drop its check
            value = torch.scalar_tensor(value, dtype=torch.bool)
        if isinstance(value, torch.Tensor):
            line = line_of(frame)
            message = f"the model's check failed at {Path(line.filename).name}:{line.lineno}: {line.line}"
            assert_async(value.bool() if passing else value.logical_not(), message)
        else:
            check(value if passing else torch.sym_not(value))
        return passing

    return truth


def _passing_outcome(frame: FrameType) -> bool | None:
    """If the frame is at a branch of which one side leads straight to a `raise`, the outcome for the other side."""
    bytecode = dis.Bytecode(frame.f_code)
    code = list(bytecode)
    jump = next((each for each in code if each.offset == frame.f_lasti), None)
    if jump is None or not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None

    def raises(start: int) -> bool:
        for each in itertools.dropwhile(lambda each: each.offset < start, code):
            if each.opname == "RAISE_VARARGS":  # unless the function may catch it
                return not any(x.start <= each.offset < x.end and not x.lasti for x in bytecode.exception_entries)  # type: ignore[attr-defined]
            if "JUMP" in each.opname or each.opname.startswith(_LEAVING):
                break
        return False

    jumping, falling = raises(jump.argval), raises(jump.offset + 1)
    return None if jumping == falling else jump.opname.endswith("TRUE") == falling
