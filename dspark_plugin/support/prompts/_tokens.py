"""From a prompt to the ids that a target sees."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from numbers import Integral
from os import PathLike
from typing import Any

from dspark_plugin.support._errors import InputError
from dspark_plugin.support.prompts._chat import template_arguments
from dspark_plugin.support.prompts._kinds import Answer, ApiRequest, Completion
from dspark_plugin.support.prompts._routes import Refused, installed_engine, routes_of


def load_tokenizer(name: str | PathLike[str], revision: str | None = None) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
    except Exception as error:  # Transformers raises a dozen kinds for a wrong or damaged model
        raise cannot_load(name, error) from error
    tokenizer.dspark_revision = revision
    return tokenizer


def cannot_load(name: object, error: Exception) -> InputError:
    return InputError(f"cannot load the target {name}: {str(error).strip().splitlines()[0]}")


def tokens_of(tokenizer: Any, prompt: Any, number: object, engine: str | None = None) -> list[int]:
    """Text and messages go through the chat template. A request goes by that engine's route, or the installed one's.

    `number` names the prompt in errors.
    """
    if not isinstance(prompt, str) and all(isinstance(token, Integral) for token in prompt):
        return [int(token) for token in prompt]
    if isinstance(prompt, ApiRequest) and (engine := engine or installed_engine()):
        return tokens_by_route(
            prompt, number, engine, tokenizer.name_or_path, getattr(tokenizer, "dspark_revision", None)
        )
    if not tokenizer.chat_template or isinstance(prompt, Completion):
        if isinstance(prompt, str):
            return tokenizer.encode(prompt)
        raise InputError(
            f"prompt {number} is a list of messages, but the target has no chat template. Give text or ids"
        )
    if getattr(prompt, "api", "chat") != "chat":
        raise InputError(
            f"prompt {number} is for the route /v1/{prompt.api}, which only an engine converts. Install one"
        )
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        arguments = template_arguments(prompt if isinstance(prompt, ApiRequest) else {"messages": messages})
        return tokenizer.apply_chat_template(**arguments, return_dict=False)
    except Exception as error:  # a template may raise anything
        raise Refused(f"the target's chat template refuses prompt {number}: {error}") from error


def tokens_by_route(
    request: ApiRequest, number: object, engine: str, target: str, revision: str | None = None
) -> list[int]:
    try:
        return routes_of(engine, target, revision).tokens(request)
    except Refused as error:
        raise Refused(f"{engine}'s own route refuses prompt {number}: {error}") from None


def answer_tokens(tokenizer: Any, answer: Answer, stop_tokens: Collection[int]) -> list[int]:
    """As the target would have produced it: the template's text for that turn, up to the token that ends it."""
    if isinstance(answer, list):
        return answer
    if isinstance(answer, str) or not tokenizer.chat_template:
        return tokenizer.encode(answer if isinstance(answer, str) else str(answer["content"]), add_special_tokens=False)
    asked = [{"role": "user", "content": "?"}]
    before = tokens_of(tokenizer, asked, "before a logged answer")
    try:
        arguments = template_arguments({"messages": [*asked, answer], "add_generation_prompt": False})
        whole = tokenizer.apply_chat_template(**arguments, return_dict=False)
    except Exception as error:  # a template may raise anything
        raise Refused(f"the target's chat template refuses a logged answer: {error}") from error
    tokens = whole[_shared([before, whole]) :]
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stop_tokens), None)]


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
