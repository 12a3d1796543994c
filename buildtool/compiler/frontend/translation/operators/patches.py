"""An image's windows as columns, and back: `unfold` and `fold` of torch.nn.functional."""

from __future__ import annotations

from collections.abc import Sequence

from buildtool.compiler.frontend.translation.builder import Builder, Tensor
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.ir.index import Index, IndexLike, as_index, ceil_divide, product, unflatten
from buildtool.compiler.ir.value import TRUE, Value, guarded, inside, where

Pair = Sequence[IndexLike]


class _Side:
    """The windows along the height or the width."""

    def __init__(self, *settings: IndexLike) -> None:
        self.length, self.size, self.dilation, self.padding, self.stride = map(as_index, settings)
        self.count = (self.length + 2 * self.padding - self.dilation * (self.size - 1) - 1) // self.stride + 1
        self.most_covering = ceil_divide(self.size, self.stride) if self.dilation.constant == 1 else self.size

    def covering(self, position: Index, number: Index) -> tuple[Index, Index, Value]:
        """One of the windows that may hold a position: which, at what tap, and whether it does."""
        padded = position + self.padding
        if self.dilation.constant == 1:
            window, tap = padded // self.stride - number, padded % self.stride + number * self.stride
            return window, tap, inside(window, self.count) & inside(tap, self.size)
        start = padded - number * self.dilation
        return start // self.stride, number, inside(start // self.stride, self.count) & inside(start % self.stride, 1)


def _sides(*pairs: Pair) -> list[_Side]:
    return [_Side(*(pair[axis] for pair in pairs)) for axis in (0, -1)]


@translates("im2col")
def im2col(b: Builder, x: Tensor, size: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Tensor:
    sides = _sides(x.shape[-2:], size, dilation, padding, stride)

    def element(*index: Index) -> Value:
        channel, *taps = unflatten(index[-2], [x.shape[-3], *(side.size for side in sides)])
        windows, source = unflatten(index[-1], [side.count for side in sides]), []
        present: Value = TRUE
        for side, window, tap in zip(sides, windows, taps, strict=True):
            source.append(window * side.stride + tap * side.dilation - side.padding)
            present &= TRUE if side.padding.constant == 0 else inside(source[-1], side.length)
        return where(present, guarded(x(*index[:-2], channel, *source), present), 0)

    return b.result(element)


@translates("col2im")
def col2im(b: Builder, x: Tensor, image: Pair, size: Pair, dilation: Pair, padding: Pair, stride: Pair) -> Tensor:
    """Each pixel gathers from its windows, so no two threads add to one."""
    down, across = _sides(image, size, dilation, padding, stride)

    def element(*index: Index) -> Value:
        def term(first: Index, second: Index) -> Value:
            row, row_tap, in_row = down.covering(index[-2], first)
            column, column_tap, in_column = across.covering(index[-1], second)
            tap = index[-3] * product([down.size, across.size]) + row_tap * across.size + column_tap
            present = in_row & in_column
            return where(present, guarded(x(*index[:-3], tap, row * across.count + column), present), 0)

        return b.reduce("max" if x.dtype == "bool" else "add", [down.most_covering, across.most_covering], term)

    return b.result(element)
