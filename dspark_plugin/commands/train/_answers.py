"""The target's own answers to the prompts, from Transformers or from a server."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from dspark_plugin.commands.train._batches import runs
from dspark_plugin.commands.train._ranks import Ranks
from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.commands.train._store import Clock, Corpus, Run, Store, Text
from dspark_plugin.commands.train._teacher import Teacher
from dspark_plugin.decoding import Prompt, Target
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import View
from dspark_plugin.support.servers import FIRST_SECONDS, Http

SHARD = 128  # prompts
MAX_PROMPT_TOKENS = 4096
_SHARDS_PER_GROUP = 8
GROUP = SHARD * _SHARDS_PER_GROUP
"""Prompts that are sorted together, so that those of a like length share a batch."""
_TOKENS_AT_ONCE = 2**16
_SHARE_OF_TIME = 0.4
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 256

Answerer = Callable[[list[list[int]], int], list[list[int]]]
"""From prompts and a seed."""


def split(prompts: Sequence[Prompt], seed: int) -> tuple[Sequence[Prompt], Sequence[Prompt]]:
    """Prompts to train on, and others to calibrate on. Under ten different ones cannot spare any."""
    order = np.random.default_rng(seed).permutation(len(prompts))
    digests = np.fromiter((hash(repr(prompt)) for prompt in prompts), np.int64, len(prompts))[order]
    different = digests[np.sort(np.unique(digests, return_index=True)[1])]
    held_out = np.isin(
        digests, different[len(different) - min(int(_HELD_OUT_SHARE * len(different)), _MOST_HELD_OUT) :]
    )

    def only(places: NDArray[np.integer]) -> Sequence[Prompt]:
        return View(len(places), lambda at: prompts[places[at]])

    return only(order[~held_out]), only(order[held_out][:GROUP])


def answers_wanted(recipe: Recipe, prompts: int) -> int:
    return prompts * (recipe.answers_per_prompt if recipe.temperature else 1)


def usable(target: Target, prompts: Sequence[Prompt]) -> list[list[int]]:
    """Their tokens, less those of prompts that are too long."""
    longest = min(MAX_PROMPT_TOKENS, target.max_length // 2)
    encoded = (target.encode(prompt, f"{prompt!r:.40}", fit=False) for prompt in prompts)
    return [ids for ids in encoded if len(ids) <= longest]


def shard(number: int, prompts: Sequence[Prompt], target: Target, answer: Answerer, recipe: Recipe) -> list[Text]:
    """The prompts come round once for each answer that is wanted. An answer needs two tokens to teach anything."""
    (group, place), seed = divmod(number, _SHARDS_PER_GROUP), recipe.seed
    places = range(answers_wanted(recipe, len(prompts)))[group * GROUP : (group + 1) * GROUP]
    together, shards = (
        sorted(usable(target, [prompts[at % len(prompts)] for at in places]), key=len),
        math.ceil(len(places) / SHARD),
    )
    # Middling lengths come first, since a short run may see only a few shards.
    place = (3 * place + 3 if shards == _SHARDS_PER_GROUP else place + shards // 2) % shards
    size = math.ceil(len(together) / shards)
    chosen = together[place * size : (place + 1) * size]
    answers = answer(chosen, (seed + 1) * 1_000_003 % 2**31 + number * SHARD) if chosen else []
    return [(prompt, tokens) for prompt, tokens in zip(chosen, answers, strict=True) if len(tokens) > 1]


def local(teacher: Teacher, recipe: Recipe) -> Answerer:
    def answer(prompts: list[list[int]], seed: int) -> list[list[int]]:
        torch.manual_seed(seed)
        sizes = [(len(prompt), recipe.max_new_tokens) for prompt in prompts]
        batches = (prompts[run] for run in runs(sizes, most_tokens=_TOKENS_AT_ONCE, slack=32))
        answers = (teacher.answer(batch, recipe.max_new_tokens, recipe.temperature) for batch in batches)
        return [tokens for batch in answers for tokens in batch]

    return answer


def remote(url: str, target: Target, recipe: Recipe) -> Answerer:
    """Prompts go as ids, so that the chat template is the one that training sees."""
    with (http := Http(url)).reply("/v1/models", seconds=FIRST_SECONDS) as reply:
        model = next((each for each in reply["data"] if each["id"] == recipe.target), reply["data"][0])
        name, longest = str(model["id"]), int(model.get("max_model_len") or target.max_length)
        gives_ids = model.get("owned_by") in ("vllm", "sglang")
    stop = target.tokenizer.eos_token_id

    def one(prompt: list[int], seed: int) -> list[int]:
        if (room := min(recipe.max_new_tokens, longest - len(prompt) - 2)) < 2:
            return []
        body = {"model": name, "prompt": prompt, "max_tokens": room, "temperature": recipe.temperature, "seed": seed}
        body |= {"return_token_ids": True, "skip_special_tokens": False} if gives_ids else {}
        with http.reply("/v1/completions", body) as reply:
            choice = reply["choices"][0]
            if not (tokens := list(map(int, choice.get("token_ids") or ()))):
                tokens = target.tokenizer.encode(choice["text"], add_special_tokens=False)
                tokens += [stop] * (
                    choice.get("finish_reason") == "stop" and stop is not None and tokens[-1:] != [stop]
                )
        if not all(0 <= token < target.config.vocab_size for token in tokens):
            raise InputError(f"{http.url} answers with tokens that {recipe.target} lacks. Serve that same model there")
        return tokens

    def answer(prompts: list[list[int]], seed: int) -> list[list[int]]:
        with ThreadPoolExecutor(SHARD) as pool:
            return list(pool.map(one, prompts, range(seed, seed + len(prompts))))

    return answer


def gather(
    run: Run,
    store: Store,
    ranks: Ranks,
    clock: Clock,
    make: Callable[[int], list[Text]],
    prompts: int,
    say: Callable[[str], None],
) -> None:
    """Until each prompt has its answers, or the steps could use no more, or the time for it is up."""
    recipe, there = run.recipe, set(store.shards())
    answers = min(answers_wanted(recipe, prompts), (recipe.steps or math.inf) * recipe.batch_size)
    wanted, seconds = math.ceil(answers / SHARD), _SHARE_OF_TIME * 60 * (recipe.minutes or math.inf)
    ranks.meet()
    if ranks.first:
        store.save(run)
    for number in range(ranks.rank, wanted, ranks.size):
        if number >= ranks.size and clock() > seconds:
            break
        if number not in there:
            store.add_shard(number, texts := make(number))
            say(f"Answered part {number + 1} of {wanted}: {len(texts)} answers, from a pool of {prompts} prompts")
            if ranks.first:
                store.save(run.model_copy(update={"seconds": clock()}))
    ranks.meet()
    shards, run.seconds = ranks.agreed((store.shards(), clock()))
    if not len(Corpus(store, shards)):
        raise InputError(
            f"no prompt got an answer of two tokens or more. Give prompts of at most {MAX_PROMPT_TOKENS} "
            "tokens that the target answers, and a new folder"
        )
    run.shards = shards
    if ranks.first:
        store.save(run)
