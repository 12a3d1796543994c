"""How much arithmetic a kernel must do and how many bytes it must move, as expressions of the sizes."""

from __future__ import annotations

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import Index, Indirect, minimum, product, total
from buildtool.compiler.ir.kernel import Kernel, Store
from buildtool.compiler.ir.term import find, walk
from buildtool.compiler.ir.value import Load


def describe_work(kernel: Kernel) -> dict[str, str]:
    return {
        "arithmetic": kernel.body.arithmetic,
        "operations": repr(kernel.body.flops),
        "bytes": repr(bytes_moved(kernel)),
    }


def bytes_moved(kernel: Kernel) -> Index:
    """Each buffer once, or as much of it as the kernel can reach: a lookup reads little of its table."""
    accesses = [part for part in walk(kernel.body) if isinstance(part, Load | Store)]
    sizes = []
    for parameter in kernel.parameters:
        own = [access.index[0] for access in accesses if access.buffer == parameter.name]
        reached = total(product(axis.extent for axis in offset.free_axes) for offset in own)
        elements = minimum(parameter.elements, reached) if find(Indirect, *own) else parameter.elements
        sizes.append(elements * dtypes.BYTES[parameter.dtype])
    return total(sizes)
