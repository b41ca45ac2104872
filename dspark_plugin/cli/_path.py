"""Print the folder of the bundled drafter, or of the cost profiles that ship."""

import argparse
from pathlib import Path

from dspark_plugin.drafter import DRAFTER

_FOLDERS = {"drafter": DRAFTER, "profiles": Path(__file__).parents[2] / "sps_profiles"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=list(_FOLDERS))


def run(args: argparse.Namespace) -> int:
    print(_FOLDERS[args.what])
    return 0
