"""Test whether a running server gives the output of a plain one, greedy and sampled."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from dspark_plugin.cli._arguments import count, positive
from dspark_plugin.support.prompts import read_prompts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", required=True, help="the vLLM or SGLang server to test")
    parser.add_argument("--reference-url", required=True, help="one with the same model, and no speculation")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="at most 64 are used; by default the demo's")
    parser.add_argument("--max-new-tokens", type=count(2**20), default=64, help="in each answer (default 64)")
    parser.add_argument("--sampled-tokens", type=count(10**8), default=4096, help="more give more power (default 4096)")
    parser.add_argument("--concurrency", type=count(1024), default=4, help="requests at once (default 4)")
    parser.add_argument(
        "--tolerance", type=positive, help="the widest near-tie in log-probability; by default measured"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands.audit import Audit

    texts = read_prompts(args.prompts)
    audit = Audit(args.url, args.reference_url, max_new_tokens=args.max_new_tokens, concurrency=args.concurrency)
    prompts = audit.encode(texts)
    tests: dict[str, Any] = {
        "greedy": audit.greedy(prompts, args.tolerance),
        "distribution": audit.distribution(prompts, args.sampled_tokens),
    }
    report: dict[str, Any] = {
        name: {
            "passed": audit.verdict(name, test.passed),
            **dataclasses.asdict(test),
            "verified_drafts": audit.verified_drafts[name],
        }
        for name, test in tests.items()
    }
    verdicts = {test["passed"] for test in report.values()}
    report |= {"passed": False if False in verdicts else None if None in verdicts else True, "warnings": audit.warnings}
    print(json.dumps(report) if args.json else "\n".join(_lines(report)))
    return {True: 0, False: 1, None: 2}[report["passed"]]


def _lines(report: dict[str, Any]) -> list[str]:
    greedy, sampled = report["greedy"], report["distribution"]
    lines = [
        f"Greedy: {_verdict(greedy)}. {greedy['prompts'] - len(greedy['differences'])} of {greedy['prompts']} answers "
        f"are equal, in {greedy['tokens']} tokens. A near-tie is within {greedy['tolerance']:.2g} of log-probability."
    ]
    for each in greedy["differences"]:
        gap = "one answer ends early" if each["gap"] is None else f"{each['gap']:.2g} below the best"
        lines.append(
            f"  {each['kind']}: prompt {each['prompt']}, token {each['position']} is {each['token']} "
            f"and not {each['reference_token']} ({gap})"
        )
    if sampled["p_value"] is None:
        lines.append(f"Distribution: {_verdict(sampled)}, over {sampled['tokens']} tokens.")
    else:
        lines.append(
            f"Distribution: {_verdict(sampled)}. p = {sampled['p_value']:.2g} over {sampled['tokens']} tokens."
        )
        lines += [
            f"  {rank:16}{seen:8} drawn{sampled['expected'][rank]:10.1f} expected"
            for rank, seen in sampled["observed"].items()
        ]
        lines.append(
            f"  Power: {sampled['power']:.0%} against a server that gives the likeliest token in place of "
            f"{sampled['detectable_share']:.1%} of its draws. An exact one fails {sampled['significance']:.1%} of runs."
        )
    return [*lines, *(f"Warning: {warning}" for warning in report["warnings"]), f"The audit: {_verdict(report)}."]


def _verdict(test: dict[str, Any]) -> str:
    return {True: "passed", False: "FAILED", None: "INCONCLUSIVE"}[test["passed"]]
