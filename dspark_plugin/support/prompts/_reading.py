"""Prompt files: JSON Lines, JSON, CSV, or a prompt on each line of text."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dspark_plugin.support._errors import InputError
from dspark_plugin.support._files import MAX_DEPTH, check_depth, read_text
from dspark_plugin.support.prompts._samples import PROMPTS

MAX_BYTES = 2**30

Prompt = str | list[dict[str, Any]] | list[int]
Rows = Iterator[tuple[str, Any]]  # each with where it stands in the file

_KEYS = ("prompt_ids", "messages", "conversations", "turns", "prompt")  # the first that a row has wins
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_ROLES = {"human": "user", "gpt": "assistant"}


def read_prompts(path: Path | None) -> list[Prompt]:
    return [prompt for _, prompt in read_domains(path)]


def read_domains(path: Path | None) -> list[tuple[str, Prompt]]:
    """Each prompt with its row's `domain` or `category`, or with an empty one. With no file, the samples."""
    if path is None:
        return list(PROMPTS)
    text = io.StringIO(read_text(path, MAX_BYTES), newline=None).read()
    if "\0" in text:
        raise InputError(f"{path} is not text. Save it as UTF-8 text, CSV or JSON Lines")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        rows = _table(text, path)
    elif suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and text.lstrip().startswith(("{", "["))):
        rows = _json(text, path)
    else:
        rows = ((f"line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    if not (prompts := [(_domain(row), _prompt(row, f"{path}, {where}")) for where, row in rows]):
        raise InputError(f"{path} holds no prompts")
    return prompts


def spread(count: int, most: int) -> list[int]:
    """At most so many indices, from all over a file that may be sorted by topic."""
    return [at * count // min(count, most) for at in range(min(count, most))]


def _json(text: str, path: Path) -> Rows:
    """Any run of JSON values, one to a line or not. A list at the top is a list of rows."""
    decoder, end, line = json.JSONDecoder(), 0, 1
    while value_start := _NOT_BLANK.search(text, end):
        start = value_start.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
            check_depth(value)
        except RecursionError:
            raise InputError(
                f"{path}, line {line}: this is nested too deeply, over {MAX_DEPTH} levels, to be a prompt"
            ) from None
        except ValueError as error:
            where = getattr(error, "lineno", line)
            raise InputError(
                f"{path}, line {where}: not valid JSON ({getattr(error, 'msg', error)}). "
                "For plain text, name the file .txt"
            ) from None
        if isinstance(value, list) and not _is_messages(value):
            yield from ((f"item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", {"messages": value} if isinstance(value, list) else value
        line += text.count("\n", start, end)


def _is_messages(value: list[Any]) -> bool:
    return bool(value) and all(isinstance(item, dict) and "role" in item and "content" in item for item in value)


def _table(text: str, path: Path) -> Rows:
    """The header is the first row that names a prompt column, under whichever separator makes it one."""
    lines = text.split("\n")
    for skipped, header in enumerate(lines[:20]):
        for separator in ",;\t|":
            names = [
                name.strip().lower()
                for name in next(csv.reader([header[:4096]], delimiter=separator, skipinitialspace=True), [])
            ]
            if set(names) & set(_KEYS):
                return _cells("\n".join(lines[skipped + 1 :]), names, separator, skipped + 1, path)
    raise InputError(
        f"{path} has no header with a column named 'prompt'. Add one; or for a prompt on each line, name the file .txt"
    )


def _cells(text: str, names: list[str], separator: str, offset: int, path: Path) -> Rows:
    csv.field_size_limit(MAX_BYTES)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            where = f"line {offset + reader.line_num}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path}, {where}: more cells than the header has. Quote a prompt that holds {separator!r}"
                )
            if row := {name: cell.strip() for name, cell in zip(names, cells, strict=False) if cell.strip()}:
                yield where, {name: cell if name == "prompt" else _cell_value(cell) for name, cell in row.items()}
    except csv.Error as error:
        raise InputError(f"{path}, line {offset + reader.line_num}: {error}. Check the quotes") from None


def _cell_value(cell: str) -> Any:
    try:
        return json.loads(cell) if cell.startswith("[") else cell
    except (ValueError, RecursionError):
        return cell


def _prompt(row: Any, where: str) -> Prompt:
    if isinstance(row, list):
        row = {"messages": row}
    fields = _lower(row) if isinstance(row, dict) else {"prompt": row}
    fields = {key: value for key, value in fields.items() if value is not None}
    key = next((key for key in _KEYS if key in fields), None)
    if key is None:
        raise InputError(
            f"{where}: a row needs one of {', '.join(reversed(_KEYS))}; this has {', '.join(fields) or 'nothing'}"
        )
    value = fields[key]
    if key == "prompt_ids":
        if isinstance(value, list) and value and all(type(token) is int for token in value):
            return value
        raise InputError(f"{where}: 'prompt_ids' must be a list of whole numbers")
    if key == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]  # later turns follow answers that do not exist yet
    if isinstance(value, str) and value.strip() and key in ("turns", "prompt"):
        return value
    if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
        return _messages(value, where)
    wanted = "text" if key in ("turns", "prompt") else "a list of messages"
    raise InputError(f"{where}: {key!r} must hold {wanted}, not {value!r:.40}")


def _domain(row: Any) -> str:
    fields = _lower(row) if isinstance(row, dict) else {}
    return str(fields.get("domain") or fields.get("category") or "").strip().lower()


def _lower(row: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in row.items()}


def _messages(listed: list[dict[str, Any]], where: str) -> list[dict[str, Any]]:
    """OpenAI's or ShareGPT's messages, less any answer at the end: that is what is to be generated."""
    messages = []
    for message in map(_lower, listed):
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
        if not isinstance(role, str) or not isinstance(content, str):
            raise InputError(f"{where}: each message needs a 'role' and text as its 'content' (or 'from' and 'value')")
        if not ((role := role.strip().lower()).isascii() and role.replace("-", "_").isidentifier()):
            raise InputError(f"{where}: {role!r:.40} is no role. Use system, user or assistant")
        messages.append({"role": _ROLES.get(role, role), "content": content})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise InputError(f"{where}: no message is from the user")
    return messages
