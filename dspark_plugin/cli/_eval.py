"""Measure drafters side by side: accepted length, by position, domain and temperature."""

import argparse
import json
from pathlib import Path

from dspark_plugin.cli._arguments import add_loading, add_report, count, need_torch, report_writer, temperatures
from dspark_plugin.support.prompts import read_domains


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, help="a hub id or a folder")
    parser.add_argument("--drafter", required=True, nargs="+", action="extend", help="one or more")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="rows may have a `domain`; by default the demo's")
    parser.add_argument("--temperature", type=temperatures, action="extend", metavar="T,T,...", help="default 0")
    parser.add_argument("--max-new-tokens", type=count(2**20), default=96, help="default 96")
    parser.add_argument("--batch-size", type=count(4096), default=8, help="default 8")
    parser.add_argument("--seed", type=int, default=0)
    add_loading(parser)
    add_report(parser)


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.drafter import Checkpoint

    prompts, drafters = read_domains(args.prompts), list(dict.fromkeys(args.drafter))
    for drafter in drafters:  # so that a mistake in the last one costs no run of the first
        Checkpoint(drafter).description()
    write = report_writer(args.out, title="DSpark evaluation", keys=("origin", "runs"), inputs=[args.prompts])
    need_torch()
    from dspark_plugin.commands.evaluate import compare, report_page, report_text

    options = {name: getattr(args, name) for name in ("max_new_tokens", "batch_size", "seed", "dtype", "device")}
    heats = list(dict.fromkeys(args.temperature or [0.0]))
    report = compare(args.target, drafters, prompts, heats, **options)
    write(report_page(report), report)
    print(json.dumps(report) if args.json else report_text(report))
    return 0
