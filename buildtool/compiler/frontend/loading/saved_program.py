"""Wraps a `.pt2` file (a saved ExportedProgram) as a module that takes its inputs by name."""

from __future__ import annotations

from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, TensorArgument

from buildtool.compiler.frontend.loading.program_files import read_program
from buildtool.compiler.frontend.request import ExportRequest
from buildtool.compiler.frontend.torch_internals import expression_of, pytree, register_quantised_operators
from buildtool.compiler.options import Dim, Extent, TensorInput
from buildtool.errors import Error
from buildtool.messages import shown, suggestion

_LARGEST_SIZE = 2**31 - 1


class SavedProgram(torch.nn.Module):
    def __init__(self, path: Path) -> None:
        super().__init__()
        register_quantised_operators()
        program = read_program(path)
        self.module = program.module()
        # `torch.tensor(...)` leaves one of these, and a second trace refuses it because the constant is then a view.
        for node in self.module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach_.default):
            node.target = torch.ops.aten.detach.default
        self.module.recompile()
        self.in_spec = program.call_spec.in_spec
        self.bounds = program.range_constraints

        examples = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
        arguments = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
        self.names = _leaf_names(program)
        self.signature: dict[str, tuple[str, list[Any]]] = {}
        self.constants: dict[str, Any] = {}
        for name, argument in zip(self.names, arguments, strict=True):
            if isinstance(argument, TensorArgument):
                example = examples[argument.name]
                sizes = [size if isinstance(size, int) else expression_of(size) for size in example.shape]
                self.signature[name] = str(example.dtype).removeprefix("torch."), sizes
            elif hasattr(argument, "value"):
                self.constants[name] = argument.value
            else:
                raise Error(f"input '{name}' of {shown(path)} is neither a tensor nor a constant")

    def train(self, mode: bool = True) -> SavedProgram:
        return self  # the mode was fixed when the program was exported

    def forward(self, inputs: dict[str, Any]) -> Any:
        given = self.constants | inputs
        positional, named = pytree.tree_unflatten([given[name] for name in self.names], self.in_spec)
        return self.module(*positional, **named)

    def complete(self, request: ExportRequest) -> ExportRequest:
        """Fills in, from the program, the inputs and dims that the request leaves out."""
        (entry,) = request.entries
        if entry.tensors:
            given = [tensor.name for tensor in entry.tensors]
            for name in (*given, *entry.constants):
                if name not in self.names:
                    raise Error(f"the program has no input '{name}'; {suggestion(name, self.names, 'inputs')}")
            if missing := [name for name in self.signature if name not in given]:
                raise Error(f"the program also takes {', '.join(missing)}; add it to 'inputs', or leave 'inputs' out")
            return request

        names: dict[Any, str] = {}
        tensors = tuple(
            TensorInput(name, dtype, tuple(_extent(size, f"{name}_{axis}", names) for axis, size in enumerate(sizes)))
            for name, (dtype, sizes) in self.signature.items()
        )
        declared = {dim.name: dim for dim in request.dims}
        for name in sorted(declared.keys() - names.values()):
            raise Error(f"dims.{name}: the program has no such dim; {suggestion(name, names.values(), 'dims')}")
        for symbol, name in names.items():
            low, high = self.bounds[symbol].lower, self.bounds[symbol].upper
            if name not in declared and high > _LARGEST_SIZE:
                raise Error(f"the program leaves a size unbounded; add `dims: {{{name}: {{max: ...}}}}` to the recipe")
            declared.setdefault(name, Dim(name, max(1, int(low)), int(min(high, _LARGEST_SIZE))))
        dims = tuple(declared[name] for name in sorted(declared))
        return replace(request, dims=dims, entries=(replace(entry, tensors=tensors),))


def _leaf_names(program: torch.export.ExportedProgram) -> list[str]:
    in_spec = program.call_spec.in_spec
    positional, named = pytree.tree_unflatten(list(range(in_spec.num_leaves)), in_spec)
    parameters = program.module_call_graph[0].signature.forward_arg_names or []
    parameters = [name for name in parameters if name not in named]
    if len(parameters) != len(positional):
        parameters = [f"input_{position}" for position in range(len(positional))]
    leaves, _ = pytree.tree_flatten_with_path(dict(zip(parameters, positional, strict=True)) | named)
    return [".".join(str(astuple(step)[0]) for step in path) for path, _ in leaves]


def _extent(size: Any, name: str, names: dict[Any, str]) -> Extent:
    """A file does not keep the names of its dims, so each is named after the first axis that has it."""
    if isinstance(size, int) or not size.free_symbols:
        return Extent(None, 0, int(size))
    symbol, *others = size.free_symbols
    offset = size.subs(symbol, 0)
    scale = size.subs(symbol, 1) - offset
    if others or size != scale * symbol + offset:
        raise Error(f"cannot describe the program's size {size}; give 'dims' and 'inputs' in the recipe")
    dim = names.setdefault(symbol, "".join(c if c.isascii() and c.isalnum() else "_" for c in name))
    return Extent(dim, int(scale), int(offset))
