"""Say what running servers are doing and why, from their metrics."""

import argparse
import json

from dspark_plugin.cli._arguments import add_urls, report_failures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_urls(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands.steering import ask_each, fleet_text, status, status_text

    reached, failed = ask_each(args.url, status)
    engines, replicas = [engine for own in reached.values() for engine in own], len(reached) + len(failed)
    if args.json:
        print(json.dumps({"engines": engines, "failed": failed}))
    else:
        print(fleet_text(engines) if replicas > 1 else status_text(engines), flush=True)
    has_fault = any(engine["alarms"] or engine["recent_errors"] or engine["turned_off"] for engine in engines)
    return report_failures(failed, replicas) or int(has_fault)
