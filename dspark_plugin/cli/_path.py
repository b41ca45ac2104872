"""`dspark path`."""

import argparse
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parent.parent
_FOLDERS = {"drafter": _PACKAGE / "drafter" / "smollm2", "profiles": _PACKAGE.parent / "sps_profiles"}


def add_to(commands: Any) -> None:
    summary = "print the folder of the bundled drafter, or of the cost profiles that ship"
    parser = commands.add_parser("path", help=summary, description=summary)
    parser.add_argument("what", choices=list(_FOLDERS))
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    print(_FOLDERS[args.what])
    return 0
