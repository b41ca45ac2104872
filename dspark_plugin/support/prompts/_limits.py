"""How large a row may be, and how much of a file is read in search of its next prompt."""

from dataclasses import dataclass
from pathlib import Path

from dspark_plugin.support._errors import InputError
from dspark_plugin.support._progress import ReadProgress

MAX_BYTES, MAX_ROW_BYTES = 16 * 2**30, 64 * 2**20
MAX_ROW_VALUES = 2**22
"""Once it is parsed, a value takes up to a hundred bytes, however short its text."""
MAX_ROW_MESSAGES = 2**18

# Work is counted in bytes of text. Each of these takes about as long to read as that many bytes.
_VALUE_WORK, _LINE_WORK, _SKIPPED_ROW_WORK = 40, 160, 2500
_MOST_WORK_WITHOUT_A_PROMPT = 256 * 2**20


def bytes_in(text: str) -> int:
    """In UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def values_in(text: str) -> int:
    """A bound on the keys and values of JSON, without parsing it. Marks within its strings count too."""
    return text.count(",") + text.count(":") + text.count("[") + text.count("{")


@dataclass
class RowSize:
    bytes: int = 0
    values: int = 0

    def add_json(self, text: str) -> "RowSize":
        self.bytes += bytes_in(text)
        self.values += values_in(text)
        return self

    @property
    def too_large(self) -> bool:
        return self.bytes > MAX_ROW_BYTES or self.values > MAX_ROW_VALUES

    def refusal(self, where: object) -> InputError:
        limit = f"{MAX_ROW_BYTES // 2**20} MiB" if self.bytes > MAX_ROW_BYTES else f"{MAX_ROW_VALUES:,} values"
        return InputError(f"{where} has a row of over {limit}, too large to be a prompt")


class Fruitless(Exception):
    """Too much has been read since the last prompt."""


class Meter:
    """Follows the read of one file. It shows progress, and stops a read that has long found nothing."""

    def __init__(self, path: Path) -> None:
        self.progress = ReadProgress(path)
        self._work_without_a_prompt = 0

    def count_piece(self, size: int) -> None:
        """A line, a part of a long one, or a batch of a table's rows. `size` is in bytes."""
        self.progress.add(size)
        self._spend(size + _LINE_WORK)

    def count_values(self, count: int) -> None:
        """It never stops the read, because these values may yet prove to be a prompt's."""
        self._work_without_a_prompt += count * _VALUE_WORK

    def count_skipped_row(self) -> None:
        self._spend(_SKIPPED_ROW_WORK)

    def count_prompt(self) -> None:
        self._work_without_a_prompt = 0

    def _spend(self, work: int) -> None:
        self._work_without_a_prompt += work
        if self._work_without_a_prompt > _MOST_WORK_WITHOUT_A_PROMPT:
            raise Fruitless
