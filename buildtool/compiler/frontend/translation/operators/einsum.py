"""Einstein summation, as matmuls of views. Torch's own decomposition drops each axis that is 1 in the example."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from buildtool.compiler.frontend.translation.builder import Builder, Tensor, element_as, view
from buildtool.compiler.frontend.translation.operators.matmuls import batched_matmul
from buildtool.compiler.frontend.translation.operators.registry import translates
from buildtool.compiler.frontend.translation.operators.views import reshaped
from buildtool.compiler.ir.index import ONE, ZERO, Index, product, unflatten
from buildtool.compiler.ir.value import Value

Label = str | int  # a letter, or an axis of the ellipsis, counted from its end


@dataclass(frozen=True)
class _Factor:
    tensor: Tensor
    labels: Sequence[Label]

    @property
    def extents(self) -> dict[Label, Index]:
        return {label: size for label, size in zip(self.labels, self.tensor.shape, strict=True) if size is not ONE}

    def at(self, index: Mapping[Label, Index]) -> Value:
        return self.tensor(*(index[label] if label in self.extents else ZERO for label in self.labels))

    def grouped(self, groups: Sequence[Sequence[Label]]) -> Tensor:
        """With one dimension for each group of labels."""
        shapes = [[self.extents[label] for label in group] for group in groups]

        def element(*index: Index) -> Value:
            places = (at for flat, shape in zip(index, shapes, strict=True) for at in shape and unflatten(flat, shape))
            return self.at(dict(zip((label for group in groups for label in group), places, strict=True)))

        return view(self.tensor, list(map(product, shapes)), element)


def _labels(subscripts: str, rank: int) -> list[Label]:
    before, _, after = subscripts.partition("...")
    return [*before, *range(len(before + after) - rank, 0), *after]


def _summed(b: Builder, factor: _Factor, needed: Collection[Label]) -> _Factor:
    kept = {label: size for label, size in factor.extents.items() if label in needed}
    others = {label: size for label, size in factor.extents.items() if label not in needed}
    if not others:
        return factor

    def element(*index: Index) -> Value:
        return b.reduce(
            "add", [*others.values()], lambda *r: factor.at(dict(zip(kept | others, index + r, strict=True)))
        )

    return _Factor(b.compute([*kept.values()], b.dtype, element), [*kept])


def _contracted(b: Builder, left: _Factor, right: _Factor, needed: Collection[Label]) -> _Factor:
    left, right = _summed(b, left, {*needed, *right.extents}), _summed(b, right, {*needed, *left.extents})
    extents, shared = left.extents | right.extents, [label for label in left.extents if label in right.extents]
    if not (depth := [label for label in shared if label not in needed]):

        def element(*index: Index) -> Value:
            named = dict(zip(extents, index, strict=True))
            return left.at(named) * right.at(named)

        return _Factor(b.compute([*extents.values()], b.dtype, element), [*extents])
    batch = [label for label in shared if label in needed]
    rows, columns = ([label for label in side.extents if label not in shared] for side in (left, right))
    leading = [[label] for label in batch]
    result = batched_matmul(b, left.grouped([*leading, rows, depth]), right.grouped([*leading, depth, columns]))
    labels = [*batch, *rows, *columns]
    return _Factor(reshaped(result, [extents[label] for label in labels]), labels)


@translates("einsum")
def einsum(b: Builder, equation: str, operands: Sequence[Tensor], path: Sequence[int] | None = None) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    once = sorted(letter for letter, count in Counter(inputs).items() if count == 1 and letter.isalpha())
    result = _labels(output if arrow else "..." + "".join(once), len(b.shape))
    factors = []
    for x, subscripts in zip(operands, inputs.split(","), strict=True):
        alike = x if x.dtype == b.dtype else b.compute(x.shape, b.dtype, lambda *i, x=x: element_as(x, b.dtype, i))
        factors.append(_Factor(alike, _labels(subscripts, x.rank)))
    while len(factors) > 1:
        first, second = sorted(path[:2]) if path else (0, 1)
        right, left = factors.pop(second), factors.pop(first)
        needed = {*result, *(label for factor in factors for label in factor.extents)}
        factors.insert(len(factors) if path else 0, _contracted(b, left, right, needed))
        path = path and path[2:]
    last = _summed(b, factors[0], result)
    return view(last.tensor, b.shape, lambda *i: last.at(dict(zip(result, i, strict=True))))
