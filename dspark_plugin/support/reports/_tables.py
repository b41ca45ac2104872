"""Tables and progress, for a terminal."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import rich.progress
import rich.table
from rich.console import Console

Table = Sequence[Sequence[object]]
"""The first row is the header."""
Item = TypeVar("Item")
_STDERR = Console(stderr=True)


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else "".join(char if char.isprintable() else "?" for char in str(value))


def as_text(rows: Table) -> str:
    table = rich.table.Table(box=None, pad_edge=False)
    for place, name in enumerate(rows[0]):
        table.add_column(cell(name), justify="right" if place else "left")
    for row in rows[1:]:
        table.add_row(*map(cell, row))
    console = Console(width=10_000, markup=False, emoji=False, highlight=False, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return captured.get().rstrip("\n")


def progress(message: str) -> None:
    _STDERR.out(message, highlight=False)


def with_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    """A bar on standard error, if that is a terminal."""
    return rich.progress.track(
        items, description, total, console=_STDERR, transient=True, disable=not _STDERR.is_terminal
    )


def spinner(description: str) -> AbstractContextManager[object]:
    return _STDERR.status(description)
