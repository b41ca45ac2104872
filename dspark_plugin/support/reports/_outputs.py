"""Where a command may write: never over one of its inputs, and never over a file that it would not have written."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from dspark_plugin.support._errors import InputError
from dspark_plugin.support._files import MAX_BYTES, read_bytes, read_object


@dataclass(frozen=True)
class Output:
    """A kind of file that a command writes."""

    name: str
    recognises: Callable[[Path], bool]

    def check(self, path: Path, others: Iterable[Path | None] = ()) -> None:
        """Call before the work, so that none is lost. `others` are the command's inputs and its other outputs."""
        path = path.expanduser()
        if any(_same_file(path, other.expanduser()) for other in others if other):
            raise InputError(f"{path} is named twice, and would be overwritten. Name another file")
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder. Name a file")
        if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
            raise InputError(f"cannot write {path}: {path.parent} is not a folder that you can write in")
        if os.path.exists(path) and not (os.path.isfile(path) and self._may_replace(path)):
            raise InputError(f"{path} exists and is not {self.name}, so it is left alone. Name another file")

    def _may_replace(self, path: Path) -> bool:
        try:
            return path.stat().st_size == 0 or self.recognises(path)
        except InputError:
            return False


def _same_file(one: Path, other: Path) -> bool:
    both_exist = os.path.exists(one) and os.path.exists(other)
    return os.path.samefile(one, other) if both_exist else os.path.realpath(one) == os.path.realpath(other)


def of_format(format: str) -> Output:
    return Output(f"a {format} file", lambda path: read_object(path).get("format") == format)


def with_keys(name: str, *keys: str) -> Output:
    return Output(name, lambda path: read_object(path).keys() >= set(keys))


def page_titled(title: str) -> Output:
    start = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'.encode()
    return Output(f"a page of {title}", lambda path: read_bytes(path, MAX_BYTES).startswith(start))
