"""Errors that are meant for the user's eyes."""

import difflib
from collections.abc import Iterable

from pydantic import ValidationError


class InputError(ValueError):
    """An option, file or environment that cannot be used. The message names the cause and the fix."""


class EngineError(RuntimeError):
    """An engine did not start, or stopped answering."""


def describe(error: ValidationError, known_keys: Iterable[str]) -> str:
    """Put a validation error into one line, with the nearest known key for each unknown one."""
    known = sorted(known_keys)
    problems = []
    for problem in error.errors():
        key = ".".join(map(str, problem["loc"]))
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
    return "; ".join(problems)
