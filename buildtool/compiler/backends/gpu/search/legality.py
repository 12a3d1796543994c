"""What every GPU configuration must satisfy. Triton compiles some that do not, and they then crash or mislead."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from buildtool.compiler.backends.gpu.codegen.reductions import MOST_SPLITS
from buildtool.compiler.backends.gpu.codegen.specialised_gemm import finished_width
from buildtool.compiler.backends.gpu.codegen.writer import SMALLEST_DOT
from buildtool.compiler.backends.gpu.kinds import kind_of
from buildtool.compiler.ir.kernel import RUN, Gemm, Kernel
from buildtool.compiler.ir.weight_formats import BLOCK, Dequantised
from buildtool.targets import GpuTarget

_RANGES = {"stages": (1, 8), "persistent": (0, 4), "tma": (0, 3), "waves_per_eu": (0, 8)}
_RANGES |= {"split_k": (1, 16), "split_kv": (1, 16), "preload": (0, 16), "cluster": (0, 1)}
_LARGEST_SIDE = 256


def faults(kernel: Kernel, settings: Mapping[str, int], target: GpuTarget) -> Iterator[str]:
    if settings["warps"] not in (1, 2, 4, 8, 16):
        yield f"warps is {settings['warps']}, and must be 1, 2, 4, 8 or 16"
    ranges = _RANGES if kernel.body.is_tiled else _RANGES | {"split_k": (1, MOST_SPLITS)}
    for name, (low, high) in ranges.items():
        if not low <= settings.get(name, low) <= high:
            yield f"{name} is {settings[name]}, and must lie in {low}..{high}"
    if not 1 <= settings.get("group_rows", 1) <= 1024:
        yield f"group_rows (GROUP_M) is {settings['group_rows']}; the order of tiles divides by it, so give 1..1024"
    if settings.get("tma") and target.capability < 90:
        yield f"{target.name} has no TMA"
    if "stages" in settings:
        yield from _tile_faults(settings, target)
    if isinstance(kernel.body, Gemm) and isinstance(kernel.body.right, Dequantised):
        is_plain = not any(settings[name] for name in ("tma", "persistent", "epilogue_subtile"))
        if not is_plain or settings["block_depth"] < BLOCK or settings["block_columns"].bit_count() > 1:
            yield f"weights in small numbers need a plain tile whose sides are powers of two, {BLOCK} or more deep"
    sums_runs = isinstance(kernel.body, Gemm) and kernel.body.run_stores
    if sums_runs and settings["block_columns"] % (RUN << settings["epilogue_subtile"]):
        yield f"this kernel sums runs of {RUN} columns, which must divide each part of its tile"
    if settings.get("warp_specialise"):
        yield from _specialisation_faults(kernel, settings, target)


def _specialisation_faults(kernel: Kernel, settings: Mapping[str, int], target: GpuTarget) -> Iterator[str]:
    writer, mode = kind_of(kernel.body).specialised, settings["warp_specialise"]
    piece = finished_width(settings.get("epilogue_subtile", 0))
    if not (writer and writer.suits(kernel, kernel.body, target)):
        yield "warp specialisation needs sm_90, and 16-bit or 8-bit operands that TMA can load"
    elif mode not in writer.heights:
        yield f"warp_specialise is {mode}, and must lie in 0..{max(writer.heights)}"
    elif settings["warps"] != 4 or settings["stages"] < 2 or not settings["tma"] or settings.get("split_k", 1) > 1:
        yield "warp specialisation needs 4 warps, 2 stages or more and TMA, and no split_k"
    elif settings["block_rows"] not in writer.heights[mode] or settings[writer.width_setting] % piece:
        heights = " or ".join(map(str, writer.heights[mode]))
        yield f"this warp specialisation needs block_rows of {heights}, and a width that {piece} divides"


def _tile_faults(settings: Mapping[str, int], target: GpuTarget) -> Iterator[str]:
    sides = {name: size for name, size in settings.items() if name.startswith("block_")}
    for name, size in sides.items():
        parts = 2 if name == "block_columns" and settings["split_k"] == 1 else 1
        if not SMALLEST_DOT <= size <= _LARGEST_SIDE or size % SMALLEST_DOT or size.bit_count() > parts:
            yield f"{name} is {size}, and must be a power of two from {SMALLEST_DOT} to {_LARGEST_SIDE}"
    if settings.get("split_k", 1) > 1 and (settings["persistent"] or target.is_amd):
        yield "split_k needs an NVIDIA GPU, and a kernel that is not persistent"
    if settings.get("split_kv", 1) > 1 and (settings.get("warp_specialise") or target.is_amd):
        yield "split_kv needs an NVIDIA GPU, and no warp specialisation"
    if settings.get("epilogue_subtile") and settings["block_columns"] < 2 * SMALLEST_DOT:
        yield "the tile is too narrow for epilogue_subtile"
    side, pack = settings.get("matrix_instr_nonkdim", 0), settings.get("kpack", 1)
    if side not in (0, 16, 32):
        yield f"matrix_instr_nonkdim is {side} (with kpack {pack}), and matrix instructions have sides of 16 or 32"
    elif side > min(size for name, size in sides.items() if name != "block_depth"):
        yield f"matrix_instr_nonkdim is {side}, which is larger than the tile"
    if pack not in (1, 2):
        yield f"kpack is {pack}, and must be 1 or 2"
    elif pack == 2 and settings.get("block_depth", _LARGEST_SIDE) < 2 * SMALLEST_DOT:
        yield "kpack 2 reads more of the depth at once than the tile has"
