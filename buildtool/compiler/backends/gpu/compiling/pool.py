"""Compiles Triton sources in disposable processes, behind a cache. No GPU is needed."""

from __future__ import annotations

import base64
import functools
import importlib.metadata
import json
import queue
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from buildtool.child_process import Child, ChildExitedError, compiler_environment
from buildtool.compiler.backends.gpu.codegen.signature import Argument, Source, TensorMap
from buildtool.compiler.ir import dtypes
from buildtool.compiler.options import BuildEnvironment
from buildtool.compiler.toolchain.c_compiler import cached_file, digest_of, replacing
from buildtool.compiler.toolchain.environment import identify_triton, triton_environment
from buildtool.compiler.toolchain.own_source import OwnSource
from buildtool.errors import CompileError
from buildtool.targets import GpuTarget

PATIENCE = 600.0  # seconds, after which the compiler is taken to hang
_SWIZZLE_CODES = {32: 1, 64: 2, 128: 3}  # by the bytes in a row of the box


@dataclass(frozen=True)
class Binary:
    source: Source
    path: Path  # of the record that the other fields come from
    image: bytes
    threads: int
    shared_bytes: int
    widths: tuple[int, ...]  # each argument's bytes; those after the source's own are null pointers


def tools_digest() -> str:
    """A hash of everything besides a kernel's source that decides its machine code."""
    return digest_of(identify_triton(importlib.metadata.version("triton")), _own_digest())


@functools.cache
def _own_digest() -> str:
    """A hash of the worker, and of the modules written in Triton, which kernels import."""
    source, folder = OwnSource(), "compiler/backends/gpu/"
    in_triton = re.compile(rb"^(import|from) triton\b", re.MULTILINE)
    device_code = [file for file, text in source.files.items() if file.startswith(folder) and in_triton.search(text)]
    return source.digest(source.closure([f"{folder}compiling/worker.py", *device_code]))


def box_columns(matrix: TensorMap) -> int:
    """TMA swizzles rows of at most 128 bytes, so a wider tile is copied as several boxes."""
    return min(matrix.box[1], 128 // dtypes.BYTES[matrix.dtype])


def swizzle_code(matrix: TensorMap) -> int:
    return _SWIZZLE_CODES.get(box_columns(matrix) * dtypes.BYTES[matrix.dtype], 0)


def compile_all(
    sources: Sequence[Source], target: GpuTarget, build_env: BuildEnvironment
) -> list[Binary | CompileError]:
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    distinct = list(dict.fromkeys(sources))
    results: dict[Source, Binary | CompileError] = {}
    tools = tools_digest()
    with tempfile.TemporaryDirectory() as scratch:
        workers = [_Worker(scratch) for _ in range(max(build_env.jobs, 1))]
        for worker in workers:
            idle.put(worker)

        def build(source: Source) -> Binary | CompileError:
            worker = idle.get()
            try:
                return _binary(source, target, tools, build_env.cache / "triton", worker)
            except CompileError as error:
                return error
            finally:
                idle.put(worker)

        pool = ThreadPoolExecutor(len(workers))
        try:
            for source, result in zip(distinct, pool.map(build, distinct), strict=True):
                results[source] = result
                build_env.progress("compiling Triton", len(results), len(distinct))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for worker in workers:
                worker.stop()
    return [results[source] for source in sources]


def _type_of(argument: Argument, is_gluon: bool) -> str:
    if not is_gluon or not isinstance(argument, TensorMap):
        return argument.triton_type
    size = dtypes.BYTES[argument.dtype]
    return f"{argument.triton_type[:-1]},NVMMASharedLayout({box_columns(argument) * size}, {8 * size})>"


def _binary(source: Source, target: GpuTarget, tools: str, folder: Path, worker: _Worker) -> Binary:
    job = {
        "name": source.name,
        "signature": {argument.name: _type_of(argument, source.is_gluon) for argument in source.arguments},
        "divisors": [argument.divisor for argument in source.arguments],
        "target": ["hip", target.name, 64] if target.is_amd else ["cuda", target.capability, 32],
        "options": dict(source.options),
        "warps": source.warps,
        "stages": source.stages,
        "cluster": source.cluster,
        "room_bytes": source.room_bytes,
    }
    path = folder / f"{source.name}-{digest_of(tools, source.text, job)}.json"

    def make(new: Path) -> None:
        with replacing(path.with_suffix(".py")) as text:  # kept for whoever debugs the kernel
            text.write_text(source.text)
        new.write_text(json.dumps(worker.ask(job | {"path": str(path.with_suffix(".py"))})))

    record = json.loads(cached_file(path, make).read_text())
    own = [width for argument in source.arguments for width in argument.widths]
    if record["widths"][: len(own)] != own or set(record["widths"][len(own) :]) - {8}:
        raise CompileError(f"Triton gave it arguments of {record['widths']} bytes, and its caller passes {own}")
    matrices = [argument for argument in source.arguments if isinstance(argument, TensorMap)]
    boxes = [[swizzle_code(matrix), matrix.box[0], box_columns(matrix)] for matrix in matrices]
    if record["boxes"] != boxes:
        raise CompileError(f"Triton wants the tensor maps {record['boxes']}, and the runtime makes {boxes}")
    if record["shared_bytes"] > target.shared_bytes:
        raise CompileError(
            f"it needs {record['shared_bytes']} bytes of shared memory, and {target.name} has {target.shared_bytes}"
        )
    return Binary(
        source,
        path,
        base64.b64decode(record["image"]),
        record["threads"],
        record["shared_bytes"],
        tuple(record["widths"]),
    )


class _Worker:
    """Starts when it is first needed, and again after a crash."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._child: Child | None = None

    def ask(self, job: dict[str, Any]) -> dict[str, Any]:
        if self._child is None:
            # Line numbers would put this machine's paths into the package.
            settings = {"TRITON_CACHE_DIR": self._scratch, "TRITON_DISABLE_LINE_INFO": "1", "TRITON_INTERPRET": "0"}
            self._child = Child(f"{__package__}.worker", triton_environment(compiler_environment()) | settings)
        self._child.send(job)
        try:
            answer: dict[str, Any] | None = self._child.receive(PATIENCE)
        except ChildExitedError as ended:
            self._child = None
            detail = ended.last_line and f": {ended.last_line}"
            raise CompileError(f"Triton's compiler ended with status {ended.status}{detail}") from None
        if answer is None:
            self.stop()
            self._child = None
            raise CompileError(f"Triton's compiler did not finish in {PATIENCE:g} seconds")
        if "error" in answer:
            raise CompileError(f"it does not compile: {answer['error']}")
        return answer

    def stop(self) -> None:
        if child := self._child:
            child.kill()
