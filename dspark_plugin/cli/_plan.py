"""Simulate whether DSpark will pay, from your target's config or a table of step costs."""

import argparse
import dataclasses
import json
from pathlib import Path

from dspark_plugin.cli._arguments import concurrencies, count
from dspark_plugin.priced import MACHINES
from dspark_plugin.support import InputError
from dspark_plugin.support.reports import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    costs = parser.add_mutually_exclusive_group(required=True)
    costs.add_argument("--target", help="a hub id, a folder or a config.json, to model on --gpu")
    costs.add_argument("--sps", type=Path, metavar="FILE", help="a cost profile, ours or SGLang's")
    parser.add_argument("--gpu", type=str.lower, choices=list(MACHINES), help="default h100; sparse is eight H200s")
    parser.add_argument("--gpus", type=count(1024), help="so many of those, taken as one; default 1")
    parser.add_argument("--concurrency", type=concurrencies, default="1,4,16,32", metavar="N,N,...")
    parser.add_argument("--context", type=count(2**24), default=1024, help="tokens for each request (default 1024)")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="rounds that a server recorded")
    parser.add_argument("--accepted-length", type=float, help="of the synthetic text; by default the paper's")
    parser.add_argument("--block-size", type=count(64), help="of the synthetic text; by default the profile's, or 7")
    parser.add_argument("--min-user-tokens-per-s", type=float, metavar="RATE", help="the floor, as for a server")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also draw the frontier as a PNG, SVG or PDF")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands.plan import PAPER_BLOCK_SIZE, check_picture, modelled_profile, save_picture, simulate
    from dspark_plugin.scheduler.confidence import load_trace
    from dspark_plugin.scheduler.cost import load_profile

    if args.out:
        check_picture(args.out, inputs=[args.sps, args.trace])
    if args.sps and (args.gpu or args.gpus):
        raise InputError("a profile has its own GPU: leave out --gpu and --gpus, or give --target in place of --sps")
    if args.sps:
        profile = load_profile(args.sps)
    else:
        slots = load_trace(args.trace).logits.shape[1] if args.trace else args.block_size or PAPER_BLOCK_SIZE
        profile = modelled_profile(
            args.target, args.gpu or "h100", args.gpus or 1, context=args.context, block_size=slots
        )
    names = "context", "trace", "accepted_length", "block_size", "min_user_tokens_per_s"
    report = simulate(
        profile=profile,
        source=args.sps or args.target,
        concurrencies=args.concurrency,
        **{name: getattr(args, name) for name in names},
    )
    if args.out:
        save_picture(args.out, report.rows)
    if args.json:
        print(json.dumps(dataclasses.asdict(report)))
        return 0
    print("This is a simulation. Nothing below was measured.", *report.assumptions, sep="\n- ")
    table: dict[str, list[object]] = {"tokens/s at concurrency": args.concurrency}
    for row in report.rows:
        table.setdefault(row.policy, []).append(f"{row.tokens_per_s:.0f} ({row.speed_up:.2f}x)")
    print("", as_text([[name, *cells] for name, cells in table.items()]), "", sep="\n")
    for row in report.rows:
        if row.policy == "auto":
            choice = (
                f"verifies {row.verified_per_round:.1f} drafts a round" if row.plain_share < 0.5 else "stops drafting"
            )
            held = f", with {row.running:.0f} requests running" if row.running < row.concurrency - 0.5 else ""
            print(f"At concurrency {row.concurrency}, auto {choice}{held}: {row.speed_up:.2f} times plain decoding.")
            chains = row
        elif row.policy == "auto-trees" and row.speed_up > 1.02 * chains.speed_up:
            print(f"  In SGLang it verifies trees there: {row.speed_up:.2f} times plain decoding.")
    return 0
