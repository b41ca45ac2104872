"""`dspark train`: answer the prompts, train on the answers, export, and calibrate on prompts that were held out."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from dspark_plugin._errors import InputError
from dspark_plugin._files import read_object, write_object
from dspark_plugin.confidence._calibration import save_calibration
from dspark_plugin.decoding import Decoder
from dspark_plugin.decoding._target import Prompt, Target
from dspark_plugin.drafter._checkpoint import Checkpoint
from dspark_plugin.drafter._dialects import describe_config
from dspark_plugin.drafter._loading import load_drafter
from dspark_plugin.evaluation._calibrating import FEWEST_ROUNDS, calibrate
from dspark_plugin.evaluation._runs import record
from dspark_plugin.serving._cache import fingerprint
from dspark_plugin.serving._device import hardware_name
from dspark_plugin.training import _answers, _export, _initial
from dspark_plugin.training._loop import Loop
from dspark_plugin.training._loss import Teacher
from dspark_plugin.training._ranks import Ranks, joined
from dspark_plugin.training._recipe import Recipe, drafter_config, mask_token
from dspark_plugin.training._store import Clock, Corpus, Run, Store

Progress = Callable[[str], None]

_ANSWERING_SHARE, _CALIBRATING_SHARE, _MOST_CALIBRATING_SECONDS = 0.4, 0.08, 300
_CALIBRATION_ROUNDS, _CALIBRATION_BATCH = 12_000, 32


def train(
    recipe: Recipe,
    prompts: Sequence[Prompt],
    folder: Path,
    *,
    url: str | None,
    dtype: str,
    device: str,
    embeddings: bool,
    clock: Clock,
    progress: Progress,
) -> dict[str, Any] | None:
    """What the model card says, on the first rank. `clock` has run since this start."""
    run = (store := Store(folder)).open(recipe)
    if recipe.init and (flags := recipe.shape_flags):
        raise InputError(f"{flags[0]} cannot change the drafter that --init names. Leave one of them out")
    with joined(device) as ranks:
        say = progress if ranks.first else lambda message: None
        if run.finished:
            say(f"{store.folder} is already trained")
            return read_object(store.summary) if ranks.first else None
        if recipe.batch_size < ranks.size:
            raise InputError(f"--batch-size counts all processes, so it must be at least {ranks.size}")
        target = Target(recipe.target, dtype=dtype, device=ranks.device, revision=recipe.target_revision)
        config, teacher = _config(recipe, target), Teacher(target.model)
        description = describe_config(config, recipe.init)
        trained_on, held_out = _answers.split(prompts, recipe.seed)
        if run.shards is None:
            clock.add(run.seconds)
            answer = _answers.remote(url, target, recipe) if url else _answers.local(target, recipe)
            _answer(
                run,
                store,
                ranks,
                clock,
                lambda n: _answers.shard(n, trained_on, target, answer, recipe.seed),
                len(trained_on),
                say,
            )
        corpus = Corpus(store, run.shards or [])
        student = _initial.student(recipe, description, target, teacher, corpus)
        loop, calibrating = Loop(student, corpus, recipe, ranks, store), math.inf
        say(f"{f'Resuming at step {loop.step}' if loop.step else 'Training'} on {len(corpus)} answers")
        if recipe.minutes:
            calibrating = min(_CALIBRATING_SHARE * 60 * recipe.minutes, _MOST_CALIBRATING_SECONDS)
        loop.run(recipe.minutes and max(60 * recipe.minutes - run.seconds - calibrating, 1e-9), say)
    if not ranks.first:
        return None

    _export.save_drafter(store.folder, student, config, embeddings=embeddings)
    say("Calibrating")
    clock = Clock(run.seconds + loop.seconds)
    seconds = min(calibrating, max(loop.seconds / 4, 2), _MOST_CALIBRATING_SECONDS)
    measured = _calibrate(
        store.folder, target, _answers.usable(target, held_out or trained_on[:256]), recipe, seconds, say
    )
    facts = {
        "target": recipe.target,
        "target_revision": _revision(recipe),
        "served_by": _export.engines_that_serve(description),
        "steps": loop.step,
        "loss": loop.losses,
        "answers": len(corpus),
        "answer_tokens": sum(len(answer) for _, answer in corpus),
        "held_out": measured and {"prompts": len(held_out), **measured},
        "minutes": clock() / 60,
        "hardware": f"{ranks.size} × " * (ranks.size > 1) + hardware_name(target.model.device),
    }
    _export.save_card(
        store.folder, description, facts, recipe.model_dump(exclude_none=True, exclude={"target", "prompts"})
    )
    write_object(store.summary, facts)
    store.save(run.model_copy(update={"finished": True}))
    store.drop_state()
    return facts


def _config(recipe: Recipe, target: Target) -> dict[str, Any]:
    if not recipe.init:
        return drafter_config(
            recipe, target.config, mask_token(target.tokenizer, target.config.vocab_size, target.stop_tokens)
        )
    load_drafter(checkpoint := Checkpoint(recipe.init), target.model)  # to fail before any prompt is answered
    return read_object(checkpoint.config_path())


def _answer(
    run: Run, store: Store, ranks: Ranks, clock: Clock, shard: Callable[[int], Any], prompts: int, say: Progress
) -> None:
    """Until each prompt has its answers, or the steps could use no more, or the time for it is up."""
    recipe, there = run.recipe, set(store.shards())
    most = prompts * (recipe.answers_per_prompt if recipe.temperature else 1)
    answers = min(math.ceil(most / _answers.GROUP) * _answers.GROUP, (recipe.steps or math.inf) * recipe.batch_size)
    wanted, seconds = math.ceil(answers / _answers.SHARD), _ANSWERING_SHARE * 60 * (recipe.minutes or math.inf)
    ranks.meet()
    if ranks.first:
        store.save(run)
    for number in range(ranks.rank, wanted, ranks.size):
        if number >= ranks.size and clock() > seconds:
            break
        if number not in there:
            store.add_shard(number, shard(number))
            say(f"Answered {(number + 1) * _answers.SHARD} prompts, of at most {wanted * _answers.SHARD}")
            if ranks.first:
                store.save(run.model_copy(update={"seconds": clock()}))
    ranks.meet()
    shards, run.seconds = ranks.agreed((store.shards(), clock()))
    if not len(Corpus(store, shards)):
        raise InputError(
            f"no prompt got an answer of two tokens or more. Give prompts of at most {_answers.MAX_PROMPT_TOKENS} "
            "tokens that the target answers, and a new folder"
        )
    run.shards = shards
    if ranks.first:
        store.save(run)


def _calibrate(
    folder: Path, target: Target, prompts: list[list[int]], recipe: Recipe, seconds: float, say: Progress
) -> dict[str, Any] | None:
    """With the drafter as it was saved."""
    try:
        if not prompts:
            raise InputError("every prompt that was held out is too long")
        decoder, clock = Decoder._of(target, Checkpoint(str(folder))), Clock(0)
        many = list(islice(cycle(prompts), 2048)) if recipe.temperature else prompts
        rounds = record(
            decoder,
            many,
            recipe.temperature,
            progress=lambda message: None,
            enough=lambda rounds: rounds >= _CALIBRATION_ROUNDS or (clock() > seconds and rounds >= FEWEST_ROUNDS),
            max_new_tokens=min(recipe.max_new_tokens, 128),
            batch_size=_CALIBRATION_BATCH,
        )
        fitted = calibrate(rounds)
    except InputError as error:
        say(f"The drafter is saved, but not calibrated: {error}. Policy auto calibrates it as it serves.")
        return None
    save_calibration(folder / "calibration.json", fitted.calibrations["scale-bias"], fitted.calibrations["sts"])
    errors = {"ece_before": fitted.mean("before", "ece"), "ece_after": fitted.mean("scale-bias", "ece")}
    return {"rounds": len(rounds), "accepted_length": 1 + float(rounds.accepted.mean()), **errors}


def _revision(recipe: Recipe) -> str:
    """The hub's commit, or for a folder a digest of its files."""
    checkpoint = Checkpoint(recipe.target, recipe.target_revision)
    return f"sha256:{fingerprint(recipe.target)}" if checkpoint.is_local else checkpoint.config_path().parent.name
