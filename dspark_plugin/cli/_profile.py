"""Measure step costs in a real engine, for its next start, for `dspark plan`, or for stock SGLang."""

import argparse
import json
from pathlib import Path

from dspark_plugin.cli._arguments import concurrencies, count
from dspark_plugin.support import InputError, write_object
from dspark_plugin.support.prompts import read_domains
from dspark_plugin.support.reports import Output, of_format, progress, with_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="a hub id or a folder")
    parser.add_argument("--drafter", help="a hub id or a folder")
    parser.add_argument("--engine", choices=["vllm", "sglang"], help="by default, the one that is installed")
    parser.add_argument("--sps", type=Path, metavar="FILE", help="convert this profile, and measure nothing")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="by default, the demo's")
    parser.add_argument("--concurrency", type=concurrencies, default="1,4,16", metavar="N,N,...")
    parser.add_argument("--context", type=count(2**24), default=1024, help="the long context, in tokens (default 1024)")
    parser.add_argument("--steps", type=count(10**6), default=150, help="at each load (default 150)")
    parser.add_argument("--block-size", type=count(64), help="by default the drafter's")
    parser.add_argument("--out", type=Path, metavar="FILE", help="a copy, beside the one in the cache")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="record the rounds too, for `plan` or `calibrate`")
    parser.add_argument("--format", choices=["dspark", "sglang-additive", "sglang-tokens"], default="dspark")
    parser.add_argument("--json", action="store_true", help="print the profile, in that format")
    parser.add_argument("engine_arguments", nargs="*", metavar="-- ENGINE FLAGS", help="as you would serve with")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands import EngineCommand
    from dspark_plugin.scheduler.cost import in_format, load_profile

    if bool(args.sps) == bool(args.target or args.drafter) or bool(args.target) != bool(args.drafter):
        raise InputError("give --target and --drafter to measure a profile, or --sps alone to convert one")
    if (args.sps or args.format != "dspark") and not (args.out or args.json):
        raise InputError("there is nowhere to put the result: add --out FILE or --json")
    earlier = {
        "dspark": of_format("dspark-profile"),
        "sglang-additive": with_keys("an additive table of SGLang's", "theta_seconds"),
        "sglang-tokens": with_keys("a table of SGLang's by tokens", "sample_steps_per_sec"),
    }
    if args.out:
        earlier[args.format].check(args.out, [args.sps, args.prompts, args.trace])
    if args.trace and args.sps:
        raise InputError("--trace records a server's rounds, and --sps starts none. Leave one of them out")
    if args.trace:  # the server adds to it, and refuses any other file
        Output("a trace", lambda path: True).check(args.trace, [args.prompts])
    if args.sps:
        profile = load_profile(args.sps)
    else:
        from dspark_plugin.commands.profile import measure

        prompts = read_domains(args.prompts)
        profile, path = measure(
            EngineCommand.find(
                args.engine, target=args.target, drafter=args.drafter, block_size=args.block_size, trace=args.trace
            ),
            concurrencies=args.concurrency,
            context=args.context,
            steps=args.steps,
            prompts=prompts,
            engine_arguments=args.engine_arguments,
        )
        progress(f"{profile.origin}.\nThe next server with this set-up starts from {path}")
    content = in_format(profile, args.format, context=args.context, block_size=args.block_size)
    if args.out:
        write_object(args.out, content)
        progress(f"Wrote {args.out}")
    if args.json:
        print(json.dumps(content))
    return 0
