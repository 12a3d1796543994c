"""Translates torch.export's programs to the compiler's graph. The weights' values are returned separately."""

from __future__ import annotations

import hashlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from buildtool.compiler.frontend.loading.lazy_weights import LazyWeight
from buildtool.compiler.frontend.loading.steps import Steps
from buildtool.compiler.frontend.request import OperatorInC
from buildtool.compiler.frontend.torch_internals import (
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    pytree,
    schema_of,
    without_dispatch_modes,
)
from buildtool.compiler.frontend.translation.aliasing import Reference
from buildtool.compiler.frontend.translation.builder import (
    Builder,
    Tensor,
    Type,
    Unsupported,
    filled,
    formula_of,
    require_bounded,
    view,
)
from buildtool.compiler.frontend.translation.control_flow import CONTROL_FLOW, python_loop, repeat
from buildtool.compiler.frontend.translation.dispatch import Dispatcher, dtype_name
from buildtool.compiler.frontend.translation.gradients import Tape
from buildtool.compiler.frontend.translation.normalise import calls, is_symbolic_scalar, normalise, wrapped_call
from buildtool.compiler.frontend.translation.origins import origin_of
from buildtool.compiler.frontend.translation.quantised_weights import dequantised, without_idle_zero_points
from buildtool.compiler.frontend.translation.sizes import SizeTranslator
from buildtool.compiler.frontend.translation.walking import refusal, walk
from buildtool.compiler.ir.graph import GENERATOR, Function, Graph, Result, Source, SourceRole, When, every_node
from buildtool.compiler.ir.index import Symbol
from buildtool.compiler.ir.term import deep_recursion
from buildtool.compiler.ir.value import from_index
from buildtool.compiler.options import Dim, TensorInput
from buildtool.errors import CompileError

ATTRIBUTES = "attributes"  # the module, beside the model, whose buffers hold state that is in plain attributes
_SMALL_STATE = 1 << 15  # bytes


@dataclass(frozen=True)
class SizeRegion:
    """The sizes that one of an entry's graphs serves."""

    condition: Any  # in sympy, of the dims
    examples: tuple[dict[str, int], ...]
    fixed: dict[str, int]  # the dims that have only one size here


@dataclass(frozen=True)
class ExportedEntry:
    """A program whose user inputs and outputs are exactly these tensors, in order."""

    name: str
    program: ExportedProgram
    inputs: tuple[TensorInput, ...]
    outputs: tuple[str, ...]
    loss: str | None = None
    trained: Mapping[str, torch.Tensor | str] = field(default_factory=dict)  # weights, or inputs' names, by gradient
    is_rewritten: bool = False
    attributes: Mapping[str, torch.Tensor] = field(default_factory=dict)  # state that is not a registered buffer
    region: SizeRegion | None = None


@deep_recursion()
def translate(
    entries: Sequence[ExportedEntry], dims: Sequence[Dim], operators: Sequence[OperatorInC] = (), watch: bool = False
) -> tuple[Graph, dict[str, torch.Tensor]]:
    symbols = tuple(_symbol(dim) for dim in dims)
    weights, size_numbers = _Weights(), itertools.count()
    in_c = {each.name: (each.function, each.source.read_text(errors="replace")) for each in operators}
    functions = [
        _Translator(
            entry, f"{entry.name}_{number}" if entry.region else entry.name, symbols, weights, size_numbers
        ).function(in_c, watch)
        for number, entry in enumerate(entries)
    ]
    state = {result.name for function in functions for result in function.mutations} & weights.tensors.keys()
    functions, state = _without_unread_state(functions, state)
    weights.require_separate(state)
    fixed = {name: tensor for name, tensor in weights.tensors.items() if name not in state}
    functions = [without_idle_zero_points(function, fixed) for function in functions]
    zeroed = tuple(sorted(filter(weights.needs_no_room, state)))
    return Graph(symbols, tuple(_with_state(function, state) for function in functions), zeroed=zeroed), weights.tensors


def _without_unread_state(functions: list[Function], state: set[str]) -> tuple[list[Function], set[str]]:
    """A tensor that calls only overwrite, such as the weight that `weight_norm` assigns, need not be kept."""
    read: set[str] = set()
    for function in functions:
        read.update(*(node.operation.buffers_read for node in every_node(function.nodes)))
        read.update(*(result.formula.buffers_read for result in (*function.outputs, *function.mutations)))
    unread = state - read
    kept = [replace(f, mutations=tuple(each for each in f.mutations if each.name not in unread)) for f in functions]
    return kept, state - unread


def _with_state(function: Function, state: set[str]) -> Function:
    """What any entry point changes is state for all of them."""
    nodes = (replace(node, operation=Source("state")) if node.name in state else node for node in function.nodes)
    return replace(function, nodes=tuple(nodes))


def name_of_weight(target: str) -> str:
    owner, _, name = target.partition(".")
    return name.replace("/", ".") if owner == ATTRIBUTES else target.removeprefix("model.")


def _symbol(dim: Dim) -> Symbol:
    step = dim.multiple_of
    return Symbol(dim.name, -(-dim.min // step) * step, dim.max // step * step, step)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    start = (id(tensor.stored), tensor.storage_offset()) if isinstance(tensor, LazyWeight) else tensor.data_ptr()
    return start, tensor.dtype, tensor.shape, tensor.stride()


class _Weights:
    """The raw weights by name. Tied weights take the first of their names."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.in_checkpoints: set[str] = set()
        self.quantised: dict[Steps, str] = {}  # these are nodes, made of several raw weights
        self._names: dict[tuple[Any, ...], str] = {}

    def name(self, tensor: torch.Tensor, name: str) -> str:
        if known := self.known_as(tensor):
            return known
        while name in self.tensors:
            name += "'"
        self._names[_place(tensor)], self.tensors[name] = name, tensor
        return name

    def known_as(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(_place(tensor))

    def needs_no_room(self, name: str) -> bool:
        """Whether it is all zeros. A small one that the next checkpoint may fill, such as a norm's mean, keeps room."""
        tensor = self.tensors[name]
        if name in self.in_checkpoints and tensor.nbytes < _SMALL_STATE:
            return False
        return not tensor.contiguous().reshape(-1).view(torch.uint8).any()

    def require_separate(self, state: set[str]) -> None:
        """Each weight gets memory of its own, so a change to one could not show in another."""

        def span(tensor: torch.Tensor) -> range:
            reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            return range(tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size())

        plain = {name: tensor for name, tensor in self.tensors.items() if not isinstance(tensor, LazyWeight)}
        spans = {name: span(tensor) for name, tensor in plain.items() if state and tensor.numel()}
        for name, (other, theirs) in itertools.product(sorted(state & spans.keys()), spans.items()):
            if other != name and theirs.start < spans[name].stop and spans[name].start < theirs.stop:
                raise CompileError(
                    f"the model changes {name}, which shares memory with {other}; "
                    "keep one buffer and take views of it in forward()"
                )


class _Translator:
    def __init__(
        self, entry: ExportedEntry, name: str, dims: Sequence[Symbol], weights: _Weights, size_numbers: Iterator[int]
    ) -> None:
        self._entry, self._name, self._program, self._weights = entry, name, normalise(entry.program), weights
        self._builder = Builder(name, size_numbers, is_partial=bool(entry.region))
        self._sizes = sizes = SizeTranslator(dims, self._builder)
        traced = (leaf for node in self._program.graph.nodes for leaf in pytree.tree_leaves(node.meta.get("val")))
        fake_mode = next((leaf.fake_mode for leaf in traced if isinstance(leaf, FakeTensor)), None) or FakeTensorMode()
        self._dispatcher = Dispatcher(self._builder, sizes, fake_mode, self._constant)
        self._dispatcher.aliases_matter = any(
            isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable
            for node in calls(self._program.graph_module)
        )
        self._sources: dict[str, tuple[Reference, Tensor]] = {}  # each with its value as the call begins
        self._targets: dict[str, Reference] = {}  # by the signature's names
        self._watches: list[Result] | None = None

    def function(self, written_in_c: dict[str, tuple[str, str]], watch: bool) -> Function:
        self._dispatcher.written_in_c, self._watches = written_in_c, [] if watch else None
        fake_mode = self._dispatcher.fake_mode
        allowed, fake_mode.allow_non_fake_inputs = fake_mode.allow_non_fake_inputs, True
        try:
            outputs = (
                self._differentiated()
                if self._entry.loss
                else self._outputs(self._run(self._program.graph_module, self._arguments()))
            )
        except Unsupported as reason:
            raise CompileError(f"{self._entry.name} is not supported with {reason}") from None
        finally:
            fake_mode.allow_non_fake_inputs = allowed
        mutations = tuple(
            Result(name, first.dtype, reference.read().formula)
            for name, (reference, first) in self._sources.items()
            if reference.read() != first
        )
        mutations += self._next_draws()
        for result in mutations:
            if result.name not in self._builder.nodes:
                raise CompileError(f"the model changes {result.name}; register it as a buffer to make it state")
        inputs = tuple(f"input {declared.name}" for declared in self._entry.inputs)
        when = None
        if region := self._entry.region:
            condition = self._sizes.truth(region.condition)
            when = When(self._entry.name, condition, tuple(region.examples[0].items()), tuple(region.fixed.items()))
        return Function(
            self._name, inputs, self._builder.outer_nodes, outputs, mutations, tuple(self._watches or ()), when
        )

    def _next_draws(self) -> tuple[Result, ...]:
        if not self._builder.draws:
            return ()
        self._weights.tensors.setdefault(GENERATOR, torch.zeros(2, dtype=torch.int64))
        state = self._builder.nodes[GENERATOR].formula
        return (Result(GENERATOR, "int64", formula_of(state.shape, lambda at: state(at) + from_index(at))),)

    def _differentiated(self) -> tuple[Result, ...]:
        entry, arguments = self._entry, self._arguments()
        sources = {
            name: f"input {x}" if isinstance(x, str) else self._weights.known_as(x) for name, x in entry.trained.items()
        }
        used = {name: self._sources[source][0] for name, source in sources.items() if source in self._sources}
        self._dispatcher.aliases_matter = True
        tape = Tape(self._dispatcher, self._watched)
        returned = tape.differentiate(self._program.graph_module, arguments, entry.outputs.index(entry.loss), used)
        count = len(returned) - len(used)
        found = {name: reference.read() for name, reference in zip(used, returned[count:], strict=True)}
        gradients = []
        for name, tensor in entry.trained.items():
            kind = self._dispatcher.type_of(used[name].traced if name in used else tensor)
            gradients.append(Result(name, kind.dtype, found.get(name, filled(kind.shape, kind.dtype, 0)).formula))
        return *self._outputs(returned[:count]), *gradients

    def _outputs(self, returned: Sequence[Reference]) -> tuple[Result, ...]:
        names, outputs = iter(self._entry.outputs), []
        values = [reference.read() for reference in returned]
        for spec, value, reference in zip(self._program.graph_signature.output_specs, values, returned, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                dtype_name(reference.traced.dtype)
                require_bounded(value.shape)
                outputs.append(Result(next(names), value.dtype, value.formula))
            else:
                self._targets[spec.target].write(self._builder, value)
        return tuple(outputs)

    def _arguments(self) -> list[Any]:
        placeholders = self._program.graph.find_nodes(op="placeholder")
        declared_inputs = iter(self._entry.inputs)
        self._learn_sizes()
        changed = {spec.target for spec in self._program.graph_signature.output_specs}
        arguments: list[Any] = []
        for spec, placeholder in zip(self._program.graph_signature.input_specs, placeholders, strict=True):
            traced = placeholder.meta.get("val")
            if spec.kind == InputKind.USER_INPUT:
                declared = next(declared_inputs)
                name, shape = f"input {declared.name}", tuple(self._sizes.declared(each, {}) for each in declared.shape)
                value = self._builder.source(name, "input", Type(shape, declared.dtype))
                if self._entry.region:  # its trace may have found a size to be fixed, or equal to another
                    value = view(value, tuple(map(self._sizes.index, traced.shape)), value)
            elif spec.kind not in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
                raise Unsupported(f"an input of kind {spec.kind.name.lower()}")
            elif placeholder.users or spec.target in changed:
                name, value = self._weight(spec)
            else:
                arguments.append(None)
                continue
            reference, _ = self._sources.setdefault(name, (Reference(traced, value), value))
            self._targets[spec.target or spec.arg.name] = reference
            arguments.append(reference)
        return arguments

    def _learn_sizes(self) -> None:
        pairs = zip(
            self._program.graph_signature.input_specs, self._program.graph.find_nodes(op="placeholder"), strict=True
        )
        inputs = (node.meta["val"] for spec, node in pairs if spec.kind == InputKind.USER_INPUT)
        axes = [
            pair
            for x, spec in zip(inputs, self._entry.inputs, strict=True)
            for pair in zip(x.shape, spec.shape, strict=True)
        ]
        for size, extent in sorted(axes, key=lambda pair: bool(pair[1].factors)):
            self._sizes.learn(
                size, self._sizes.declared(extent, self._entry.region.fixed if self._entry.region else {})
            )

    def _weight(self, spec: Any) -> tuple[str, Tensor]:
        program, name = self._program, name_of_weight(spec.target)
        tensor = (program.constants if spec.target in program.constants else program.state_dict)[spec.target].detach()
        if spec.kind == InputKind.CONSTANT_TENSOR and tensor.numel() == 1:
            return name, self._constant(tensor)
        if isinstance(tensor, LazyWeight) and isinstance(steps := tensor.stored, Steps):
            name = self._weights.quantised.setdefault(steps, name)
            return name, dequantised(self._builder, name, steps, tensor, self._part_of_weight)
        name = self._weights.name(tensor, name)
        if spec.target in program.state_dict and not spec.target.startswith(f"{ATTRIBUTES}."):
            self._weights.in_checkpoints.add(name)
        role: SourceRole = "parameter" if spec.kind == InputKind.PARAMETER else "constant"
        return name, self._builder.source(name, role, self._dispatcher.type_of(tensor))

    def _part_of_weight(self, tensor: torch.Tensor, name: str) -> Tensor:
        return self._builder.source(self._weights.name(tensor, name), "constant", self._dispatcher.type_of(tensor))

    def _constant(self, tensor: torch.Tensor) -> Tensor:
        """Numbers that are written in the code, as opposed to weights."""
        with without_dispatch_modes():
            kind = self._dispatcher.type_of(tensor)
            if tensor.numel() <= 1 and not tensor.is_complex():
                return filled(kind.shape, kind.dtype, tensor.item() if tensor.numel() else 0)
            digest = hashlib.blake2b(repr((kind, tensor.tolist())).encode(), digest_size=6).hexdigest()
            name = f"literal {digest}"
            self._weights.tensors.setdefault(name, tensor.resolve_conj().clone())
        return self._builder.source(name, "constant", kind)

    def _run(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        return walk(
            module,
            arguments,
            lambda node, values: self._watched(node, self._call(node, values)),
            lambda tensor: Reference(tensor, self._constant(tensor)),
        )

    def _watched(self, node: Node, result: Any) -> Any:
        if self._watches is not None and isinstance(result, Reference) and node.graph is self._program.graph:
            self._watches.append(Result(node.name, result.read().dtype, result.read().formula))
        return result

    def _call(self, node: Node, values: Mapping[Node, Any]) -> Any:
        traced = node.meta.get("val")
        if is_symbolic_scalar(node):
            return traced
        if wrapped := wrapped_call(node):
            return self._run(*map_arg(wrapped, values.__getitem__))
        arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            if arguments[0][arguments[1]] is None and node.users and traced is not None:
                raise refusal(node.args[0], Unsupported(f"these arguments, for its result {arguments[1]}"))
            return arguments[0][arguments[1]]
        self._dispatcher.origin = origin_of(node)
        if isinstance(node.target, OpOverload):
            return self._dispatcher.call(node.target, arguments, keywords, traced)
        if node.target is repeat:
            return python_loop(self._dispatcher, self._run, traced, *arguments)
        if isinstance(node.target, HigherOrderOperator) and node.target.name() in CONTROL_FLOW:
            return CONTROL_FLOW[node.target.name()](self._dispatcher, self._run, traced, *arguments)
        raise Unsupported("")
