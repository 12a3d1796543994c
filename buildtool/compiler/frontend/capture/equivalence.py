"""Shows, without running them, that two graphs make the same calls at given sizes.

The same operators on the same operands in the same order give the same results, writes and random draws, whatever the
values. Only arithmetic on sizes and views that change nothing may differ. Anything in doubt counts as a difference.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import Node
from torch.fx.node import map_arg

from buildtool.compiler.frontend.capture.snapshots import bytes_of, is_dense
from buildtool.compiler.frontend.eager.graph_running import is_assert
from buildtool.compiler.frontend.torch_internals import OpOverload, expression_of, schema_of

aten = torch.ops.aten
Shape = tuple[int, ...]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LITERALS = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class _InDoubt(Exception):
    pass


@dataclass(frozen=True)
class _Value:
    """A tensor, or several, named by the input or the call that it comes from."""

    origin: Any
    shape: Shape = field(compare=False)


def make_same_calls(program: ExportedProgram, valid: ExportedProgram, inputs: Sequence[Shape]) -> bool:
    """The guards of `valid` must hold for these shapes of the inputs. Those of `program` need not.

    So every shape comes from `valid`: while the calls have been the same, their results have the same shapes.
    """
    shapes: list[Shape] = []
    try:
        shape_of = _shapes_in(valid, inputs)

        def recorded(_: int, node: Node) -> Shape:
            shapes.append(shape_of(node))
            return shapes[-1]

        theirs, ours = _calls(valid, inputs, recorded), _calls(program, inputs, lambda number, _: shapes[number])
        # Each call is compared before the shape of its result is asked for.
        return all(one == other for one, other in itertools.zip_longest(theirs, ours))
    except _InDoubt:
        return False


def _placeholders(program: ExportedProgram) -> Iterator[tuple[InputSpec, Node]]:
    return zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)


def _shapes_in(program: ExportedProgram, inputs: Sequence[Shape]) -> Callable[[Node], Shape]:
    nodes = [node for spec, node in _placeholders(program) if spec.kind == InputKind.USER_INPUT]
    symbols = {
        expression_of(traced): sympy.Integer(size)
        for node, shape in zip(nodes, inputs, strict=True)
        for traced, size in zip(node.meta["val"].shape, shape, strict=True)
        if isinstance(traced, torch.SymInt) and expression_of(traced).is_Symbol
    }

    @functools.cache
    def evaluated(expression: Any) -> int:
        if not (size := expression.xreplace(symbols)).is_Integer:
            raise _InDoubt  # it depends on data
        return int(size)

    def shape_of(node: Node) -> Shape:
        sizes = getattr(node.meta.get("val"), "shape", ())
        return tuple(size if isinstance(size, int) else evaluated(expression_of(size)) for size in sizes)

    if list(map(shape_of, nodes)) != list(inputs):
        raise _InDoubt
    return shape_of


def _calls(program: ExportedProgram, inputs: Sequence[Shape], shape_of: Callable[[int, Node], Shape]) -> Iterator[Any]:
    """Each call that makes or changes a tensor, and then what the graph returns."""
    values: dict[Node, Any] = {}
    given, numbers = enumerate(inputs), itertools.count()
    for spec, node in _placeholders(program):
        if spec.kind == InputKind.USER_INPUT:
            position, shape = next(given)
            values[node] = _Value(("input", position), shape)
        elif node.users:
            values[node] = _weight(program, spec, node)
    for node in program.graph.nodes:
        if node.op == "placeholder" or is_assert(node.target):
            continue
        args, kwargs = map_arg((node.args, node.kwargs), values.get)
        result = node.meta.get("val")
        if node.op == "output":
            yield _exact(args), [(spec.kind, spec.target) for spec in program.graph_signature.output_specs]
        elif node.op != "call_function":
            raise _InDoubt  # a nested graph
        elif isinstance(result, (*SYMBOLIC, int, float)):
            values[node] = _number(node.target, args, kwargs)
        elif not _is_plain(node.target):
            raise _InDoubt
        elif not kwargs and _changes_nothing(node.target, args):
            values[node] = args[0]
        else:
            args = _slice_of(*args) if node.target is aten.slice.Tensor and not kwargs else args
            kind = (result.dtype, result.dim()) if isinstance(result, torch.Tensor) else None
            yield node.target, _exact(args), {name: _exact(value) for name, value in kwargs.items()}, kind
            values[node] = _Value(number := next(numbers), shape_of(number, node))


def _weight(program: ExportedProgram, spec: InputSpec, node: Node) -> _Value:
    if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
        return _Value((spec.kind, spec.target), tuple(node.meta["val"].shape))
    # A constant may be made by the trace itself, so its name says nothing about its value.
    if spec.kind != InputKind.CONSTANT_TENSOR or not is_dense(tensor := program.constants[spec.target]):
        raise _InDoubt
    # One that the call does not copy may be a view of state, so equal values are not enough.
    is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
    content = hashlib.sha256(bytes_of(tensor).numpy()).digest() if is_literal else tensor.data_ptr()
    return _Value((spec.target, tensor.dtype, tensor.shape, tensor.stride(), content), tuple(tensor.shape))


def _is_plain(target: Any) -> bool:
    """A change of shape in place, as by `t_` or `out=`, would tell a tensor from a view of all of it."""
    if target in (operator.getitem, aten.detach_.default):
        return True
    if not isinstance(target, OpOverload) or any(each.is_out for each in schema_of(target).arguments):
        return False
    return torch.Tag.inplace_view not in target.tags


def _number(target: Any, args: Any, kwargs: Any) -> Any:
    if target is aten.sym_size.int and not kwargs:
        return args[0].shape[args[1]]
    if kwargs or isinstance(target, OpOverload) or not all(isinstance(each, int | float) for each in args):
        raise _InDoubt  # a stride, or a number that is read from data
    try:
        return target(*args)
    except (ArithmeticError, ValueError):
        raise _InDoubt from None


def _changes_nothing(target: Any, args: Any) -> bool:
    if target is aten.slice.Tensor:
        tensor, axis, kept = _slice_of(*args)
        return bool(kept == (0, tensor.shape[axis], 1))
    if target is aten.expand.default and len(args[1]) == len(args[0].shape):
        return all(new in (-1, old) for new, old in zip(args[1], args[0].shape, strict=True))
    if target in (aten.view.default, aten.reshape.default):
        return bool(tuple(args[1]) == args[0].shape)
    return target is aten.alias.default


def _slice_of(
    tensor: _Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> tuple[_Value, int, tuple[int, int, int]]:
    """One spelling for each slice, since torch spells those of a fixed size differently."""
    if step < 1 or not all(isinstance(each, int | None) for each in (start, end)):
        raise _InDoubt
    return tensor, axis % len(tensor.shape), slice(start, end, step).indices(tensor.shape[axis])


def _exact(argument: Any) -> Any:
    """Tells apart what `==` does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(argument, _Value):
        return argument
    if isinstance(argument, list | tuple):
        return tuple(map(_exact, argument))
    if not isinstance(argument, _LITERALS):
        raise _InDoubt
    return repr(argument)
