"""The index simplifier against Python's own integers."""

import itertools
import operator
import random

import pytest

from buildtool.compiler.ir.index import (
    Axis,
    Binary,
    Symbol,
    as_index,
    dense_strides,
    flatten,
    maximum,
    minimum,
    never_negative,
    unflatten,
)
from buildtool.compiler.ir.value import FALSE, TRUE, const, non_negative

BATCH, SEQ = Symbol("batch", 1, 3, 1), Symbol("seq", 4, 8, 4)
AXES = Axis("i", BATCH.index * SEQ), Axis("j", SEQ.index + 1), Axis("lane", as_index(4))
POINTS = [
    {"batch": batch, "seq": seq, "i": i, "j": j, "lane": lane}
    for batch, seq in itertools.product((1, 3), (4, 8))
    for i, j, lane in itertools.product({0, 1, 3, seq % (batch * seq), batch * seq - 1}, (0, 2, seq), (0, 3))
]


def evaluate(index, point):
    result = 0
    for monomial, term in index.terms:
        for atom in monomial:
            if isinstance(atom, Binary):
                function = {"div": operator.floordiv, "mod": operator.mod, "min": min, "max": max}[atom.op]
                term *= function(evaluate(atom.left, point), evaluate(atom.right, point))
            else:
                term *= point[atom.name]
        result += term
    return result


def random_index(rng, depth):
    """An index, and its value at every point as plain arithmetic gives it."""
    if depth == 0:
        atom = rng.choice((*AXES, *AXES, BATCH, SEQ, None))
        number = rng.randint(-9, 9)
        return (atom.index, [p[atom.name] for p in POINTS]) if atom else (as_index(number), [number] * len(POINTS))
    left, lefts = random_index(rng, depth - 1)
    kind = rng.choice("++-**//%%<>")
    if kind in "*/%":
        right = rng.choice((*map(as_index, (2, 3, 4, 8, 16)), SEQ.index, SEQ.index + 1, SEQ.index * 4, BATCH.index))
        rights = [evaluate(right, point) for point in POINTS]
    else:
        right, rights = random_index(rng, rng.randrange(depth))
    plain = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv, "%": operator.mod}
    symbolic = (plain | {"<": minimum, ">": maximum})[kind]
    return symbolic(left, right), list(map((plain | {"<": min, ">": max})[kind], lefts, rights))


@pytest.mark.parametrize("seed", range(3))
def test_simplifying_keeps_every_value_and_proves_nothing_false(seed):
    rng = random.Random(seed)
    for _ in range(500):
        index, expected = random_index(rng, rng.randint(1, 5))
        for simplified in (index, flatten([index], [as_index(1)])):
            assert [evaluate(simplified, point) for point in POINTS] == expected, simplified
        assert index.bounds[0] <= min(expected) <= max(expected) <= index.bounds[1], index
        assert min(expected) >= 0 or not never_negative(index), index
        sign = non_negative(index)
        found = [sign is TRUE or (sign is not FALSE and evaluate(sign.index, point) >= 0) for point in POINTS]
        assert found == [value >= 0 for value in expected], index


def test_a_reshape_and_its_inverse_leave_no_division():
    shape = (BATCH.index, SEQ.index + 1, as_index(12), as_index(64))
    position = Axis("position", BATCH.index * (SEQ.index + 1) * 768)
    assert flatten(unflatten(position, shape), dense_strides(shape)) is position.index
    axes = [Axis(name, extent).index for name, extent in zip("abcd", shape, strict=True)]
    assert list(unflatten(flatten(axes, dense_strides(shape)), shape)) == axes


def test_constants_are_told_apart_by_their_bits():
    assert const(0.0, "float32") is not const(-0.0, "float32")
    assert const(1, "int64") is not const(True, "bool")
    assert const(float("nan"), "float32") is const(float("nan"), "float32")
