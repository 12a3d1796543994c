"""The hardware that a package can be built for."""

from __future__ import annotations

import re
from dataclasses import dataclass

# NVIDIA's drivers go by the CUDA version that they support, as cuDriverGetVersion reports it.
OLDEST_DRIVER = 12000
FIRST_DRIVER_WITH_PORTABLE_ORIN = 13020  # before it, sm_87 runs no other architecture's code
DRIVER_BRANCHES = {12000: 525, 12080: 570, 12090: 575, 13000: 580}  # the first for Linux of each version


@dataclass(frozen=True)
class CpuTarget:
    """A CPU, described by the few numbers that the code generator needs."""

    name: str
    machine: str  # as `uname -m` prints it
    features: tuple[str, ...]  # as /proc/cpuinfo spells them
    flags: tuple[str, ...]  # for the C compiler
    lanes: int  # fp32 values in a vector register
    registers: int
    bf16_dot: bool = False
    vnni: bool = False  # VNNI
    amx: bool = False  # AMX, for both
    signed_dot: bool = False  # Arm's SDOT

    device = "cpu"


@dataclass(frozen=True)
class GpuTarget:
    """A GPU architecture, with the figures of its commonest card for the cost model."""

    name: str
    capability: int  # NVIDIA's, such as 90; 0 for AMD
    shared_bytes: int  # the most that one block may ask for
    multiprocessors: int
    multiply_adds: int  # of 16-bit floats, by one multiprocessor in one cycle
    fp8: str | None = None  # the dtype that its matrix instructions take
    first_driver: int = OLDEST_DRIVER  # NVIDIA's first that knows the architecture

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def device(self) -> str:
        return "hip" if self.is_amd else "cuda"

    def oldest_driver(self, cubins: bytes) -> int:
        """The first of NVIDIA's that loads these. A cubin needs a driver of its assembler's major version."""
        majors = re.findall(rb"Cuda compilation tools, release (\d+)", cubins)
        return max([self.first_driver, *(1000 * int(major) for major in majors)])


Target = CpuTarget | GpuTarget

_V2 = ("cx16", "lahf_lm", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_VNNI = (*_V4, "avx512_vnni")
_VNNI_FLAGS = ("-march=x86-64-v4", "-mavx512vnni")
_BF16 = (*_VNNI, "avx512_bf16")
_BF16_FLAGS = (*_VNNI_FLAGS, "-mavx512bf16")
_AMX = (*_BF16, "amx_tile", "amx_bf16", "amx_int8")
_AMX_FLAGS = (*_BF16_FLAGS, "-mamx-tile", "-mamx-bf16", "-mamx-int8")
_DOTPROD_FLAGS = ("-march=armv8.2-a+dotprod", "-DBT_NEON")

# Each kind is listed from the least to the most capable.
TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        CpuTarget("x86-64-v2", "x86_64", _V2, ("-march=x86-64-v2",), 4, 16),
        CpuTarget("x86-64-v3", "x86_64", _V3, ("-march=x86-64-v3",), 8, 16),
        CpuTarget("x86-64-v4", "x86_64", _V4, ("-march=x86-64-v4",), 16, 32),
        CpuTarget("x86-64-v4-vnni", "x86_64", _VNNI, _VNNI_FLAGS, 16, 32, vnni=True),
        CpuTarget("x86-64-v4-bf16", "x86_64", _BF16, _BF16_FLAGS, 16, 32, True, True),
        CpuTarget("x86-64-v4-amx", "x86_64", _AMX, _AMX_FLAGS, 16, 32, True, True, True),
        CpuTarget("aarch64", "aarch64", ("fp", "asimd"), ("-march=armv8-a", "-DBT_NEON"), 4, 32),
        CpuTarget("aarch64-dotprod", "aarch64", ("fp", "asimd", "asimddp"), _DOTPROD_FLAGS, 4, 32, signed_dot=True),
        GpuTarget("gfx90a", 0, 64 * 1024, 104, 512),
        GpuTarget("gfx942", 0, 64 * 1024, 304, 1024, "float8_e4m3fnuz"),
        GpuTarget("sm_80", 80, 163 * 1024, 108, 1024),
        GpuTarget("sm_86", 86, 99 * 1024, 72, 512),
        GpuTarget("sm_87", 87, 163 * 1024, 16, 1024),
        GpuTarget("sm_89", 89, 99 * 1024, 128, 512, "float8_e4m3fn"),
        GpuTarget("sm_90", 90, 227 * 1024, 132, 2048, "float8_e4m3fn"),
        GpuTarget("sm_100", 100, 227 * 1024, 148, 4096, "float8_e4m3fn", 12080),
        GpuTarget("sm_103", 103, 227 * 1024, 148, 4096, "float8_e4m3fn", 12090),
        GpuTarget("sm_120", 120, 99 * 1024, 170, 512, "float8_e4m3fn", 12080),
        GpuTarget("sm_121", 121, 99 * 1024, 48, 512, "float8_e4m3fn", 12090),
    )
}


def why_not_quantised(precision: str, target: Target) -> str | None:
    if precision == "fp8" and not (isinstance(target, GpuTarget) and target.fp8):
        return "fp8 needs the target sm_89 or a later one, or gfx942"
    if precision == "int8" and isinstance(target, GpuTarget) and target.is_amd:
        return "int8 needs a CPU or an NVIDIA GPU as the target"
    return None
