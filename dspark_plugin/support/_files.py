"""Reading and writing the files that users keep."""

import glob
import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from dspark_plugin.support._errors import InputError, describe

MAX_BYTES, MAX_DEPTH = 16 * 2**20, 64

Model = TypeVar("Model", bound=BaseModel)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit or len(raw := file.read(limit + 1)) > limit
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from None
    if too_large:
        raise InputError(f"{path} is over {limit // 2**20} MiB, too large to be the right file")
    return raw


def read_text(path: Path, limit: int) -> str:
    """In UTF-8, -16 or -32, with or without a byte-order mark."""
    raw = read_bytes(path, limit)
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8") from None


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path, MAX_BYTES), path)


def parse_object(text: str, source: object) -> dict[str, Any]:
    """One JSON object, its keys in lower case. `source` names it in errors."""
    try:
        content = json.loads(text, object_pairs_hook=_fold_keys)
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
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return
    raise RecursionError


def _fold_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    folded: dict[str, Any] = {}
    for key, value in pairs:
        if folded.setdefault(key.strip().lower(), value) is not value:
            raise ValueError(f"the key {key!r} appears twice")
    return folded


def validate(model: type[Model], content: Mapping[str, Any], path: object) -> Model:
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
    """A reader sees the old file or the new one, never a part."""
    path = Path(os.path.realpath(path.expanduser()))  # a link stays a link
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_stale_parts(path: Path) -> None:
    """What writers of this file left when they were killed. A part that is an hour old has no writer."""
    with suppress(OSError):
        for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            if time.time() - partial.stat().st_mtime > 3600:
                partial.unlink()


def make_folder(path: Path) -> Path:
    try:
        (path := path.expanduser()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}. Name another") from None
    return path
