"""What a chat template is given where no engine converts a request: for turns of text, or if none is installed."""

import json
import re
from collections.abc import Mapping
from typing import Any

_NOT_FOR_THE_TEMPLATE = re.compile("self|chat_template|tokenize.*|padding|truncation|max_length|return_.*")


def without_overrides(request: Mapping[str, Any]) -> dict[str, Any]:
    """A log's arguments may shape the text, and may not replace the template or what is done with its text."""
    given = request.get("chat_template_kwargs", {})
    kept = {key: value for key, value in given.items() if not _NOT_FOR_THE_TEMPLATE.fullmatch(key)}
    return {**request, "chat_template_kwargs": kept} if given else dict(request)


def template_arguments(request: Mapping[str, Any]) -> dict[str, Any]:
    """For `apply_chat_template`, from the body of a chat request."""
    named = ("tools", "documents", "reasoning_effort", "add_generation_prompt", "continue_final_message")
    return {
        "add_generation_prompt": True,
        **{key: request[key] for key in named if key in request},
        **without_overrides(request).get("chat_template_kwargs", {}),
        "conversation": list(map(_message, request["messages"])),
    }


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    message = dict(given)
    if isinstance(parts := message.get("content"), list):
        message["content"] = "\n".join(part["text"] for part in parts)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
    return message


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"]
    return function | {"arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
