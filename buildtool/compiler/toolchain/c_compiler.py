"""The C compiler, behind a cache of object files."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from buildtool.compiler import runtime
from buildtool.compiler.options import BuildEnvironment
from buildtool.compiler.toolchain.environment import c_environment, identify_program, script_mark
from buildtool.errors import CompileError, Error

SUPPORT = Path(__file__).parents[1] / "backends" / "cpu" / "support"
_OLDEST_GCC = 12
_COMMON_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-fvisibility=hidden",
    "-pthread",
    "-ffunction-sections",
    "-fdata-sections",
)


@dataclass(frozen=True)
class Unit:
    """One C file. `header` names a support header that is worth precompiling for it."""

    name: str
    text: str
    flags: tuple[str, ...] = ()
    header: str | None = None

    @staticmethod
    def of(path: Path, *flags: str) -> Unit:
        return Unit(path.stem, path.read_text(), flags)


def identify(cc: tuple[str, ...]) -> str:
    """The version lines of the compiler, and of the assembler and the linker that it finds."""
    if not cc or shutil.which(cc[0]) is None:
        raise Error(f"the C compiler {' '.join(cc)!r} was not found: install gcc {_OLDEST_GCC} or later, or clang")
    programs = [os.stat(path) for path in map(shutil.which, (*cc, "as", "ld")) if path]
    return _identify(cc, tuple((each.st_ino, each.st_ctime_ns) for each in programs), digest_of(c_environment()))


@functools.cache
def _identify(cc: tuple[str, ...], *_circumstances: object) -> str:
    macros = _run([*cc, "-dM", "-E", "-x", "c", os.devnull], "asking for its version")
    major = re.search(r"#define __GNUC__ (\d+)", macros)
    version = _run([*cc, "--version"], "asking for its version").partition("\n")[0]
    if "__clang__" not in macros and (not major or int(major[1]) < _OLDEST_GCC):
        raise Error(f"the C compiler {version!r} is too old: install gcc {_OLDEST_GCC} or later, or clang")
    helpers = (_run([*cc, f"-print-prog-name={name}"], "asking for its tools").strip() for name in ("as", "ld"))
    scripts = "".join(script_mark(word, macros) for word in cc)
    return "; ".join([version + scripts, *map(identify_program, helpers)])


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def support_digest() -> str:
    """Changes whenever the hand-written C does."""
    files = sorted(path for folder in (SUPPORT, runtime.DIRECTORY) for path in folder.glob("*.[ch]"))
    return digest_of(*(path.read_bytes() for path in files))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then replaces `path` atomically, so that no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
        yield Path(folder, path.name)
        os.replace(Path(folder, path.name), path)


def cached_file(path: Path, make: Callable[[Path], object]) -> Path:
    """Makes the file unless the cache holds it undamaged."""
    checksum = path.with_name(f"{path.name}.sha256")
    try:
        if checksum.read_bytes() == _checksum_of(path):
            return path
    except OSError:
        pass
    with replacing(checksum) as new_checksum, replacing(path) as new:
        make(new)
        new_checksum.write_bytes(_checksum_of(new))
    return path


def _checksum_of(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()


class Toolchain:
    def __init__(self, build_env: BuildEnvironment) -> None:
        self._build_env = build_env
        self._identity = build_env.cc, identify(build_env.cc), support_digest()
        self._command = [*build_env.cc, *_COMMON_FLAGS, f"-I{SUPPORT}", f"-I{runtime.DIRECTORY}"]

    def link(self, units: Sequence[Unit], destination: Path, *flags: str) -> None:
        objects = self.compile(units)
        options = ["-shared", "-pthread", "-Wl,--gc-sections", "-Wl,--as-needed", "-Wl,-z,defs", *flags]
        with replacing(destination) as new:
            _run([*self._build_env.cc, *options, "-o", str(new), *map(str, objects), "-lm", "-ldl"], "linking")

    def cached_library(self, units: Sequence[Unit]) -> Path:
        """A library for the builder's own use. Its path follows from its contents, so `dlopen` never gets old code."""
        path = self._build_env.cache / "libraries" / f"{digest_of(self._identity, units)}.so"
        return cached_file(path, lambda new: self.link(units, new))

    def compile(self, units: Sequence[Unit]) -> list[Path]:
        """Each unit's object file, in the cache."""
        wanted = [unit for unit in units if unit.header and not self._object_path(unit).exists()]
        keys = dict.fromkeys((unit.header, unit.flags) for unit in wanted)
        objects: dict[Unit, Path] = {}
        with ThreadPoolExecutor(max(self._build_env.jobs, 1)) as pool:
            headers = {key: pool.submit(self._precompile, *key) for key in keys}

            def compiled(unit: Unit) -> Path:
                header = headers.get((unit.header, unit.flags))
                return self._compile(unit, header.result() if header else None)

            # Units that wait for no header keep the other cores busy meanwhile.
            ordered = sorted(dict.fromkeys(units), key=lambda unit: bool(unit.header))
            for unit, path in zip(ordered, pool.map(compiled, ordered), strict=True):
                objects[unit] = path
                self._build_env.progress("compiling C", len(objects), len(ordered))
        return [objects[unit] for unit in units]

    def _object_path(self, unit: Unit) -> Path:
        return self._build_env.cache / "objects" / f"{unit.name}-{digest_of(self._identity, unit)}.o"

    def _compile(self, unit: Unit, header: Path | None) -> Path:
        def make(new: Path) -> None:
            source = new.with_name(f"{unit.name}.c")
            source.write_text(unit.text)
            included = ["-include", str(header)] if header else []
            command = [*self._command, *unit.flags, *included, "-c", source.name, "-o", new.name]
            _run(command, f"compiling {source.name}", new.parent)
            os.replace(source, self._object_path(unit).with_suffix(".c"))  # kept for whoever debugs the kernel

        return cached_file(self._object_path(unit), make)

    def _precompile(self, header: str | None, flags: tuple[str, ...]) -> Path:
        """Parsing the intrinsics' headers takes longer than compiling most kernels."""
        path = self._build_env.cache / "headers" / f"{digest_of(self._identity, header, flags, SUPPORT)}.h"
        if not path.exists():
            with replacing(path) as new:
                new.write_text(f'#include "{header}"\n')
        # clang refuses a precompiled header whose sources were touched since.
        relaxed = ["-Xclang", "-fno-pch-timestamp"] if "clang" in self._identity[1].partition("; ")[0] else []
        command = [*self._command, *flags, *relaxed, "-x", "c-header", str(path), "-o"]
        cached_file(path.with_suffix(".h.gch"), lambda new: _run([*command, str(new)], f"compiling {header}"))
        return path


def _run(command: Sequence[str], activity: str, folder: Path | None = None) -> str:
    program = os.path.abspath(shutil.which(command[0]) or command[0])
    try:
        done = subprocess.run(
            [program, *command[1:]], cwd=folder, env=c_environment(), capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise Error(f"the C compiler {command[0]!r} cannot be run: {error.strerror}") from None
    if done.returncode:
        ending = f"was killed by signal {-done.returncode}" if done.returncode < 0 else "failed"
        raise CompileError(f"the C compiler {ending} while {activity}:\n{done.stderr.strip()[-4000:]}")
    return done.stdout
