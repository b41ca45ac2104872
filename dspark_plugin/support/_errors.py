"""Errors that are meant for the user's eyes."""

import difflib
from collections.abc import Iterable

from pydantic import ValidationError

_MOST_PROBLEMS = 3
_LONGEST_MESSAGE, _LONGEST_KEY = 2000, 60  # characters


def shortened(text: str, most: int = _LONGEST_MESSAGE) -> str:
    """Cut the middle out of a long text. A message may quote any input, and has its cause first and its fix last."""
    return text if len(text) <= most else f"{text[: most // 2 - 3]} ... {text[-(most // 2 - 2) :]}"


class InputError(ValueError):
    """An option, file or environment that cannot be used. The message names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(shortened(message))


class EngineError(RuntimeError):
    """An engine did not start, or stopped answering."""


def describe(error: ValidationError, known_keys: Iterable[str]) -> str:
    """Put the first few problems into one line, with the nearest known key for each unknown one."""
    known = sorted(known_keys)
    problems = []
    # A list that was given up at its first value is also reported as too short, which would mislead.
    found = [each for each in error.errors(include_url=False) if not (each["type"] == "too_short" and each["input"])]
    for problem in found[:_MOST_PROBLEMS]:
        key = shortened(".".join(map(str, problem["loc"])), _LONGEST_KEY)
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            nearest = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {nearest[0]!r}? " if nearest else ""
            problems.append(f"unknown key {key!r} ({hint}The keys are {', '.join(known)})")
        elif problem["type"] == "missing":
            problems.append(f"{key!r} is missing")
        elif key:
            problems.append(f"{key!r} is {problem['input']!r:.60}: {message[0].lower()}{message[1:]}")
        else:
            problems.append(message)
    if len(found) > _MOST_PROBLEMS:
        problems.append(f"and {len(found) - _MOST_PROBLEMS:,} more")
    return "; ".join(problems)


def first_sentence(error: BaseException) -> str:
    """Of its message, to quote inside another."""
    return str(error).partition("\n")[0].split(". ")[0].rstrip(".") or type(error).__name__
