"""Traces: the confidences and acceptances of real rounds, as JSON Lines. They hold no token and no text."""

import enum
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt

from dspark_plugin.scheduler.confidence._calibration import COPY_SIZE
from dspark_plugin.scheduler.confidence._copies import copy_logits
from dspark_plugin.support import InputError, parse_object, read_text, validate, without_header

_FORMAT, _VERSION = "dspark-trace", 2
_MAX_READ_BYTES = 256 * 2**20

CopyLabel = tuple[int, int, int]
"""The length of the match, the slots whose fate is known, and those of them that were right."""


class Kind(enum.IntEnum):
    """Requests whose drafts are accepted at different rates for the same confidence."""

    GREEDY = 0
    SAMPLED = 1
    CONSTRAINED = 2

    @property
    def label(self) -> str:
        return self.name.lower()

    @classmethod
    def of(cls, *, greedy: bool, constrained: bool) -> "Kind":
        return cls.CONSTRAINED if constrained else cls.GREEDY if greedy else cls.SAMPLED


class _Header(BaseModel):
    block_size: PositiveInt


class _Copy(BaseModel):
    match: Annotated[int, Field(ge=0, le=2**31)]
    verified: Annotated[int, Field(ge=0, le=2**31)]
    accepted: NonNegativeInt


class _CopyRound(BaseModel):
    step: int | None = None
    context: NonNegativeInt | None = None
    kind: Literal["greedy", "sampled", "constrained"] = "greedy"
    copied: _Copy


class _Round(_CopyRound):
    source: Literal["drafter"] = "drafter"
    logits: list[FiniteFloat]
    verified: NonNegativeInt
    accepted: NonNegativeInt
    copied: _Copy | None = None  # type: ignore[assignment]


class _PlainRounds(BaseModel):
    rounds: PositiveInt


@dataclass(frozen=True)
class Trace:
    """Rounds of one source."""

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

    def lines(
        self,
        step: int | None = None,
        contexts: Sequence[int | None] | None = None,
        copies: Sequence[CopyLabel | None] | None = None,
    ) -> str:
        """For the drafter's rounds, each with the copy that stood against it."""
        logits = np.nan_to_num(self.logits.astype(np.float64), nan=-99, posinf=99, neginf=-99).round(3)
        columns = (column.tolist() for column in (logits, self.verify_lens, self.accepted, self.kinds))
        rows = zip(contexts or [None] * len(self), copies or [None] * len(self), *columns, strict=True)
        return "".join(
            _line(step, "drafter", context, copy, logits=row, verified=known, accepted=right, kind=Kind(kind).label)
            for context, copy, row, known, right, kind in rows
        )


@dataclass(frozen=True)
class Recording:
    drafted: Trace
    plain_after: NDArray[np.float64]
    """For each of those rounds, its share of the plain rounds that followed its step."""
    copied: Trace | None
    """Every round for which a copy was looked for."""
    beside: NDArray[np.intp]
    """For each of those, its own round of `drafted`, or the latest if the drafter did not run."""
    matched: NDArray[np.intp]


def copy_line(step: int, context: int | None, kind: int, copy: CopyLabel) -> str:
    return _line(step, "copy", context, copy, kind=Kind(kind).label)


def plain_line(step: int, rounds: int, mean_context: int | None) -> str:
    """A step's plain rounds share a line, or under heavy load they would crowd the others out of the file."""
    return _line(step, "none", mean_context, None, rounds=rounds)


def _line(step: int | None, source: str, context: int | None, copy: CopyLabel | None, **more: Any) -> str:
    more |= {"copied": dict(zip(_Copy.model_fields, copy, strict=True))} if copy else {}
    return json.dumps({"step": step, "source": source, "context": context, **more}) + "\n"


def header(block_size: int) -> bytes:
    return json.dumps({"format": _FORMAT, "version": _VERSION, "block_size": block_size}).encode() + b"\n"


def block_size_in(line: dict[str, Any], where: str) -> int | None:
    """By a header, or by a round of a file that has lost its header. None for a round that does not tell."""
    if "format" in line or not line.keys() & {"source", "logits"}:
        return validate(_Header, without_header(line, where, format=_FORMAT, version=_VERSION), where).block_size
    if line.get("source") in ("none", "copy"):
        validate(_PlainRounds if line["source"] == "none" else _CopyRound, line, where)
        return None
    return len(validate(_Round, line, where).logits)


def load_trace(path: Path) -> Trace:
    return load_recording(path).drafted


def load_recording(path: Path) -> Recording:
    text = read_text(path, _MAX_READ_BYTES)
    lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if lines and not lines[-1][1].rstrip().endswith("}"):  # its server is in the middle of writing it
        lines.pop()
    rounds: list[_Round] = []
    block_size, steps, copies, plain_after = None, [], [], [0]  # the first count is of those before any block
    for where, line in lines:
        content, found = parse_object(line, where), None
        if content.get("source") == "none":
            plain_after[-1] += validate(_PlainRounds, content, where).rounds
        elif content.get("source") == "copy":
            found = validate(_CopyRound, content, where)
        elif "logits" not in content:  # parts may have been joined, so a header can stand anywhere
            block_size = _same(block_size, block_size_in(content, where), where)
        else:
            found = validate(_Round, content, where)
            block_size = _same(block_size, len(found.logits), where)
            if not found.accepted <= found.verified <= len(found.logits):
                raise InputError(f"{where}: a round needs accepted <= verified <= {block_size}")
            if not rounds or found.step is None or found.step != rounds[-1].step:
                plain_after.append(0)
            rounds.append(found)
            steps.append(len(plain_after) - 1)
        if found and (copy := found.copied):
            if copy.accepted > copy.verified:
                raise InputError(f"{where}: a copy needs accepted <= verified")
            copies.append((copy.match, copy.verified, copy.accepted, Kind[found.kind.upper()], len(rounds) - 1))
    if not rounds:
        raise InputError(f"{path} holds no rounds with a draft. Record some with the 'trace' option of a server")
    plain_after[1] += plain_after[0]
    columns = zip(*((r.logits, r.verified, r.accepted, Kind[r.kind.upper()]) for r in rounds), strict=True)
    matched, known, right, kinds, beside = np.array(copies, np.intp).reshape(-1, 5).T
    known, right = np.minimum([known, right], COPY_SIZE) * (matched > 0)
    return Recording(
        Trace(*map(np.array, columns)),
        np.array(plain_after, dtype=float)[steps] / np.bincount(steps)[steps],
        Trace(copy_logits(matched, COPY_SIZE), known, right, kinds) if copies else None,
        np.maximum(beside, 0),
        matched,
    )


def _same(block_size: int | None, found: int | None, where: str) -> int:
    if not found or block_size not in (None, found):
        raise InputError(f"{where}: a round needs {block_size or 'some'} logits. Give one drafter's rounds")
    return found
