"""Change the options of a running server that was launched with `control`."""

import argparse
import json

from dspark_plugin.support import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", required=True, help="the server; its key, if it has one, goes in DSPARK_API_KEY")
    parser.add_argument("changes", nargs="+", metavar="OPTION=VALUE", help="such as policy=plain; `none` lifts a limit")
    parser.add_argument("--json", action="store_true", help="print the options as one JSON object")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands.steering import steer

    changes: dict[str, str | None] = {}
    for change in args.changes:
        name, equals, value = (part.strip() for part in change.partition("="))
        if not equals or (name := name.lower().replace("-", "_")) in changes:
            raise InputError(f"cannot use {change!r}. Give each option once, like policy=plain")
        changes[name] = None if value.lower() in ("", "none", "null") else value if name == "trace" else value.lower()
    if str(changes.get("trace")).lower() in ("off", "false"):
        changes["trace"] = None
    options = steer(args.url, changes)
    shown = (f"{name}={value if isinstance(value, str) else str(value).lower()}" for name, value in options.items())
    print(json.dumps(options) if args.json else " ".join(shown))
    return 0
