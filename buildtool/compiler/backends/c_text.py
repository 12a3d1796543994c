"""C spellings that kernels and host code share."""

from __future__ import annotations

from collections.abc import Callable

from buildtool.compiler.ir.index import Atom, Binary, Index, Symbol, never_negative, spell_index

_LONGEST_REPEATED = 24  # atoms
C_TYPES = {"bool": "uint8_t", "float32": "float", "float64": "double", "float16": "float16", "bfloat16": "bfloat16"}


def c_type(dtype: str) -> str:
    return "uint8_t" if dtype.startswith("float8") else C_TYPES.get(dtype, f"{dtype}_t")


def c_string(text: str) -> str:
    """Escapes everything doubtful, since names come from the user's model."""
    return (
        '"' + "".join(chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in text.encode()) + '"'
    )


def size_name(symbol: Symbol) -> str:
    """An identifier that cannot clash with a keyword or with a kernel's own names."""
    return "n_" + "".join(c if c.isascii() and (c.isalnum() or c == "_") else f"_{ord(c):x}_" for c in symbol.name)


def c_index(
    index: Index, spell_other: Callable[[Atom], str] | None = None, name: Callable[[Index], str] | None = None
) -> str:
    """An int64_t expression. `spell_other` gives axes and indices from data, and `name` a variable for a long part."""

    def part(side: Index) -> str:
        return name(side) if name and side.length > _LONGEST_REPEATED else c_index(side, spell_other, name)

    def spell(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return size_name(atom)
        if not isinstance(atom, Binary):
            assert spell_other, f"{index} is not a size"
            return spell_other(atom)
        left, right = part(atom.left), part(atom.right)
        if atom.op in ("min", "max"):
            return f"bt_{atom.op}({left}, {right})"
        if not never_negative(atom.right - 1):
            right = f"bt_max({right}, 1)"
        if not never_negative(atom.left):
            return f"bt_floor_{atom.op}({left}, {right})"
        return f"({grouped(left)} {'/' if atom.op == 'div' else '%'} {grouped(right)})"

    return spell_index(index, spell)


def grouped(expression: str) -> str:
    return expression if expression.replace("_", "").isalnum() else f"({expression})"
