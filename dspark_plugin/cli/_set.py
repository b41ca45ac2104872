"""Change the options of running servers that were launched with `control`."""

import argparse
import json

from dspark_plugin.cli._arguments import add_urls, report_failures
from dspark_plugin.support import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_urls(parser)
    parser.add_argument("changes", nargs="+", metavar="OPTION=VALUE", help="such as policy=plain; `none` lifts a limit")
    parser.add_argument("--json", action="store_true", help="print the options as one JSON object")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands.steering import ask_each, steer

    changes: dict[str, str | None] = {}
    for change in args.changes:
        name, equals, value = (part.strip() for part in change.partition("="))
        if not equals or (name := name.lower().replace("-", "_")) in changes:
            raise InputError(f"cannot use {change!r}. Give each option once, like policy=plain")
        is_path = name in ("trace", "drafter")
        changes[name] = None if value.lower() in ("", "none", "null") else value if is_path else value.lower()
    if str(changes.get("trace")).lower() in ("off", "false"):
        changes["trace"] = None
    reached, failed = ask_each(args.url, lambda http: steer(http, changes))
    if (replicas := len(reached) + len(failed)) == 1:
        [options] = reached.values()
        print(json.dumps(options) if args.json else _as_typed(options))
    elif args.json:
        print(json.dumps({"replicas": reached, "failed": failed}))
    else:
        print(*(f"{url}  {_as_typed(options)}" for url, options in reached.items()), sep="\n", flush=True)
    return report_failures(failed, replicas)


def _as_typed(options: dict[str, object]) -> str:
    return " ".join(
        f"{name}={value if isinstance(value, str) else str(value).lower()}" for name, value in options.items()
    )
