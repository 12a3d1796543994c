"""The kernel through which a model's own Triton kernel is called."""

from __future__ import annotations

from buildtool.compiler.backends.gpu.codegen.writer import Writer
from buildtool.compiler.ir.index import Index, product
from buildtool.compiler.ir.kernel import UserKernel


class UserKernelWriter(Writer[UserKernel]):
    def write(self) -> Index:
        values, body = self.values, self.body
        values.line(f"tensors = ({''.join(f'{values.address(x.buffer, x.index[0])}, ' for x in body.tensors)})")
        values.line(f"sizes = ({', '.join(map(values.index, body.sizes))})")
        values.line(*(f"{name} = tl.cast(sizes[{at}], tl.int32)" for at, name in enumerate(("across", "down", "deep"))))
        values.line("block = tl.program_id(0)")
        values.line(
            "place_in_grid = block % across, block // across % down, block // across // down, across, down, deep"
        )
        values.line(body.call)
        self.uses_pdl &= not body.needs_cache
        self.helpers = body.source
        return product(body.sizes[:3])
