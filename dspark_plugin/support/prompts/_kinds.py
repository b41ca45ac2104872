"""What a prompt can be, and what the readers of rows share."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from dspark_plugin.support._files import check_depth
from dspark_plugin.support.prompts._limits import MAX_ROW_VALUES, values_in

MOST_KEYS = 2**16
Fields = dict[str, Any]
Api = Literal["chat", "responses", "messages"]
"""OpenAI's Chat Completions and Responses, and Anthropic's Messages."""


class ApiRequest(dict[str, Any]):
    """The body of a request that holds more than turns of plain text. An engine's own code turns it into tokens."""

    def __init__(self, api: Api, body: Mapping[str, Any]) -> None:
        super().__init__(body)
        self.api = api


class Completion(str):
    """Text that was sent to the completions route, and so through no chat template."""

    __slots__ = ()


Prompt = str | list[dict[str, Any]] | list[int] | ApiRequest
Answer = dict[str, Any] | list[int] | Completion
"""An assistant's message, or the very ids or text that the model produced."""


class Exchange(NamedTuple):
    prompt: Prompt
    answer: Answer | None = None


class Unusable(ValueError):
    """Its message holds none of the row's text, so rows that fail alike are counted together."""


class Empty(Unusable):
    """Such rows do not count against a file, as long as it has some prompts."""


def fields_of(row: Any) -> Fields:
    """Its keys in lower case, less those that hold nothing. Only an object has any."""
    pairs = ((str(key).strip().lower(), value) for key, value in (row.items() if isinstance(row, dict) else ()))
    return {key: value for key, value in pairs if value not in (None, [], {}) and not _is_blank(value)}


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def parsed(value: Any) -> Any:
    """Tables and some logs hold JSON as text."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))) or values_in(value) > MAX_ROW_VALUES:
        return value
    try:
        check_depth(content := json.loads(value))
    except (ValueError, RecursionError):
        return value
    return content


def objects_in(value: Any) -> list[Fields]:
    """Of a list, which may be JSON in text."""
    return blocks_in(parsed(value))


def blocks_in(content: Any) -> list[Fields]:
    """Of a message's content, whose text stays text even if it is JSON."""
    return [each for each in content if isinstance(each, dict)] if isinstance(content, list) else []


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)
