"""A float that lies on a grid of 8 bits, as a model's own quantisation or a calibration has put it."""

from __future__ import annotations

from dataclasses import dataclass

from buildtool.compiler.ir.term import T, Term, rewrite
from buildtool.compiler.ir.value import Value


@dataclass(frozen=True, eq=False)
class OnGrid(Value):
    """`(step - zero) * scale`, all float32. A step is a whole number from `low` to `high`, or will be stored as fp8.

    It exists only in the graph, where it lets a linear layer or a convolution multiply the steps themselves.
    """

    step: Value
    zero: Value
    scale: Value
    low: int
    high: int
    is_fp8: bool
    mean: Value | None  # as calibration found it. A layer that rounds its weights can then correct its bias
    dtype = "float32"

    @property
    def fits_a_byte(self) -> bool:
        return not self.is_fp8 and (-128 <= self.low <= self.high <= 127 or 0 <= self.low <= self.high <= 255)

    @property
    def to_unsigned(self) -> int:
        """What makes the steps those of a uint8."""
        return 128 * (self.low < 0)


def as_arithmetic(term: T) -> T:
    def plain(part: Term) -> Term:
        return (part.step - part.zero) * part.scale if isinstance(part, OnGrid) else part

    return rewrite(term, plain)
