"""Sees each linear layer and convolution of an eager call, with the weight that it uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.loading.lazy_weights import storage_key
from buildtool.compiler.frontend.torch_internals import OpOverload, TorchDispatchMode, without_dispatch_modes

aten = torch.ops.aten
GROUPED_MATMULS = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")  # rows, matrices, and where runs end


def weight_position(operator: Any) -> int | None:
    """Among the operator's arguments. Its inputs come just before."""
    if not isinstance(operator, OpOverload):
        return None
    if operator.name() in GROUPED_MATMULS or operator.overloadpacket in (aten.mm, aten.bmm, aten.convolution):
        return 1
    return 2 if operator.overloadpacket in (aten.addmm, aten.baddbmm) else None


class LayerInputs(TorchDispatchMode):  # type: ignore[misc]
    """Passes the inputs that meet one of the named weights through `change`, which also gets that name."""

    supports_higher_order_operators = True

    def __init__(self, weights: Iterable[tuple[str, Tensor]], change: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self._names, self._change = {storage_key(weight): name for name, weight in weights}, change
        self._copy: tuple[Tensor, str] | None = None  # autocast's, of the weight that is about to be used

    def _name(self, tensor: Tensor) -> str | None:
        if self._copy and storage_key(tensor) == storage_key(self._copy[0]):
            return self._copy[1]
        return self._names.get(storage_key(tensor))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (at := weight_position(operator)) and (name := self._name(args[at])):
            with without_dispatch_modes():  # the search for near ties must not take this for the model's
                args = (*args[: at - 1], self._change(name, args[at - 1]), *args[at:])
        result = operator(*args, **kwargs or {})
        if operator is aten._to_copy.default and (name := self._name(args[0])):
            self._copy = result, name
        return result
