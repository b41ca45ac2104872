"""Adding to a trace that may be rotated, or shared with other servers, at any moment."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dspark_plugin.scheduler.confidence import block_size_in, header
from dspark_plugin.support import InputError, parse_object, remove_stale_parts, write_bytes

MAX_BYTES = 32 * 2**20
_LONGEST_LINE = 4096


def append(path: Path, block_size: int, lines: bytes = b"") -> bool:
    """Start a trace there, or go on with the one that is. Returns whether its older half was dropped to make room."""
    first = header(block_size)
    with _locked(path.expanduser()) as file:
        size = _whole_lines(file, path, block_size)
        too_large = bool(lines) and size + len(lines) > MAX_BYTES
        file.seek(0)
        if not size or (file.read(len(first)) == first and not too_large):
            file.write(lines if size else first + lines)
        elif too_large:
            file.seek(max(size - MAX_BYTES // 2, 0))
            write_bytes(path, first + (file.read() + lines)[-MAX_BYTES // 2 :].partition(b"\n")[2])
        else:  # an earlier release began it, or it has lost its header; its rounds are this version's too
            file.seek(0)
            oldest = file.readline()
            write_bytes(path, first + oldest * (b'"format"' not in oldest.lower()) + file.read() + lines)
    return too_large and size > 0


def open_trace(path: Path, block_size: int) -> None:
    """For a launch, so that a file that cannot be used stops it."""
    remove_stale_parts(path)
    try:
        append(path, block_size)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Name another file") from None


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    while True:
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # replaced while this one waited
                    continue
            yield file
            return


def _whole_lines(file: BinaryIO, path: Path, block_size: int) -> int:
    """The file's size, less the half of a line that a killed server may have left."""
    file.seek(0)
    if not (first := file.readline(_LONGEST_LINE)):
        return 0
    try:
        fits = block_size_in(parse_object(first.decode(), path), str(path)) in (None, block_size)
    except ValueError:
        fits = False
    if not fits:
        raise InputError(f"{path} exists, and is not a trace of blocks of {block_size}. Name another file")
    start = file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_LINE, 0))
    tail = file.read()
    if not tail.endswith(b"\n"):
        file.truncate(start + tail.rfind(b"\n") + 1)
    return file.seek(0, os.SEEK_END)
