"""`dspark demo`."""

import argparse
import dataclasses
import json
import textwrap
from typing import Any

from dspark_plugin.cli._arguments import progress


def add_to(commands: Any) -> None:
    summary = "answer a few prompts with SmolLM2 in a real engine, on the GPU if there is one"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--engine", choices=["vllm", "sglang"], help="by default, the one that is installed")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.runtime._releases import ENGINES
    from dspark_plugin.commands.demo._demo import run_demo

    report = run_demo(args.engine, progress)
    if args.json:
        print(json.dumps(dataclasses.asdict(report)))
        return 0
    print(f"\nMeasured in {ENGINES[report.engine]} on this machine's {report.device}, greedy, one request at a time:\n")
    print(f"{'domain':8}{'prompt':48}{'tokens':>7}{'accepted length':>17}{'verified share':>16}{'plain':>7}")
    for answer in report.answers:
        prompt = textwrap.shorten(answer.prompt, 46, placeholder=" ...")
        print(
            f"{answer.domain:8}{prompt:48}{answer.tokens:7}{answer.accepted_length:17.2f}{answer.verified_share:16.0%}"
            f"{answer.plain_share:7.0%}"
        )
    print("\naccepted length: tokens gained per pass of the target; plain decoding gains 1")
    print("verified share:  the drafts that the scheduler judged worth verifying")
    print("plain:           the passes before which it judged that drafting would not pay")
    return 0
