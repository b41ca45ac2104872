"""From the ways in which data sets and logs write a message to the Chat API's. Keys that it does not know are kept."""

import json
from typing import Any

from dspark_plugin.support.prompts._kinds import (
    Answer,
    Completion,
    Fields,
    Unusable,
    blocks_in,
    fields_of,
    is_ids,
    objects_in,
    parsed,
)

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation"), "tool"),
}
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text")
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any({*pair} <= value.keys() for pair in (("role", "content"), ("from", "value")))


def message_of(given: Fields) -> Fields:
    fields = {str(key).strip().lower(): value for key, value in given.items()}
    role = next((fields[key] for key in _ROLE_KEYS if fields.get(key)), None)
    content = next((fields[key] for key in _CONTENT_KEYS if fields.get(key) is not None), None)
    calls = parsed(fields.get("tool_calls")) or list(filter(None, [fields.get("function_call")]))
    if not isinstance(role, str) or not (content is not None or calls or "content" in fields):
        raise Unusable("a message needs a 'role' and 'content'")
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise Unusable("'tool_calls' must hold a list of calls")
    role = _ROLES.get(role.strip().lower(), role.strip().lower())
    if role == "tool" and not isinstance(content, str | list | None):
        content = json.dumps(content)
    message = {"role": role, "content": content_of(content)}
    taken = *_ROLE_KEYS, *_CONTENT_KEYS, "tool_calls", "function_call"
    message |= {key: value for key, value in fields_of(fields).items() if key not in taken}
    # Each engine passes on only one of the two names, and which one a template reads is its own affair.
    if isinstance(thought := message.get("reasoning_content", message.get("reasoning")), str):
        message |= {"reasoning": thought, "reasoning_content": thought}
    return message | ({"tool_calls": [_call(number, call) for number, call in enumerate(calls)]} if calls else {})


def tools_of(given: Any) -> list[Fields]:
    if not (isinstance(tools := parsed(given), list) and all(isinstance(tool, dict) for tool in tools)):
        raise Unusable("'tools' must hold a list of functions")
    return [{"type": "function", "function": _function(tool)} for tool in tools]


def _function(tool: Fields) -> Fields:
    function = tool.get("function", tool)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable("a tool or its call has no function with a name")
    return {"parameters" if key == "input_schema" else key: value for key, value in function.items() if key != "type"}


def _call(number: int, call: Fields) -> Fields:
    function = _function(call)
    arguments = function.get("arguments") or function.get("input") or "{}"
    own = {"name": function["name"], "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
    if not isinstance(parsed(own["arguments"].strip()), dict):
        raise Unusable("a tool call's arguments are not a JSON object")
    return {"id": call.get("id") or f"call_{number}", "type": "function", "function": own}


def content_of(content: Any) -> str | list[dict[str, str]]:
    """Several parts stay apart, since engines join them differently."""
    if content is None or isinstance(content, str):
        return content or ""
    listed = content if isinstance(content, list) else [content]
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in listed]
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise Unusable(f"it has a part that is not text ({kind!s:.30})")
    texts = [part["text"] for part in parts]
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


def answer_of(response: Any, *, is_raw_text: bool = False) -> Answer | None:
    """From the reply of any of the three APIs, of a completions route, or from its text alone."""
    content = parsed(response)
    if content is not response and (found := answer_of(content, is_raw_text=is_raw_text)):
        return found
    fields = fields_of(response)
    if inner := objects_in(fields.get("choices"))[:1] or [fields[key] for key in ("body", "message") if key in fields]:
        ids = fields.get("token_ids")
        return ids if is_ids(ids) else answer_of(inner[0], is_raw_text=is_raw_text)
    if is_ids(ids := fields.get("output_ids") or fields.get("token_ids")):
        return ids
    if isinstance(text := fields.get("text", response), str):
        return (Completion(text) if is_raw_text else {"role": "assistant", "content": text}) if text.strip() else None
    blocks = blocks_in(fields.get("output") or fields.get("content") or response)
    try:
        message = message_of({"content": None} | (_from_blocks(blocks) if blocks else fields) | {"role": "assistant"})
    except Unusable:
        return None
    return message if message["content"] or message.keys() & {"tool_calls", "reasoning"} else None


def _from_blocks(blocks: list[Fields]) -> Fields:
    """The items of a Responses reply, or the blocks of an Anthropic one."""

    def text(block: Fields) -> str:
        own = block.get("text") or block.get("thinking") or block.get("content")
        return own if isinstance(own, str) else "".join(map(text, blocks_in(own)))

    calls = [block for block in blocks if block.get("type") in ("function_call", "tool_use")]
    thoughts = [block for block in blocks if block.get("type") in ("reasoning", "thinking")]
    said = "".join(text(block) for block in blocks if block.get("type") in (None, "message", *_TEXT_PARTS))
    return {"content": said, "reasoning": "".join(map(text, thoughts)), "tool_calls": calls}
