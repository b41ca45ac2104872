"""Say what a running server is doing and why, from its metrics."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", required=True, help="the server")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands.steering import status, status_text

    engines = status(args.url)
    print(json.dumps({"engines": engines}) if args.json else status_text(engines))
    return int(any(engine["alarms"] or engine["recent_errors"] or engine["turned_off"] for engine in engines))
