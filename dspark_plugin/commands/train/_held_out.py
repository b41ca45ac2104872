"""Measuring and calibrating a saved drafter on prompts that it was not trained on."""

from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from dspark_plugin.commands.calibrate import FEWEST_ROUNDS, calibrate
from dspark_plugin.commands.evaluate import record
from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.commands.train._store import Clock
from dspark_plugin.decoding import Decoder, Target
from dspark_plugin.drafter import Checkpoint
from dspark_plugin.scheduler.confidence import save_calibration
from dspark_plugin.support import InputError

_ROUNDS, _BATCH = 12_000, 32


def calibrate_saved(
    folder: Path, target: Target, prompts: list[list[int]], recipe: Recipe, seconds: float, say: Callable[[str], None]
) -> dict[str, Any] | None:
    try:
        if not prompts:
            raise InputError("every prompt that was held out is too long")
        decoder, clock = Decoder._of(target, Checkpoint(str(folder))), Clock(0)
        many = list(islice(cycle(prompts), 2048)) if recipe.temperature else prompts
        rounds = record(
            decoder,
            many,
            recipe.temperature,
            enough=lambda rounds: rounds >= _ROUNDS or (clock() > seconds and rounds >= FEWEST_ROUNDS),
            max_new_tokens=min(recipe.max_new_tokens, 128),
            batch_size=_BATCH,
        )
        fitted = calibrate(rounds)
    except InputError as error:
        say(f"The drafter is saved, but not calibrated: {error}. Policy auto calibrates it as it serves.")
        return None
    save_calibration(folder / "calibration.json", fitted.calibrations["scale-bias"], fitted.calibrations["sts"])
    errors = {"ece_before": fitted.mean("before", "ece"), "ece_after": fitted.mean("scale-bias", "ece")}
    return {"rounds": len(rounds), "accepted_length": 1 + float(rounds.accepted.mean()), **errors}


def compare_with_init(folder: Path, target: Target, prompts: list[list[int]], recipe: Recipe) -> dict[str, Any] | None:
    """Greedy, so that both drafters meet the very same text."""
    prompts, lengths = prompts[:_BATCH], {}
    for name, drafter in (("before", recipe.init), ("after", folder)) if prompts else ():
        decoder = Decoder._of(target, Checkpoint(str(drafter)))
        rounds = record(decoder, prompts, 0, max_new_tokens=min(recipe.max_new_tokens, 128), batch_size=_BATCH)
        lengths[name] = 1 + float(rounds.accepted.sum()) / max(len(rounds), 1)
    return {"prompts": len(prompts), **lengths} if lengths else None
