"""Copies against every stock method, simulated on cost profiles, from recorded answers.

The target answers each prompt greedily, and both sources draft at every position of that answer. So any policy can be
walked through the same text, and meets the blocks that it would really have met.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dspark_plugin.commands.plan import WARM_UP_STEPS, Scene, SimulatedServer, Workload
from dspark_plugin.decoding import Decoder
from dspark_plugin.drafter import DRAFTER, TARGET
from dspark_plugin.runtime.device.kernels import find_copy
from dspark_plugin.scheduler import Options
from dspark_plugin.scheduler.confidence import COPY_SIZE
from dspark_plugin.scheduler.cost import load_profile
from dspark_plugin.support.prompts import read_domains

_NEW_TOKENS, _PROMPTS_EACH = 128, 10
_LOADS = {"edits": ["edit"], "mix": ["edit", "rag", "math", "code"], "others": ["math", "code", "chat"]}
Record = dict[str, NDArray[np.generic]]


def positions(decoder: Decoder, prompt: list[int], answer: list[int]) -> Record:
    """For each token of the answer but the last: both sources' blocks, and which of their slots are right."""
    drafter, text = decoder._drafter, torch.tensor([prompt + answer])
    places, anchors = torch.arange(text.shape[1])[None], slice(len(prompt), -1)
    states = decoder._target.model(text, output_hidden_states=True, logits_to_keep=1).hidden_states
    hidden = drafter(text[:, anchors], places[:, anchors], drafter.context(drafter.features(states), places), places)
    block, lengths = drafter.draft(hidden[0], text[0, anchors]), places[0, anchors] + 1
    copies, matched = zip(*(find_copy(text[0, :length].numpy(), COPY_SIZE) for length in lengths), strict=True)
    coming = torch.tensor(answer[1:] + [-1] * (COPY_SIZE - 1)).unfold(0, COPY_SIZE, 1)
    return {
        "logits": np.asarray(block.confidence_logits),
        "right": np.asarray(block.tokens == coming[:, : block.tokens.shape[1]]),
        "matched": np.array(matched),
        "copy_right": np.array(copies) == coming.numpy(),
        "left": np.arange(len(lengths), 0, -1),
    }


@torch.inference_mode()
def record(files: Sequence[Path]) -> Record:
    decoder, rows, parts = Decoder(TARGET, DRAFTER), [row for file in files for row in read_domains(file)], []
    for domain in sorted({domain for domains in _LOADS.values() for domain in domains}):
        prompts = [prompt for own, prompt in rows if own == domain][:_PROMPTS_EACH]
        for each in decoder.generate(prompts, max_new_tokens=_NEW_TOKENS, batch_size=_PROMPTS_EACH):
            parts.append(positions(decoder, each.prompt_ids, each.output_ids))
            parts[-1]["domain"] = np.full(len(parts[-1]["left"]), domain)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Walking(SimulatedServer):
    """Each user takes an answer, moves through it by what is accepted, and then takes another."""

    def __init__(self, scene: Scene, options: Options, answers: Sequence[range]) -> None:
        super().__init__(scene, options)
        self._answers, self._next = answers, count()
        self._ids, self._at, self._ends, self.accepted = np.zeros((4, scene.concurrency), np.intp)

    def batch(self, requests: int) -> tuple[Sequence[int], NDArray[np.intp], list[int]]:
        self._at += 1 + self.accepted
        for user in np.flatnonzero(self._at >= self._ends):
            self._ids[user] = number = next(self._next)
            answer = self._answers[number % len(self._answers)]
            self._at[user], self._ends[user] = answer.start, answer.stop
        return self._ids.tolist(), self._at.copy(), [self.scene.context] * requests


def one_length(scene: Scene, answers: Sequence[range], right: NDArray[np.generic], length: int, drafts: bool) -> float:
    accepted, rounds, tokens = right[:, :length].astype(int).cumprod(axis=1).sum(axis=1), 0, 0
    for answer in answers:
        at = answer.start
        while at < answer.stop:
            at, rounds = at + 1 + accepted[at], rounds + 1
        tokens += at - answer.start
    even = replace(scene, cost=replace(scene.cost, ragged_seconds=0.0))
    seconds = even.seconds(scene.concurrency, scene.concurrency * length, drafted=drafts)
    return float(scene.concurrency * tokens / rounds / seconds)


def rates(scene: Scene, answers: Sequence[range]) -> Iterator[tuple[str, float]]:
    """No stock trimming is simulated. Our controller with one source stands for it, and is at least as good."""
    workload = scene.workload
    assert workload.copy_chances is not None

    def controlled(own: Scene, *, copy: bool) -> float:
        server = Walking(own, Options(copy=copy), answers)
        server.run(WARM_UP_STEPS)
        return server.run(max(8000 // scene.concurrency, 300)).tokens_per_s

    yield "plain", one_length(scene, answers, workload.chances, 0, False)
    for length in range(1, COPY_SIZE + 1):
        yield f"n-gram {length}", one_length(scene, answers, workload.copy_chances, length, False)
        if length <= workload.block_size:
            yield f"DSpark {length}", one_length(scene, answers, workload.chances, length, True)
    yield "DSpark trimmed", controlled(scene, copy=False)
    no_drafter = replace(workload, chances=0 * workload.chances, logits=0 * workload.logits - 99)
    yield "n-gram trimmed", controlled(replace(scene, workload=no_drafter), copy=True)
    yield "plugin", controlled(scene, copy=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profiles", type=Path, nargs="+")
    parser.add_argument("--prompts", type=Path, nargs="+", help="with the domains edit, rag, math, code and chat")
    parser.add_argument("--recorded", type=Path, required=True, help="an .npz file, which is made if it is not there")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8, 64, 256])
    parser.add_argument("--loads", nargs="+", default=list(_LOADS), choices=list(_LOADS))
    args = parser.parse_args()
    if not args.recorded.exists():
        np.savez(args.recorded, allow_pickle=False, **record(args.prompts))
    found = dict(np.load(args.recorded))
    chances, copy_chances = 1.0 * found["right"], 1.0 * found["copy_right"]
    workload = Workload(found["logits"], chances, 0 * found["left"], found["matched"], copy_chances)
    ends = np.flatnonzero(found["left"] == 1) + 1
    answers = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    print("| Costs | Load | Users | Over plain | Over copy false | Over one length | Over trimmed |")
    for path, load, users in ((p, load, n) for p in args.profiles for load in args.loads for n in args.concurrency):
        each = [[answer for answer in answers if found["domain"][answer.start] == name] for name in _LOADS[load]]
        mixed = [own[at % len(own)] for at in range(max(map(len, each))) for own in each]
        scene = Scene(cost=load_profile(path).cost, workload=workload, concurrency=users, context=512)
        speeds = dict(rates(scene, mixed))
        own = speeds.pop("plugin")
        best = [max((n for n in speeds if n.endswith("trimmed") == cut), key=speeds.__getitem__) for cut in (0, 1)]
        print(
            f"| {path.stem} | {load} | {users} | {own / speeds['plain']:.2f} | {own / speeds['DSpark trimmed']:.3f} | "
            + " | ".join(f"{own / speeds[name]:.2f}, {name}" for name in best),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
