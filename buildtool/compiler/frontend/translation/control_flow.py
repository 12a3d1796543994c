"""`torch.cond`, `while_loop`, `scan` and their kin, as regions that the host skips or repeats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from buildtool.compiler.frontend.translation import counted_loops
from buildtool.compiler.frontend.translation.aliasing import Reference
from buildtool.compiler.frontend.translation.builder import OperatorCall, Tensor, Unsupported, element_as, filled
from buildtool.compiler.frontend.translation.counted_loops import at_turn
from buildtool.compiler.frontend.translation.dispatch import Dispatcher
from buildtool.compiler.frontend.translation.flex_attention import flex_attention
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.index import Index
from buildtool.compiler.ir.value import inside, where

Run = Callable[[Any, Sequence[Any]], Any]  # translates a subgraph on these operands


def _truth(dispatcher: Dispatcher, predicate: Any, negated: bool = False) -> Tensor:
    if isinstance(predicate, list | tuple):
        (predicate,) = predicate
    operand = predicate.read() if isinstance(predicate, Reference) else dispatcher.sizes.scalar(predicate)
    value = element_as(operand, "bool", [0] * getattr(operand, "rank", 0))
    return dispatcher.b.compute((), "bool", lambda: ~value if negated else value)


def _translated(dispatcher: Dispatcher, run: Run, graph: Any, operands: Sequence[Any]) -> Any:
    storages = [each.storage for each in operands if isinstance(each, Reference)]
    before = [storage.contents for storage in storages]
    with dispatcher.sizes.region():
        results = run(graph, operands)
    if any(storage.contents is not contents for storage, contents in zip(storages, before, strict=True)):
        raise Unsupported("a function that changes its operands in place; clone them, and return the new values")
    return results


def _assignments(variables: Sequence[Tensor], results: Sequence[Reference]) -> list[tuple[Tensor, Tensor]]:
    pairs = [(variable, result.read()) for variable, result in zip(variables, results, strict=True)]
    if any((variable.shape, variable.dtype) != (new.shape, new.dtype) for variable, new in pairs):
        raise Unsupported("results whose shapes depend on the path taken; pad them to one shape")
    return pairs


def _require_tensors(values: Sequence[Any]) -> None:
    if not all(isinstance(each, torch.Tensor) for each in values):
        raise Unsupported("results that are not tensors; carry a number as torch.tensor(n)")


def cond(dispatcher: Dispatcher, run: Run, traced: Sequence[Any], *arguments: Any) -> list[Reference]:
    predicate, if_true, if_false, operands = arguments
    _require_tensors(traced)
    b = dispatcher.b
    call = b.call = OperatorCall(dispatcher.origin)
    kinds = [dispatcher.type_of(each) for each in traced]
    variables = [b.variable(filled(kind.shape, kind.dtype, 0)) for kind in kinds]

    def branch(graph: Any) -> list[tuple[Tensor, Tensor]]:
        return _assignments(variables, _translated(dispatcher, run, graph, operands))

    for graph, negated in ((if_true, False), (if_false, True)):
        b.call = call
        b.region(b.variable(_truth(dispatcher, predicate, negated)), partial(branch, graph), repeats=False)
    return [Reference(fake, variable) for fake, variable in zip(traced, variables, strict=True)]


def while_loop(dispatcher: Dispatcher, run: Run, traced: Sequence[Any], *arguments: Any) -> list[Reference]:
    condition, body, carried, others = arguments
    _require_tensors(traced)
    b, call = dispatcher.b, OperatorCall(dispatcher.origin)
    first = _truth(dispatcher, _translated(dispatcher, run, condition, (*carried, *others)))
    b.call = call
    going, variables = b.variable(first), [b.variable(each.read()) for each in carried]

    def current() -> list[Reference]:
        return [Reference(fake, variable) for fake, variable in zip(traced, variables, strict=True)]

    def one_round() -> list[tuple[Tensor, Tensor]]:
        results = _translated(dispatcher, run, body, (*current(), *others))
        again = _truth(dispatcher, _translated(dispatcher, run, condition, (*results, *others)))
        return [*_assignments(variables, results), (going, again)]

    b.region(going, one_round, repeats=True)
    return current()


def _on_tensors(
    dispatcher: Dispatcher, run: Run, graph: Any, operands: Sequence[Tensor], others: Sequence[Any]
) -> list[Tensor]:
    fakes = (node.meta["val"] for node in graph.graph.find_nodes(op="placeholder"))
    references = [Reference(fake, operand) for fake, operand in zip(fakes, operands, strict=False)]
    return [each.read() for each in _translated(dispatcher, run, graph, (*references, *others))]


def scan(dispatcher: Dispatcher, run: Run, traced: Sequence[Any], *arguments: Any) -> list[Reference]:
    graph, carried, sequences, others = arguments
    _require_tensors(traced)
    dispatcher.b.call, xs = OperatorCall(dispatcher.origin), [each.read() for each in sequences]

    def step(turn: Index, *current: Tensor) -> list[Tensor]:
        return _on_tensors(dispatcher, run, graph, [*current, *(at_turn(x, turn) for x in xs)], others)

    results = counted_loops.scan(dispatcher.b, xs[0].shape[0], [each.read() for each in carried], step)
    return [Reference(fake, result) for fake, result in zip(traced, results, strict=True)]


def map_slices(dispatcher: Dispatcher, run: Run, traced: Sequence[Any], graph: Any, *operands: Any) -> list[Reference]:
    return scan(dispatcher, run, traced, graph, (), *operands)


def associative_scan(dispatcher: Dispatcher, run: Run, traced: Sequence[Any], *arguments: Any) -> list[Reference]:
    """In order, which takes the least work."""
    graph, sequences, others = arguments
    b, xs = dispatcher.b, [each.read() for each in sequences]
    b.call = OperatorCall(dispatcher.origin)

    def step(turn: Index, *before: Tensor) -> list[Tensor]:
        slices = [at_turn(x, turn) for x in xs]

        def chosen(own: Tensor, combined: Tensor) -> Tensor:
            return b.statistic(own.shape, own.dtype, lambda *i: where(inside(turn, 1), own(*i), combined(*i)))

        return 2 * list(map(chosen, slices, _on_tensors(dispatcher, run, graph, [*before, *slices], others)))

    first = [filled(x.shape[1:], dtypes.computed_as(x.dtype), 1) for x in xs]
    results = counted_loops.scan(b, xs[0].shape[0], first, step)[len(xs) :]
    return [Reference(fake, b.compute(x.shape, x.dtype, y)) for fake, x, y in zip(traced, xs, results, strict=True)]


def repeat(body: Any, count: int, carried: Sequence[Any], others: Sequence[Any], _: Any, kept: int) -> list[Any]:
    """A Python loop in a graph. The first `kept` results are the last turn's, and the others are stacked."""
    turns = []
    for turn in range(count):
        turns.append(body(turn, *carried, *others))
        carried = turns[-1][: len(carried)]
    return (
        [*turns[-1][:kept], *map(torch.stack, zip(*(each[kept:] for each in turns), strict=True))]
        if turns
        else [*carried]
    )


def python_loop(dispatcher: Dispatcher, run: Run, traced: Sequence[Any], *arguments: Any) -> list[Reference]:
    body, count, carried, others, changed, kept = arguments
    b, number = dispatcher.b, next(iter(body.graph.nodes)).meta["val"]
    b.call, storages = OperatorCall(dispatcher.origin), list(dict.fromkeys(others[at].storage for at in changed))
    first = [each.read() for each in carried]
    first += [filled(kind.shape, kind.dtype, 0) for kind in map(dispatcher.type_of, traced[len(carried) : kept])]

    def step(turn: Index, *current: Tensor) -> list[Tensor]:
        for storage, contents in zip(storages, current[kept:], strict=True):
            storage.contents = contents
        with dispatcher.sizes.region():
            dispatcher.sizes.learn_from_data(number, turn)
            references = (Reference(fake, value) for fake, value in zip(traced, current[: len(carried)], strict=False))
            results = [each.read() for each in run(body, (number, *references, *others))]
        return [*results[:kept], *(storage.contents for storage in storages), *results[kept:]]

    first += [storage.contents for storage in storages]
    results = counted_loops.scan(b, dispatcher.sizes.index(count), first, step)
    for storage in storages:
        storage.contents = results.pop(kept)
    return [Reference(fake, result) for fake, result in zip(traced, results, strict=True)]


CONTROL_FLOW: dict[str, Callable[..., list[Reference]]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "flex_attention": flex_attention,
    "map_impl": map_slices,
    "associative_scan": associative_scan,
}
