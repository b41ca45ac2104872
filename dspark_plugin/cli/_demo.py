"""Answer a few prompts with SmolLM2 in a real engine, on the GPU if there is one."""

import argparse
import dataclasses
import json
import textwrap

from dspark_plugin.support.reports import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", choices=["vllm", "sglang"], help="by default, the one that is installed")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands.demo import run_demo
    from dspark_plugin.runtime import ENGINES

    report = run_demo(args.engine)
    if args.json:
        print(json.dumps(dataclasses.asdict(report)))
        return 0
    print(f"\nMeasured in {ENGINES[report.engine]} on this machine's {report.device}, greedy, one request at a time:\n")
    rows: list[list[object]] = [["prompt", "domain", "tokens", "accepted length", "verified share", "plain", "copied"]]
    for each in report.answers:
        figures = (
            f"{each.accepted_length:.2f}",
            *(f"{share:.0%}" for share in (each.verified_share, each.plain_share, each.copied_share)),
        )
        rows.append([textwrap.shorten(each.prompt, 46, placeholder=" ..."), each.domain, each.tokens, *figures])
    print(as_text(rows))
    print("\naccepted length: tokens gained per pass of the target; plain decoding gains 1")
    print("verified share:  the drafts that the scheduler judged worth verifying")
    print("plain:           the passes before which it judged that drafting would not pay")
    print("copied:          the tokens that were drafted by copying from the prompt or the answer so far")
    return 0
