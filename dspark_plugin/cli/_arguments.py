"""Argument types that several commands share."""

import argparse
import re
import sys
from collections.abc import Callable


def count(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return parse


def concurrencies(text: str) -> list[int]:
    return sorted({count(4096)(part) for part in re.split(r"[,;\s]+", text.strip(",; "))})


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
