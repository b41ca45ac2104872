"""Argument types that several commands share."""

import argparse
import importlib.util
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dspark_plugin.support import InputError, make_folder, write_bytes, write_object
from dspark_plugin.support.reports import page_titled, progress, with_keys


def count(most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return parse


MOST_DECODED = 10_000
"""Prompts, for a command that decodes them only to measure."""


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def parts(text: str) -> list[str]:
    return re.split(r"[,;\s]+", text.strip(",; "))


def counts(most: int) -> Callable[[str], list[int]]:
    return lambda text: sorted({count(most)(part) for part in parts(text)})


concurrencies = counts(4096)


def positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def temperature(text: str) -> float:
    return 0.0 if re.fullmatch(r"\s*0*\.?0+\.?\s*", text) else positive(text)


def temperatures(text: str) -> list[float]:
    return list(dict.fromkeys(map(temperature, parts(text))))


def add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, help="NAME.html or NAME.json, to write both; or a folder, for report.*")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def report_writer(
    out: Path | None, *, title: str, keys: tuple[str, ...], inputs: list[Path | None]
) -> Callable[[str, dict[str, Any]], None]:
    """Checks now that the page and its JSON can be written. An earlier report is known by its `title` and `keys`."""

    if out is None:
        return lambda html, content: None
    if out.suffix.lower() not in (".html", ".json"):
        out = make_folder(out) / "report.html"
    page, figures = out.with_suffix(".html"), out.with_suffix(".json")
    page_titled(title).check(page, inputs)
    with_keys(f"a report of {title}", *keys).check(figures, inputs)

    def write(html: str, content: dict[str, Any]) -> None:
        write_bytes(page, html.encode(errors="replace"))
        write_object(figures, content)
        progress(f"Wrote {page} and {figures}")

    return write


def add_loading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto", help="the target's"
    )
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N; by default CUDA if there is one")


def need_torch() -> None:

    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError(
            'this needs torch and Transformers. An engine brings both; or, in a clone: pip install ".[train]"'
        )


def add_context(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--context", type=counts(2**24), default=[0], metavar="N,N,...", help="lengthen prompts to these"
    )


def add_urls(parser: argparse.ArgumentParser) -> None:
    help_text = "a server; repeat it, or put commas between, for each replica. A key goes in DSPARK_API_KEY"
    parser.add_argument("--url", required=True, action="extend", type=_addresses, help=help_text)


def _addresses(text: str) -> list[str]:
    return text.replace(",", " ").split() or [text]


def report_failures(failed: dict[str, str], total: int) -> int:
    """The exit status, which is 2 unless every replica was reached."""
    for url, cause in failed.items():
        print(f"FAILED at {url}: {cause}.", file=sys.stderr)
    if failed:
        print(f"{len(failed)} of {total} replicas failed.", file=sys.stderr)
    return 2 * bool(failed)
