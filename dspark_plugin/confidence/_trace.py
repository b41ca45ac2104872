"""Traces: the confidences and acceptances of real rounds, as JSON Lines. They hold no token and no text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat, NonNegativeInt, PositiveInt

from dspark_plugin._errors import InputError
from dspark_plugin._files import parse_object, read_text, validate, without_header
from dspark_plugin.confidence._live import Kind

_FORMAT, _VERSION = "dspark-trace", 1
MAX_RECORDED_BYTES = 32 * 2**20
_MAX_READ_BYTES = 256 * 2**20


class _Header(BaseModel):
    block_size: PositiveInt


class _Round(BaseModel):
    logits: list[FiniteFloat]
    verified: NonNegativeInt
    accepted: NonNegativeInt
    kind: Literal["greedy", "sampled", "constrained"] = "greedy"


@dataclass(frozen=True)
class Trace:
    logits: NDArray[np.floating]  # [rounds, block_size], before calibration
    verify_lens: NDArray[np.integer]  # [rounds]
    accepted: NDArray[np.integer]  # [rounds]
    kinds: NDArray[np.integer]  # [rounds]

    def __len__(self) -> int:
        return len(self.accepted)

    def select(self, rounds: NDArray[np.bool_]) -> "Trace":
        return Trace(self.logits[rounds], self.verify_lens[rounds], self.accepted[rounds], self.kinds[rounds])

    @staticmethod
    def join(parts: "Sequence[Trace]") -> "Trace":
        return Trace(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Trace)))

    def lines(self) -> str:
        logits = np.nan_to_num(self.logits.astype(np.float64), nan=-99, posinf=99, neginf=-99).round(3)
        columns = (column.tolist() for column in (logits, self.verify_lens, self.accepted, self.kinds))
        return "".join(
            json.dumps({"logits": row, "verified": verified, "accepted": accepted, "kind": Kind(kind).label}) + "\n"
            for row, verified, accepted, kind in zip(*columns, strict=True)
        )


def _header(block_size: int) -> bytes:
    return json.dumps({"format": _FORMAT, "version": _VERSION, "block_size": block_size}).encode() + b"\n"


def open_trace(path: Path, block_size: int) -> None:
    """Start a trace, or check that the file there is one to go on with."""
    try:
        with path.expanduser().open("a+b") as file:
            file.seek(0)
            if not (first := file.readline(1024)):
                file.write(_header(block_size))
            elif first != _header(block_size):
                raise InputError(f"{path} exists, and is not a trace of blocks of {block_size}. Name another file")
            else:  # a server that was killed may have left half a line
                start = file.seek(max(file.seek(0, 2) - 65536, 0))
                file.truncate(start + file.read().rfind(b"\n") + 1)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Name another file") from None


def load_trace(path: Path) -> Trace:
    text = read_text(path, _MAX_READ_BYTES)
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if lines and not lines[-1][1].rstrip().endswith("}"):  # its server is in the middle of writing it
        lines.pop()
    if len(lines) < 2:
        raise InputError(f"{path} holds no rounds. Record some with the 'trace' option of a server")
    (where, first), *rest = lines
    header = without_header(parse_object(first, where), where, format=_FORMAT, version=_VERSION)
    block_size, rounds = validate(_Header, header, where).block_size, []
    for where, line in rest:
        rounds.append(found := validate(_Round, parse_object(line, where), where))
        if len(found.logits) != block_size or not found.accepted <= found.verified <= block_size:
            raise InputError(f"{where}: a round needs {block_size} logits, and accepted <= verified <= {block_size}")
    columns = zip(*((r.logits, r.verified, r.accepted, Kind[r.kind.upper()]) for r in rounds), strict=True)
    return Trace(*map(np.array, columns))
