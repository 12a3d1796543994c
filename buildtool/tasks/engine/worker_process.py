"""The process that does a build's heavy work: it makes the slow imports once, then forks for each call.

So torch is imported once however many tasks need it, no model sees another's modules, and a crash or a kill
for memory ends only one task. The process and all its descendants die as soon as the build's process exits.
"""

from __future__ import annotations

import contextlib
import enum
import faulthandler
import gc
import importlib
import os
import signal
import sys
import threading
import traceback
import warnings
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NoReturn

from buildtool.errors import Error
from buildtool.messages import os_failure
from buildtool.tasks.engine.task import Job, WorkerCall
from buildtool.tasks.reads import trace

_OBJECTS_PER_COLLECTION = 10_000  # at Python's 700, tracing and lowering search their own graphs for garbage very often


class Reply(enum.Enum):
    """The kinds of message that a worker sends, each paired with its content. `EXIT` is the last of every call."""

    PROGRESS = enum.auto()
    WARNING = enum.auto()
    RESULT = enum.auto()
    ERROR = enum.auto()
    EXIT = enum.auto()


@dataclass(frozen=True)
class Imports:
    """A request only to import, which gets no `EXIT`."""

    modules: tuple[str, ...]
    environment: dict[str, str]


@dataclass(frozen=True)
class Request:
    call: WorkerCall
    inputs: dict[str, Path]
    out: Path
    cache: Path
    parallelism: int
    log: Path  # takes what the call prints, which would otherwise corrupt `build --json`
    cwd: str
    environment: dict[str, str]


def serve(build: Connection) -> None:
    trace.adopt_library()
    # The only other threads are the watcher below, which holds no lock, and BLAS pools, which handle a fork.
    warnings.filterwarnings("ignore", ".*use of fork.*", DeprecationWarning)
    threading.Thread(target=_die_with_build, daemon=True).start()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    with contextlib.suppress(EOFError, OSError):
        while True:
            if isinstance(request := build.recv(), Imports):
                _import(request, build)
            else:
                _import(Imports(request.call.imports, request.environment), build)
                _run_forked(request, build)
    _die()


def _die_with_build() -> None:
    os.read(0, 1)  # nothing is ever written: this returns when the build's end of the pipe closes
    _die()


def _die() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    raise AssertionError("unreachable")


def _import(request: Imports, build: Connection) -> None:
    # The build's path may have changed since this process started.
    sys.path[:] = dict.fromkeys(request.environment["PYTHONPATH"].split(os.pathsep))
    # Modules live as long as the process. Searching them for garbage is slow, and in a fork it copies their pages.
    gc.disable()
    for module in request.modules:
        if module not in sys.modules:
            build.send((Reply.PROGRESS, (f"importing {module.split('.')[0]}", 0, 0)))
            with contextlib.suppress(Exception):  # the call meets the same fault, and explains it
                importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _run_forked(request: Request, build: Connection) -> None:
    reader, writer = Pipe(duplex=False)
    child = os.fork()
    if child == 0:
        try:
            build.close()
            _run(request, writer)
        finally:
            os._exit(1)
    writer.close()
    with reader, contextlib.suppress(EOFError):
        # Polling, because a process that the child forked may keep the pipe open after the child has died.
        while wait([reader], 0.5) or not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if reader.poll():
                build.send_bytes(reader.recv_bytes())
    build.send((Reply.EXIT, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


def _run(request: Request, connection: Connection) -> NoReturn:
    sending = threading.Lock()

    def send(kind: Reply, content: object) -> None:
        with sending:
            connection.send((kind, content))

    try:
        os.chdir(request.cwd)
        os.environ.clear()
        os.environ.update(request.environment)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(request.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(2, all_threads=False)
        job = Job(
            request.inputs,
            request.out,
            request.cache,
            request.parallelism,
            lambda *step: send(Reply.PROGRESS, step),
            lambda message: send(Reply.WARNING, message),
        )
        send(Reply.RESULT, request.call.function(job, *request.call.arguments))
    except Error as error:
        send(Reply.ERROR, str(error))
    except OSError as error:
        send(Reply.ERROR, os_failure(error, request.out.parent))
    except MemoryError:
        send(Reply.ERROR, "out of memory")
    except BaseException:
        send(Reply.ERROR, f"this is a fault in buildtool; please report it:\n{traceback.format_exc().rstrip()}")
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(0)
