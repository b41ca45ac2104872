"""`dspark doctor`."""

import argparse
import dataclasses
import json
import shlex
import textwrap
from pathlib import Path
from typing import Any

from dspark_plugin.cli._arguments import count, progress

_DRAFTER_KEYS = ("dialect", "block_size", "target_layer_ids", "markov_rank", "head", "sample_from_anchor")


def add_to(commands: Any) -> None:
    summary = "say what is wrong with a drafter, a target, a cost table or a calibration; given none, with the engine"
    parser = commands.add_parser("doctor", help=summary, description=summary)
    for model in ("--target", "--drafter"):
        parser.add_argument(model, help="a folder, a hub id or a config file")
    parser.add_argument("--sps", type=Path, metavar="FILE", help="a cost profile, ours or SGLang's")
    parser.add_argument("--sts", type=Path, metavar="FILE", help="a calibration, ours or SGLang's")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="to measure acceptance on; by default the demo's")
    parser.add_argument("--static", action="store_true", help="run no model, and fetch no weights")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="the one that you will serve in")
    parser.add_argument("--block-size", type=count(1024), help="the speculative tokens that you will serve with")
    parser.add_argument("--serve", action="store_true", help="start the real engine, and test each kind of step in it")
    parser.add_argument("--engine", choices=["vllm", "sglang"], help="for --serve; by default, the one installed")
    parser.add_argument("engine_arguments", nargs="*", metavar="-- ENGINE FLAGS", help="for --serve, as you serve with")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from dspark_plugin.support._errors import InputError
    from dspark_plugin.commands.doctor._examination import Examination
    from dspark_plugin.drafter._findings import exit_status, has_fault
    from dspark_plugin.drafter._checkpoint import Checkpoint

    if "" in (args.target, args.drafter):
        raise InputError("--target or --drafter is empty. Give a folder, a hub id or a config file")
    if args.serve and (args.static or not (args.target and args.drafter)):
        raise InputError("--serve runs both models. Give --target and --drafter, and leave out --static")
    if (args.engine or args.engine_arguments) and not args.serve:
        raise InputError(f"{args.engine or args.engine_arguments[0]!r} is for an engine. Add --serve to start one")
    models: dict[str, Any] = {role: Checkpoint(name) for role in ("target", "drafter") if (name := getattr(args, role))}
    options = {name: getattr(args, name) for name in ("sps", "sts", "prompts", "static", "dtype", "block_size")}
    examination = Examination(**models | options | {"static": args.static or args.serve}, progress=progress)
    examination.run()
    serving = _serve(args, examination.findings) if args.serve and not has_fault(examination.findings) else None
    description, acceptance = examination.description, examination.acceptance
    report = {
        "findings": [dataclasses.asdict(finding) for finding in examination.findings],
        "drafter": description and {key: getattr(description, key) for key in _DRAFTER_KEYS},
        "acceptance": acceptance and dataclasses.asdict(acceptance),
        "serving": serving,
    }
    print(json.dumps(report) if args.json else _text(report))
    return exit_status(examination.findings)


def _serve(args: argparse.Namespace, findings: list[Any]) -> dict[str, Any]:
    from dspark_plugin.commands.doctor._serving import ServingCheck
    from dspark_plugin.commands.demo._demo import PROMPTS
    from dspark_plugin.commands._launch import Launch
    from dspark_plugin.support.prompts._reading import read_prompts

    prompts = read_prompts(args.prompts) if args.prompts else [text for _, text in PROMPTS]
    launch = Launch.find(args.engine, target=args.target, drafter=args.drafter, block_size=args.block_size)
    check = ServingCheck(launch, [f"--dtype={args.dtype}"] * bool(args.dtype) + args.engine_arguments, progress)
    findings += check.run(prompts)
    return dataclasses.asdict(check.report)


def _text(report: dict[str, Any]) -> str:
    parts = []
    if drafter := report["drafter"]:
        parts.append(
            f"Drafter: {drafter['dialect']} dialect, blocks of {drafter['block_size']}, taps "
            f"{list(drafter['target_layer_ids'])}, head {drafter['head']} of rank {drafter['markov_rank']}"
        )
    if acceptance := report["acceptance"]:
        parts.append(_acceptance(acceptance))
    if serving := report["serving"]:
        parts.append(_serving(serving))
    for finding in report["findings"]:
        cause, *log = f"{finding['severity'].upper()} ({finding['check']}): {finding['cause']}.".splitlines()
        lines = [_wrapped(cause, ""), *(f"    {line}" for line in log), _wrapped(finding["fix"] + ".", "  Fix: ")]
        parts.append("\n".join(lines))
    faults = sum(finding["severity"] == "fault" for finding in report["findings"])
    untested = any(finding["check"] in ("skipped", "inconclusive") for finding in report["findings"])
    verdict = f"{faults or 'No'} fault{'s' * (faults > 1)} found{', but not everything was checked' * untested}."
    return "\n\n".join([*parts, verdict])


def _wrapped(text: str, start: str) -> str:
    return textwrap.fill(
        text, 110, initial_indent=start, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def _acceptance(found: dict[str, Any]) -> str:
    lines = [f"Measured, greedy, over {found['anchors']} blocks: accepted length {found['accepted_length']:.2f}"]
    lines.append(f"  {'position':20}" + "".join(f"{at:6}" for at in range(1, len(found["survival"]) + 1)))
    for key in ("conditional", "survival", "predicted_survival"):
        if found[key]:
            cells = ("     -" if value is None else f"{value:6.2f}" for value in found[key])
            lines.append(f"  {key.replace('_', ' '):20}{''.join(cells)}")
    lines += [f"  with {name}: {length:.2f}" for name, length in list(found["variants"].items())[1:]]
    return "\n".join(lines)


def _serving(found: dict[str, Any]) -> str:
    lines = [", ".join(f"{name} {release}" for name, release in found["versions"].items()) + f", on {found['device']}"]
    lines.append(f"Arguments: {shlex.join(found['arguments'])}")
    lines += [_wrapped(found["startup_line"], "")] if found["startup_line"] else []
    if found["drills"]:
        lines.append(f"\n{'':32}steps  replayed  drafts  verified  accepted  equal answers  near-ties")
    for drill in found["drills"]:
        equal = f"{drill['answers'] - drill['near_ties'] - drill['wrong_answers']} of {drill['answers']}"
        lines.append(
            f"{drill['name']:32}{drill['steps']:5}{drill['replayed_steps']:10}{drill['proposed_tokens']:8}"
            f"{drill['verified_tokens']:10}{drill['accepted_tokens']:10}{equal:>15}{drill['near_ties']:11}"
        )
    return "\n".join(lines)
