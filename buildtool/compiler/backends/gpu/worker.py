"""The process that compiles Triton. A line of JSON asks for a kernel, and another answers."""

from __future__ import annotations

import base64
import importlib.util
import json
import os
import re
import sys
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from buildtool.compiler.backends.gpu.ptx import safe_to_assemble

_PARAMETER = re.compile(r"\.param\s+(?:\.align \d+ )?\.[a-z](\d+)[^,\[]*?_param_\d+(?:\[(\d+)\])?")
_AMD_ARGUMENT = re.compile(r"\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)")


def load_kernel(path: str, name: str) -> Any:
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification and specification.loader
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return getattr(module, name)


def _source_class(function: Any) -> Any:
    if not function.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource  # here, so that other kernels need no Gluon

    return GluonASTSource


def _rewrite_ptx(backend: Any = None, stages: dict[str, Any] | None = None, *_: Any) -> tuple[str, str]:
    """Triton's hook for changing its stages. Called with no arguments, it gives a key for Triton's cache."""
    if stages and "ptx" in stages and backend.target.arch >= 90:
        make_ptx = stages["ptx"]
        stages["ptx"] = lambda module, metadata: safe_to_assemble(make_ptx(module, metadata))
    return "buildtool", "buildtool"


def _compile(job: dict[str, Any]) -> dict[str, Any]:
    hints = {(at,): [["tt.divisibility", divisor]] for at, divisor in enumerate(job["divisors"]) if divisor > 1}
    # Without contraction, a value has the same bits wherever it is recomputed.
    options = {"num_warps": job["warps"], "num_stages": job["stages"], "enable_fp_fusion": False, **job["options"]}
    target = GPUTarget(*job["target"])
    if target.backend == "cuda":
        options["enable_reflect_ftz"] = False
    function = load_kernel(job["path"], job["name"])
    source = _source_class(function)(function, job["signature"], attrs=hints)
    kernel = triton.compile(source, target=target, options=options)
    metadata = kernel.metadata
    if getattr(metadata, "global_scratch_size", 0) or metadata.profile_scratch_size:
        raise RuntimeError("it needs scratch memory that the runtime does not supply")
    return {
        "image": base64.b64encode(kernel.kernel).decode(),
        "threads": target.warp_size * metadata.num_warps,
        "shared_bytes": metadata.shared,
        "widths": _argument_bytes(kernel.asm),
        "boxes": [[each["swizzle"], *each["block_size"]] for each in getattr(metadata, "tensordesc_meta", None) or ()],
    }


def _argument_bytes(assembly: dict[str, str]) -> list[int]:
    """The compiler appends arguments of its own, so the real list is read back from what it made."""
    if "amdgcn" in assembly:
        return [int(size) for size, kind in _AMD_ARGUMENT.findall(assembly["amdgcn"]) if not kind.startswith("hidden")]
    declared = assembly["ptx"].partition(".entry")[2].partition(")")[0]
    return [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(declared)]


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the compiler prints
    triton.knobs.runtime.add_stages_inspection_hook = _rewrite_ptx
    for line in sys.stdin:
        try:
            answer = _compile(json.loads(line))
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            answer = {"error": f"{error}\n{cause!r}".strip()[-2000:]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
