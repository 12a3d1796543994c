"""Reads one entry of an input's shape."""

from __future__ import annotations

import re

from buildtool.compiler.options import Extent

_TERM = re.compile(r"([-+])(?:(\d{1,12})\*)?(?:([A-Za-z_]\w*)|(\d{1,12}))(?:\*(\d{1,12}))?", re.ASCII)


def parse_extent(entry: int | str) -> Extent | None:
    """`8`, `seq`, `4*seq` or `2*seq + 1`; None for anything but a rising linear function of one dim."""
    if isinstance(entry, int):
        return Extent(None, 0, entry)
    text = re.sub(r"\s*([-+*])\s*", r"\1", entry.strip())
    text = text if text.startswith("-") else f"+{text}"
    dim, scale, offset, position = None, 0, 0, 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            return None
        sign, before, name, number, after = term.groups()
        amount = int(f"{sign}1") * int(before or 1) * int(number or 1) * int(after or 1)
        if name is None:
            offset += amount
        elif dim in (None, name):
            dim, scale = name, scale + amount
        else:
            return None
        position = term.end()
    return Extent(dim, scale, offset) if dim is None or scale > 0 else None
