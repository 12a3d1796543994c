"""Producer-consumer fusion: computes a buffer's elements where they are read, if that is cheaper than storing them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from buildtool.compiler.ir.index import ONE, ZERO, Axis, Indirect, product
from buildtool.compiler.ir.kernel import LONGEST_HELD_ROW, Body, Loop, Store, enclosing, row_depths
from buildtool.compiler.ir.loop_program import LoopNest, LoopProgram
from buildtool.compiler.ir.ranges import points, typical
from buildtool.compiler.ir.term import Term, find, walk
from buildtool.compiler.ir.value import COSTLY, TRUE, Apply, Formula, Load, Reduce, inline
from buildtool.compiler.ir.weight_formats import Dequantised

_LARGEST_BODY = 600  # terms
_MOST_REPEATED_OPERATIONS = 8
_FEW_ROWS, _LONG_ROW, _MANY_TERMS = 128, 1 << 14, 4
_ROW_PASSES = 3  # a norm reads its row for the mean, the variance and the result


def inline_producers(program: LoopProgram, into_rows: bool = False, into_blocks: bool = False) -> None:
    """Works backwards, so that a producer is judged by the kernels that its readers have already become.

    `into_rows` also accepts computing a cheap element once for each pass of a row kernel, and `into_blocks` a vector
    once for each of a GPU's blocks.
    """
    position = {nest: number for number, nest in enumerate(program.nests)}
    readers: dict[str, dict[LoopNest, None]] = defaultdict(dict)
    overwritten: dict[str, list[int]] = defaultdict(list)
    for nest in program.nests:
        for name in nest.body.buffers_read:
            readers[name][nest] = None
        for name in nest.body.buffers_written - program.whole:
            overwritten[name].append(position[nest])

    for producer in reversed(program.nests):
        if (formula := _formula(program, producer.body)) is None:
            continue
        name = producer.body.stores[0].buffer
        consumers = list(readers[name])
        last = max((position[consumer] for consumer in consumers), default=0)
        if any(position[producer] < at <= last for read in formula.buffers_read for at in overwritten[read]):
            continue
        if into_blocks and len(consumers) == 1 and _is_shared_vector(name, formula, consumers[0].body):
            bodies: list[Body] | None = [inline(consumers[0].body, {name: formula})]
        else:
            is_shared = [
                len(readers[read]) > 1 for read in formula.buffers_read if _is_as_large(program, read, formula)
            ]
            bodies = _inlined(program, name, formula, consumers, into_rows, is_shared == [True])
        if bodies is None and len(consumers) > 1 and find(Reduce, formula):
            consumers = [min(consumers, key=position.__getitem__)]
            bodies = _kept_in_rows(program, producer.body, formula, consumers[0])
        if bodies is None or any(sum(1 for _ in walk(body)) > _LARGEST_BODY for body in bodies):
            continue
        for consumer, body in zip(consumers, bodies, strict=True):
            consumer.body = body
            anchored = not isinstance(body, Loop)
            origins = consumer.origins + producer.origins if anchored else producer.origins + consumer.origins
            consumer.origins = tuple(dict.fromkeys(origins))
        for read in formula.buffers_read:
            del readers[read][producer]
            readers[read].update({consumer: None for consumer in consumers if read in consumer.body.buffers_read})
        del position[producer]
    program.nests = list(position)


def _formula(program: LoopProgram, body: Body) -> Formula | None:
    """The buffer that a nest fills, if it fills only one and plainly."""
    if not isinstance(body, Loop) or len(body.stores) != 1 or body.stores[0].buffer not in program.whole:
        return None
    store = body.stores[0]
    shape = program.buffers[store.buffer].shape
    axes = [
        Axis(f"unit{number}", ONE) if extent is ONE else index.atom
        for number, (index, extent) in enumerate(zip(store.index, shape, strict=True))
    ]
    return Formula(tuple(axes), store.value) if all(isinstance(axis, Axis) for axis in axes) else None  # type: ignore[arg-type]


def _inlined(
    program: LoopProgram, name: str, formula: Formula, consumers: list[LoopNest], into_rows: bool, rereads: bool = False
) -> list[Body] | None:
    """`rereads` says that the formula has one large input, which is stored in any case."""
    if any(name in operand.buffers_read for consumer in consumers for operand in consumer.body.operands):
        return None
    elements = max(points(formula.axes), 1)
    reads = [read for consumer in consumers for read in _reads(consumer.body, name)]
    loops = [around for _, around in reads]
    repeats = sum(points(around) for around in loops) / elements
    if find(Dequantised, formula) and not find(Reduce, formula):  # decoding an element alone is slow
        return None
    if find(Reduce, formula):
        worthwhile = repeats <= 1 and len(loops) <= 1
        worthwhile = worthwhile and all(_takes_reduction(program, x.body, formula, *reads[0]) for x in consumers)
    else:
        operations = [part.op for part in find(Apply, formula)]
        cheap = _are_cheap(operations)
        spreads = all(2 * typical(program.buffers[read].elements) <= elements for read in formula.buffers_read)
        in_rows = into_rows and len(consumers) == 1 and repeats <= _ROW_PASSES and bool(find(Reduce, consumers[0].body))
        selected = repeats <= 2 and all(load.guard is not TRUE for load, _ in reads)  # one side of a concatenation
        looks_up_rows = not operations and all(
            at.free_axes.isdisjoint(formula.axes[-1:]) for at in find(Indirect, formula)
        )
        rereads = rereads and repeats <= len(reads) <= _ROW_PASSES and all(x.body.is_parallel_loop for x in consumers)
        rereads = rereads and all(
            x.index == tuple(a.index for a in formula.axes)
            for x in find(Load, formula)
            if _is_as_large(program, x.buffer, formula)
        )
        again = in_rows or selected or rereads or (spreads and len(find(Load, formula)) <= 1)
        worthwhile = repeats <= 1 or (cheap and again) or (looks_up_rows and bool(find(Indirect, formula)))
    if not worthwhile:
        return None
    bodies = [inline(consumer.body, {name: formula}) for consumer in consumers]
    # A GPU gives each row of a kernel to one block, so its reductions must agree on what a row is.
    return bodies if all(len(row_depths(body)) <= 1 for body in bodies) else None


def _is_as_large(program: LoopProgram, name: str, formula: Formula) -> bool:
    return 2 * typical(program.buffers[name].elements) > points(formula.axes)


def _kept_in_rows(program: LoopProgram, producer: Body, formula: Formula, first: LoopNest) -> list[Body] | None:
    """Its first reader computes a row's statistic, and also stores it, as a norm does for its backward pass."""
    (store,), body = producer.stores, first.body
    reads = [read for read, loops in _reads(body, store.buffer) if len(loops) == len(body.axes) - 1]
    if len(reads) != 1 or reads[0].guard is not TRUE or store.buffer in program.pinned:
        return None
    covers = {at.atom for at in reads[0].index if at is not ZERO} == set(body.axes[:-1])
    covers = covers and all(
        isinstance(at.atom, Axis) and at.atom.extent is n
        for at, n in zip(reads[0].index, formula.shape, strict=True)
        if n is not ONE
    )
    if not covers or not (bodies := _inlined(program, store.buffer, formula, [first], False)):
        return None
    kept = Store(store.buffer, reads[0].index, formula(*reads[0].index), TRUE, "set")
    return [bodies[0].with_stores((*bodies[0].stores, kept))]


def _are_cheap(operations: list[str]) -> bool:
    return COSTLY.isdisjoint(operations) and len(operations) <= _MOST_REPEATED_OPERATIONS


def _is_shared_vector(name: str, formula: Formula, body: Body) -> bool:
    """Whether every row of the kernel sums over all of it, as a matrix times a normalised vector does."""
    length = product(formula.shape).constant
    if not body.is_parallel_loop or length is None or length > LONGEST_HELD_ROW:
        return False
    own = find(Reduce, formula)
    return (
        _are_cheap([part.op for part in find(Apply, formula) if not part.free_axes.isdisjoint(formula.axes)])
        and all(not each.free_axes and product(axis.extent for axis in each.axes).bounds[1] <= length for each in own)
        and row_depths(body) == {len(body.axes)}
        and all(
            load.guard is TRUE and load.free_axes.isdisjoint(body.axes) and points(tuple(load.free_axes)) == length
            for load, _ in _reads(body, name)
        )
    )


def _reads(body: Body, name: str) -> Iterator[tuple[Load, tuple[Axis, ...]]]:
    """Each distinct load of a buffer, with the loops that it stays inside once it is hoisted as far as it can be."""
    seen: set[Term] = set()

    def visit(term: Term, loops: tuple[Axis, ...]) -> Iterator[tuple[Load, tuple[Axis, ...]]]:
        if name in term.buffers_read and term not in seen:
            seen.add(term)
            loops = enclosing(loops, term) if isinstance(body, Loop) else loops
            if isinstance(term, Load) and term.buffer == name:
                yield term, loops
            for child in term.children:
                yield from visit(child, loops + term.binds)

    for store in body.stores:
        yield from visit(store, body.axes)
    for value, loops in body.inner_values:
        yield from visit(value, loops)


def _takes_reduction(program: LoopProgram, body: Body, formula: Formula, read: Load, loops: tuple[Axis, ...]) -> bool:
    if not body.is_parallel_loop or not set(loops) <= set(body.axes):
        return False
    reductions = find(Reduce, formula)
    # Each row goes to one thread or block, which for a few long ones pays only if it saves a pass over them.
    row, longest = points(body.axes[len(loops) :]), max(points(each.axes) for each in reductions)
    if points(loops) < _FEW_ROWS and row > max(_LONG_ROW, 4 * longest):
        return False
    if not loops or loops != body.axes or longest < _MANY_TERMS:
        return True
    # Vectors or threads run along the last axis, so a window must not lose its contiguous loads to a transposition.
    offsets = [program.offset(each) for each in find(Load, *reductions)]
    along = [
        at for axis, at in zip(formula.axes, read.index, strict=True) if any(x.stride(axis) is ONE for x in offsets)
    ]
    return not along or any(loops[-1] in at.free_axes for at in along)
