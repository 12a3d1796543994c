"""Complex tensors as pairs of reals along a last dimension, for the operators that rotary embeddings use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from buildtool.compiler.frontend.translation.builder import Unsupported

_SCALARS = int, float, torch.SymInt, torch.SymFloat
_UNCHANGED = "view_as_complex", "view_as_real", "alias", "detach", "resolve_conj", "resolve_neg"
_ALONG_A_DIMENSION = {"slice": 1, "select": 1, "transpose": 2, "narrow": 1}  # with how many dimensions they name


def _is_complex(node: object) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, Tensor) and value.is_complex()


def on_pairs(node: Node) -> Callable[..., Any] | None:
    """A decomposition of the node's operator, if it takes or gives a complex tensor."""
    if not any(map(_is_complex, (node, *node.all_input_nodes))):
        return None
    op, name, complexes = node.target, node.target.__name__.partition(".")[0], list(map(_is_complex, node.args))
    if name in _UNCHANGED or name == "_assert_tensor_metadata":
        return lambda x, *_, **__: x if name in _UNCHANGED else None
    is_copy = name in ("to", "_to_copy", "clone", "contiguous") and complexes[0] and _is_complex(node)
    if is_copy and node.meta["val"].dtype == node.args[0].meta["val"].dtype:
        return lambda x, *_, **__: x
    if name == "polar":
        return lambda size, angle: _paired(size * angle.cos(), size * angle.sin())
    if name == "complex":
        return _paired
    if name == "mul" and all(complexes):
        return _product
    if name == "mul" and not any(isinstance(each, complex) for each in node.args):
        return lambda *sides: torch.mul(*(_as_factor(*each) for each in zip(sides, complexes, strict=True)))
    if name == "unsqueeze":
        return lambda x, dimension: op(x, dimension - (dimension < 0))
    if name in ("view", "reshape", "expand") and isinstance(node.args[1], list | tuple):
        return lambda x, shape: op(x, [*shape, 2])
    if (count := _ALONG_A_DIMENSION.get(name)) and not node.kwargs:
        return lambda x, *rest: op(x, *(each - (each < 0) for each in rest[:count]), *rest[count:])
    raise Unsupported(f"the dtype {_complex_dtype(node)}")


def _complex_dtype(node: Node) -> str:
    return str(next(filter(_is_complex, (node, *node.all_input_nodes))).meta["val"].dtype).removeprefix("torch.")


def _paired(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(real, imaginary), -1)


def _product(left: Tensor, right: Tensor) -> Tensor:
    (a, b), (c, d) = left.unbind(-1), right.unbind(-1)
    return _paired(a * c - b * d, a * d + b * c)


def _as_factor(side: Any, is_complex: bool) -> Any:
    return side if is_complex or isinstance(side, _SCALARS) else side[..., None]
