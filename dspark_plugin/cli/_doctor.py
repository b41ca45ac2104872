"""Say what is wrong with a drafter, a target, a cost table or a calibration; given none, with the engine."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from dspark_plugin.cli._arguments import add_context, count
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import read_prompts

_DRAFTER_KEYS = ("dialect", "block_size", "target_layer_ids", "markov_rank", "head", "sample_from_anchor")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for model in ("--target", "--drafter"):
        parser.add_argument(model, help="a folder, a hub id or a config file")
    parser.add_argument("--sps", type=Path, metavar="FILE", help="a cost profile, ours or SGLang's")
    parser.add_argument("--sts", type=Path, metavar="FILE", help="a calibration, ours or SGLang's")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="to measure acceptance on; by default the demo's")
    add_context(parser)
    parser.add_argument("--static", action="store_true", help="run no model, and fetch no weights")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="the one that you will serve in")
    parser.add_argument("--block-size", type=count(1024), help="the speculative tokens that you will serve with")
    parser.add_argument("--serve", action="store_true", help="start the real engine, and test each kind of step in it")
    parser.add_argument("--engine", choices=["vllm", "sglang"], help="for --serve; by default, the one installed")
    parser.add_argument("engine_arguments", nargs="*", metavar="-- ENGINE FLAGS", help="for --serve, as you serve with")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.commands.doctor import Examination, report_text
    from dspark_plugin.drafter import Checkpoint, exit_status, has_fault

    if "" in (args.target, args.drafter):
        raise InputError("--target or --drafter is empty. Give a folder, a hub id or a config file")
    if args.serve and (args.static or not (args.target and args.drafter)):
        raise InputError("--serve runs both models. Give --target and --drafter, and leave out --static")
    if (args.engine or args.engine_arguments) and not args.serve:
        raise InputError(f"{args.engine or args.engine_arguments[0]!r} is for an engine. Add --serve to start one")
    models: dict[str, Any] = {role: Checkpoint(name) for role in ("target", "drafter") if (name := getattr(args, role))}
    options = {name: getattr(args, name) for name in ("sps", "sts", "prompts", "context", "dtype", "block_size")}
    examination = Examination(**models, **options, static="--serve" if args.serve else "--static" * args.static)
    examination.run()
    serving = _serve(args, examination.findings) if args.serve and not has_fault(examination.findings) else None
    description, acceptance = examination.description, examination.acceptance
    report = {
        "findings": [dataclasses.asdict(finding) for finding in examination.findings],
        "drafter": description and {key: getattr(description, key) for key in _DRAFTER_KEYS},
        "acceptance": acceptance and dataclasses.asdict(acceptance),
        "serving": serving,
    }
    print(json.dumps(report) if args.json else report_text(report))
    return exit_status(examination.findings)


def _serve(args: argparse.Namespace, findings: list[Any]) -> dict[str, Any]:
    from dspark_plugin.commands import EngineCommand
    from dspark_plugin.commands.doctor import ServingCheck

    prompts = read_prompts(args.prompts)
    launch = EngineCommand.find(args.engine, target=args.target, drafter=args.drafter, block_size=args.block_size)
    check = ServingCheck(launch, [f"--dtype={args.dtype}"] * bool(args.dtype) + args.engine_arguments)
    findings += check.run(prompts)
    return dataclasses.asdict(check.report)
