"""Operators on complex tensors, as operators on their real and imaginary parts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from buildtool.compiler.frontend.torch_internals import pytree, schema_of
from buildtool.compiler.frontend.translation import builder
from buildtool.compiler.frontend.translation.builder import Builder, Unsupported
from buildtool.compiler.frontend.translation.complex_numbers import paired
from buildtool.compiler.frontend.translation.operators.pointwise import CONVERSIONS
from buildtool.compiler.frontend.translation.operators.registry import decomposes, translates
from buildtool.compiler.frontend.translation.operators.views import expanded

Rule = Callable[..., Any]  # of the result's real dtype, and then the operator's arguments

# Each part of the result follows from that part of the arguments with these names. A real one has zeros there.
_LINEAR = {
    **dict.fromkeys(("neg", "sum", "mean", "cumsum", "flip", "roll", "repeat", "tril", "triu", "trace"), "self"),
    **dict.fromkeys(("index", "_unsafe_index", "index_select", "gather", "repeat_interleave", "zero"), "self"),
    **dict.fromkeys(("zeros_like", "new_zeros", "empty_like", "new_empty", "new_empty_strided"), "self"),
    **{f"{kind}_pad{rank}d": "self" for kind in ("reflection", "replication") for rank in (1, 2, 3)},
    **dict.fromkeys(("zeros", "empty", "empty_strided", "empty_permuted"), ""),
    **dict.fromkeys(("add", "sub", "rsub", "where"), "self other"),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), "tensors"),
    **dict.fromkeys(("copy", "slice_scatter", "select_scatter", "scatter", "scatter_add"), "self src value"),
    **dict.fromkeys(("fill", "masked_fill", "constant_pad_nd"), "self value"),
    **dict.fromkeys(("index_put", "_unsafe_index_put", "index_add", "index_copy"), "self values source"),
    **dict.fromkeys(("full", "full_like", "new_full", "scalar_tensor"), "self fill_value s"),
    "embedding": "weight",
    "unfold_backward": "grad_in",
}
_BILINEAR = ("mul", "matmul", "mm", "bmm", "mv", "dot", "linear", "conv1d", "conv2d", "conv3d")
_RULES: dict[str, Rule] = {}


@translates("view_as_complex", "view_as_real")
def as_it_is(b: Builder, x: builder.Tensor) -> builder.Tensor:
    return x


@translates("complex")
def from_parts(b: Builder, real: builder.Tensor, imaginary: builder.Tensor) -> builder.Tensor:
    return paired(expanded(real, b.shape[:-1]), expanded(imaginary, b.shape[:-1]))


@decomposes("polar")
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(size * angle.cos(), size * angle.sin())


@decomposes("_neg_view")
def negated(x: Tensor) -> Tensor:
    return -x


def rule_for(op: Any, traced: Any) -> Callable[..., Any] | None:
    """A decomposition of a call with a complex argument or result. `traced` is that result."""
    name, first = op.__name__.partition(".")[0], pytree.tree_leaves(traced)[0]
    dtype = first.dtype.to_real() if isinstance(first, Tensor) else None
    if name in _LINEAR:
        return partial(_linear, op, _LINEAR[name].split(), dtype)
    if name in _BILINEAR:
        return partial(_bilinear, op, dtype)
    if name in (*CONVERSIONS, "convert_element_type"):
        return partial(_converted, first.dtype)
    if name in ("ones", "ones_like", "new_ones", "eye"):
        return lambda *given, **named: _complex(op(*pytree.tree_map(_real, given), **named | {"dtype": dtype}), 0)
    return partial(_RULES[name], dtype) if name in _RULES else None


def _is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _real(x: Any) -> Any:
    return _parts(x)[0] if _is_complex(x) else x


def _parts(x: Any, dtype: Any = None) -> tuple[Any, Any]:
    if not isinstance(x, Tensor):
        return (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    real, imaginary = torch.view_as_real(x).unbind(-1) if x.is_complex() else (x, torch.zeros_like(x))
    return (real.to(dtype), imaginary.to(dtype)) if dtype else (real, imaginary)


def _complex(real: Tensor, imaginary: Any) -> Tensor:
    return torch.complex(real, imaginary if isinstance(imaginary, Tensor) else torch.full_like(real, imaginary))


def _converted(dtype: Any, x: Tensor, /, *_: Any, **__: Any) -> Tensor:
    if dtype == torch.bool:
        return x != 0
    return _complex(*_parts(x, dtype.to_real())) if dtype.is_complex else _real(x).to(dtype)


def _linear(op: Any, names: list[str], dtype: Any, /, *arguments: Any, **keywords: Any) -> Any:
    declared = [each.name for each in schema_of(op).arguments]
    if _is_complex(alpha := keywords.get("alpha", 1)) and "other" in names:
        first, second = arguments[::-1] if op.__name__.startswith("rsub") else arguments
        return first + second * (alpha if op.__name__.startswith("add") else -alpha)
    given = [*zip(declared, arguments, strict=False), *keywords.items()]
    if keywords.get("reduce") or any(_is_complex(value) for name, value in given if name not in names):
        return NotImplemented

    def part(number: int) -> Tensor:
        def taken(name: str, value: Any) -> Any:
            if name in names:
                return pytree.tree_map(lambda each: _parts(each, dtype)[number], value)
            return dtype if isinstance(value, torch.dtype) else value

        values = [taken(*each) for each in given]
        return op(*values[: len(arguments)], **dict(zip(keywords, values[len(arguments) :], strict=True))).to(dtype)

    return torch.complex(part(0), part(1))


def _bilinear(op: Any, dtype: Any, left: Any, right: Any, bias: Any = None, *options: Any) -> Tensor:
    (a, b), (c, d) = _parts(left, dtype), _parts(right, dtype)
    biases = (None, None) if bias is None else _parts(bias, dtype)

    def product(x: Any, y: Any, added: Any = None) -> Tensor:
        return op(x, y) if added is None and not options else op(x, y, added, *options)

    if not _is_complex(left):
        return torch.complex(product(a, c, biases[0]), product(a, d, biases[1]))
    if not _is_complex(right):
        return torch.complex(product(a, c, biases[0]), product(b, c, biases[1]))
    return torch.complex(product(a, c, biases[0]) - product(b, d), product(a, d, biases[1]) + product(b, c))


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _unary(*names: str) -> Callable[[Rule], Rule]:
    """For a function of the two parts that gives two parts, or one tensor."""

    def register(function: Rule) -> Rule:
        def rule(_: Any, z: Tensor) -> Tensor:
            return _complex(*result) if isinstance(result := function(*_parts(z)), tuple) else result

        _rule(*names)(rule)
        return function

    return register


_unary("_conj", "conj_physical", "_conj_physical")(lambda x, y: (x, -y))
_unary("angle")(lambda x, y: torch.atan2(y, x))
_unary("isnan")(lambda x, y: x.isnan() | y.isnan())
_unary("isinf")(lambda x, y: x.isinf() | y.isinf())
_unary("exp")(lambda x, y: polar(x.exp(), y))
_unary("log")(lambda x, y: (_magnitude(x, y).log(), torch.atan2(y, x)))
_unary("sin")(lambda x, y: (x.sin() * y.cosh(), x.cos() * y.sinh()))
_unary("cos")(lambda x, y: (x.cos() * y.cosh(), -x.sin() * y.sinh()))
_unary("sinh")(lambda x, y: (x.sinh() * y.cos(), x.cosh() * y.sin()))
_unary("cosh")(lambda x, y: (x.cosh() * y.cos(), x.sinh() * y.sin()))
_rule("square")(lambda _, z: z * z)
_rule("reciprocal")(lambda dtype, z: _divide(dtype, 1, z))
_rule("rsqrt")(lambda _, z: z.sqrt().reciprocal())
_rule("sigmoid")(lambda _, z: (1 + (-z).exp()).reciprocal())
_rule("ne")(lambda _, z, w: ~(z == w))
_rule("vdot")(lambda _, z, w: torch.dot(z.conj(), w))
_rule("nonzero")(lambda _, z: (z != 0).nonzero())


@_unary("abs")
def _magnitude(x: Tensor, y: Tensor) -> Tensor:
    """As `hypot`, which has no vector form."""
    larger, smaller = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    size = larger * (1 + (smaller / larger).square()).sqrt()
    return torch.where(x.isinf() | y.isinf(), math.inf, torch.where(larger == 0, 0, size))


@_unary("sgn")
def _direction(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    size = _magnitude(x, y)
    return torch.where(size == 0, 0, x / size), torch.where(size == 0, 0, y / size)


@_unary("sqrt")
def _root(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    larger = ((_magnitude(x, y) + x.abs()) / 2).sqrt()
    smaller = torch.where(larger == 0, 0, y.abs() / (2 * larger))
    return torch.where(x >= 0, larger, smaller), torch.where(x >= 0, smaller, larger).copysign(y)


@_unary("tanh")
def _tanh(x: Tensor, y: Tensor) -> Tensor:
    real, imaginary = x.tanh(), y.tan()
    return torch.complex(real, imaginary) / _complex(torch.ones_like(real), real * imaginary)


@_rule("eq")
def _equal(_: Any, left: Tensor, right: Any) -> Tensor:
    (a, b), (c, d) = _parts(left), _parts(right)
    return (a == c) & (b == d)


@_rule("div", "true_divide")
def _divide(dtype: Any, top: Any, bottom: Any, rounding_mode: None = None) -> Tensor:
    """The divisor is scaled first, so that its square cannot overflow."""
    (a, b), (c, d) = _parts(top, dtype), _parts(bottom, dtype)
    if not _is_complex(bottom):
        return torch.complex(a / c, b / c)
    if not isinstance(bottom, Tensor):
        return top * (1 / bottom)
    scale = torch.maximum(c.abs(), d.abs())
    c, d = torch.where(scale == 0, 1, c / scale), torch.where(scale == 0, 0, d / scale)
    size = (c * c + d * d) * scale
    return torch.complex((a * c + b * d) / size, (b * c - a * d) / size)


@_rule("pow")
def _power(dtype: Any, base: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return math.prod([base] * (int(exponent) - 1), start=base)
    base, exponent = (
        _complex(*_parts(x, dtype)) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype.to_complex())
        for x in (base, exponent)
    )
    return torch.where(exponent == 0, 1, torch.where(base == 0, 0, (base.log() * exponent).exp()))


@_rule("linalg_vector_norm")
def _norm(real: Any, /, z: Tensor, *arguments: Any, dtype: Any = None) -> Tensor:
    return torch.linalg.vector_norm(z.abs().to(real), *arguments)


@_rule("addmm", "baddbmm")
def _add_product(_: Any, base: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return left @ right * alpha + (base * beta if beta else 0)


@_rule("randn_like", "randn")
def _no_draws(*_: Any, **__: Any) -> Tensor:
    raise Unsupported("complex random numbers; draw the two parts, and join them with torch.complex")
