"""One description of a GPU kernel's arguments, from which both the kernel and its callers are made."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from buildtool.compiler.backends.emitter import indented
from buildtool.compiler.backends.gpu import device
from buildtool.compiler.ir.index import Index

_SHORT_TYPES = {
    "bool": "i8",
    "uint8": "u8",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e4m3fnuz": "fp8e4b8",
}
AMD_OPTIONS = ("matrix_instr_nonkdim", "kpack", "waves_per_eu")  # settings that go to Triton's compiler as they are


def _short(dtype: str) -> str:
    return _SHORT_TYPES.get(dtype) or dtype.replace("float", "fp").replace("int", "i")


@dataclass(frozen=True)
class Pointer:
    name: str
    dtype: str
    divisor: int = 16

    @property
    def triton_type(self) -> str:
        return f"*{_short(self.dtype)}"

    widths = (8,)


@dataclass(frozen=True)
class Size:
    name: str
    value: Index
    bits: int

    @property
    def divisor(self) -> int:
        return min(self.value.divisor & -self.value.divisor, 16) or 1

    @property
    def triton_type(self) -> str:
        return f"i{self.bits}"

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.bits // 8,)


@dataclass(frozen=True)
class TensorMap:
    """Part of a buffer that TMA moves, a box at a time. It is passed as a CUtensorMap, a shape and strides."""

    name: str
    buffer: str
    dtype: str
    start: Index
    rows: Index
    columns: Index
    row_stride: Index
    box: tuple[int, int]

    divisor = 1
    widths = (128, 4, 4, 8, 8)

    @property
    def triton_type(self) -> str:
        return f"tensordesc<{_short(self.dtype)}[{self.box[0]}, {self.box[1]}]>"


Argument = Pointer | Size | TensorMap

# A context's memory for split-K and split-KV: counters, which are zero between kernels, and then partial sums.
SCRATCH = Pointer("scratch", "int32")
SCRATCH_COUNTERS, SCRATCH_SUMS = 1024, 1 << 20
SCRATCH_BYTES = 4 * (SCRATCH_COUNTERS + SCRATCH_SUMS)


def most_split_tiles(sums: int) -> int:
    """`sums` is how many a tile's blocks leave, all together."""
    return min(SCRATCH_SUMS // sums, SCRATCH_COUNTERS)


@dataclass(frozen=True)
class Source:
    """A kernel in one configuration, ready to compile."""

    name: str
    text: str
    arguments: tuple[Argument, ...]
    blocks: Index
    warps: int
    stages: int
    uses_pdl: bool
    options: tuple[tuple[str, int], ...] = ()
    is_gluon: bool = False
    scratch_bytes: int = 0  # the most that it uses, at any size
    resident: int = 0  # a persistent kernel gets at most this many blocks for each of the device's multiprocessors
    cluster: int = 1  # blocks
    room_bytes: int = 0  # of shared memory, after Triton's own


def _imports(body: Sequence[str]) -> list[str]:
    """Of the device modules that the body names."""
    modules = {"bt": "triton_library", "ws": "gluon_library", "wo": "weight_only", "cl": "clusters"}
    named = set(re.findall(r"\b(\w\w)\.", "\n".join(body)))
    return [f"from {device.__name__} import {module} as {name}" for name, module in modules.items() if name in named]


def module_text(name: str, arguments: Sequence[Argument], body: Sequence[str], helpers: str = "") -> str:
    imports = ["import triton", "import triton.language as tl", "", *_imports([helpers, *body])]
    header = f"def {name}({', '.join(argument.name for argument in arguments)}):"
    return "\n".join(
        [*imports, *["", helpers] * bool(helpers), "", "", "@triton.jit", header, *(f"    {line}" for line in body), ""]
    )


def gluon_module_text(
    name: str, arguments: Sequence[Argument], body: Sequence[str], partitions: Mapping[str, Sequence[str]]
) -> str:
    """Gluon's language goes by Triton's name, since values are spelled alike in both."""
    names = ", ".join(argument.name for argument in arguments)
    functions = {
        f"{job}(arguments, shared, block, consumer: tl.constexpr)": [f"{names} = arguments", *lines]
        for job, lines in partitions.items()
    }
    functions[f"{name}({names})"] = [*[f"arguments = {names}"] * bool(partitions), *body]
    lines = ["import triton.experimental.gluon.language as tl", "from triton.experimental import gluon", ""]
    lines += _imports([line for own in functions.values() for line in own])
    for header, own in functions.items():
        lines += ["", "", "@gluon.jit", f"def {header}:", *indented(own)]
    return "\n".join([*lines, ""])
