"""The rows of a file, one at a time: JSON Lines, JSON, CSV, a log or lines of text, perhaps in gzip, or Parquet."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from dspark_plugin.support._errors import InputError
from dspark_plugin.support._files import MAX_DEPTH, check_depth
from dspark_plugin.support.prompts._gateways import NoRequest, Rows
from dspark_plugin.support.prompts._kinds import parsed
from dspark_plugin.support.prompts._limits import (
    MAX_BYTES,
    MAX_ROW_BYTES,
    MAX_ROW_MESSAGES,
    MAX_ROW_VALUES,
    Meter,
    RowSize,
    bytes_in,
    values_in,
)
from dspark_plugin.support.prompts._messages import is_message
from dspark_plugin.support.prompts._rows import KEYS, LOG_LINE

_PIECE, _FEWEST_BUFFERED = 2**16, 2**12  # characters
_BATCH_BYTES, _MOST_BATCH_ROWS = 2**20, 256
_NOT_BLANK, _NEXT_ITEM, _NEXT_ROW = re.compile(r"[^\s\ufeff]"), re.compile(r"[^\s\ufeff,]"), re.compile(r'\n(?=[{\["])')
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_NO_LIST_OF_PROMPTS = re.compile(
    r"\s*(<!doctype|<html|<\?xml|# HELP |version https://git-lfs|Traceback \(|%PDF)", re.IGNORECASE
)
_LINES_SHOWING_THE_KIND, _CHARACTERS_SHOWING_THE_KIND = 30, 256


@dataclass(frozen=True)
class Damaged:
    """In the place of a row that cannot be read."""

    reason: str


def rows_of(path: Path, meter: Meter) -> Rows:
    try:
        with path.expanduser().open("rb") as file:
            if file.peek(4).startswith(b"PAR1"):
                yield from _parquet(file, path, meter)
            else:
                compressed = file.peek(2).startswith(b"\x1f\x8b")
                yield from _text(gzip.GzipFile(fileobj=file) if compressed else file, path, meter)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is damaged ({error}). Compress it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from None


def _parquet(file: Any, path: Path, meter: Meter) -> Rows:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise InputError(f"{path} is a Parquet file. To read it: pip install pyarrow") from None
    try:
        rows = _rows_of_groups(ParquetFile(file, buffer_size=2**20, pre_buffer=False), path, meter)
        for number, row in enumerate(rows, 1):
            yield f"row {number}", _without_nulls(row)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is damaged ({error}). Write it again") from None


def _rows_of_groups(table: Any, path: Path, meter: Meter) -> Iterator[Any]:
    """A group states its size, so one of huge rows is refused before it is decompressed."""
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        rows, columns = max(group.num_rows, 1), map(group.column, range(group.num_columns))
        mean = RowSize(group.total_byte_size // rows, sum(column.num_values for column in columns) // rows)
        if mean.too_large:
            raise mean.refusal(path)
        batch_rows = min(_BATCH_BYTES // (mean.bytes + mean.values + 1) + 1, _MOST_BATCH_ROWS)
        for batch in table.iter_batches(batch_rows, row_groups=[number]):
            meter.count_piece(mean.bytes * len(batch))
            meter.count_values(mean.values * len(batch))
            may_hold_a_huge_row = batch.nbytes > MAX_ROW_BYTES
            for row in batch.to_pylist():
                if may_hold_a_huge_row and (size := RowSize(_text_bytes(row))).too_large:
                    raise size.refusal(path)
                yield row


def _text_bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_text_bytes, value.values() if isinstance(value, dict) else value))
    return bytes_in(value) if isinstance(value, str) else 0


def _without_nulls(value: Any) -> Any:
    """A column gives every row the keys that any has."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _text(file: Any, path: Path, meter: Meter) -> Rows:
    text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")
    pieces, suffix = _pieces(text, path, meter), Path(path.name.lower().removesuffix(".gz")).suffix
    start = list(islice(pieces, _LINES_SHOWING_THE_KIND))
    lines = [piece.lstrip()[:_CHARACTERS_SHOWING_THE_KIND] for piece in start if not piece.isspace()]
    pieces, looks_like_json = chain(start, pieces), "".join(lines).startswith(("{", "["))
    if suffix in (".csv", ".tsv"):
        return _table(_lines(pieces, path), path, meter)
    logged = sum(bool(LOG_LINE.match(line)) for line in lines)
    if logged and (2 * logged >= len(lines) or (".log" in path.name.lower() and not looks_like_json)):
        return _logged(_lines(pieces, path))
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and looks_like_json):
        return _Json(pieces, path, meter).rows()
    if found := _NO_LIST_OF_PROMPTS.match("".join(lines)):
        raise InputError(f"{path} holds no prompts: it begins with {found[1]!r}. Is it the right file?")
    return ((f"line {number}", line.strip()) for number, line in enumerate(_lines(pieces, path), 1) if line.strip())


def _logged(lines: Iterator[str]) -> Rows:
    """Of a program's log, only a line that ends in an object of JSON can hold a request."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            record = parsed(line[line.find("{") :].strip())
            other = NoRequest("it is a line of a server's log, with no request in JSON")
            yield f"line {number}", record if isinstance(record, dict) else other


def _pieces(text: io.TextIOWrapper, path: Path, meter: Meter) -> Iterator[str]:
    """Lines, and long ones in parts. A log that is still being written may end anywhere, even within a character."""
    line = 1
    try:
        while piece := text.readline(_PIECE):
            found = None if piece.isascii() and "\0" not in piece else _UNDECODED.search(piece)  # the search is slow
            if found and found[0] == "\0":
                raise InputError(f"{path} is not text. Save it as UTF-8 text, CSV, JSON Lines or Parquet")
            if found and (len(piece) - found.start() > 3 or piece.endswith("\n") or line == 1):
                raise UnicodeError
            meter.count_piece(bytes_in(piece))
            if meter.progress.bytes_read > MAX_BYTES:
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
    for piece in pieces:
        if piece.endswith("\n"):
            yield piece
            continue
        parts, size = [piece], RowSize(bytes_in(piece))
        while not parts[-1].endswith("\n") and (part := next(pieces, None)) is not None:
            parts.append(part)
            size.bytes += bytes_in(part.removesuffix("\n"))
            if size.too_large:
                raise size.refusal(path)
        yield "".join(parts)


class _Json:
    """Any run of JSON values, one to a line or not. A list at the top is of rows, unless it is of messages."""

    def __init__(self, pieces: Iterator[str], path: Path, meter: Meter) -> None:
        self._pieces, self._path, self._meter, self._decoder = pieces, path, meter, json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1
        self._put_back: list[str] = []
        """Text that follows the buffer, last part first."""
        self._last_value_size = RowSize()

    def rows(self) -> Rows:
        while first := self._peek(_NOT_BLANK):
            where = f"line {self._line}"
            if first == "[":
                yield from self._list(where)
            else:
                yield where, self._value()

    def _list(self, where: str) -> Rows:
        self._move(self._at + 1)
        messages: list[Any] = []
        number, conversation = 0, RowSize()
        while (mark := self._peek(_NEXT_ITEM)) not in ("]", ""):
            number, item = number + 1, self._value()
            if isinstance(item, Damaged):
                yield f"line {self._line}", item
                return
            if not (is_message(item) and len(messages) == number - 1):
                yield f"item {number}", item
                continue
            messages.append(item)
            conversation.bytes += self._last_value_size.bytes
            conversation.values += self._last_value_size.values
            if conversation.too_large:
                raise conversation.refusal(f"{self._path}, {where},")
            if number > MAX_ROW_MESSAGES:
                raise InputError(
                    f"{self._path}, {where}, lists over {MAX_ROW_MESSAGES:,} messages, too many for one conversation. "
                    "Give each conversation a row of its own"
                )
        self._move(self._at + len(mark))
        if messages:
            yield where, messages if mark else Damaged("it is cut off")
        elif not number:
            yield where, []

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                self._last_value_size = self._size_of_row(self._text[self._at : end])
                if self._text.count("[", self._at, end) + self._text.count("{", self._at, end) > MAX_DEPTH:
                    check_depth(value)
                self._move(end)
                return value
            except InputError:
                raise
            except RecursionError:
                reason = f"it is nested too deeply, over {MAX_DEPTH} levels, to be a prompt"
            except ValueError as error:
                message, at = getattr(error, "msg", "a number is too long"), getattr(error, "pos", 0)
                ran_out = message.startswith("Unterminated") or len(self._text) - at < len("\\uffff\\uffff")
                if ran_out and self._read_more():
                    continue
                reason = "it is cut off" if ran_out and not self._text.endswith("\n") else "not valid JSON"
            self._skip_to_next_row()
            return Damaged(reason + " (for plain text, name the file .txt)" * (self._line <= 2 and "JSON" in reason))

    def _skip_to_next_row(self) -> None:
        while not (found := _NEXT_ROW.search(self._text, self._at)):
            self._move(max(len(self._text) - 1, self._at))
            if not self._read_more():
                break
        self._move(found.end() if found else len(self._text))
        # Each error of the parser counts the lines of its whole buffer, so a long one is made short again.
        if len(self._text) > 2 * _PIECE:
            starts = reversed(range(self._at, len(self._text), _FEWEST_BUFFERED))
            self._put_back += [self._text[start : start + _FEWEST_BUFFERED] for start in starts]
            self._text, self._at = "", 0

    def _peek(self, wanted: re.Pattern[str]) -> str:
        while not (found := wanted.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def _move(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _size_of_row(self, text: str) -> RowSize:
        if (size := RowSize().add_json(text)).too_large:
            raise size.refusal(f"{self._path}, line {self._line},")
        return size

    def _read_more(self) -> bool:
        """As much again as is left, so that a long row is parsed only a few times, but no more than a row may hold."""
        size = self._size_of_row(left := self._text[self._at :])
        parts, added = [left], 0
        while added <= len(left) and not size.too_large and (part := self._next_part()):
            parts.append(part)
            size.add_json(part)
            added += len(part)
        self._text, self._at = "".join(parts), 0
        return added > 0

    def _next_part(self) -> str:
        if self._put_back:
            return self._put_back.pop()
        pieces, length = [], 0
        for piece in self._pieces:
            pieces.append(piece)
            if (length := length + len(piece)) >= _FEWEST_BUFFERED:
                break
        self._meter.count_values(values_in(part := "".join(pieces)))
        return part


def _table(lines: Iterator[str], path: Path, meter: Meter) -> Rows:
    """The header is the first row that names a prompt column, under whichever separator makes it one."""
    for skipped, header in enumerate(islice(lines, 20), 1):
        for separator in ",;\t|":
            cells = next(csv.reader([header[:4096]], delimiter=separator, skipinitialspace=True), [])
            if set(names := [name.strip().lower() for name in cells]) & set(KEYS):
                return _cells(lines, names, separator, skipped, path, meter)
    raise InputError(
        f"{path} has no header with a column named 'prompt'. Add one; or for a prompt on each line, name the file .txt"
    )


def _cells(lines: Iterator[str], names: list[str], separator: str, offset: int, path: Path, meter: Meter) -> Rows:
    size = RowSize()

    def measured(line: str) -> str:
        """A row may go on over any number of lines, within its quotes."""
        size.bytes += bytes_in(line)
        size.values += line.count(separator)
        if size.too_large:
            raise size.refusal(f"{path}, line {offset + reader.line_num + 1},")
        return line

    csv.field_size_limit(2 * MAX_ROW_BYTES)
    reader = csv.reader(map(measured, lines), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            size.bytes = size.values = 0
            if not (text := "".join(cells).strip()) or cells == ["```"]:  # the end of a block pasted from Markdown
                continue
            where = f"line {offset + reader.line_num}"
            if "".join(cells[len(names) :]).strip():
                raise InputError(
                    f"{path}, {where}: more cells than the header has. Quote a prompt that holds {separator!r}"
                )
            meter.count_values(max(len(cells), len(names)) + min(values_in(text), MAX_ROW_VALUES))  # a cell may be JSON
            yield where, {name: cell.strip() for name, cell in zip(names, chain(cells, repeat("")), strict=False)}
    except csv.Error as error:
        raise InputError(f"{path}, line {offset + reader.line_num}: {error}. Check the quotes") from None
