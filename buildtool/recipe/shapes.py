"""Reads one entry of an input's shape."""

from __future__ import annotations

import math
import re

from buildtool.compiler.options import Extent

MOST_FACTORS = 4
_FACTOR = r"(?:[A-Za-z_]\w*|\d{1,12})"
_TERM = re.compile(rf"([-+])({_FACTOR}(?:\*{_FACTOR})*)", re.ASCII)


def parse_extent(entry: int | str) -> Extent | None:
    """`8`, `seq`, `2*seq + 1` or `h*w`; None for anything but a rising linear function of one dim or product."""
    if isinstance(entry, int):
        return Extent(None, 0, entry)
    text = re.sub(r"\s*([-+*])\s*", r"\1", entry.strip())
    text = text if text.startswith("-") else f"+{text}"
    dims, scale, offset, position = list[str](), 0, 0, 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            return None
        names = sorted(each for each in term[2].split("*") if not each.isdecimal())
        amount = math.prod(int(each) for each in (f"{term[1]}1", *term[2].split("*")) if each not in names)
        if not names:
            offset += amount
        elif dims in ([], names) and len(names) <= MOST_FACTORS:
            dims, scale = names, scale + amount
        else:
            return None
        position = term.end()
    if not dims:
        return Extent(None, 0, offset)
    return Extent(dims[0], scale, offset, tuple(dims[1:])) if scale > 0 else None
