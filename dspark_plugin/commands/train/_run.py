"""`dspark train`: answer the prompts, train on the answers, export, and calibrate on prompts that were held out."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dspark_plugin.commands.train import _answers, _export, _initial
from dspark_plugin.commands.train._held_out import calibrate_saved, compare_with_init
from dspark_plugin.commands.train._loop import Loop
from dspark_plugin.commands.train._prompts import Tokenised, split
from dspark_plugin.commands.train._ranks import joined
from dspark_plugin.commands.train._recipe import Recipe, drafter_config, mask_token
from dspark_plugin.commands.train._store import Clock, Corpus, Run, Store
from dspark_plugin.commands.train._teacher import Teacher
from dspark_plugin.decoding import Target
from dspark_plugin.drafter import (
    Checkpoint,
    added_window,
    describe_config,
    fingerprint,
    weights_fingerprint,
    with_window,
)
from dspark_plugin.drafter.model import load_drafter
from dspark_plugin.runtime.device import hardware_name
from dspark_plugin.support import InputError, read_object, write_object
from dspark_plugin.support.prompts import ApiRequest, Exchange
from dspark_plugin.support.reports import Heartbeat

_CALIBRATING_SHARE, _MOST_CALIBRATING_SECONDS = 0.08, 300
"""Comparing with `--init` gets as much again."""
_USUAL_TEXTS, _SHORTEST_LENGTH = 0.9, 256


def train(
    recipe: Recipe,
    rows: Sequence[Exchange],
    folder: Path,
    *,
    url: str | None,
    dtype: str,
    device: str,
    embeddings: bool,
    cache_gb: float,
    keep_answers: bool | None,
    clock: Clock,
    say: Heartbeat,
) -> dict[str, Any] | None:
    """What the model card says, on the first rank. `clock` has run since this start.

    Where `keep_answers` is None, the choice of the run's earlier starts holds.
    """
    run = (store := Store(folder)).open(recipe, has_requests=any(isinstance(row.prompt, ApiRequest) for row in rows))
    if recipe.init and (flags := recipe.shape_flags):
        raise InputError(f"{flags[0]} cannot change the drafter that --init names. Leave one of them out")
    with joined(device) as ranks:
        run.id = ranks.agreed(run.id)
        store.attach(run)
        if ranks.first and keep_answers not in (None, run.keep_answers):
            run.keep_answers = bool(keep_answers)
            store.update(run)
        if ranks.agreed(ranks.first and store.move_data_out(run)):
            say(f"Moved your prompts and their answers out of {store.folder}")
        if run.finished:
            if not ranks.first:
                return None
            say(f"{store.folder} is already trained")
            _clear_up(run, store, say)  # an earlier release, or a start that was killed, may have left them
            return read_object(store.summary)
        how_long = "" if run.keep_answers else " until the run finishes"
        say(f"Your prompts and their answers are kept in {store.private}{how_long}")
        if recipe.batch_size < ranks.size:
            raise InputError(f"--batch-size counts all processes, so it must be at least {ranks.size}")
        say(f"Loading {recipe.target}", doing="loading the target")
        target = Target(
            recipe.target, dtype=dtype, device=ranks.device, revision=recipe.target_revision, lora=recipe.lora
        )
        description = describe_config(config := _config(recipe, target), recipe.init)
        teacher = Teacher(target, with_window(description, added_window(description, "auto")), memory=cache_gb * 2**30)
        trained_on, held_out = split(rows, recipe.seed)
        if is_first_start := run.shards is None:
            clock.add(run.seconds)
            answer = _answers.remote(url, target, recipe) if url else _answers.local(teacher, recipe)
            _answers.gather(run, store, ranks, clock, Tokenised(trained_on, target, recipe), answer, say)
        corpus = Corpus(store, run.shards or [])
        student = _initial.student(recipe, description, target, teacher, corpus)
        loop, calibrating = Loop(student, corpus, recipe, ranks, store), math.inf
        say(
            f"{f'Resuming at step {loop.step}' if loop.step else 'Training'} on {len(corpus)} answers", doing="training"
        )
        if is_first_start:
            run.seconds = ranks.agreed(clock())
            if ranks.first:
                store.save(run)
        if recipe.minutes:
            calibrating = min(_CALIBRATING_SHARE * 60 * recipe.minutes, _MOST_CALIBRATING_SECONDS)
        measuring = calibrating * (2 if recipe.init else 1)
        loop.run(recipe.minutes and max(60 * recipe.minutes - run.seconds - measuring, 1e-9), say)
    if not ranks.first:
        return None

    config = config | ({} if recipe.init else _trained_length(corpus)) | {"trained_for": _identity(recipe)}
    description = _export.save_drafter(store.folder, student, config, recipe, embeddings=embeddings)
    say("Calibrating", doing="measuring the drafter on held-out prompts")
    clock = Clock(run.seconds + loop.seconds)
    seconds = min(calibrating, max(loop.seconds / 4, 2), _MOST_CALIBRATING_SECONDS)
    judged_on = Tokenised(held_out or trained_on[:256], target, recipe)
    compared = recipe.init and compare_with_init(store.folder, target, judged_on, recipe, calibrating)
    left = 60 * (recipe.minutes or math.inf) - clock()
    measured = calibrate_saved(store.folder, target, judged_on, recipe, (min(seconds, left), left), say)
    facts = {
        "target": recipe.target,
        "target_revision": _revision(recipe),
        "served_by": _export.engines_that_serve(description),
        "steps": loop.step,
        "loss": loop.losses,
        "answers": len(corpus),
        "answer_tokens": sum(len(answer) for _, answer in corpus),
        "held_out": measured and {"prompts": len(held_out), **measured},
        **({"against_init": {**compared, "held_out": bool(held_out)}} if compared else {}),
        "minutes": clock() / 60,
        "hardware": f"{ranks.size} × " * (ranks.size > 1) + hardware_name(target.model.device),
    }
    _export.save_card(
        store.folder, description, facts, recipe.model_dump(exclude_none=True, exclude={"target", "prompts"})
    )
    write_object(store.summary, facts)
    store.save(run.model_copy(update={"finished": True}))
    _clear_up(run, store, say)
    return facts


def _clear_up(run: Run, store: Store, say: Callable[[str], None]) -> None:
    """Call only once the run is saved as finished, since it cannot be resumed without its answers."""
    if not store.private.exists():
        return
    if run.keep_answers:
        store.drop_state()
        say(f"Your prompts and their answers stay in {store.private}, as --keep-answers asks")
    else:
        store.delete_private()
        say(f"Deleted this run's copy of your prompts and their answers, in {store.private}")


def _config(recipe: Recipe, target: Target) -> dict[str, Any]:
    if not recipe.init:
        return drafter_config(
            recipe, target.config, mask_token(target.tokenizer, target.config.vocab_size, target.stop_tokens)
        )
    load_drafter(checkpoint := Checkpoint(recipe.init), target.model)  # to fail before any prompt is answered
    return checkpoint.config()


def _identity(recipe: Recipe) -> dict[str, str | None]:
    """A folder is known by its last name alone, since the drafter may be shared."""
    name = Path(recipe.target).resolve().name if Checkpoint(recipe.target).is_local else recipe.target
    return {"name": name, "weights": weights_fingerprint(recipe.target, recipe.target_revision)}


def _trained_length(corpus: Corpus) -> dict[str, int]:
    """A power of two that nearly all texts fit in. A fine-tuned drafter keeps its own, within which it was trained."""
    length = np.quantile([len(prompt) + len(answer) for prompt, answer in corpus], _USUAL_TEXTS)
    return {"trained_length": max(2 ** math.ceil(math.log2(length)), _SHORTEST_LENGTH)}


def _revision(recipe: Recipe) -> str:
    """The hub's commit, or for a folder a digest of its files."""
    checkpoint = Checkpoint(recipe.target, recipe.target_revision)
    return f"sha256:{fingerprint(recipe.target)}" if checkpoint.is_local else checkpoint.config_path().parent.name
