"""Runs an exported graph with eager's own operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from buildtool.compiler.frontend.translation.origins import origin_of

Observer = Callable[[Node, Any], None]

_ASSERTS = ("_assert_scalar", "sym_constrain_range", "sym_constrain_range_for_size", "_assert_tensor_metadata")


def is_assert(target: Any) -> bool:
    return getattr(target, "__name__", "").split(".")[0] in _ASSERTS


class GraphRunner(torch.fx.Interpreter):
    """Skips the graph's asserts about sizes and dtypes, which may hold only for those that were traced."""

    def __init__(
        self,
        program: ExportedProgram,
        observe: Observer | None = None,
        attributes: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self.current_module = ""
        self._program, self._observe, self._attributes = program, observe, attributes or {}

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if is_assert(target) else super().call_function(target, args, kwargs)

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        self.current_module = origin_of(node).module
        result = super().run_node(node)
        if self._observe:
            self._observe(node, result)
        return result

    def outputs(self, owner: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, Node]]:
        """Uses, and may change, the weights and buffers of `owner`, whose `model` is the one that was exported."""
        program, given, arguments = self._program, iter(tensors), []
        for spec in program.graph_signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                arguments.append(next(given))
            elif spec.target in self._attributes:
                arguments.append(self._attributes[spec.target])
            elif spec.kind == InputKind.CONSTANT_TENSOR:
                arguments.append(program.constants[spec.target])
            else:
                arguments.append(operator.attrgetter(spec.target)(owner))
        results = self.run(*arguments, enable_io_processing=False)
        everything = zip(
            program.graph_signature.output_specs, results, program.graph.output_node().args[0], strict=True
        )
        return [(result, node) for spec, result, node in everything if spec.kind == OutputKind.USER_OUTPUT]
