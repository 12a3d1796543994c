"""Epilogue fusion and horizontal fusion, which both move a nest up into an earlier one."""

from __future__ import annotations

from collections.abc import Sequence

from buildtool.compiler.ir.index import ONE, Axis, Index, as_index, first_step, product, unflatten
from buildtool.compiler.ir.kernel import LONGEST_HELD_ROW, RUN, Body, Gemm, Loop, Store, row_depths
from buildtool.compiler.ir.loop_program import LoopNest, LoopProgram
from buildtool.compiler.ir.ranges import points, typical
from buildtool.compiler.ir.term import find, substitute, walk
from buildtool.compiler.ir.value import TRUE, Load, Reduce, inside, replace_terms
from buildtool.compiler.ir.weight_formats import Dequantised

_LARGEST_BODY = 900  # terms
_SMALL = 1 << 14  # points: so little work that starting it is most of its cost
_FAR = 16  # elements, from one store to the next
_SIBLING_REACH = 8  # nests; moving further would keep buffers alive, unless a nest reads only weights


def attach_epilogues(program: LoopProgram, on_gpu: bool = False) -> None:
    """On a GPU, one row kernel may also follow another, as quantisation follows a norm, and a GEMM sum its columns."""
    kept: list[LoopNest] = []
    last_writer: dict[str, int] = {}
    for nest in program.nests:
        at = max((last_writer.get(name, -1) for name in nest.body.buffers_read), default=-1)
        moved = _as_further_passes if on_gpu and row_depths(nest.body) else _as_epilogue
        is_free = at >= 0 and not nest.step and _may_pass(nest, kept[at + 1 :])
        stores = moved(program, kept[at].body, nest.body) if is_free else None
        if stores and _transposes(program, kept[at].body, stores, gemms_can=on_gpu):
            stores = None
        stores = stores or (_as_run_sums(program, kept[at].body, nest.body) if is_free and on_gpu else None)
        is_safe = stores is not None and all(_stays_clear(kept[at].body, store) for store in stores)
        if stores is None or not is_safe or not _absorb(kept[at], nest, _followed_by(kept[at].body, stores)):
            at = len(kept)
            kept.append(nest)
        last_writer.update(dict.fromkeys(nest.body.buffers_written, at))
    program.nests = kept
    drop_dead_stores(program)


def merge_siblings(program: LoopProgram, any_shape: bool = False) -> None:
    """Small independent nests, such as index checks, share a launch. Without `any_shape` their axes must match."""
    kept: list[LoopNest] = []
    for nest in program.nests:
        is_free = any_shape and all(program.buffers[name].role == "weight" for name in nest.body.buffers_read)
        reachable = kept if is_free else kept[-_SIBLING_REACH:]
        if points(nest.body.axes) <= _SMALL:
            is_joined = _join_sibling(nest, reachable, any_shape)
        else:
            is_joined = bool(kept) and _share_input(program, nest.body, kept[-1].body)
            is_joined = is_joined and _join_sibling(nest, kept[-1:], False)
        if not is_joined and not _join_reduction(program, nest, kept[-_SIBLING_REACH:]):
            kept.append(nest)
    program.nests = kept


def _share_input(program: LoopProgram, body: Body, other: Body) -> bool:
    """Whether both read one large tensor, as the two parts of a complex product do."""
    shared = body.buffers_read & other.buffers_read
    return any(4 * typical(program.buffers[name].elements) >= points(body.axes) for name in shared)


def _join_reduction(program: LoopProgram, nest: LoopNest, earlier: list[LoopNest]) -> bool:
    """Reductions of the same shape share a launch if they are small, or if one pass over a tensor then serves both."""

    def form(body: Body) -> object:
        reductions = find(Reduce, body)
        is_plain = body.is_parallel_loop and row_depths(body) == {len(body.axes)}
        is_plain = is_plain and all(
            program.buffers[x].role != "weight" for each in reductions for x in each.buffers_read
        )
        return is_plain and (_shape(body), {tuple(axis.extent for axis in each.axes) for each in reductions})

    if not (mine := form(nest.body)):
        return False
    is_small = points(nest.body.axes) * max(points(each.axes) for each in find(Reduce, nest.body)) <= 8 * _SMALL
    large = {name for name in nest.body.buffers_read if typical(program.buffers[name].elements) > 8 * _SMALL}
    for other in reversed(earlier):
        if not _may_pass(nest, [other]) or nest.body.buffers_read & other.body.buffers_written:
            return False
        if (is_small or large & other.body.buffers_read) and form(other.body) == mine:
            return _absorb(other, nest, _followed_by(other.body, _over_axes_of(other.body, nest.body)))
    return False


def _join_sibling(nest: LoopNest, earlier: list[LoopNest], any_shape: bool) -> bool:
    for other in reversed(earlier):
        if not _may_pass(nest, [other]) or nest.body.buffers_read & other.body.buffers_written:
            return False
        if _is_pointwise(nest.body) and _is_pointwise(other.body) and _shape(nest.body) == _shape(other.body):
            return _absorb(other, nest, _followed_by(other.body, _over_axes_of(other.body, nest.body)))
        if any_shape and (mine := _flat_points(nest.body)) and (theirs := _flat_points(other.body)):
            position = Axis("position", as_index(max(mine, theirs)))
            first, second = _flattened(other.body, position), _flattened(nest.body, position)
            return _absorb(
                other, nest, Loop((position,), first.collides or second.collides, first.stores + second.stores)
            )
    return False


def _shape(body: Body) -> list[Index]:
    return [axis.extent for axis in body.axes]


def _over_axes_of(host: Body, guest: Body) -> list[Store]:
    bindings = {mine: theirs.index for mine, theirs in zip(guest.axes, host.axes, strict=True)}
    return [substitute(store, bindings) for store in guest.stores]


def _followed_by(body: Body, stores: Sequence[Store]) -> Body:
    return body.with_stores((*body.stores, *stores))


def _flat_points(body: Body) -> int | None:
    """How many points a small nest of plain stores has, if that is known."""
    count = product(_shape(body)).constant
    plain = isinstance(body, Loop) and all(store.combine == "set" for store in body.stores) and not find(Reduce, body)
    return count if plain and count and count <= _SMALL else None


def _flattened(body: Body, position: Axis) -> Loop:
    """The points beyond the nest's own repeat its loads, and store nothing."""
    assert isinstance(body, Loop)
    shape = _shape(body)
    bindings = dict(zip(body.axes, unflatten(position.index % product(shape), shape), strict=True))
    stores = (substitute(store, bindings) for store in body.stores)
    real = inside(position, product(shape))
    return Loop((position,), body.collides, tuple(store.with_field("guard", store.guard & real) for store in stores))


def drop_dead_stores(program: LoopProgram) -> None:
    needed = set(program.pinned)
    kept = []
    for nest in reversed(program.nests):
        stores = tuple(s for s in nest.body.stores if s.buffer in needed or program.buffers[s.buffer].role != "scratch")
        if stores or nest.step:
            nest.body = nest.body.with_stores(stores)
            needed |= nest.body.buffers_read
            kept.append(nest)
    program.nests = kept[::-1]


def _is_pointwise(body: Body) -> bool:
    return body.is_parallel_loop and not find(Reduce, body)


def _may_pass(nest: LoopNest, others: Sequence[LoopNest]) -> bool:
    """Whether none of the others touches what the nest writes."""
    if nest.step or any(other.step for other in others):
        return False
    written = nest.body.buffers_written
    return all(written.isdisjoint(other.body.buffers_touched) for other in others)


def _stays_clear(body: Body, store: Store) -> bool:
    """Whether the body leaves alone what the store writes. It may write other columns of the same rows."""
    if store.buffer not in body.buffers_touched:
        return True
    if store.buffer in body.buffers_read or not body.is_parallel_loop:
        return False

    def is_beside(other: Store) -> bool:
        pairs = zip(store.index, other.index, strict=True)
        return any(None not in (mine.constant, theirs.constant) and mine is not theirs for mine, theirs in pairs)

    return all(is_beside(other) for other in body.stores if other.buffer == store.buffer)


def _absorb(host: LoopNest, guest: LoopNest, body: Body) -> bool:
    if sum(1 for _ in walk(body)) > _LARGEST_BODY:
        return False
    host.body, host.origins = body, tuple(dict.fromkeys(host.origins + guest.origins))
    return True


def _as_epilogue(program: LoopProgram, producer: Body, consumer: Body) -> list[Store] | None:
    """The consumer's stores over the producer's axes, if it reads each element that the producer makes just once."""
    made = {store.buffer: store for store in producer.stores}
    loads = [part for part in find(Load, consumer) if part.buffer in made]
    if not _is_pointwise(consumer) or not all(part.buffer in program.whole and part.guard is TRUE for part in loads):
        return None
    order = _dense_order(consumer.axes, program.offset(loads[0]), program.buffers[loads[0].buffer].elements)
    if order is None:
        return None
    position = unflatten(program.offset(made[loads[0].buffer]), [axis.extent for axis in order])
    bindings = dict(zip(order, position, strict=True))
    results = {}
    for part in loads:
        moved = substitute(part, bindings)
        same_place = program.offset(part) is program.offset(loads[0]) and part.buffer == loads[0].buffer
        if not same_place and program.offset(moved) is not program.offset(made[part.buffer]):
            return None
        results[moved] = made[part.buffer].value
    stores = (replace_terms(substitute(store, bindings), results) for store in consumer.stores)
    # The producer may have points that make no element, as a grouped GEMM does.
    return [store.with_field("guard", store.guard & made[loads[0].buffer].guard) for store in stores]


def _transposes(program: LoopProgram, producer: Body, stores: Sequence[Store], gemms_can: bool) -> bool:
    """Whether many results would be stored one by one, where a kernel of their own would move them by tiles."""
    if not (_is_pointwise(producer) or type(producer) is Gemm) or points(producer.axes) <= 8 * _SMALL:
        return False
    offsets = [program.offset(store) for store in stores]
    if type(producer) is Gemm and gemms_can:  # along either side of its tile
        return not all(any(first_step(at, side) is ONE for side in producer.axes[1:]) for at in offsets)
    return any((step := offset.stride(producer.axes[-1])) and typical(step) >= _FAR for offset in offsets)


def _as_run_sums(program: LoopProgram, producer: Body, consumer: Body) -> list[Store] | None:
    """The consumer's store over a GEMM's axes, if it sums a function of each run of that GEMM's columns."""
    if type(producer) is not Gemm or isinstance(producer.right, Dequantised) or producer.group.extent is not ONE:
        return None
    match consumer, find(Load, consumer):
        case Loop((run, row), False, (Store(value=Reduce("add", (within,), term)) as store,)), [element]:
            made = next(each for each in producer.stores if each.buffer == element.buffer)
        case _:
            return None
    width, is_plain = producer.column.extent, element.buffer in program.whole and made.guard is element.guard is TRUE
    is_runs = (within.extent.constant, run.extent * RUN, row.extent) == (RUN, width, producer.row.extent)
    is_runs = is_runs and program.offset(element) is row.index * width + run.index * RUN + within
    term = replace_terms(term, {element: made.value})
    if not (is_plain and is_runs and program.offset(made) is producer.row.index * width + producer.column):
        return None
    if not term.free_axes.isdisjoint((run, row, within)) or store.index != (run.index, row.index):
        return None
    if store.buffer not in program.whole or program.buffers[store.buffer].dtype != "float32" or term.dtype != "float32":
        return None
    if not any(isinstance(x.body, Gemm) and x.body.left.buffer == element.buffer for x in program.nests):
        return None  # it is not a norm's, and the GEMM might be left with no tile to store
    program.whole.remove(store.buffer)
    return [Store(store.buffer, (producer.column.index // RUN, producer.row.index), term, TRUE, "sum")]


def _as_further_passes(program: LoopProgram, producer: Body, consumer: Body) -> list[Store] | None:
    """The consumer's stores over the producer's axes, if both reduce the same short rows."""
    shape = _shape(producer)
    if (
        not all(body.is_parallel_loop for body in (producer, consumer))
        or shape != _shape(consumer)
        or not row_depths(producer) == row_depths(consumer) == {len(shape) - 1}
        or shape[-1].bounds[1] > LONGEST_HELD_ROW
    ):
        return None
    stores, column = _over_axes_of(producer, consumer), producer.axes[-1]
    made, results = {store.buffer: store for store in producer.stores}, {}
    for part in (part for part in find(Load, *stores) if part.buffer in made):
        along = part.free_axes - set(producer.axes[:-1])
        places = ({column: axis.index} for axis in along if axis.extent is column.extent)
        written = (substitute(made[part.buffer], place) for place in places)
        store = next((store for store in written if program.offset(store) is program.offset(part)), None)
        if store is None or part.buffer not in program.whole or part.guard is not TRUE:
            return None
        results[part] = store.value
    stores = [replace_terms(store, results) for store in stores]
    return stores if row_depths(producer.with_stores(tuple(stores))) == row_depths(producer) else None


def _dense_order(axes: Sequence[Axis], offset: Index, elements: Index) -> list[Axis] | None:
    """The axes from outermost to innermost, if `offset` counts through exactly `elements` with them."""
    order: list[Axis] = []
    step = ONE
    while len(order) < len(axes):
        inner = next((axis for axis in axes if axis not in order and offset.stride(axis) is step), None)
        if inner is None:
            return None
        order.insert(0, inner)
        offset, step = offset - step * inner, step * inner.extent
    return order if step is elements and offset.constant == 0 else None
