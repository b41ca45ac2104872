"""What an engine's chat route hands to the chat template. The two differ in how they join parts and order keys."""

import functools
import importlib.util
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_LOOPS_OVER_PARTS = re.compile(r"\bfor\s+\w+\s+in\s+(\w+(\.content|\[['\"]content['\"]\])|content)\s*[-|%]")
_MEDIA = re.compile("image|audio|video|vision")
_ALWAYS = ("name", "description", "parameters")
_IF_GIVEN = ("strict", "defer_loading")
_NOT_FOR_THE_TEMPLATE = re.compile("self|chat_template|tokenize.*|padding|truncation|max_length|return_.*")


@functools.cache
def installed_engine() -> str:
    return "sglang" if importlib.util.find_spec("sglang") and not importlib.util.find_spec("vllm") else "vllm"


def template_arguments(prompt: Sequence[Mapping[str, Any]], template: str, engine: str) -> dict[str, Any]:
    """For `apply_chat_template`."""
    options = getattr(prompt, "options", {})
    takes_parts = bool(_LOOPS_OVER_PARTS.search(template) or (engine == "sglang" and _MEDIA.search(template)))
    goes_on = options.get("continue_final_message", False)
    # A log's arguments may shape the text, and may not replace the template or what is done with its text.
    given = {
        key: value
        for key, value in options.get("chat_template_kwargs", {}).items()
        if not _NOT_FOR_THE_TEMPLATE.fullmatch(key)
    }
    effort = {"reasoning_effort": options["reasoning_effort"]} if "reasoning_effort" in options else {}
    return {
        "add_generation_prompt": not goes_on,
        "continue_final_message": goes_on,
        **effort,
        **given,
        "conversation": [_message(message, template, engine, takes_parts=takes_parts) for message in prompt],
        "tools": _tools(options, engine),
    }


def _message(given: Mapping[str, Any], template: str, engine: str, *, takes_parts: bool) -> dict[str, Any]:
    message, content = dict(given), given.get("content")
    if message.get("role") == "developer" and "developer" not in template:
        message["role"] = "system"
    if isinstance(content, list) and not takes_parts:
        message["content"] = ("\n" if engine == "vllm" else " ").join(part["text"] for part in content)
    if "reasoning_content" in message:
        message["reasoning"] = message["reasoning_content"]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
    return message


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"]
    return function | {"arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}


def _tools(options: Mapping[str, Any], engine: str) -> list[dict[str, Any]] | None:
    functions, choice = [tool["function"] for tool in options.get("tools", ())], options.get("tool_choice")
    if engine == "sglang" and (choice == "none" or isinstance(choice, dict)):
        chosen = choice.get("function", {}).get("name") if isinstance(choice, dict) else None
        functions = [function for function in functions if function["name"] == chosen]

    def as_sent(function: dict[str, Any]) -> dict[str, Any]:
        known = [*_ALWAYS, *(key for key in _IF_GIVEN if function.get(key) is not None)]
        order = [key for key in function if key in known] + ["description"] if engine == "sglang" else []
        return {key: function.get(key) for key in [*order, *known]}

    return [{"type": "function", "function": as_sent(function)} for function in functions] or None
