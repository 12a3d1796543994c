"""The IR as text, for `--dump-ir`, the verifier's errors and tests. docs/architecture.md explains the notation."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import singledispatch
from typing import Any

from buildtool.compiler.ir.graph import Compute, Count, Function, Node, Origin, Region, Result, Source, Write
from buildtool.compiler.ir.index import Atom, Axis, Binary, Index, Indirect, Shape, as_index, dense_strides, spell_index
from buildtool.compiler.ir.kernel import Body, Kernel, PagedDecode, Store
from buildtool.compiler.ir.loop_program import LoopNest, LoopProgram
from buildtool.compiler.ir.program import Buffer, EntryPoint, Launch, Leave, Opening, Program, Step
from buildtool.compiler.ir.term import Term, deep_recursion, walk
from buildtool.compiler.ir.value import TRUE, Apply, Const, Formula, FromIndex, Load, NonNegative, Reduce, Slot, Value
from buildtool.compiler.ir.weight_formats import Dequantised

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "shift_left": "<<", "shift_right": ">>"}
_REDUCTIONS = {"add": "sum", "mul": "prod"}
_LONGEST_REPEATED, _LONGEST_INLINE = 24, 88  # characters; a longer expression gets a name


@deep_recursion()
def show(item: Any) -> str:
    """A function of the graph, a loop program, a program, or a part of one."""
    return "\n".join(_lines(item))


class _Expressions:
    """Writes the expressions of one statement. Those that are shared or long are named, on lines of their own."""

    def __init__(self, roots: Sequence[Term], loops: Iterable[Axis] = ()) -> None:
        self._uses = Counter([*roots, *(child for term in walk(*roots) for child in term.children)])
        self._roots = {getattr(root, "value", root) for root in roots}  # each has a line of its own already
        self._loops, self._texts, self._count = set(loops), dict[Term, str](), 0
        self._pending: list[str] = []

    def statement(self, text: str) -> list[str]:
        lines, self._pending = [*self._pending, text], []
        return lines

    def __call__(self, item: Any) -> str:
        if isinstance(item, tuple):
            return f"({self._each(item)})"
        if not isinstance(item, Term):
            return repr(item if len(str(item)) < _LONGEST_INLINE else f"{str(item)[:_LONGEST_REPEATED]}...")
        if item not in self._texts:
            text = self._spell(item)
            longest = (
                _LONGEST_REPEATED if self._uses[item] > 1 else math.inf if item in self._roots else _LONGEST_INLINE
            )
            if len(text) > longest and isinstance(item, Apply | Reduce | Load | Binary | Indirect):
                inner = sorted(axis.name for axis in item.free_axes - self._loops)
                name = f"t{self._count}" + f"({', '.join(inner)})" * bool(inner)
                self._pending.append(f"{name} = {_bare(text)}")
                text, self._count = name, self._count + 1
            self._texts[item] = text
        return self._texts[item]

    def _each(self, items: Iterable[Any]) -> str:
        return ", ".join(_bare(self(item)) if isinstance(item, Term) else self(item) for item in items)

    def assignment(self, buffer: str, store: Store | Write) -> str:
        sign = {"set": "=", "add": "+=", "max": "max=", "sum": "= sum of"}[store.combine]
        guard = f" if {_bare(self(store.guard))}" if store.guard is not TRUE else ""
        return f"{_name(buffer)}[{self._each(store.index)}] {sign} {_bare(self(store.value))}{guard}"

    def _spell(self, term: Term) -> str:
        match term:
            case Index():
                text = spell_index(term, self, "*")
                return text if term.atom or term.constant is not None else f"({text})"
            case Binary("min" | "max" as op, left, right):
                return f"{op}({self._each((left, right))})"
            case Binary(op, left, right):
                return f"({self(left)} {'//' if op == 'div' else '%'} {self(right)})"
            case Indirect(value, extent):
                return f"clamp({self._each((value, extent))})"
            case Atom() | Slot():
                return str(vars(term)["name"])
            case Const(value, dtype):
                return f"{value:.7g}" if dtype == "float32" else repr(value)
            case FromIndex(index):
                return self(index)
            case NonNegative(index):
                return f"({_bare(self(index))} >= 0)"
            case Load(buffer, _, index, guard):
                element = f"{_name(buffer)}[{self._each(index)}]"
                return element if guard is TRUE else f"({element} if {_bare(self(guard))} else 0)"
            case Apply(op, (left, right)) if op in _INFIX:
                return f"({self(left)} {_INFIX[op]} {self(right)})"
            case Apply(op, arguments, dtype):
                return f"{ {'cast': dtype, 'reinterpret': f'bitcast_{dtype}'}.get(op, op) }({self._each(arguments)})"
            case Dequantised():
                return f"dequantise_{term.format.kind}({self._each((term.word, term.shift, *term.loads[1:]))})"
            case Reduce(op, axes, body):
                return f"{_REDUCTIONS.get(op, op)}({_bare(self(body))} for {_loops(axes)})"
            case Formula(axes, Load(buffer, _, index, guard)) if (guard, *index) == (TRUE, *map(as_index, axes)):
                return f"{_name(buffer)}[{', '.join(f':{axis.extent}' for axis in axes)}]"
            case Formula(axes, value):
                return f"[{_bare(self(value))} for {_loops(axes) or '()'}]"
            case Write():
                return f"{self.assignment('', term)} for {_loops(term.axes) or '()'}"
        return self.call(term)

    def call(self, record: Any) -> str:
        """An operation or a host step, by its fields."""
        fields = ((field.name, getattr(record, field.name)) for field in dataclasses.fields(record))
        arguments = ", ".join(f"{name}={self._each([value])}" for name, value in fields if value is not None)
        return f"{_kind(record)}({arguments})"


def _bare(text: str) -> str:
    """Without a pair of parentheses that encloses all of it."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text


def _name(buffer: str) -> str:
    return re.sub(r"^\w+(?=%)", "", buffer).replace(" ", ".")


def _kind(record: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(record).__name__).lower()


def _loops(axes: Iterable[Axis]) -> str:
    return ", ".join(f"{axis.name} < {axis.extent}" for axis in axes)


def _type(dtype: str, shape: Shape) -> str:
    return f"{dtype}[{', '.join(map(repr, shape))}]"


def _comment(origins: Iterable[Origin], *notes: str) -> str:
    places = (" ".join(filter(None, (origin.operator, origin.module, origin.source))) for origin in origins)
    text = "; ".join(filter(None, dict.fromkeys((*places, *notes))))
    return f"  # {text}" if text else ""


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


@singledispatch
def _lines(step: Any) -> Iterator[str]:
    """A step that the host takes."""
    write = _Expressions([])
    yield from write.statement(write.call(step))


@_lines.register
def _function(function: Function) -> Iterator[str]:
    yield f"function {function.name}({', '.join(map(_name, function.inputs))}):"
    yield from _indented(line for node in function.nodes for line in _lines(node))
    yield from _indented([*_results("assign", function.mutations), *_results("return", function.outputs)])


def _results(verb: str, results: Iterable[Result]) -> Iterator[str]:
    for result in results:
        write = _Expressions([result.formula], result.formula.axes)
        declared = f"{_name(result.name)}: {_type(result.dtype, result.formula.shape)}"
        yield from write.statement(f"{verb} {declared} = {write(result.formula)}")


@_lines.register
def _node(node: Node) -> Iterator[str]:
    operation = node.operation
    comment = _comment([node.origin], node.precision * (node.precision != "fp32"), node.quantised)
    if isinstance(operation, Region):
        if isinstance(count := operation.condition, Count):
            yield f"for {count.turn.name} < {count.turns}:{comment}"
        else:
            yield f"{'while' if operation.repeats else 'if'} {_name(count)}:{comment}"
        yield from _indented(line for each in operation.nodes for line in _lines(each))
        yield from _indented(_results("assign", operation.assignments))
        return
    root = operation.formula if isinstance(operation, Compute) else operation
    write = _Expressions([root], root.binds)
    text = operation.role if isinstance(operation, Source) else write(root)
    yield from write.statement(f"{_name(node.name)}: {_type(node.dtype, node.shape)} = {text}{comment}")


@_lines.register
def _buffer(buffer: Buffer) -> Iterator[str]:
    strides = f" strides {buffer.strides}" if buffer.strides != dense_strides(buffer.shape) else ""
    yield f"{buffer.role} {_name(buffer.name)}: {_type(buffer.dtype, buffer.shape)}{strides}"


@_lines.register
def _body(body: Body, comment: str = "") -> Iterator[str]:
    traits = [body.arithmetic] * body.is_tiled + ["scatter"] * body.is_scatter
    yield f"{' '.join([_kind(body), *traits])} for {_loops(body.axes) or '()'}:{comment}"
    slots: dict[Any, Value] = dict(body.slot_values)
    appended = body.appended if isinstance(body, PagedDecode) else ()
    write = _Expressions([*slots.values(), *appended, *body.stores], body.axes)
    for name, value in slots.items():
        yield from _indented(write.statement(f"{name} = {_bare(write(value))}"))
    for store in (*appended, *body.stores):
        yield from _indented(write.statement(write.assignment(store.buffer, store)))


@_lines.register
def _nest(nest: LoopNest) -> Iterator[str]:
    yield from _lines(nest.step) if nest.step else _body(nest.body, _comment(nest.origins))


@_lines.register
def _loop_program(program: LoopProgram) -> Iterator[str]:
    used = set().union(*(nest.body.buffers_touched for nest in program.nests))
    yield f"loops {program.name}:"
    yield from _indented(line for name, buffer in program.buffers.items() if name in used for line in _lines(buffer))
    yield from _indented(_nested((nest.step, _lines(nest)) for nest in program.nests))


def _nested(steps: Iterable[tuple[Step | None, Iterable[str]]]) -> Iterator[str]:
    depth = 0
    for step, lines in steps:
        depth -= isinstance(step, Leave)
        yield from ("  " * depth + line for line in lines)
        depth += isinstance(step, Opening)


@_lines.register
def _kernel(kernel: Kernel, name: str = "") -> Iterator[str]:
    parameters = ", ".join(f"{each.name}: {each.dtype}[{each.elements}]" for each in kernel.parameters)
    yield f"kernel {name or kernel.digest[:8]}({parameters}):"
    yield from _indented(_lines(kernel.body))


@_lines.register
def _launch(launch: Launch) -> Iterator[str]:
    yield from _kernel(launch.kernel)
    yield f"launched on {', '.join(map(_name, launch.arguments))}{_comment(launch.origins)}"


@_lines.register
def _program(program: Program) -> Iterator[str]:
    yield f"program for {program.target} in {program.precision}"
    yield from (f"dim {dim.name} in {dim.low}..{dim.high}" for dim in program.dims)
    for kernel, name in program.kernel_names.items():
        yield from ("", *_kernel(kernel, name))
    for entry in program.entries:
        yield from ("", f"entry {entry.name}:", *_indented(_entry(entry, program)))


def _entry(entry: EntryPoint, program: Program) -> Iterator[str]:
    def lines(step: Step) -> Iterable[str]:
        if not isinstance(step, Launch):
            return _lines(step)
        return [f"{program.kernel_names[step.kernel]}({', '.join(map(_name, step.arguments))}){_comment(step.origins)}"]

    slots = {name: f" in slot {number}" for number, slot in enumerate(entry.slots) for name in slot}
    yield from (line + slots.get(buffer.name, "") for buffer in entry.buffers for line in _lines(buffer))
    yield from _nested((step, lines(step)) for step in entry.steps)
