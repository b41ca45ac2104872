"""Train a drafter for your own model; run it again to resume."""

import argparse
import hashlib
import json
import os
import time
from pathlib import Path

from dspark_plugin.cli._arguments import add_loading, count, need_torch, parts, positive, temperature
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import read_exchanges
from dspark_plugin.support.reports import Heartbeat, progress

_DEFAULT_MINUTES = 60


def _layer_ids(text: str) -> list[int]:
    try:
        return [int(part) for part in parts(text.strip(",; []"))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layers, such as 7,17,28") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, help="a hub id or a folder")
    parser.add_argument("--target-revision")
    parser.add_argument("--lora", metavar="ADAPTER", help="a LoRA adapter that the target is served with")
    parser.add_argument("--prompts", required=True, type=Path, metavar="FILE", help="like those that you will serve")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument("--minutes", type=positive, help=f"for all of it; {_DEFAULT_MINUTES} unless --steps is given")
    parser.add_argument("--steps", type=count(10**9))
    parser.add_argument("--init", metavar="DRAFTER", help="fine-tune this drafter")
    parser.add_argument("--json", action="store_true", help="print a summary as JSON")
    add_loading(parser)

    group = parser.add_argument_group("the drafter; by default it follows from the target")
    group.add_argument("--block-size", type=count(64), help="default 7")
    group.add_argument("--head", choices=["vanilla", "gated", "rnn", "none"], help="default vanilla")
    group.add_argument("--markov-rank", type=count(4096))
    group.add_argument("--layers", type=count(64))
    group.add_argument("--taps", type=_layer_ids, metavar="N,N,...", help="the target's layers, from 0")
    group.add_argument("--draft-vocab-size", type=count(2**24), help="draft only this many of the commonest tokens")
    group.add_argument(
        "--pad-vocab", action="store_true", default=None, help="save those as a full vocabulary, for stock SGLang"
    )
    group.add_argument("--no-embeddings", action="store_true", help="save no copy of the target's; engines lend theirs")

    group = parser.add_argument_group("answers")
    group.add_argument(
        "--logged-answers",
        action="store_true",
        default=None,
        help="train on the answers that the file holds, where it has them",
    )
    group.add_argument("--url", help="an OpenAI-compatible server of the target, to answer in place of Transformers")
    group.add_argument("--temperature", type=temperature, help="default 0.7")
    group.add_argument("--max-new-tokens", type=count(2**16), help="default 256")
    group.add_argument("--answers-per-prompt", type=count(10**4), help="as time allows; default 4")
    group.add_argument(
        "--keep-answers",
        action=argparse.BooleanOptionalAction,
        help="keep the run's copy of the prompts and answers when it ends; by default that is deleted",
    )

    group = parser.add_argument_group("steps")
    group.add_argument("--batch-size", type=count(2**16), help="answers in a step, over all processes; default 8")
    group.add_argument("--anchors", type=count(4096), help="in each answer, at most; default 128")
    group.add_argument("--learning-rate", type=positive)
    group.add_argument("--cache-gb", type=positive, default=0, help="keep this much of the target's states in memory")
    group.add_argument("--seed", type=lambda text: abs(int(text)))


def run(args: argparse.Namespace) -> int:
    with Heartbeat(is_silent=os.environ.get("RANK", "0") != "0") as say:
        started, digest, answered = time.monotonic(), hashlib.sha256(), 0
        say(f"Reading {args.prompts}", doing="reading the prompts")
        for prompt, answer in (exchanges := read_exchanges(args.prompts)):
            digest.update(json.dumps([prompt, answer] if args.logged_answers else prompt).encode())
            answered += answer is not None
        if args.logged_answers and not answered:
            raise InputError(f"{args.prompts} holds no answers. Leave out --logged-answers, and the target will answer")
        hint = ". If they are the target's own, --logged-answers saves answering" * (not args.logged_answers)
        say(
            f"It holds {len(exchanges):,} prompts" + f", {answered:,} of them with answers{hint}" * bool(answered),
            doing="loading",
        )
        need_torch()
        from dspark_plugin.commands.train import Clock, Recipe, train

        given = {name: value for name, value in vars(args).items() if name in Recipe.model_fields and value is not None}
        defaults = {} if args.steps else {"minutes": _DEFAULT_MINUTES}
        recipe = Recipe.model_validate(defaults | given | {"prompts": digest.hexdigest()[:16]})
        options = {"url": args.url, "dtype": args.dtype, "device": args.device, "cache_gb": args.cache_gb}
        options |= {"embeddings": not args.no_embeddings, "keep_answers": args.keep_answers}
        facts = train(recipe, exchanges, args.out, clock=Clock(time.monotonic() - started), say=say, **options)
    if facts is None:
        return 0
    progress(f"Wrote {args.out} after {facts['steps']} steps. It is served by {facts['served_by']}.")
    if held_out := facts["held_out"]:
        progress(
            f"Measured at temperature {recipe.temperature:g}: accepted length {held_out['accepted_length']:.2f}, "
            f"ECE {held_out['ece_before']:.1%} before calibration and {held_out['ece_after']:.1%} after."
        )
    if compared := facts.get("against_init"):
        before, after = compared["before"], compared["after"]
        which = (
            "held-out prompts" if compared["held_out"] else "prompts that it was trained on, since none could be spared"
        )
        progress(
            f"Greedy accepted length on {compared['prompts']} {which}: {before:.2f} before, and {after:.2f} after."
        )
        if after < before:
            progress(f"It got worse, so keep serving {recipe.init}. More prompts or a lower --learning-rate may help.")
    if args.json:
        print(json.dumps(facts))
    return 0
