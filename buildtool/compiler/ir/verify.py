"""Checks that run after each phase. A failure is a fault in the compiler, caught before it becomes a wrong answer."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator
from functools import partial

from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Function, Region, When, every_node
from buildtool.compiler.ir.index import ONE, Axis, Index, Indirect, Symbol, dense_strides, flatten, maximum, product
from buildtool.compiler.ir.kernel import Gemm, GroupedGemm, Kernel, Store
from buildtool.compiler.ir.loop_program import LoopProgram
from buildtool.compiler.ir.panels import Panels
from buildtool.compiler.ir.printer import show
from buildtool.compiler.ir.program import EntryPoint, Launch, Program
from buildtool.compiler.ir.term import find, walk
from buildtool.compiler.ir.value import TRUE, Load
from buildtool.errors import CompileError

_MOST_CORNER_SYMBOLS = 6


def _require(holds: object, fault: str, subject: object) -> None:
    if not holds:
        raise CompileError(f"internal error, please report it: {fault}\n{textwrap.indent(show(subject), '    ')}")


def verify_function(function: Function) -> None:
    defined: dict[str, tuple[int, str]] = {}
    for node in every_node(function.nodes):
        if isinstance(node.operation, Region):
            _require(node.operation.buffers_read <= defined.keys(), f"{node.name} reads what does not exist", node)
            continue
        for load in find(Load, node.operation):
            _require(load.buffer in defined, f"{node.name} reads {load.buffer} before it exists", node)
            _require((len(load.index), load.dtype) == defined[load.buffer], f"{node.name} misreads {load.buffer}", node)
        _require(not node.operation.free_axes, f"{node.name} has an axis without a loop", node)
        defined[node.name] = len(node.shape), dtypes.computed_as(node.dtype)


def verify_written_once(program: LoopProgram, after: str) -> None:
    """Fusion takes the one store of such a buffer for all of it, and would lose any other."""
    written: set[str] = set()
    for nest in program.nests:
        own = sorted(nest.body.buffers_read & nest.body.buffers_written & program.whole)
        _require(not own, f"a kernel reads its own {', '.join(own)} after {after}", nest)
        for name in (store.buffer for store in nest.body.stores if store.buffer in program.whole):
            _require(name not in written, f"{name} has several stores after {after}", nest)
            written.add(name)


def verify_program(program: Program, has_panels: bool) -> None:
    graphs = (graph for entry in program.entries for graph in entry.graphs)
    partial_ones = {x.kernel: when for when, steps in graphs if when for x in steps if isinstance(x, Launch)}
    for kernel, name in program.kernel_names.items():
        _verify_kernel(kernel, name, has_panels, partial_ones.get(kernel))
    for entry in program.entries:
        _verify_entry(entry, program)


def verify_preparation(program: Program) -> None:
    verify_program(program, has_panels=True)
    for kernel, name in program.kernel_names.items():
        _require(not kernel.body.is_tiled, f"{name} would be folded, but needs a configuration", kernel)


def _verify_entry(entry: EntryPoint, program: Program) -> None:
    filled = {buffer.name for buffer in entry.buffers if buffer.role in ("input", "weight", "state")}
    slot_of = {name: number for number, slot in enumerate(entry.slots) for name in slot}
    occupant: dict[int, str] = {}
    for launch in entry.launches:
        name, require = program.kernel_names[launch.kernel], partial(_require, subject=launch)
        pairs = list(zip(launch.kernel.parameters, launch.arguments, strict=True))
        for parameter, argument in pairs:
            buffer = entry.buffer[argument]
            require((parameter.dtype, parameter.elements) == (buffer.dtype, buffer.elements), f"{name} gets {argument}")
            require(buffer.alignment % parameter.alignment == 0, f"{name} needs {argument} better aligned")
            require(not parameter.written or buffer.role != "weight", f"{name} writes the weight {argument}")
            if parameter.written and buffer.role == "scratch" and argument not in filled:
                occupant[slot_of[argument]] = argument
        for parameter, argument in pairs:
            require(parameter.written or argument in filled, f"{name} reads {argument} before it is written")
            if entry.buffer[argument].role == "scratch":
                require(occupant[slot_of[argument]] == argument, f"{argument} is overwritten before {name} is done")
        filled.update(launch.arguments)
    for port in entry.outputs:
        _require(port.buffer in filled, f"an output of {entry.name} is never written", entry.buffer[port.buffer])


def _verify_kernel(kernel: Kernel, name: str, has_panels: bool, when: When | None) -> None:
    body, require = kernel.body, partial(_require, subject=kernel)
    elements = {parameter.name: parameter.elements for parameter in kernel.parameters}
    require(all(store.free_axes <= set(body.axes) for store in body.stores), f"{name} has an axis without a loop")
    for access in walk(body):
        if isinstance(access, Load | Store) and access.guard is TRUE:
            require(_stays_inside(access.index[0], elements[access.buffer], when), f"{name} overruns {access.buffer}")
    for operand, strided, contiguous in body.operand_layouts if has_panels or type(body) is not Gemm else ():
        require(_is_contiguous(operand, contiguous), f"{name} needs {operand.buffer} contiguous")
        require(contiguous not in operand.guard.free_axes, f"{name} cannot guard along {contiguous.name}")
        require(not strided or operand.index[0].stride(strided), f"{name} needs even strides in {operand.buffer}")
    if has_panels and isinstance(body, Gemm) and isinstance(body.right, Load):
        require(_is_in_panels(kernel, body, elements[body.right.buffer]), f"{name} needs its right operand in panels")


def _is_in_panels(kernel: Kernel, body: Gemm, elements: Index) -> bool:
    if elements.symbols:
        return True  # one offset may then be spelled in several ways
    panels, axes = Panels(kernel.dtypes[body.left.buffer]), (body.column, body.tap, body.depth)
    matrix, matrices = (
        (body.matrix, body.matrices) if isinstance(body, GroupedGemm) else (body.group.index, body.group.extent)
    )
    extents = matrices, body.column.extent, body.tap.extent
    shape = panels.shape(*extents, elements // maximum(product(panels.shape(*extents, ONE)), 1))
    place = panels.packed(matrix, *(axis.index for axis in axes))
    return body.stored_right.index[0] is flatten(place, dense_strides(shape))


def _is_contiguous(operand: Load, axis: Axis) -> bool:
    return axis.extent is ONE or operand.index[0].stride(axis) is ONE


def _stays_inside(offset: Index, elements: Index, when: When | None) -> bool:
    """Exact for an offset that is linear in its axes, at the corners of the sizes. Others get the benefit of doubt."""
    axes = [atom for atom in offset.atoms if atom.free_axes or find(Indirect, atom)]
    if not all(isinstance(axis, Axis) and not offset.split(axis)[0].free_axes for axis in axes):
        return True
    if any(symbol.from_data for symbol in offset.symbols | elements.symbols):  # the host checks how these relate
        return True
    start = Index(tuple(term for term in offset.terms if not any(atom in axes for atom in term[0])))
    for sizes in [dict(when.example)] if when else _corners(offset.symbols | elements.symbols):
        counts = [axis.extent.at(sizes) for axis in axes]  # type: ignore[attr-defined]
        spans = [offset.split(axis)[0].at(sizes) * (count - 1) for axis, count in zip(axes, counts, strict=True)]
        low, high = (start.at(sizes) + sum(pick(span, 0) for span in spans) for pick in (min, max))
        if all(count > 0 for count in counts) and elements.at(sizes) and not 0 <= low <= high < elements.at(sizes):
            return False
    return True


def _corners(symbols: frozenset[Symbol]) -> Iterator[dict[str, int]]:
    ordered = sorted(symbols, key=lambda symbol: symbol.name)
    corners = itertools.product(*((symbol.low, symbol.high) for symbol in ordered))
    for corner in itertools.islice(corners, 2**_MOST_CORNER_SYMBOLS):
        yield {symbol.name: size for symbol, size in zip(ordered, corner, strict=True)}
