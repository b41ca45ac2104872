"""A file's prompts. A large file's are kept on disk, so a log of any size takes little memory."""

import json
import os
import sys
import tempfile
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dspark_plugin.support._errors import InputError
from dspark_plugin.support.prompts._gateways import NoRequest, ordinary_rows
from dspark_plugin.support.prompts._kinds import ApiRequest, Completion, Empty, Exchange, Prompt, Unusable
from dspark_plugin.support.prompts._limits import Fruitless, Meter
from dspark_plugin.support.prompts._records import Damaged, rows_of
from dspark_plugin.support.prompts._rows import domain_of, exchange_of
from dspark_plugin.support.prompts._samples import PROMPTS

Item = TypeVar("Item")

_IN_MEMORY_BYTES = 16 * 2**20
_MOST_REASONS = 5
_MOST_EXCESS_UNUSABLE = 100_000
"""Once the unusable rows outnumber the prompts by this many, the rest of the file is not read."""


class View(Sequence[Item]):
    """Items that are made when they are asked for."""

    def __init__(self, count: int, item: Callable[[int], Item]) -> None:
        self._places, self._item = range(count), item

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, at: Any) -> Any:
        return list(map(self._item, self._places[at])) if isinstance(at, slice) else self._item(self._places[at])


class _Spool:
    """On disk it is a file with no name, which only this process can read, and which ends with it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._ends, self._lock = array("Q", [0]), threading.Lock()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def add(self, exchange: Exchange, domain: str) -> None:
        kinds = ["text" if isinstance(each, Completion) else getattr(each, "api", None) for each in exchange]
        row = [domain, *zip(exchange, kinds, strict=True)]
        self._ends.append(self._ends[-1] + self._file.write(json.dumps(row, default=str).encode()))

    def get(self, at: int) -> tuple[str, Exchange]:
        with self._lock:
            self._file.seek(self._ends[at], os.SEEK_SET)
            domain, *pair = json.loads(self._file.read(self._ends[at + 1] - self._ends[at]))
        typed: Any = (
            Completion(value) if kind == "text" else ApiRequest(kind, value) if kind else value for value, kind in pair
        )
        return domain, Exchange(*typed)


class _Skipped:
    """The rows that gave no prompt, by cause."""

    def __init__(self) -> None:
        self.count = self.unusable = 0
        self._counts, self._firsts = Counter[str](), dict[str, str]()

    def add(self, where: str, error: Unusable) -> None:
        reason = str(error) if str(error) in self._counts or len(self._counts) < _MOST_REASONS else "another cause"
        self._firsts.setdefault(reason, where)
        self._counts[reason] += 1
        self.count += 1
        self.unusable += not isinstance(error, Empty)

    def reasons(self) -> str:
        return "; ".join(
            f"{self._firsts[reason]}{f' and {count - 1:,} more' * (count > 1)}: {reason}"
            for reason, count in self._counts.most_common()
        )


def read_prompts(path: Path | None) -> Sequence[Prompt]:
    rows = read_domains(path)
    return View(len(rows), lambda at: rows[at][1])


def read_domains(path: Path | None) -> Sequence[tuple[str, Prompt]]:
    """Each prompt with its row's `domain` or `category`, or with an empty one. With no file, the samples."""
    if path is None:
        return PROMPTS
    spool = _read(path)

    def with_domain(at: int) -> tuple[str, Prompt]:
        domain, exchange = spool.get(at)
        return domain, exchange.prompt

    return View(len(spool), with_domain)


def read_exchanges(path: Path) -> Sequence[Exchange]:
    """Each prompt with the answer that its row holds, if any."""
    spool = _read(path)
    return View(len(spool), lambda at: spool.get(at)[1])


def _read(path: Path) -> _Spool:
    spool, skipped = _Spool(), _Skipped()
    try:
        _fill(spool, skipped, path)
    except Fruitless:
        raise InputError(
            f"{path} has a long stretch without a prompt, after {len(spool):,} prompts, so the rest was not read "
            f"({skipped.reasons() or 'it holds no rows there'}). Is it the right file? If so, take that stretch out"
        ) from None
    rows = f"{skipped.count:,} of {skipped.count + len(spool):,} rows"
    if skipped.unusable > len(spool):
        raise InputError(f"{path}: {rows} cannot be used ({skipped.reasons()}). Is it the right file?")
    if not len(spool):
        raise InputError(f"{path} holds no prompts" + f" ({skipped.reasons()})" * bool(skipped.count))
    if skipped.count:
        print(f"Skipped {rows} of {path} ({skipped.reasons()}).", file=sys.stderr)
    return spool


def _fill(spool: _Spool, skipped: _Skipped, path: Path) -> None:
    meter = Meter(path)
    for where, row in ordinary_rows(rows_of(path, meter)):
        try:
            if isinstance(row, Damaged):
                raise Unusable(row.reason)
            if isinstance(row, NoRequest):
                raise Empty(row.reason)
            spool.add(exchange_of(row), domain_of(row))
            meter.count_prompt()
        except Unusable as error:
            skipped.add(where, error)
            meter.count_skipped_row()
            if skipped.unusable > len(spool) + _MOST_EXCESS_UNUSABLE:
                raise InputError(
                    f"{path}: {skipped.count:,} of the first {skipped.count + len(spool):,} rows cannot be used "
                    f"({skipped.reasons()}). Is it the right file? If so, take those rows out"
                ) from None
        except OSError as error:
            raise InputError(
                f"cannot keep the prompts of {path}: {error.strerror}. Set TMPDIR to a larger folder"
            ) from None


def spread(count: int, most: int) -> list[int]:
    """At most so many indices, from all over a file that may be sorted by topic."""
    return [at * count // min(count, most) for at in range(min(count, most))]


def some_of(prompts: Sequence[Item], most: int) -> list[Item]:
    if len(prompts) > most:
        print(f"Taking {most:,} of the {len(prompts):,} prompts, from all over the file.", file=sys.stderr)
    return [prompts[at] for at in spread(len(prompts), most)]
