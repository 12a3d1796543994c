"""Finds the line of the model's own source that is behind a failure."""

from __future__ import annotations

import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from buildtool.errors import CompileError, Error
from buildtool.wording import shown

_MACHINERY = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/", "<")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def model_line(frames: Iterable[traceback.FrameSummary]) -> str:
    """The innermost frame outside torch, buildtool and Python itself, as indented lines to end a message with."""
    for frame in reversed(list(frames)):
        is_standard = frame.filename.startswith(_STANDARD_LIBRARY) and "-packages" not in frame.filename
        if not is_standard and not frame.filename.startswith(_MACHINERY) and "/sympy/" not in frame.filename:
            return f"\n  at {shown(frame.filename)}:{frame.lineno}, in {frame.name}\n    {frame.line}"
    return ""


def summary(error: BaseException) -> str:
    """The first paragraph of an exception, since torch follows it with pages of debugging advice."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"SyntaxError: {error.msg} at {shown(error.filename)}:{error.lineno}"
    paragraph = str(error).strip().split("\n\n")[0][:800]
    return f"{type(error).__name__}: {paragraph}{model_line(traceback.extract_tb(error.__traceback__))}"


@contextmanager
def blamed_on_model(what: str) -> Iterator[None]:
    """Turns whatever the model's code raises into an error that points into that code."""
    try:
        yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise CompileError(f"{what}: {summary(error)}") from None
