"""What the lowering of one node can see and do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from buildtool.compiler.ir.graph import Dequantise, Function, Node, Origin, Result
from buildtool.compiler.ir.index import ONE, Indirect, product
from buildtool.compiler.ir.kernel import Body
from buildtool.compiler.ir.loop_program import LoopNest, LoopProgram, contents
from buildtool.compiler.ir.program import Buffer, Flag
from buildtool.compiler.ir.ranges import typical
from buildtool.compiler.ir.term import Term, find
from buildtool.compiler.ir.value import TRUE, Formula, Load, Value
from buildtool.compiler.lowering.rules import Rules, rules_for
from buildtool.compiler.options import LowerOptions


@dataclass
class Context:
    program: LoopProgram
    options: LowerOptions
    storage: dict[str, str]  # each node's dtype under the chosen precision
    constant: set[str]  # the buffers that depend only on weights
    inputs_behind: dict[str, frozenset[str]] = field(default_factory=dict)  # for error messages
    packed: list[tuple[str, Formula]] = field(default_factory=list)  # raw weights, each as read from a GEMM's copy
    dequantised: dict[str, Dequantise] = field(default_factory=dict)  # these nodes have no buffer
    whole_rows: dict[Formula, Dequantise] = field(default_factory=dict)  # packed weights that suit a GEMM
    decoded: dict[Value, Value] = field(default_factory=dict)  # values on a grid, as read from their stored steps
    moments: dict[str, tuple[Formula, Formula]] = field(default_factory=dict)  # by row, from partial sums
    attentions: dict[tuple[Value, ...], LoopNest] = field(default_factory=dict)  # by their query, key and score
    _staged: dict[tuple[Formula, str, tuple[int, ...]], Formula] = field(default_factory=dict)
    _copies: int = 0

    @cached_property
    def rules(self) -> Rules:
        return rules_for(self.options.target)

    def flag(self, name: str, node: Node, message: str) -> str:
        """Registers a way for the call to fail."""
        origin, inputs = node.origin, sorted(self.inputs_behind[node.name])
        named = f"input {', '.join(map(repr, inputs))}: " if inputs else ""
        place = ", ".join(part for part in (origin.operator, origin.module, origin.source) if part)
        self.program.flags.append(Flag(name, f"{named}{message} ({place})"))
        return name

    @contextmanager
    def region(self) -> Iterator[None]:
        """Copies made in a branch or a loop are of no use after it."""
        before = dict(self._staged), dict(self.decoded)
        self.attentions.clear()
        yield
        self._staged, self.decoded = before
        self.attentions.clear()

    def watches(self, function: Function) -> tuple[Result, ...]:
        """The function's, and the same again for the copies and outputs that fusion may leave in their place."""
        if not function.watches:
            return ()
        by_formula = {watch.formula: watch for watch in function.watches}
        copies = [
            replace(by_formula[key[0]], formula=copy) for key, copy in self._staged.items() if key[0] in by_formula
        ]
        outputs = (self.program.buffers[port.buffer] for port in self.program.outputs)
        return *function.watches, *copies, *(Result(each.name, each.dtype, contents(each)) for each in outputs)

    def is_constant(self, term: Term) -> bool:
        return term.buffers_read <= self.constant and not term.symbols

    def allocate(self, node: Node, order: Sequence[int] | None = None) -> Buffer:
        # Constants are narrowed once, as they enter the archive.
        dtype = node.dtype if node.name in self.constant else self.storage[node.name]
        return self.program.allocate(node.name, dtype, node.shape, order)

    def compute(self, node: Node, formula: Formula, order: Sequence[int] | None = None) -> None:
        order = order or self.program.order_like_inputs(formula.axes, formula.value)
        self.program.fill(self.allocate(node, order), formula, node.origin)

    def anchor(self, node: Node, body: Body) -> None:
        self.program.nests.append(LoopNest(body, (node.origin,)))
        self.program.whole.add(node.name)

    def stage(
        self, formula: Formula, dtype: str, order: Sequence[int] | None = None, origin: Origin | None = None
    ) -> Formula:
        """A copy with this dtype and layout. Fusion usually has the producer write it directly."""
        key = formula, dtype, tuple(order or ())
        if key not in self._staged:
            buffer = self.program.allocate(f"{self.program.name} staged {self._copies}", dtype, formula.shape, order)
            self._copies += 1
            self._staged[key] = self.program.fill(buffer, formula, origin or Origin())
            if self.is_constant(formula):
                self.constant.add(buffer.name)
        return self._staged[key]

    def is_contiguous(self, formula: Formula, dimension: int) -> bool:
        """Whether it is a plain load with a stride of 1 along that dimension."""
        element, axis = formula.value, formula.axes[dimension]
        return isinstance(element, Load) and element.guard is TRUE and self.program.offset(element).stride(axis) is ONE

    def operand(self, formula: Formula, dtype: str, contiguous: int | None = -1, even: Sequence[int] = ()) -> Formula:
        """The formula as a plain load of `dtype`, with a stride of 1 along one dimension and even strides on others."""
        element = formula.value
        if isinstance(element, Load) and element.guard is TRUE and element.buffer not in self.constant:
            offset = self.program.offset(element)
            inner = None if contiguous is None else formula.axes[contiguous]
            buffer = self.program.buffers[element.buffer]
            if (
                not find(Indirect, offset)
                and (inner is None or inner.extent is ONE or offset.stride(inner) is ONE)
                and all(offset.stride(formula.axes[dimension]) is not None for dimension in even)
            ):
                if self.storage.get(buffer.name, buffer.dtype) == dtype:
                    return formula
                # Windows that overlap, or a broadcast: converting what they view is less work.
                if product(formula.shape).bounds[1] > 2 * buffer.elements.bounds[1]:
                    order = sorted(range(len(buffer.shape)), key=lambda at: -typical(buffer.strides[at]))
                    return Formula(formula.axes, self.stage(contents(buffer), dtype, order)(*element.index))
        last = (-1 if contiguous is None else contiguous) % len(formula.axes)
        return self.stage(formula, dtype, [*(d for d in range(len(formula.axes)) if d != last), last])
