"""The target's own answers to the prompts: from the log, from Transformers or from a server."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from dspark_plugin.commands.train._batches import runs
from dspark_plugin.commands.train._prompts import SHARD, Tokenised
from dspark_plugin.commands.train._ranks import Ranks
from dspark_plugin.commands.train._recipe import Recipe
from dspark_plugin.commands.train._store import Clock, Corpus, Run, Store, Text
from dspark_plugin.commands.train._teacher import Teacher
from dspark_plugin.decoding import Target
from dspark_plugin.support import InputError
from dspark_plugin.support.reports import Heartbeat
from dspark_plugin.support.servers import FIRST_SECONDS, Http

_TOKENS_AT_ONCE, _TOKENS_AT_ONCE_IN_A_HURRY = 2**16, 2**13
_HURRY_SECONDS = 120
"""With less time than this, batches of long prompts are small, so that the first is answered before it is up."""
_SHARE_OF_TIME = 0.4
_LEAST_REQUEST_SECONDS, _REQUEST_SECONDS = 10, 900
_FEWEST_TOKENS = 16
"""The first batch's answers get so many, however late it is."""

Answerer = Callable[[list[list[int]], int, Callable[[], float]], list[list[int]]]
"""From prompts, a seed, and the seconds that are left. An answer for which there was no time is short or empty."""


def shard(
    number: int, prompts: Tokenised, answer: Answerer, seed: int, seconds_left: Callable[[], float]
) -> list[Text]:
    """An answer needs two tokens to teach anything."""
    halfway = seconds_left() / 2
    texts = prompts.shard(number, lambda: seconds_left() < halfway)
    unanswered = [prompt for prompt, logged in texts if not logged]
    own_seed = (seed + 1) * 1_000_003 % 2**31 + number * SHARD
    answers = iter(answer(unanswered, own_seed, seconds_left) if unanswered else [])
    answered = ((prompt, logged or next(answers)) for prompt, logged in texts)
    return [(prompt, tokens) for prompt, tokens in answered if len(tokens) > 1]


def local(teacher: Teacher, recipe: Recipe) -> Answerer:
    has_answered = False

    def answer(prompts: list[list[int]], seed: int, seconds_left: Callable[[], float]) -> list[list[int]]:
        nonlocal has_answered

        def is_time_up(tokens: int) -> bool:
            return seconds_left() < 0 and (has_answered or tokens >= _FEWEST_TOKENS)

        torch.manual_seed(seed)
        in_a_hurry = seconds_left() < _HURRY_SECONDS
        sizes = [(len(prompt), 0 if in_a_hurry else recipe.max_new_tokens) for prompt in prompts]
        answers: list[list[int]] = []
        for run in runs(sizes, most_tokens=_TOKENS_AT_ONCE_IN_A_HURRY if in_a_hurry else _TOKENS_AT_ONCE, slack=32):
            answers += teacher.answer(prompts[run], recipe.max_new_tokens, recipe.temperature, is_time_up)
            has_answered = has_answered or any(len(each) > 1 for each in answers)
        return answers

    return answer


def remote(url: str, target: Target, recipe: Recipe) -> Answerer:
    """Prompts go as ids, so that the chat template is the one that training sees."""
    with (http := Http(url)).reply("/v1/models", seconds=FIRST_SECONDS) as reply:
        served = {str(each.get(key)): each for each in reply["data"] for key in ("root", "id")}
        model = (
            _adapter_among(served, recipe.lora, http) if recipe.lora else served.get(recipe.target, reply["data"][0])
        )
        name, longest = str(model["id"]), int(model.get("max_model_len") or target.max_length)
        gives_ids = model.get("owned_by") in ("vllm", "sglang")
    stop = target.tokenizer.eos_token_id

    def one(prompt: list[int], seed: int, seconds: float) -> list[int]:
        if (room := min(recipe.max_new_tokens, longest - len(prompt) - 2)) < 2:
            return []
        body = {"model": name, "prompt": prompt, "max_tokens": room, "temperature": recipe.temperature, "seed": seed}
        body |= {"return_token_ids": True, "skip_special_tokens": False} if gives_ids else {}
        with http.reply("/v1/completions", body, seconds=min(seconds, _REQUEST_SECONDS)) as reply:
            choice = reply["choices"][0]
            if not (tokens := list(map(int, choice.get("token_ids") or ()))):
                tokens = target.tokenizer.encode(choice["text"], add_special_tokens=False)
                tokens += [stop] * (
                    choice.get("finish_reason") == "stop" and stop is not None and tokens[-1:] != [stop]
                )
        if not all(0 <= token < target.config.vocab_size for token in tokens):
            raise InputError(f"{http.url} answers with tokens that {recipe.target} lacks. Serve that same model there")
        return tokens

    def answer(prompts: list[list[int]], seed: int, seconds_left: Callable[[], float]) -> list[list[int]]:
        def in_time(prompt: list[int], own_seed: int) -> list[int]:
            try:
                return one(prompt, own_seed, max(seconds_left(), _LEAST_REQUEST_SECONDS))
            except InputError:
                if seconds_left() > 0:
                    raise
                return []

        with ThreadPoolExecutor(SHARD) as pool:
            return list(pool.map(in_time, prompts, range(seed, seed + len(prompts))))

    return answer


def _adapter_among(served: dict[str, Any], adapter: str, http: Http) -> Any:
    """The server may have it at another path, so the last part of its name decides."""
    for name, model in served.items():
        if model.get("parent") and Path(name).name == Path(adapter).name:
            return model
    raise InputError(f"{http.url} serves no adapter called {Path(adapter).name}. Serve it there, or leave out --url")


def gather(
    run: Run, store: Store, ranks: Ranks, clock: Clock, prompts: Tokenised, answer: Answerer, say: Heartbeat
) -> None:
    """Until each prompt has its answers, or the steps could use no more, or the time for it is up."""
    recipe, there = run.recipe, set(store.shards())
    answers = min(prompts.answers_wanted, (recipe.steps or math.inf) * recipe.batch_size)
    wanted, seconds = math.ceil(answers / SHARD), _SHARE_OF_TIME * 60 * (recipe.minutes or math.inf)
    say(f"Gathering up to {answers:,} answers", doing="gathering answers")
    ranks.meet()
    if ranks.first:
        store.save(run)
    for number in range(ranks.rank, wanted, ranks.size):
        if number >= ranks.size and clock() > seconds:
            break
        if number not in there:
            store.add_shard(number, texts := shard(number, prompts, answer, recipe.seed, lambda: seconds - clock()))
            pool = f"from a pool of {len(prompts.rows)} prompts"
            say(f"Answered part {number + 1} of {wanted}: {len(texts)} answers, {pool}")
            if ranks.first:
                store.save(run.model_copy(update={"seconds": clock()}))
    if prompts.left_out:
        say(f"Left out {len(prompts.left_out):,} prompts. The first: {next(iter(prompts.left_out.values()))}")
    ranks.meet()
    shards, run.seconds = ranks.agreed((store.shards(), clock()))
    if not len(Corpus(store, shards)):
        raise InputError(
            "no prompt got an answer of two tokens or more in the time that there was. Give prompts that fit the "
            "target and that it answers, or more --minutes, and a new folder"
        )
    run.shards = shards
    if ranks.first:
        store.save(run)
