"""The rows of a file, one at a time: JSON Lines, JSON, CSV or lines of text, perhaps in gzip, or Parquet."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dspark_plugin.support._errors import InputError
from dspark_plugin.support._files import MAX_DEPTH, check_depth
from dspark_plugin.support.prompts._rows import KEYS, is_message

MAX_BYTES, MAX_ROW_BYTES = 16 * 2**30, 64 * 2**20
_PIECE = 2**16
_NOT_BLANK, _NEXT_ROW = re.compile(r"[^\s\ufeff]"), re.compile(r'\n(?=[{\["])')
_UNDECODED = re.compile("[\0\udc80-\udcff]")

Rows = Iterator[tuple[str, Any]]  # each with where it stands in the file


@dataclass(frozen=True)
class Damaged:
    """In the place of a row that cannot be read."""

    reason: str


def rows_of(path: Path) -> Rows:
    try:
        with path.expanduser().open("rb") as file:
            if file.peek(4).startswith(b"PAR1"):
                yield from _parquet(file, path)
            else:
                yield from _text(gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file, path)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged ({error}). Compress it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from None


def _parquet(file: Any, path: Path) -> Rows:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InputError(f"{path} is a Parquet file. To read it: pip install pyarrow") from None
    try:
        batches = ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(256)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"row {number}", _without_nulls(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged ({error}). Write it again") from None


def _without_nulls(value: Any) -> Any:
    """A column gives every row the keys that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _text(file: Any, path: Path) -> Rows:
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")
    pieces, suffix = _pieces(text, path), Path(path.name.lower().removesuffix(".gz")).suffix
    start = list(islice(pieces, 20))
    pieces, looks_like_json = chain(start, pieces), "".join(start).lstrip().startswith(("{", "["))
    if suffix in (".csv", ".tsv"):
        return _table(_lines(pieces, path), path)
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and looks_like_json):
        return _Json(pieces, path).rows()
    return ((f"line {number}", line.strip()) for number, line in enumerate(_lines(pieces, path), 1) if line.strip())


def _pieces(text: io.TextIOWrapper, path: Path) -> Iterator[str]:
    """Lines, and long ones in parts. A log that is still being written may end anywhere, even within a character."""
    line, size = 1, 0
    try:
        while piece := text.readline(_PIECE):
            if (found := _UNDECODED.search(piece)) and found[0] == "\0":
                raise InputError(f"{path} is not text. Save it as UTF-8 text, CSV, JSON Lines or Parquet")
            if found and (len(piece) - found.start() > 3 or piece.endswith("\n") or line == 1):
                raise UnicodeError
            if (size := size + len(piece)) > MAX_BYTES:
                raise InputError(f"{path} holds over {MAX_BYTES // 2**30} GiB of text. Give a part of it")
            line += piece.endswith("\n")
            yield piece[: found.start()] if found else piece
    except UnicodeError:
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8") from None
    except EOFError:  # of gzip, which has lost its last line
        if ".json" not in path.name.lower():
            raise
        yield "{"


def _lines(pieces: Iterator[str], path: Path) -> Iterator[str]:
    parts: list[str] = []
    for piece in pieces:
        parts.append(piece)
        if piece.endswith("\n"):
            yield "".join(parts)
            parts.clear()
        elif len(parts) * _PIECE > MAX_ROW_BYTES:
            raise _too_long(path)
    yield "".join(parts)


def _too_long(where: object) -> InputError:
    return InputError(f"{where} has a row of over {MAX_ROW_BYTES // 2**20} MiB, too large to be a prompt")


class _Json:
    """Any run of JSON values, one to a line or not. A list at the top is of rows, unless it is of messages."""

    def __init__(self, pieces: Iterator[str], path: Path) -> None:
        self._pieces, self._path, self._decoder = pieces, path, json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    def rows(self) -> Rows:
        while first := self._peek():
            where = f"line {self._line}"
            if first == "[":
                yield from self._list(where)
            else:
                yield where, self._value()

    def _list(self, where: str) -> Rows:
        self._move(self._at + 1)
        messages: list[Any] = []
        number = 0
        while (mark := self._peek()) not in ("]", ""):
            if mark == ",":
                self._move(self._at + 1)
                continue
            number, item = number + 1, self._value()
            if isinstance(item, Damaged):
                yield f"line {self._line}", item
                return
            if is_message(item) and len(messages) == number - 1:
                messages.append(item)
            else:
                yield f"item {number}", item
        self._move(self._at + len(mark))
        if messages:
            yield where, messages if mark else Damaged("it is cut off")

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                if self._text.count("[", self._at, end) + self._text.count("{", self._at, end) > MAX_DEPTH:
                    check_depth(value)
                self._move(end)
                return value
            except RecursionError:
                reason = f"it is nested too deeply, over {MAX_DEPTH} levels, to be a prompt"
            except ValueError as error:
                message, at = getattr(error, "msg", "a number is too long"), getattr(error, "pos", 0)
                ran_out = message.startswith("Unterminated") or len(self._text) - at < len("\\uffff\\uffff")
                if ran_out and self._read_more():
                    continue
                reason = "it is cut off" if ran_out and not self._text.endswith("\n") else "not valid JSON"
            while not (found := _NEXT_ROW.search(self._text, self._at)):
                self._move(max(len(self._text) - 1, self._at))
                if not self._read_more():
                    break
            self._move(found.end() if found else len(self._text))
            return Damaged(reason + " (for plain text, name the file .txt)" * (self._line <= 2 and "JSON" in reason))

    def _peek(self) -> str:
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def _move(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _read_more(self) -> bool:
        """As much again as is left, so that a long row is parsed only a few times."""
        if len(left := self._text[self._at :]) > MAX_ROW_BYTES:
            raise _too_long(f"{self._path}, line {self._line},")
        parts, size = [left], 0
        while size <= max(len(left), _PIECE) and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            size += len(piece)
        self._text, self._at = "".join(parts), 0
        return size > 0


def _table(lines: Iterator[str], path: Path) -> Rows:
    """The header is the first row that names a prompt column, under whichever separator makes it one."""
    for skipped, header in enumerate(islice(lines, 20), 1):
        for separator in ",;\t|":
            cells = next(csv.reader([header[:4096]], delimiter=separator, skipinitialspace=True), [])
            if set(names := [name.strip().lower() for name in cells]) & set(KEYS):
                return _cells(lines, names, separator, skipped, path)
    raise InputError(
        f"{path} has no header with a column named 'prompt'. Add one; or for a prompt on each line, name the file .txt"
    )


def _cells(lines: Iterator[str], names: list[str], separator: str, offset: int, path: Path) -> Rows:
    csv.field_size_limit(MAX_ROW_BYTES)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            where = f"line {offset + reader.line_num}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path}, {where}: more cells than the header has. Quote a prompt that holds {separator!r}"
                )
            if any(cell.strip() for cell in cells) and cells != ["```"]:  # the end of a block pasted from Markdown
                yield (
                    where,
                    {name: cell.strip() for name, cell in zip(names, chain(cells, [""] * len(names)), strict=False)},
                )
    except csv.Error as error:
        raise InputError(f"{path}, line {offset + reader.line_num}: {error}. Check the quotes") from None
