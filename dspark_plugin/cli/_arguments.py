"""Argument types that several commands share."""

import argparse
import importlib.util
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress


def count(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return parse


def parts(text: str) -> list[str]:
    return re.split(r"[,;\s]+", text.strip(",; "))


def concurrencies(text: str) -> list[int]:
    return sorted({count(4096)(part) for part in parts(text)})


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def temperature(text: str) -> float:
    return 0.0 if re.fullmatch(r"\s*0*\.?0+\.?\s*", text) else positive(text)


def add_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="the target's"
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N; by default CUDA if there is one")


def need_torch() -> None:
    from dspark_plugin._errors import InputError

    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError(
            'this needs torch and Transformers. An engine brings both; or, in a clone: pip install ".[train]"'
        )
