"""A weight that came quantised, in one form whatever its format was."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from buildtool.compiler.frontend.loading.lazy_weights import Rows
from buildtool.compiler.ir.weight_formats import BLOCK, WeightFormat, WeightKind


@dataclass(frozen=True, eq=False)
class Steps:
    """`codes` [..., N, K] are unsigned bytes; for int4, two share a byte, the first in its low half.

    `scales` and `zeros` are [..., N, groups]. `order` gives the input behind each stored column, and
    `places` is its inverse.
    """

    kind: WeightKind
    depth: int
    group: int
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None = None
    places: Tensor | None = None

    @staticmethod
    def of(kind: WeightKind, steps: Tensor, scales: Tensor, zeros: Tensor | None, group: int) -> Steps:
        """From a byte for each step. Zero points that all lie in the middle are dropped."""
        depth, codes = steps.shape[-1], steps.to(torch.uint8)
        if kind == "int4":
            codes = torch.nn.functional.pad(codes, (0, depth % 2))
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        if zeros is not None and (zeros == (8 if kind == "int4" else 128)).all():
            zeros = None
        if zeros is not None:
            is_byte = torch.equal(zeros.to(torch.uint8).to(zeros.dtype), zeros)
            zeros = zeros.expand(scales.shape).to(torch.uint8 if is_byte else torch.float32).contiguous()
        group = -(-depth // BLOCK) * BLOCK if group >= depth else group
        return Steps(kind, depth, group, codes.contiguous(), scales.contiguous(), zeros)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.depth

    @property
    def format(self) -> WeightFormat:
        scales, zeros = (None if x is None else str(x.dtype).removeprefix("torch.") for x in (self.scales, self.zeros))
        return WeightFormat(self.kind, self.group, scales or "", zeros)

    def rows(self, chosen: Rows) -> Tensor:
        def of_columns(groups: Tensor) -> Tensor:
            return groups.flatten(0, -2)[chosen].float().repeat_interleave(self.group, 1)[:, : self.depth]

        codes = self.codes.flatten(0, -2)[chosen]
        if self.kind == "int4":
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)[:, : self.depth]
        values = codes.view(torch.float8_e4m3fn).float() if self.kind == "fp8" else codes.float()
        values -= self.format.middle if self.zeros is None else of_columns(self.zeros)
        values *= of_columns(self.scales)
        return values if self.places is None else values[:, self.places]

    def joined(self, join: Callable[[Sequence[Tensor]], Tensor], parts: Sequence[Steps]) -> Steps | None:
        if any(part.format is not self.format or part.order is not None for part in parts):
            return None
        zeros = None if self.zeros is None else join([part.zeros for part in parts])  # type: ignore[misc]
        return replace(self, codes=join([x.codes for x in parts]), scales=join([x.scales for x in parts]), zeros=zeros)
