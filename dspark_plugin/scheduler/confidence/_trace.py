"""Traces: the confidences and acceptances of real rounds, as JSON Lines. They hold no token and no text."""

import enum
import json
import sys
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt

from dspark_plugin.scheduler.confidence._calibration import COPY_SIZE
from dspark_plugin.scheduler.confidence._lookups import lookup_logits
from dspark_plugin.support import InputError, parse_object, read_lines, validate, without_header

_FORMAT, _VERSION = "dspark-trace", 3
_MAX_READ_BYTES = 256 * 2**20
_COPIES_AT_ONCE = 1024

CopyLabel = tuple[int, ...]
"""The match's length, the slots whose fate is known, those that were right, and any length before a stop token."""
TreeLabel = dict[str, Any]
"""`chain`: what the round's chain would have gained. `accepted`: what the tree's first nodes did, by their number."""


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
    length: NonNegativeInt = COPY_SIZE


class _CopyRound(BaseModel):
    step: int | None = None
    context: NonNegativeInt | None = None
    kind: Literal["greedy", "sampled", "constrained"] = "greedy"
    useful: NonNegativeInt = sys.maxsize
    copied: _Copy


class _Tree(BaseModel):
    chain: Annotated[int, Field(ge=0, le=2**31)]
    accepted: dict[Annotated[int, Field(gt=0, le=1024)], Annotated[int, Field(ge=0, le=1024)]]


class _Round(_CopyRound):
    source: Literal["drafter"] = "drafter"
    logits: list[FiniteFloat] = Field(fail_fast=True)
    verified: NonNegativeInt
    accepted: NonNegativeInt
    copied: _Copy | None = None  # type: ignore[assignment]
    tree: _Tree | None = None


class _PlainRounds(BaseModel):
    rounds: Annotated[int, Field(gt=0, le=2**63)]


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
        useful: Sequence[int | None] | None = None,
        trees: Sequence[TreeLabel] | None = None,
    ) -> str:
        """For the drafter's rounds, each with the copy that stood against it."""
        logits = np.nan_to_num(self.logits.astype(np.float64), nan=-99, posinf=99, neginf=-99).round(3)
        columns = (column.tolist() for column in (logits, self.verify_lens, self.accepted, self.kinds))
        unknown = [None] * len(self)
        more = [
            {"logits": row, "verified": known, "accepted": right, "kind": Kind(kind).label}
            | ({"tree": tree} if tree else {})
            for tree, row, known, right, kind in zip(trees or unknown, *columns, strict=True)
        ]
        rows = zip(contexts or unknown, copies or unknown, useful or unknown, more, strict=True)
        return "".join(_line(step, "drafter", context, copy, end, **own) for context, copy, end, own in rows)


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
    useful_drafts: NDArray[np.integer]
    """For each round of `drafted`, the slots before its answer's last token. No other can gain anything."""
    useful_beside: NDArray[np.integer]
    """The same for each round of `copied`."""
    copy_lengths: NDArray[np.integer]
    tree_surplus: dict[int, float]
    """By their nodes, the tokens that trees added to a round's chain, on average."""


def copy_line(step: int, context: int | None, kind: int, copy: CopyLabel, useful: int | None = None) -> str:
    return _line(step, "copy", context, copy, useful, kind=Kind(kind).label)


def plain_line(step: int, rounds: int, mean_context: int | None) -> str:
    """A step's plain rounds share a line, or under heavy load they would crowd the others out of the file."""
    return _line(step, "none", mean_context, None, None, rounds=rounds)


def _line(
    step: int | None, source: str, context: int | None, copy: CopyLabel | None, useful: int | None, **more: Any
) -> str:
    more |= {} if useful is None else {"useful": useful}
    more |= {"copied": dict(zip(_Copy.model_fields, copy, strict=False))} if copy else {}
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
    """Each line goes straight into the columns, so a trace takes little more memory than its arrays."""
    logits, verified, accepted, kinds = array("d"), array("q"), array("q"), array("q")
    copy_columns = [array("q") for _ in range(5)]  # as they are unpacked below
    useful_drafts, useful_beside, copy_lengths = array("i"), array("b"), array("b")
    # For each step that drafted: its rounds with a draft, and the plain rounds that followed it.
    step_rounds, step_plain = array("q"), array("d", [0])
    tree_rounds, tree_surplus = Counter[int](), Counter[int]()
    block_size, last_step = None, None
    for where, content in _objects(path):
        found = None
        if content.get("source") == "none":
            step_plain[-1] += validate(_PlainRounds, content, where).rounds
        elif content.get("source") == "copy":
            found = validate(_CopyRound, content, where)
        elif "logits" not in content:  # parts may have been joined, so a header can stand anywhere
            block_size = _same(block_size, block_size_in(content, where), where)
        else:
            found = validate(_Round, content, where)
            block_size = _same(block_size, len(found.logits), where)
            if not found.accepted <= found.verified <= len(found.logits):
                raise InputError(f"{where}: a round needs accepted <= verified <= {block_size}")
            if found.step is None or found.step != last_step:
                if step_rounds:  # the first step also gets the plain rounds that came before it
                    step_plain.append(0)
                step_rounds.append(0)
            step_rounds[-1] += 1
            last_step = found.step
            logits.extend(found.logits)
            verified.append(found.verified)
            accepted.append(found.accepted)
            kinds.append(Kind[found.kind.upper()])
            useful_drafts.append(min(found.useful, block_size))
            if tree := found.tree:
                tree_rounds.update(tree.accepted.keys())
                tree_surplus.update({nodes: gained - tree.chain for nodes, gained in tree.accepted.items()})
        if found and (copy := found.copied):
            if copy.accepted > copy.verified:
                raise InputError(f"{where}: a copy needs accepted <= verified")
            slots = COPY_SIZE if copy.match else 0
            label = copy.match, min(copy.verified, slots), min(copy.accepted, slots)
            row = *label, Kind[found.kind.upper()], max(len(kinds) - 1, 0)
            for column, value in zip(copy_columns, row, strict=True):
                column.append(value)
            useful_beside.append(min(found.useful, COPY_SIZE))
            copy_lengths.append(min(copy.length, COPY_SIZE))
    if not kinds:
        raise InputError(f"{path} holds no rounds with a draft. Record some with the 'trace' option of a server")
    matched, known, right, copy_kinds, beside = map(np.asarray, copy_columns)
    plain_shares = np.asarray(step_plain)
    plain_shares /= step_rounds
    return Recording(
        Trace(np.asarray(logits).reshape(len(kinds), -1), *map(np.asarray, (verified, accepted, kinds))),
        np.repeat(plain_shares, step_rounds),
        Trace(_logits_of_copies(matched), known, right, copy_kinds) if len(matched) else None,
        beside,
        matched,
        np.asarray(useful_drafts),
        np.asarray(useful_beside),
        np.asarray(copy_lengths),
        {nodes: tree_surplus[nodes] / rounds for nodes, rounds in sorted(tree_rounds.items())},
    )


def _objects(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line with where it stands, less a last one that its server is in the middle of writing."""
    lines, name = read_lines(path, _MAX_READ_BYTES), str(path)
    for number, line in lines:
        if line.rstrip().endswith("}") or next(lines, None):  # an unfinished line before another fails to parse
            where = f"{name}, line {number}"
            yield where, parse_object(line, where)


def _logits_of_copies(matched: NDArray[np.integer]) -> NDArray[np.float64]:
    """A part at a time, since the formula's intermediate arrays are each as large as its result."""
    logits = np.empty((len(matched), COPY_SIZE))
    for start in range(0, len(matched), _COPIES_AT_ONCE):
        part = slice(start, start + _COPIES_AT_ONCE)
        logits[part] = lookup_logits(matched[part], COPY_SIZE)
    return logits


def _same(block_size: int | None, found: int | None, where: str) -> int:
    if not found or block_size not in (None, found):
        raise InputError(f"{where}: a round needs {block_size or 'some'} logits. Give one drafter's rounds")
    return found
