"""Decode with the reference decoder, on Transformers."""

import argparse
import inspect
import json
import sys
from collections.abc import Container, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from dspark_plugin.cli._arguments import boolean, need_torch
from dspark_plugin.support.prompts import read_prompts

_AT_ONCE = 4096  # prompts in memory
_LOADING = ("dtype", "device", "target_revision", "drafter_revision")
_DECODING = (
    "max_new_tokens",
    "seed",
    "batch_size",
    "policy",
    "budget_fraction",
    "threshold",
    "profile",
    "calibration",
    "copy",
    "tree_nodes",
)
_JSON = ("text", "output_ids", "accepted_drafts_per_round", "verified_drafts_per_round", "copied_per_round")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # An option that is not given is left out, so that the Python interface's defaults are the only ones.
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("--target", required=True, help="a hub id or a folder")
    parser.add_argument("--drafter", required=True, help="a hub id or a folder")
    prompts = parser.add_mutually_exclusive_group(required=True)
    prompts.add_argument("--prompt", action="append", help="text, put through the chat template; may be repeated")
    prompts.add_argument(
        "--prompts", type=Path, metavar="FILE", help="JSON Lines, JSON, CSV, Parquet, or lines of text"
    )
    parser.add_argument("--max-new-tokens", type=int, help="default 256")
    parser.add_argument("--json", action="store_true", default=False, help="print one JSON object for each prompt")

    group = parser.add_argument_group("scheduling")
    group.add_argument("--policy", help="auto (default), fixed, cap-accept, threshold or early-stop")
    group.add_argument("--budget-fraction", type=float, help="under fixed, the share of drafts to verify; default 1")
    group.add_argument("--threshold", type=float, help="under threshold, the least confidence to verify; default 0.5")
    group.add_argument(
        "--copy", type=boolean, metavar="false", help="under auto, drafts are copied too unless this is false"
    )
    group.add_argument("--tree-nodes", type=int, metavar="N", help="verify a tree of N drafts in every round; up to 31")
    group.add_argument("--profile", metavar="FILE", help="costs; by default a few rounds are timed first")
    group.add_argument("--calibration", metavar="FILE")
    group.add_argument("--batch-size", type=int, help="default 8")

    group = parser.add_argument_group("sampling")
    group.add_argument("--temperature", type=float, help="default 0, which is greedy")
    group.add_argument("--top-k", type=int)
    for flag in ("--top-p", "--repetition-penalty", "--presence-penalty", "--frequency-penalty"):
        group.add_argument(flag, type=float)
    group.add_argument("--sample-drafts", action="store_true", help="draw drafts at the temperature, not greedily")
    group.add_argument("--seed", type=int, help="prompt i draws from this plus i, counting from 0")

    group = parser.add_argument_group("loading")
    group.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"], help="auto is float32 on a CPU")
    group.add_argument("--device", help="cpu, cuda or cuda:N; by default CUDA if there is one")
    group.add_argument("--target-revision")
    group.add_argument("--drafter-revision")


def run(args: argparse.Namespace) -> int:
    def given(names: Container[str]) -> dict[str, Any]:
        return {name: value for name, value in vars(args).items() if name in names}

    prompts = read_prompts(args.prompts) if "prompts" in args else args.prompt
    need_torch()
    from dspark_plugin.decoding import Decoder, Sampling

    sampling = Sampling(**given(inspect.signature(Sampling).parameters))
    decoder = Decoder(args.target, args.drafter, **given(_LOADING))

    def part(first: int) -> Iterator[Any]:
        seed = {"seed": args.seed + first} if "seed" in args else {}
        return decoder.generate(prompts[first : first + _AT_ONCE], sampling, **given(_DECODING) | seed)

    for number, generation in enumerate(chain.from_iterable(map(part, range(0, len(prompts), _AT_ONCE))), 1):
        if args.json:
            print(json.dumps({name: getattr(generation, name) for name in _JSON}), flush=True)
            continue
        print(generation.text, flush=True)
        rounds = generation.accepted_drafts_per_round
        print(
            f"[{number}/{len(prompts)}] {len(generation.output_ids)} tokens in {len(rounds)} rounds, "
            f"accepted length {1 + sum(rounds) / max(len(rounds), 1):.2f}",
            file=sys.stderr,
        )
    return 0
