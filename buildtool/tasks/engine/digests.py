"""Content hashes of files, cached for large ones so that an idle build reads no weights."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import shutil
import stat
import time
from collections.abc import Callable
from pathlib import Path

from buildtool.errors import Error
from buildtool.messages import shown

_WORTH_REMEMBERING, _WORTH_LINKING = 1 << 20, 1 << 24
_MOST_REMEMBERED = 4096
_CLOCK_TICK = 0.02  # seconds; file times advance in steps of up to this
_COARSE_CLOCK_TICK = 2.0  # on file systems that keep whole seconds


class Digests:
    def __init__(self, file: Path | None = None) -> None:
        self.file = file
        self._known: dict[str, str] = {}
        self._changed = False
        if file:
            with contextlib.suppress(OSError, ValueError, TypeError):
                self._known = dict(json.loads(file.read_bytes()))

    def of(self, path: Path) -> str | None:
        """The SHA-256 of a file, or None if there is no such file."""
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                return None
            if status.st_size < _WORTH_REMEMBERING:
                return hashlib.sha256(path.read_bytes()).hexdigest()
            return self._known.get(_identity(status)) or self._hash_large(path, status)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise Error(f"cannot read {shown(path)}: {error.strerror}") from None

    def of_output(self, path: Path) -> str | None:
        """As `of`, but a link to a neighbour stands for itself."""
        return f"link to {os.readlink(path)}" if path.is_symlink() and "/" not in os.readlink(path) else self.of(path)

    def copy(self, original: Path, copy: Path) -> None:
        """Copies a file, whose digest then need not be found twice.

        A large one is linked. No task writes into an existing file, so a later build cannot change the copy.
        """
        before = original.stat()
        digest = self._known.get(_identity(before))
        copy.unlink(missing_ok=True)
        if before.st_size >= _WORTH_LINKING:
            with contextlib.suppress(OSError):  # not every file system has links
                os.link(original, copy)
        if not copy.exists():
            shutil.copyfile(original, copy)
        after = original.stat()
        is_same = _identity(before) == _identity(after) or (
            copy.samefile(original) and before.st_mtime_ns == after.st_mtime_ns
        )
        if digest and is_same:
            self._remembered(copy, copy.stat(), lambda _: digest)

    def _hash_large(self, path: Path, status: os.stat_result) -> str:
        return self._remembered(path, status, lambda file: hashlib.file_digest(file, "sha256").hexdigest())

    def _remembered(self, path: Path, status: os.stat_result, find: Callable[[io.BufferedReader], str]) -> str:
        # A second write within one tick of the first would leave the times as they are, so let the tick pass.
        age = time.time() - status.st_ctime
        time.sleep(min(_CLOCK_TICK, max(0.0, _CLOCK_TICK - age)))
        with path.open("rb") as file:
            digest = find(file)
            unchanged = _identity(os.fstat(file.fileno())) == _identity(status)
        if unchanged and (status.st_ctime_ns % 10**9 or age > _COARSE_CLOCK_TICK):
            self._known[_identity(status)] = digest
            self._changed = True
        return digest

    def save(self) -> None:
        if self.file and self._changed:
            # Losing this file costs only time, and a torn one does not parse.
            with contextlib.suppress(OSError):
                self.file.write_text(json.dumps(dict(list(self._known.items())[-_MOST_REMEMBERED:])))


def _identity(status: os.stat_result) -> str:
    # No program can set ctime back, so this also sees an edit that restores the size and mtime.
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
