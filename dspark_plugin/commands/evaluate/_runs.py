"""Running drafters in the reference decoder with whole blocks, and summing up their rounds."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from dspark_plugin.commands.calibrate import rounds_of
from dspark_plugin.commands.evaluate._contexts import by_context
from dspark_plugin.decoding import Decoder, Generation, Policy, Sampling, Target, WholeCopies
from dspark_plugin.drafter import Checkpoint, WindowOption
from dspark_plugin.runtime.device import hardware_name
from dspark_plugin.scheduler import threshold
from dspark_plugin.scheduler.confidence import Trace
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import Prompt, all_lengthened
from dspark_plugin.support.reports import progress, with_progress

PHASES = ("draft", "head", "schedule", "verify", "sample", "commit")
_THRESHOLDS = np.arange(10) / 10


class _Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._device, self._last = device, time.perf_counter()

    def __call__(self, phase: str) -> None:
        torch.get_device_module(self._device).synchronize()
        before, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - before


def _decode(decoder: Decoder, prompts: Sequence[Prompt], temperature: float, **options: Any) -> Iterable[Generation]:
    sampling = Sampling(temperature=temperature, sample_drafts=temperature > 0)
    options.setdefault("seed", 0)
    return with_progress(decoder.generate(prompts, sampling, policy="fixed", **options), "Decoding", len(prompts))


def record(
    decoder: Decoder,
    prompts: Sequence[Prompt],
    temperature: float,
    *,
    enough: Callable[[int], bool] = lambda rounds: False,
    **options: Any,
) -> Trace:
    """Rounds to calibrate on, until they are `enough`. `options` are those of `Decoder.generate`."""
    parts, rounds = [], 0
    for generation in _decode(decoder, prompts, temperature, **options):
        parts.append(rounds_of(generation, decoder._drafter.description.block_size))
        rounds += len(parts[-1])
        if len(parts) % options["batch_size"] == 0 and enough(rounds):
            break
    return Trace.join(parts)


def compare(
    target: str,
    drafters: Sequence[str],
    prompts: Sequence[tuple[str, Prompt]],
    temperatures: Sequence[float],
    *,
    contexts: Sequence[int] = (0,),
    windows: Sequence[WindowOption] = ("auto",),
    copy: bool = False,
    tree_nodes: Sequence[int] = (),
    lora: str | None = None,
    dtype: str,
    device: str,
    **options: Any,
) -> dict[str, Any]:
    """`prompts` come with their domains, and each runs once for each of `contexts`, lengthened to that."""
    runs, loaded = [], Target(target, dtype=dtype, device=device, lora=lora)
    hardware = f"{hardware_name(loaded.model.device)}, in {str(loaded.model.dtype).removeprefix('torch.')}"
    domains, ids = zip(
        *((domain, loaded.encode(each, at)) for at, (domain, each) in enumerate(prompts, 1)), strict=True
    )
    if max(contexts) >= loaded.max_length:
        raise InputError(
            f"--context {max(contexts)} leaves no room for an answer: the target takes {loaded.max_length}"
        )
    prompts = [pair for context in contexts for pair in zip(domains, all_lengthened(ids, context), strict=True)]
    for drafter, window in product(drafters, windows):
        decoder = Decoder._of(loaded, Checkpoint(drafter), window)
        name = drafter + f", window {window}" * (len(windows) > 1)
        for temperature in temperatures:
            trees = {nodes: decoder._trees(nodes, {"copy": copy}) for nodes in tree_nodes}  # it refuses before any run
            progress(f"Running {name} at temperature {temperature:g}")
            runs.append(
                {"drafter": name, "draft_window": window, **_evaluate(decoder, prompts, temperature, **options)}
            )
            if copy:
                with_copies = WholeCopies.learning(runs[-1]["block_size"])
                for group, own in _decoded_again(runs[-1], decoder, with_copies, prompts, **options):
                    copied = [flag for each in own for flag in each.copied_per_round]
                    group["accepted_length_with_copies"] = _accepted_length(own)
                    group["copied_rounds"] = _ratio(sum(copied), len(copied))
            for nodes, rule in trees.items():
                for group, own in _decoded_again(runs[-1], decoder, rule, prompts, **options):
                    group.setdefault("accepted_length_with_trees", {})[str(nodes)] = _accepted_length(own)
    origin = (
        f"Measured with {target} in the reference decoder, on {hardware}: {len(prompts)} prompts, "
        f"at most {options['max_new_tokens']} new tokens, every block verified whole."
    )
    return {"format": "dspark-evaluation", "version": 1, "origin": origin, "target": target, "runs": runs}


def _evaluate(
    decoder: Decoder, prompts: Sequence[tuple[str, Prompt]], temperature: float, **options: Any
) -> dict[str, Any]:
    decoder._lap = stopwatch = _Stopwatch(decoder._target.model.device)
    block_size = decoder._drafter.description.block_size
    generations = list(_decode(decoder, [prompt for _, prompt in prompts], temperature, **options))
    by_domain = defaultdict(list)
    for (domain, _), generation in zip(prompts, generations, strict=True):
        by_domain[domain].append(generation)
    return {
        "temperature": temperature,
        "block_size": block_size,
        **_summary(generations, block_size),
        "domains": {domain: _summary(each, block_size) for domain, each in by_domain.items() if domain},
        "by_context": by_context((len(each.prompt_ids), each.accepted_drafts_per_round) for each in generations),
        "seconds": {phase: stopwatch.seconds[phase] for phase in PHASES},
    }


def _decoded_again(
    run: dict[str, Any], decoder: Decoder, rule: Policy, prompts: Sequence[tuple[str, Prompt]], **options: Any
) -> Iterator[tuple[dict[str, Any], list[Generation]]]:
    """The figures of the whole run and of each domain, with their answers under another rule."""
    decoder._rule = rule
    generations = list(_decode(decoder, [prompt for _, prompt in prompts], run["temperature"], **options))
    decoder._rule = None
    for domain, group in {None: run, **run["domains"]}.items():
        yield group, [each for (name, _), each in zip(prompts, generations, strict=True) if domain in (None, name)]


def _accepted_length(generations: Sequence[Generation]) -> float | None:
    accepted = [count for each in generations for count in each.accepted_drafts_per_round]
    return _ratio(sum(accepted) + len(accepted), len(accepted))


def _summary(generations: Sequence[Generation], block_size: int) -> dict[str, Any]:
    """Accepted length counts every round, as DeepSpec's evaluator does. The rest leave out each answer's last."""
    per_answer = [generation.accepted_drafts_per_round for generation in generations]
    drafts, counts = np.array([(sum(each), len(each)) for each in per_answer]).T
    rounds = Trace.join([rounds_of(generation, block_size) for generation in generations])
    reaching = [int((rounds.accepted >= slot).sum()) for slot in range(block_size + 1)]
    mean = _ratio(drafts.sum(), counts.sum())
    # Answers are independent, and the rounds of one are not.
    errors = (drafts - (mean or 0) * counts)[counts > 0]
    spread = np.std(errors, ddof=1) * len(errors) ** 0.5 if len(errors) > 1 else None
    return {
        "prompts": len(generations),
        "rounds": int(counts.sum()),
        "accepted_length": None if mean is None else 1 + mean,
        "standard_error": None if spread is None else _ratio(spread, counts.sum()),
        "distribution": [
            _ratio(count, len(rounds)) for count in np.bincount(rounds.accepted, minlength=block_size + 1)
        ],
        "conditional_acceptance": [_ratio(reaching[slot + 1], reaching[slot]) for slot in range(block_size)],
        "survival": [_ratio(count, len(rounds)) for count in reaching[1:]],
        "threshold_sweep": [_cut_at(rounds, float(at_least)) for at_least in _THRESHOLDS] if len(rounds) else [],
    }


def _cut_at(rounds: Trace, at_least: float) -> dict[str, float | None]:
    """What the same blocks would have given under a threshold."""
    lengths = threshold(expit(rounds.logits), at_least)
    accepted = np.minimum(rounds.accepted, lengths)
    return {
        "threshold": at_least,
        "accepted_length": 1 + float(accepted.mean()),
        "verified_per_round": float(lengths.mean()),
        "acceptance_rate": _ratio(accepted.sum(), lengths.sum()),
    }


def _ratio(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None
