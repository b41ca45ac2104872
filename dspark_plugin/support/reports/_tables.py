"""Rows of values as text."""

from collections.abc import Sequence


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else "".join(char if char.isprintable() else "?" for char in str(value))


def as_text(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(cell, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells)
