"""From torch.export's programs to the compiler's graph. Weight values leave by a separate door."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from buildtool.compiler.frontend.builder import Builder, Tensor, Type, Unsupported, element_as
from buildtool.compiler.frontend.normalise import is_symbolic_scalar, normalise, wrapped_call
from buildtool.compiler.frontend.operators import translation_of
from buildtool.compiler.frontend.sizes import Sizes
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.graph import Function, Graph, Origin, Result
from buildtool.compiler.ir.index import Symbol
from buildtool.compiler.ir.value import const
from buildtool.compiler.options import Dim, TensorInput
from buildtool.errors import CompileError

_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d+), in [^\n]*\n[ \t]*(?P<code>(?!File ")[^\n]*)')
_NOT_THE_MODEL = (Path(torch.__file__).parent, Path(__file__).parent)


@dataclass(frozen=True)
class ExportedEntry:
    """A program whose user inputs and outputs are exactly these tensors, in order."""

    name: str
    program: ExportedProgram
    inputs: tuple[TensorInput, ...]
    outputs: tuple[str, ...]


def translate(entries: Sequence[ExportedEntry], dims: Sequence[Dim]) -> tuple[Graph, dict[str, torch.Tensor]]:
    symbols = tuple(_symbol(dim) for dim in dims)
    programs = [normalise(entry.program) for entry in entries]
    weights = _Weights(programs)
    functions = tuple(
        _Translator(entry, program, Sizes(symbols), weights).function()
        for entry, program in zip(entries, programs, strict=True)
    )
    return Graph(symbols, functions), weights.tensors


def _symbol(dim: Dim) -> Symbol:
    step = dim.multiple_of
    return Symbol(dim.name, -(-dim.min // step) * step, dim.max // step * step, step)


def _dtype(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in dtypes.BYTES:
        raise Unsupported(f"the dtype {name}")
    return name


class _Weights:
    """The raw weights by name. Tied ones go by the first name met."""

    def __init__(self, programs: Sequence[ExportedProgram]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}
        self.mutated = {
            self.name(program, spec.target)
            for program in programs
            for spec in program.graph_signature.output_specs
            if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION")
        }

    @staticmethod
    def tensor(program: ExportedProgram, target: str) -> torch.Tensor:
        return (program.constants if target in program.constants else program.state_dict)[target].detach()

    def name(self, program: ExportedProgram, target: str) -> str:
        tensor = self.tensor(program, target)
        place = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in self._names:
            name = target.removeprefix("model.")
            while name in self.tensors:
                name += "'"
            self._names[place], self.tensors[name] = name, tensor
        return self._names[place]


class _Translator:
    def __init__(self, entry: ExportedEntry, program: ExportedProgram, sizes: Sizes, weights: _Weights) -> None:
        self._entry, self._program, self._sizes, self._weights = entry, program, sizes, weights
        self._builder = Builder(entry.name)
        self._sources: dict[str, str] = {}

    def function(self) -> Function:
        try:
            returned = self._run(self._program.graph_module, self._arguments())
        except Unsupported as reason:
            raise CompileError(f"{self._entry.name}: {reason} is not supported") from None
        names = iter(self._entry.outputs)
        outputs, mutations = [], []
        for spec, result in zip(self._program.graph_signature.output_specs, returned, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(Result(next(names), result.dtype, result.formula))
            else:
                mutations.append(Result(self._sources[spec.target], result.dtype, result.formula))
        inputs = tuple(f"input {declared.name}" for declared in self._entry.inputs)
        return Function(self._entry.name, inputs, tuple(self._builder.nodes.values()), (*outputs,), (*mutations,))

    def _arguments(self) -> list[Any]:
        placeholders = self._program.graph.find_nodes(op="placeholder")
        declared_inputs = iter(self._entry.inputs)
        arguments: list[Any] = []
        for spec, placeholder in zip(self._program.graph_signature.input_specs, placeholders, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                declared = next(declared_inputs)
                shape = tuple(self._sizes.declared(extent) for extent in declared.shape)
                for traced, extent in zip(placeholder.meta["val"].shape, shape, strict=True):
                    self._sizes.learn(traced, extent)
                name = self._sources[spec.arg.name] = f"input {declared.name}"
                arguments.append(self._builder.source(name, "input", Type(shape, declared.dtype)))
            elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
                arguments.append(self._weight(spec) if placeholder.users or self._weights.mutated else None)
            else:
                raise Unsupported(f"an input of kind {spec.kind.name.lower()}")
        return arguments

    def _weight(self, spec: Any) -> Tensor:
        tensor = self._weights.tensor(self._program, spec.target)
        kind = self._type(tensor)
        if spec.kind == InputKind.CONSTANT_TENSOR and tensor.numel() == 1 and not self._weights.mutated:
            literal = const(tensor.item(), dtypes.computed_as(kind.dtype))
            return self._builder.compute(kind.shape, kind.dtype, lambda *_: literal)
        name = self._sources[spec.target] = self._weights.name(self._program, spec.target)
        role = "parameter" if spec.kind == InputKind.PARAMETER else "constant"
        return self._builder.source(name, "state" if name in self._weights.mutated else role, kind)

    def _run(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                try:
                    values[node] = self._call(node, values)
                except Unsupported as reason:
                    raise CompileError(_refusal(node, str(reason))) from None
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _call(self, node: Node, values: dict[Node, Any]) -> Any:
        if is_symbolic_scalar(node):
            return self._sizes.scalar(node.meta["val"])
        if wrapped := wrapped_call(node):
            return self._run(*map_arg(wrapped, values.__getitem__))
        arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            return arguments[0][arguments[1]]
        translation = translation_of(node.target)
        if translation is None:
            raise Unsupported("")
        builder, traced = self._builder, node.meta.get("val")
        tensors = traced if isinstance(traced, list | tuple) else [traced]
        builder.results = [self._type(tensor) for tensor in tensors if isinstance(tensor, torch.Tensor)]
        builder.origin = _origin(node)
        builder.common_dtype = lambda: _common_dtype(node)
        result = translation(builder, *arguments, **keywords)
        if isinstance(result, Tensor) and result.dtype != builder.dtype:  # an in-place operator keeps its dtype
            return builder.result(lambda *index: element_as(result, builder.dtype, index))
        return result

    def _type(self, tensor: torch.Tensor) -> Type:
        if tensor.layout != torch.strided:
            raise Unsupported("a sparse tensor")
        return Type(tuple(self._sizes.index(size) for size in tensor.shape), _dtype(tensor.dtype))


def _common_dtype(node: Node) -> str:
    """The dtype to which PyTorch promotes an operator's first two arguments."""
    stand_ins = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    pair = map_arg(node.args[:2], lambda argument: argument.meta["val"])
    return _dtype(torch.result_type(*(stand_ins.get(type(side), side) for side in pair)))


def _model_frame(node: Node) -> re.Match[str] | None:
    frames = reversed(list(_FRAME.finditer(node.meta.get("stack_trace") or "")))
    return next((frame for frame in frames if not frame["file"].startswith(tuple(map(_folder, _NOT_THE_MODEL)))), None)


def _folder(path: Path) -> str:
    return f"{path}/"


def _origin(node: Node) -> Origin:
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    module = modules[-1][0] if modules else ""
    frame = _model_frame(node)
    return Origin(
        node.target.__name__.split(".")[0].strip("_").replace("scaled_dot_product_", ""),
        "" if module == "model" else module.removeprefix("model."),
        f"{Path(frame['file']).name}:{frame['line']}" if frame else "",
    )


def _refusal(node: Node, reason: str) -> str:
    message = f"the operator {node.target} is not supported" + (f" with {reason}" if reason else "")
    frame = _model_frame(node)
    return f"{frame['file']}:{frame['line']}: {message}\n    {frame['code']}" if frame else message
