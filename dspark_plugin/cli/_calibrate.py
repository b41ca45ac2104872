"""Fit a drafter's confidences to its acceptance, for the plugin or for stock SGLang."""

import argparse
import json
from pathlib import Path
from typing import Any

from dspark_plugin.cli._arguments import MOST_DECODED, add_loading, count, need_torch, temperature
from dspark_plugin.support import InputError, write_bytes
from dspark_plugin.support.prompts import read_prompts, some_of
from dspark_plugin.support.reports import as_text, of_format, page_titled, progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trace", type=Path, nargs="+", action="extend", metavar="FILE", help="ours, or SGLang's .pt files"
    )
    parser.add_argument("--kind", choices=["greedy", "sampled", "constrained"], help="only such requests of our traces")
    for model in ("--target", "--drafter"):
        parser.add_argument(model, help="with no trace: a hub id or a folder")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="with no trace: to decode")
    parser.add_argument("--temperature", type=temperature, default=0.0, help="default 0, which is greedy")
    parser.add_argument("--max-new-tokens", type=count(2**20), default=128, help="default 128")
    parser.add_argument("--batch-size", type=count(4096), default=16, help="default 16")
    add_loading(parser)
    parser.add_argument("--method", choices=["scale-bias", "sts"], default="scale-bias", help="for the plugin")
    parser.add_argument("--out", type=Path, metavar="FILE", help="the calibration")
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="HTML, with reliability diagrams; by default beside --out"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands.calibrate import calibrate, calibrate_copies, read_rounds
    from dspark_plugin.scheduler.confidence import save_calibration

    decoding = args.target, args.drafter, args.prompts
    if any(decoding) if args.trace else not all(decoding):
        raise InputError("give either --trace, or --target, --drafter and --prompts")
    report = args.report or (args.out and args.out.parent / f"{args.out.stem}.report.html")
    inputs = [*(args.trace or ()), args.prompts]
    if args.out:
        of_format("dspark-calibration").check(args.out, inputs)
    if report:
        page_titled("DSpark calibration").check(report, [*inputs, args.out])
    rounds = read_rounds(args.trace, args.kind) if args.trace else _decode(args)
    source = ", ".join(map(str, args.trace)) if args.trace else f"{args.drafter} at temperature {args.temperature:g}"
    fitted = calibrate(rounds)
    origin = (
        f"Measured on {source}: fitted to {fitted.rounds['fitted']} rounds, with {fitted.rounds['held_out']} held out."
    )
    if args.out:
        copies = calibrate_copies(args.trace or (), args.kind)
        save_calibration(
            args.out, fitted.calibrations[args.method].model_copy(update={"copies": copies}), fitted.calibrations["sts"]
        )
        progress(f"Wrote {args.out}")
    if report:
        write_bytes(report, fitted.html(origin).encode(errors="replace"))
        progress(f"Wrote {report}")
    print(json.dumps(fitted.content(args.method)) if args.json else f"{origin}\n\n{as_text(fitted.rows())}")
    return 0


def _decode(args: argparse.Namespace) -> Any:

    prompts = some_of(read_prompts(args.prompts), MOST_DECODED)
    need_torch()
    from dspark_plugin.commands.evaluate import record
    from dspark_plugin.decoding import Decoder

    decoder = Decoder(args.target, args.drafter, dtype=args.dtype, device=args.device)
    options = {"max_new_tokens": args.max_new_tokens, "batch_size": args.batch_size}
    return record(decoder, prompts, args.temperature, **options)
