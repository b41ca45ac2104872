"""From a prompt to the ids that a target sees."""

from collections.abc import Sequence
from itertools import takewhile
from numbers import Integral
from os import PathLike
from typing import Any

from dspark_plugin.support._errors import InputError
from dspark_plugin.support.prompts._chat import installed_engine, template_arguments
from dspark_plugin.support.prompts._rows import Completion


def load_tokenizer(name: str | PathLike[str], revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, revision=revision)
    except Exception as error:  # Transformers raises a dozen kinds for a wrong or damaged model
        raise cannot_load(name, error) from error


def cannot_load(name: object, error: Exception) -> InputError:
    return InputError(f"cannot load the target {name}: {str(error).strip().splitlines()[0]}")


def tokens_of(tokenizer: Any, prompt: Any, number: object, engine: str | None = None) -> list[int]:
    """Text and messages go through the chat template, as in that engine or the installed one.

    `number` names the prompt in errors.
    """
    if not isinstance(prompt, str) and all(isinstance(token, Integral) for token in prompt):
        return [int(token) for token in prompt]
    if not tokenizer.chat_template or isinstance(prompt, Completion):
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        raise InputError(
            f"prompt {number} is a list of messages, but the target has no chat template. Give text or ids"
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        arguments = template_arguments(messages, str(tokenizer.chat_template), engine or installed_engine())
        return tokenizer.apply_chat_template(**arguments, return_dict=False)
    except Exception as error:  # a template may raise anything
        raise InputError(f"the target's chat template refuses prompt {number}: {error}") from error


def lengthened(ids: list[int], length: int, text: Sequence[int], start: int) -> list[int]:
    """A prompt that is shorter than `length` gets a stretch of `text` in front, from `start` and round again."""
    return [*(text[at % len(text)] for at in range(start, start + length - len(ids))), *ids]


def filler(prompts: Sequence[list[int]]) -> list[int]:
    """Their text, without the chat template around each. Shown many turns with no answer, a model gives none either."""
    start, end = (_shared([ids[::way] for ids in prompts]) for way in (1, -1))
    return [token for ids in prompts for token in ids[start : len(ids) - end]] or prompts[0]


def _shared(prompts: Sequence[list[int]]) -> int:
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False)))


def all_lengthened(prompts: Sequence[list[int]], length: int) -> list[list[int]]:
    """Each with a stretch of the others."""
    text = filler(prompts)
    return [lengthened(ids, length, text, at * len(text) // len(prompts) + 1) for at, ids in enumerate(prompts)]
