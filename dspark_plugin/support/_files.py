"""Reading and writing the files that users keep."""

import fcntl
import glob
import io
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from dspark_plugin.support._errors import InputError, describe
from dspark_plugin.support._progress import ReadProgress

MAX_BYTES, MAX_DEPTH = 16 * 2**20, 64
_MOST_STRUCTURES = 2**20  # lists, objects and keys, each of which takes up to 200 bytes once it is parsed
_MOST_VALIDATED_KEYS = 4096
_CONTAINERS = frozenset({dict, list})
_CHUNK = 2**18  # characters
_UNDECODED = re.compile("[\udc80-\udcff]")

Model = TypeVar("Model", bound=BaseModel)


@contextmanager
def _reading(path: Path, limit: int) -> Iterator[io.BufferedReader]:
    """A pipe states no size, so the caller also counts what it reads."""
    try:
        with path.expanduser().open("rb") as file:
            _check_size(path, os.fstat(file.fileno()).st_size, limit)
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from None


def _check_size(source: object, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{source} is over {limit // 2**20} MiB, too large to be the right file")


def _not_utf8(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8")


def read_bytes(path: Path, limit: int) -> bytes:
    with _reading(path, limit) as file:
        raw = file.read(limit + 1)
    _check_size(path, len(raw), limit)
    return raw


def read_text(path: Path, limit: int) -> str:
    """In UTF-8, -16 or -32, with or without a byte-order mark."""
    raw = read_bytes(path, limit)
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise _not_utf8(path, raw.count(b"\n", 0, error.start) + 1) from None


def read_lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. The encodings are those of `read_text`, but little is held."""
    first, progress = 1, ReadProgress(path)
    with _reading(path, limit) as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")
        try:
            while chunk := text.read(_CHUNK):
                chunk += text.readline(MAX_BYTES + 1)
                progress.add(len(chunk))
                _check_size(path, progress.bytes_read, limit)
                if not chunk.isascii() and (found := _UNDECODED.search(chunk)):
                    raise _not_utf8(path, first + chunk.count("\n", 0, found.start()))
                for number, line in enumerate(chunk.rstrip().split("\n"), first):
                    if len(line) > MAX_BYTES:
                        _check_size(f"{path}, line {number},", len(line), MAX_BYTES)
                    if line.strip():
                        yield number, line
                first += chunk.count("\n")
        except UnicodeError:
            raise _not_utf8(path, first) from None


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path, MAX_BYTES), path)


def parse_object(text: str, source: object) -> dict[str, Any]:
    """One JSON object, its keys in lower case. `source` names it in errors."""
    brackets = text.count("[") + text.count("{")
    if brackets + text.count(":") > _MOST_STRUCTURES:
        raise InputError(
            f"{source} has over {_MOST_STRUCTURES:,} lists, objects and keys, too many to be the right file"
        )
    try:
        content = _DECODER.decode(text)
        if brackets > MAX_DEPTH:
            check_depth(content)
    except RecursionError:
        raise InputError(f"{source} is nested too deeply, over {MAX_DEPTH} levels, to be the right file") from None
    except ValueError as error:
        raise InputError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{source} must hold one JSON object, not a {type(content).__name__}")
    return content


def check_depth(value: Any) -> None:
    """Raises what the JSON parser raises at its own limit, which differs from one Python to the next."""
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level if each)
        if not (level := [item for items in inner for item in items if type(item) in _CONTAINERS]):
            return
    raise RecursionError


def _fold_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in pairs:
        if folded.setdefault(key.strip().lower(), value) is not value:
            raise ValueError(f"the key {key!r} appears twice")
    return folded


_DECODER = json.JSONDecoder(object_pairs_hook=_fold_keys)


def _count_keys(content: Mapping[str, Any]) -> int:
    return len(content) + sum(_count_keys(value) for value in content.values() if type(value) is dict)


def validate(model: type[Model], content: Mapping[str, Any], path: object) -> Model:
    """Pydantic keeps an error for each bad key and item. So keys are limited here, and a list needs `fail_fast`."""
    if _count_keys(content) > _MOST_VALIDATED_KEYS:
        raise InputError(f"{path} has over {_MOST_VALIDATED_KEYS:,} keys, too many to be the right file")
    try:
        return model.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path}: {describe(error, model.model_fields)}") from None


def without_header(content: Mapping[str, Any], path: object, *, format: str, version: int) -> dict[str, Any]:
    """Check the `format` and `version` that start each of our own files, and return the rest. Earlier ones pass."""
    body = dict(content)
    if (found := body.pop("format", None)) is None:
        raise InputError(f"{path} is not a {format!r} file: it does not start with a 'format'. Is it the right file?")
    if found != format:
        raise InputError(f"{path} is a {found!r} file, where a {format!r} file is needed")
    if (found := body.pop("version", None)) not in [
        spelt for each in range(1, version + 1) for spelt in (each, str(each))
    ]:
        raise InputError(
            f"{path} has version {found!r}, and this release reads up to version {version}. "
            "If a newer release wrote it, upgrade dspark-plugin"
        )
    return body


def write_object(path: Path, content: Mapping[str, Any]) -> None:
    lines = (f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in content.items())
    write_bytes(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A reader sees the old file or the new one, never a part. Parts that killed writers left are removed first."""
    remove_stale_parts(path)
    path = _resolved(path)  # a link stays a link
    with _new_part(path) as (partial, file):
        yield file
        file.flush()
        os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def _new_part(path: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """The part is locked while it is open. A lock ends with its process, which tells a stale part from a live one."""
    while True:
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                with suppress(OSError):  # a file system without locks, on which no part counts as stale
                    fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # another writer may have removed it just before it was locked
                    yield partial, file
                    return
        finally:
            partial.unlink(missing_ok=True)


def remove_stale_parts(path: Path) -> None:
    """Remove what writers of this file left when they were killed."""
    path = _resolved(path)
    with suppress(OSError):
        for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}.partial"):
            with suppress(OSError), partial.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                partial.unlink()


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path.expanduser()))


def make_folder(path: Path) -> Path:
    try:
        (path := path.expanduser()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}. Name another") from None
    return path
