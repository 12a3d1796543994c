"""One Triton function for each kernel in each of its configurations."""

from __future__ import annotations

from buildtool.compiler.backends.c_text import size_name
from buildtool.compiler.backends.gpu.codegen.signature import (
    AMD_OPTIONS,
    Argument,
    Pointer,
    Size,
    Source,
    gluon_module_text,
    module_text,
)
from buildtool.compiler.backends.gpu.kinds import writer_of
from buildtool.compiler.backends.interface import Variant
from buildtool.compiler.ir.index import ONE, ZERO
from buildtool.compiler.ir.kernel import UserKernel
from buildtool.compiler.toolchain.c_compiler import digest_of
from buildtool.targets import GpuTarget


def kernel_source(variant: Variant, target: GpuTarget) -> Source:
    kernel, settings = variant.kernel, dict(variant.configuration)
    writer = writer_of(kernel, settings, target)(kernel, settings, target)
    blocks = writer.write()
    arguments = (
        *(Pointer(parameter.name, parameter.dtype, parameter.alignment) for parameter in kernel.parameters),
        *(Size(size_name(symbol), symbol.index, writer.values.bits) for symbol in kernel.sizes),
        *writer.extra_arguments,
    )
    name = f"{variant.name}_{digest_of(variant.configuration)[:6]}"
    lines = [f"# {', '.join(f'{key} {value}' for key, value in settings.items())}"]
    lines += [*writer.values.early_lines, *writer.values.scopes[0].lines]
    if writer.is_gluon:
        text = gluon_module_text(name, arguments, lines, writer.partitions)
    else:
        text = module_text(name, arguments, lines, writer.helpers)
    options = tuple((key, value) for key, value in settings.items() if key in AMD_OPTIONS)
    if isinstance(kernel.body, UserKernel) and kernel.body.contracts:
        options += (("enable_fp_fusion", True),)
    launch = blocks, settings["warps"], settings.get("stages", 1), writer.uses_pdl
    needs = writer.scratch_bytes, writer.resident, writer.cluster, writer.room_bytes
    return Source(name, text, arguments, *launch, options, writer.is_gluon, *needs)


def gather_source(rank: int, block: int) -> Source:
    """The runtime's kernel for making a strided tensor dense."""
    extents, strides = ([f"{what}{number}" for number in range(rank)] for what in ("extent", "stride"))
    arguments: list[Argument] = [Pointer("source", "int8", 1), Pointer("destination", "int8", 1)]
    arguments += [Size(name, ONE, 64) for name in ("count", "element_bytes", *extents, *strides)]
    call = f"source, destination, count, element_bytes, ({', '.join(extents)}), ({', '.join(strides)}), {block}"
    text = module_text("gather", arguments, [f"bt.gather_bytes({call})"])
    return Source("gather", text, tuple(arguments), ZERO, 4, 1, False)
