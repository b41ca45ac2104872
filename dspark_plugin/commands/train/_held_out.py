"""Measuring and calibrating a saved drafter on prompts that it was not trained on."""

from collections.abc import Callable, Iterator
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

from dspark_plugin.commands.calibrate import FEWEST_ROUNDS, calibrate, rounds_of
from dspark_plugin.commands.train._prompts import Tokenised
from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.commands.train._store import Clock
from dspark_plugin.decoding import Decoder, Generation, Sampling, Target
from dspark_plugin.drafter import Checkpoint
from dspark_plugin.scheduler.confidence import Trace, save_calibration
from dspark_plugin.support import InputError

_ROUNDS, _MOST_ANSWERS, _NEW_TOKENS = 12_000, 2048, 128
_BATCH, _BATCH_TOKENS = 32, 4096


def _batches(prompts: Tokenised, count: int) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    for prompt, _ in prompts.texts(range(count)):
        if len(batch) == _BATCH or (batch and (len(batch) + 1) * max(map(len, chain(batch, [prompt]))) > _BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(prompt)
    yield from filter(None, [batch])


def _decode(
    decoder: Decoder, batch: list[list[int]], recipe: Recipe, temperature: float, seed: int = 0
) -> list[Generation]:
    sampling, tokens = (
        Sampling(temperature=temperature, sample_drafts=temperature > 0),
        min(recipe.max_new_tokens, _NEW_TOKENS),
    )
    return list(decoder.generate(batch, sampling, policy="fixed", max_new_tokens=tokens, batch_size=_BATCH, seed=seed))


def calibrate_saved(
    folder: Path,
    target: Target,
    prompts: Tokenised,
    recipe: Recipe,
    seconds: tuple[float, float],
    say: Callable[[str], None],
) -> dict[str, Any] | None:
    """It stops after the first of the `seconds` if it has enough rounds by then, and after the second in any case."""
    decoder, clock = Decoder._of(target, Checkpoint(str(folder))), Clock(0)
    parts: list[Trace] = []
    decoder._is_out_of_time = lambda: clock() > seconds[1]
    for batch in _batches(prompts, _MOST_ANSWERS if recipe.temperature else len(prompts.rows)):
        generations = _decode(decoder, batch, recipe, recipe.temperature, seed=len(parts))
        parts += [rounds_of(each, decoder._drafter.description.block_size) for each in generations]
        if (count := sum(map(len, parts))) >= _ROUNDS or clock() > seconds[count < FEWEST_ROUNDS]:
            break
    try:
        if not parts:
            raise InputError("no prompt that was held out can be used")
        fitted = calibrate(rounds := Trace.join(parts))
    except InputError as error:
        say(f"The drafter is saved, but not calibrated: {error}. Policy auto calibrates it as it serves.")
        return None
    save_calibration(folder / "calibration.json", fitted.calibrations["scale-bias"], fitted.calibrations["sts"])
    errors = {"ece_before": fitted.mean("before", "ece"), "ece_after": fitted.mean("scale-bias", "ece")}
    return {"rounds": len(rounds), "accepted_length": 1 + float(rounds.accepted.mean()), **errors}


def compare_with_init(
    folder: Path, target: Target, prompts: Tokenised, recipe: Recipe, seconds: float
) -> dict[str, Any] | None:
    """Greedy, so that both drafters meet the very same text. Each is counted only as far as both have got."""
    decoders = [Decoder._of(target, Checkpoint(str(drafter))) for drafter in (recipe.init, folder)]
    clock, count = Clock(0), 0
    tokens_by_round: list[list[int]] = [[], []]
    for batch in _batches(prompts, min(len(prompts.rows), _BATCH)):
        halfway = (clock() + seconds) / 2
        decoders[0]._is_out_of_time = lambda end=halfway: clock() > end  # type: ignore[misc]
        decoders[1]._is_out_of_time = lambda: clock() > seconds
        for pair in zip(*(_decode(decoder, batch, recipe, 0) for decoder in decoders), strict=True):
            reached = min(len(each.output_ids) for each in pair)
            for own, generation in zip(tokens_by_round, pair, strict=True):
                tokens = [1 + accepted for accepted in generation.accepted_drafts_per_round]
                own += islice(tokens, sum(end < reached for end in accumulate(tokens)))
        count += len(batch)
        if clock() * (count + len(batch)) / count > seconds:
            break
    if not all(tokens_by_round):
        return None
    before, after = (sum(own) / len(own) for own in tokens_by_round)
    return {"prompts": count, "before": before, "after": after}
