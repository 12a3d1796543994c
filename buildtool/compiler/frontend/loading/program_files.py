"""Reads a `.pt2` file onto the CPU, wherever it was saved."""

from __future__ import annotations

import contextlib
import io
import logging.handlers
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from unittest.mock import patch

import torch

from buildtool.errors import Error
from buildtool.messages import shown

_GPU = re.compile(rb'\{"type": ?"(?:cuda|xpu|mps)", ?"index": ?(?:\d+|null)\}')


def read_program(path: Path) -> torch.export.ExportedProgram:
    # torch logs the cause of a failure, and raises only that there was one.
    log = logging.handlers.BufferingHandler(100)
    try:
        with patch.object(logging.getLogger("torch.export"), "handle", log.handle), _on_cpu(path) as file:
            return torch.export.load(file)
    except Exception as error:
        logged = [part for each in log.buffer for part in (*(each.exc_info or ()), *(each.args or ()))]
        cause = next((each for each in logged if isinstance(each, BaseException)), error)
        while cause.__cause__:
            cause = cause.__cause__
        text = str(cause).strip().partition("\n")[0].partition(" to an operator")[0][:400]
        needs_import = re.search(r"resolve|[Dd]eserializ.*(pytree|regist)|not registered|No module named", str(cause))
        advice = "; list the module that defines it under model.imports" * bool(needs_import)
        raise Error(f"{shown(path)} is not a program that this torch can load: {text}{advice}") from None


@contextlib.contextmanager
def _on_cpu(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        texts = {name: archive.read(name) for name in archive.namelist() if name.endswith(".json")}
        if not any(map(_GPU.search, texts.values())):
            file.seek(0)
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            with zipfile.ZipFile(copy, "w") as moved:
                for name in archive.namelist():
                    content = (
                        _GPU.sub(b'{"type": "cpu", "index": null}', texts[name])
                        if name in texts
                        else archive.read(name)
                    )
                    if name.endswith(".pt") and content:
                        torch.save(torch.load(io.BytesIO(content), "cpu", weights_only=False), saved := io.BytesIO())
                        content = saved.getvalue()
                    moved.writestr(name, content)
            copy.seek(0)
            yield copy
