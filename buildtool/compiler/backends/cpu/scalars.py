"""C for one element's arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence

from buildtool.compiler.backends.c_text import c_type
from buildtool.compiler.ir import dtypes
from buildtool.compiler.ir.value import COSTLY, Apply, Const

INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_EXACT = frozenset(("abs", "ceil", "copysign", "floor", "max", "min", "rint", "rsqrt", "sqrt", "trunc"))
# Functions of the vector headers. Scalars use them too, so that a value has the same bits wherever it is made.
VECTOR_FUNCTIONS = _EXACT | COSTLY - {"nextafter"} | {"round_bfloat16", "round_float16"}
_COMPOSED = {
    "exp": "bt_exp({0})",
    "sigmoid": "1 / (1 + bt_exp(-{0}))",
    "gelu": "{0} * 0.5 * (1 + erf({0} * M_SQRT1_2))",
    "max": "{1} != {1} || {1} > {0} ? {1} : {0}",
    "min": "{1} != {1} || {1} < {0} ? {1} : {0}",
}


def scalar_type(dtype: str) -> str:
    return "bool" if dtype == "bool" else c_type(dtype)


def literal(constant: Const) -> str:
    value = constant.value
    if constant.dtype == "bool":
        return "true" if value else "false"
    if dtypes.is_integer(constant.dtype):
        text = "INT64_MIN" if value == -(2**63) else str(value)
    elif math.isfinite(value):
        text = f"{value:.9g}" if constant.dtype == "float32" else repr(value)
        text += ("" if "." in text or "e" in text else ".0") + ("f" if constant.dtype == "float32" else "")
    else:
        text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"({text})" if text.startswith("-") else text


def spell(operation: Apply, arguments: Sequence[str]) -> str:
    """The result is narrowed by the variable that it is assigned to."""
    op, dtype = operation.op, operation.arguments[-1].dtype
    first, listed = arguments[0], ", ".join(arguments)
    if op in INFIX:
        return f"{first} {INFIX[op]} {arguments[1]}"
    if op == "where":
        return "{} ? {} : {}".format(*arguments)
    if op == "cast":
        if dtypes.is_float(dtype) and dtypes.is_integer(operation.dtype):
            return f"bt_to_{'int64' if operation.dtype in ('int64', 'uint8') else 'int32'}({first})"
        return f"({c_type(operation.dtype)}){first}"
    if op == "reinterpret":
        return f"(union {{ {c_type(dtype)} from; {c_type(operation.dtype)} to; }}){{{first}}}.to"
    if op == "neg":
        return f"-({c_type(dtype)}){first}"
    if op == "not":
        return f"!{first}" if dtype == "bool" else f"~{first}"
    if not dtypes.is_float(dtype):
        return f"{first} < 0 ? -{first} : {first}" if op == "abs" else f"bt_{op}({listed})"
    if dtype == "float32" and op in VECTOR_FUNCTIONS - _EXACT:
        return f"v_{op}({', '.join(f'v_splat({each})' for each in arguments)})[0]"
    if op in _COMPOSED:
        return _COMPOSED[op].format(*arguments)
    suffix = "f" if dtype == "float32" else ""
    if op == "lgamma":  # the plain one writes to a global
        return f"lgamma{suffix}_r({first}, &(int){{0}})"
    return f"1 / sqrt{suffix}({first})" if op == "rsqrt" else f"{'fabs' if op == 'abs' else op}{suffix}({listed})"


_VECTOR_CASTS = {
    ("bool", "float32"): "(vfloat)({0} & (vint)v_splat(1))",
    ("bool", "int32"): "{0} & 1",
    ("int32", "float32"): "__builtin_convertvector({0}, vfloat)",
    ("float32", "int32"): "v_to_int32({0})",
}


def vector_form(operation: Apply) -> str | None:
    """A format for the operation on whole vectors of float32, int32 or bool, if it has one."""
    op, dtype = operation.op, operation.arguments[-1].dtype
    listed = ", ".join(f"{{{number}}}" for number in range(len(operation.arguments)))
    if op in INFIX:
        return f"{{0}} {INFIX[op]} {{1}}"
    if op in ("neg", "not"):
        return f"{'-' if op == 'neg' else '~'}{{0}}"
    if op == "cast":
        return _VECTOR_CASTS.get((dtype, operation.dtype))
    if op == "reinterpret":
        return f"({'vint' if dtype == 'float32' else 'vfloat'}){{0}}"
    if dtype == "float32":
        return f"v_{op}({listed})" if op in (*VECTOR_FUNCTIONS, "where") else None
    if op == "where":
        return "({0} & {1}) | (~{0} & {2})"
    return f"v_int_{op}({listed})" if dtype == "int32" and op in ("min", "max", "shift_right") else None
