"""Real text to measure a drafter on: the target's own greedy answers."""

import math
from collections.abc import Sequence

import torch

from dspark_plugin.decoding import Prompt, Target
from dspark_plugin.support.prompts import PROMPTS, spread
from dspark_plugin.support.reports import progress

_MAX_PROMPTS, _BATCH, _NEW_TOKENS = 16, 8, 96
_FOREIGN = 0.8  # of the surprise at tokens drawn blindly
_PLACEHOLDER = "PLACEHOLDER"


def answered(target: Target, prompts: Sequence[Prompt]) -> list[tuple[list[int], list[int]]]:
    """Prompts with their answers, less those that end at once."""
    prompts = prompts or _default_prompts(target)
    chosen = [target.encode(prompts[at], at + 1) for at in spread(len(prompts), _MAX_PROMPTS)]
    progress(f"Answering {len(chosen)} prompts with the target")
    batches = (chosen[first : first + _BATCH] for first in range(0, len(chosen), _BATCH))
    answers = [answer for batch in batches for answer in target.answer(batch, _NEW_TOKENS)]
    return [(prompt, answer) for prompt, answer in zip(chosen, answers, strict=True) if len(answer) > 1]


def _default_prompts(target: Target) -> list[str]:
    """A narrow model babbles at the demo's prompts, which no drafter follows. It can write ones that it knows."""
    tokenizer, texts, opening = target.tokenizer, [text for _, text in PROMPTS], ""
    if tokenizer.chat_template:
        chat = tokenizer.apply_chat_template([{"role": "user", "content": _PLACEHOLDER}], tokenize=False)
        opening = chat.partition(_PLACEHOLDER)[0]
    start, sample = (tokenizer.encode(text, add_special_tokens=False) for text in (opening, " ".join(texts[2:])))
    if not start or _surprise(target, start, sample) < _FOREIGN * math.log(target.config.vocab_size):
        return texts
    progress("The default prompts mean nothing to this target, so it writes its own")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        written = target.answer([start] * _MAX_PROMPTS, 32, temperature=1.0)
    special = set(tokenizer.all_special_ids) | tokenizer.added_tokens_decoder.keys()
    turns = [tokens[: next((at for at, token in enumerate(tokens) if token in special), None)] for tokens in written]
    return [text for text in map(tokenizer.decode, turns) if text.strip()] or texts


@torch.inference_mode()
def _surprise(target: Target, start: list[int], tokens: list[int]) -> float:
    ids = torch.tensor([start + tokens], device=target.model.device)
    logits = target.model(input_ids=ids).logits[0, len(start) - 1 : -1]
    return float(torch.nn.functional.cross_entropy(logits.float(), ids[0, len(start) :]))
