"""Plain text in columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def print_table(rows: Iterable[Sequence[object]], title: str = "") -> None:
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    if not cells:
        return
    if title:
        print(f"\n{_printable(title)}")
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(("  " if title else "") + "  ".join(map(str.ljust, row, widths)).rstrip())


def _printable(text: str) -> str:
    """Names come from the model, and must not be able to drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
