"""Measure the plugin against plain decoding and stock DSpark, in a real engine."""

import argparse
import json
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

from dspark_plugin.cli._arguments import (
    add_context,
    add_report,
    concurrencies,
    count,
    counts,
    parts,
    positive,
    report_writer,
    temperatures,
)
from dspark_plugin.priced import MACHINES
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import load_tokenizer, read_domains, tokens_of

_KINDS = ("stock", "fixed", "adaptive", "estimator", "tuned", "ngram", "suffix", "chains")
_METHODS = ("dspark", "dflash", "eagle3", "mtp", "copy")


def _kinds(text: str) -> set[str]:
    if unknown := sorted((kinds := set(parts(text.lower()))) - {*_KINDS, "plain", "plugin"}):
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of plain, {', '.join(_KINDS)}, plugin")
    return kinds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, help="a hub id or a folder")
    parser.add_argument("--drafter", default="", help="the same; methods mtp and copy take none")
    parser.add_argument("--method", type=str.lower, choices=_METHODS, default="dspark", help="default dspark")
    parser.add_argument("--engine", choices=["vllm", "sglang"], help="by default, the one that is installed")
    parser.add_argument("--block-size", type=count(64), help="by default the drafter's")
    parser.add_argument(
        "--priced",
        type=str.lower,
        choices=list(MACHINES),
        help="simulate: run on the CPU, with the step times of this stated machine",
    )
    add_report(parser)
    parser.add_argument("engine_arguments", nargs="*", metavar="-- ENGINE FLAGS", help="for every arm")

    group = parser.add_argument_group("the load")
    group.add_argument("--prompts", type=Path, metavar="FILE", help="by default, the demo's")
    group.add_argument("--concurrency", type=concurrencies, default="1,4,16", metavar="N,N,...")
    group.add_argument("--temperature", type=temperatures, default="0", metavar="T,T,...")
    add_context(group)
    group.add_argument("--max-new-tokens", type=count(2**16), default=128, help="default 128")
    group.add_argument("--repeats", type=count(1000), help="default 3, or 1 with --priced")
    group.add_argument("--within", type=positive, metavar="X", help="stop repeating once plain over plain is 1 ± X")
    group.add_argument("--requests", type=count(10**6), default=6, help="in a repeat, at least (default 6)")
    for latency in ("ttft", "tpot"):
        group.add_argument(f"--max-{latency}-ms", type=positive, metavar="MS", help="for goodput")

    group = parser.add_argument_group("the arms; plain decoding and the plugin always run")
    group.add_argument("--arms", type=_kinds, default=",".join(_KINDS), help=f"default {','.join(_KINDS)}")
    group.add_argument(
        "--lengths", type=counts(64), metavar="N,N,...", help="for fixed; by default all under the block"
    )
    group.add_argument(
        "--copy-lengths", type=counts(64), default="3,7,15", metavar="N,N,...", help="for ngram and suffix"
    )
    group.add_argument("--arm", action="append", default=[], metavar="NAME=FLAGS", help="add one, of the stock engine")
    group.add_argument("--relaunch", action="store_true", help="hold one server at a time, as is always done on a GPU")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin import __version__
    from dspark_plugin.commands import EngineCommand

    if args.priced and (args.within or args.relaunch):
        raise InputError("--within and --relaunch are for a stopwatch's noise, and --priced has none. Leave them out")
    args.repeats = args.repeats or (1 if args.priced else 3)
    write = report_writer(args.out, title="dspark bench", keys=("rows", "plugin"), inputs=[args.prompts])
    prompts = read_domains(args.prompts)
    launch = EngineCommand.find(
        args.engine,
        target=args.target,
        drafter=args.drafter,
        block_size=args.block_size,
        method=args.method,
        priced=args.priced,
    )

    from dspark_plugin.commands.bench import BenchReport, Design, Figures, Limits, added, compare
    from dspark_plugin.commands.load import Cell, Traffic

    own = list(map(added, args.arm))
    if len({arm.name for arm in own}) < len(own):
        raise InputError("two of --arm have the same name. Give each its own")
    loads = product(args.context, args.temperature, args.concurrency)
    design = Design(
        cells=[Cell(context=context, temperature=heat, concurrency=users) for context, heat, users in loads],
        kinds=args.arms & {"ngram", "suffix"} if args.method == "copy" else args.arms,
        lengths=args.lengths or range(1, launch.block_size),
        added=own,
        copy_lengths=args.copy_lengths,
        **{name: getattr(args, name) for name in ("repeats", "within", "requests", "relaunch", "engine_arguments")},
    )
    traffic = Traffic(
        partial(tokens_of, load_tokenizer(args.target), engine=launch.engine), prompts, args.max_new_tokens
    )
    results = compare(launch, traffic, design)
    measured_on = results.rehearsal and results.rehearsal.profile.key["hardware"]
    setup = {
        **{
            name: getattr(launch, name)
            for name in ("engine", "device", "target", "drafter", "method", "block_size", "priced")
        },
        **{name: getattr(args, name) for name in ("max_new_tokens", "repeats", "within")},
        "engine_version": version(launch.engine),
        "plugin_version": __version__,
        "hardware": MACHINES[args.priced].description if args.priced else measured_on,
        "simulated": bool(args.priced),
        "together": results.together,
    }
    report = BenchReport(setup, Figures(results, traffic, Limits(args.max_ttft_ms, args.max_tpot_ms)), results.failed)
    print(json.dumps(report.content()) if args.json else report.text(), flush=True)
    write(report.html(), report.content())
    return int(bool({"plain", "plugin"} & results.failed.keys()))
