"""Measure drafters side by side: accepted length, by position, domain and temperature."""

import argparse
import json
from itertools import product
from pathlib import Path

from dspark_plugin.cli._arguments import (
    MOST_DECODED,
    add_context,
    add_loading,
    add_report,
    boolean,
    count,
    counts,
    need_torch,
    parts,
    report_writer,
    temperatures,
)
from dspark_plugin.support.prompts import read_domains, some_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, help="a hub id or a folder")
    parser.add_argument("--lora", metavar="ADAPTER", help="a LoRA adapter that the target is served with")
    parser.add_argument("--drafter", required=True, nargs="+", action="extend", help="one or more")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="rows may have a `domain`; by default the demo's")
    parser.add_argument("--temperature", type=temperatures, action="extend", metavar="T,T,...", help="default 0")
    add_context(parser)
    parser.add_argument("--draft-window", type=parts, default="auto", metavar="W,W,...", help="auto, off or a number")
    parser.add_argument("--copy", type=boolean, default=False, metavar="true", help="decode again with copies too")
    parser.add_argument(
        "--tree-nodes", type=counts(31), default=[], metavar="N,N,...", help="and again with such trees"
    )
    parser.add_argument("--max-new-tokens", type=count(2**20), default=96, help="default 96")
    parser.add_argument("--batch-size", type=count(4096), default=8, help="default 8")
    parser.add_argument("--seed", type=int, default=0)
    add_loading(parser)
    add_report(parser)


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.drafter import Checkpoint, added_window
    from dspark_plugin.scheduler import Options

    prompts, drafters = some_of(read_domains(args.prompts), MOST_DECODED), list(dict.fromkeys(args.drafter))
    windows = list(dict.fromkeys(Options.parse({"draft_window": each}).draft_window for each in args.draft_window))
    for drafter, window in product(drafters, windows):  # so that a mistake in the last one costs no run of the first
        added_window(Checkpoint(drafter).description(), window)
    write = report_writer(args.out, title="DSpark evaluation", keys=("origin", "runs"), inputs=[args.prompts])
    need_torch()
    from dspark_plugin.commands.evaluate import compare, report_page, report_text

    options = {
        name: getattr(args, name)
        for name in ("max_new_tokens", "batch_size", "seed", "dtype", "device", "copy", "tree_nodes", "lora")
    }
    heats = list(dict.fromkeys(args.temperature or [0.0]))
    report = compare(
        args.target, drafters, prompts, heats, contexts=args.context, windows=windows or ["auto"], **options
    )
    write(report_page(report), report)
    print(json.dumps(report) if args.json else report_text(report))
    return 0
