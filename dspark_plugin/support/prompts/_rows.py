"""From a row of a data set, a batch file or a gateway's log to the prompt that it stands for."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from dspark_plugin.support._files import check_depth
from dspark_plugin.support.prompts._limits import MAX_ROW_VALUES, values_in

Fields = dict[str, Any]

_CHATS = ("messages", "conversations", "conversation", "dialog", "chosen")
_TEXTS = ("turns", "prompt", "instruction", "question", "problem", "query", "input", "text")
KEYS = ("prompt_ids", *_CHATS[:2], *_TEXTS[:2], *_CHATS[2:], *_TEXTS[2:])  # the first that a row has wins
_ANSWERS = ("response", "output", "result", "completion", "choices")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("function", "function_response", "observation"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_DEEPEST_REQUEST = 3
_MOST_KEYS = 2**16


class Chat(list[dict[str, Any]]):
    """Messages, with the other keys of a chat request that bear on its tokens."""

    def __init__(self, messages: Iterable[dict[str, Any]], options: Mapping[str, Any]) -> None:
        super().__init__(messages)
        self.options = dict(options)

    def __repr__(self) -> str:
        return f"Chat({list(self)!r}, {self.options!r})"


class Completion(str):
    """Text that was sent to the completions route, and so through no chat template."""

    __slots__ = ()


Prompt = str | list[dict[str, Any]] | list[int]


class Unusable(ValueError):
    """Its message holds none of the row's text, so rows that fail alike are counted together."""


class Empty(Unusable):
    pass


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any({*pair} <= value.keys() for pair in (("role", "content"), ("from", "value")))


def domain_of(row: Any) -> str:
    fields = _fields(row) if isinstance(row, dict) else {}
    return str(fields.get("domain") or fields.get("category") or "").strip().lower()


def prompt_of(row: Any) -> Prompt:
    if isinstance(row, dict) and len(row) > _MOST_KEYS:
        raise Unusable(f"it has over {_MOST_KEYS:,} keys")
    outer = _fields(row if isinstance(row, dict) else {"messages" if isinstance(row, list) else "prompt": row})
    route = str(outer.get("url") or outer.get("endpoint") or outer.get("path") or "").partition("?")[0]
    if route.startswith("/") and not route.rstrip("/").endswith(("completions", "responses", "messages", "generate")):
        raise Unusable("it is no request for text")
    if (fields := _request(outer)) is None:
        if not outer or any(str(key).strip().lower() in KEYS for key in row):
            raise Empty("it is empty")
        raise Unusable(f"a row needs one of prompt, messages or the like; this has {', '.join(outer):.80}")
    value = fields[key := next(key for key in KEYS if key in fields)]
    value = _parsed(value) if key in ("prompt_ids", "turns", *_CHATS) else value
    if key == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]  # later turns follow answers that do not exist yet
    if isinstance(value, list) and value and all(type(token) is int for token in value):
        return value
    if key == "prompt_ids":
        raise Unusable("'prompt_ids' must be a list of whole numbers")
    if isinstance(value, str) and key in _TEXTS:
        if key == "prompt" and (route.endswith("/v1/completions") or (fields is not outer and "model" in fields)):
            return Completion(value)
        more = fields.get("input") or fields.get("context") if key == "instruction" else None
        text = f"{value}\n\n{more}" if isinstance(more, str) else value
        chat = _chat([{"role": "user", "content": text}], outer | fields)
        return chat if isinstance(chat, Chat) or len(chat) > 1 else text
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return _chat(value, outer | fields)
    raise Unusable(f"{key!r} must hold {'text' if key in _TEXTS else 'a list of messages'}")


def _fields(row: Mapping[Any, Any]) -> Fields:
    """Its keys in lower case, less those that hold nothing."""
    pairs = ((str(key).strip().lower(), value) for key, value in row.items())
    return {key: value for key, value in pairs if value not in (None, []) and not _is_blank(value)}


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _parsed(value: Any) -> Any:
    """Tables and some logs hold JSON as text."""
    if not (isinstance(value, str) and value.startswith(("[", "{"))) or values_in(value) > MAX_ROW_VALUES:
        return value
    try:
        check_depth(parsed := json.loads(value))
    except (ValueError, RecursionError):
        return value
    return parsed


def _request(row: Fields) -> Fields | None:
    """The row, or the nearest object within it that holds a prompt. A vague key counts only if nothing better does."""
    level, seen = [row], []
    for _ in range(_DEEPEST_REQUEST + 1):
        if found := next((each for each in level if each.keys() & {*KEYS[:5]}), None):
            return found
        seen += level
        inner = (_parsed(value) for each in level for key, value in each.items() if not key.startswith(_ANSWERS))
        level = [_fields(value) for value in inner if isinstance(value, dict) and len(value) <= _MOST_KEYS]
    return next((each for each in seen if any(not isinstance(each.get(key, {}), dict) for key in KEYS)), None)


def _chat(listed: list[dict[str, Any]], fields: Fields) -> list[dict[str, Any]]:
    """An answer at the end is what is to be generated, unless the request was to go on with it."""
    messages = list(map(_message, listed))
    system = next((fields[key] for key in ("system", "system_prompt", "instructions") if key in fields), None)
    if system is not None and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": _content(system)})
    extra = _fields(fields["extra_body"]) if isinstance(fields.get("extra_body"), dict) else {}
    options = _options(extra | fields)
    while messages and messages[-1]["role"] == "assistant" and not options.get("continue_final_message"):
        messages.pop()
    if not any(message["role"] != "system" for message in messages):
        raise Unusable("no message is from the user")
    if not any(message["content"] or "tool_calls" in message for message in messages if message["role"] != "system"):
        raise Empty("it is empty")
    return Chat(messages, options) if options else messages


def _options(fields: Fields) -> Fields:
    options: Fields = {}
    if tools := _parsed(fields.get("tools") or fields.get("functions")):
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise Unusable("'tools' must hold a list of functions")
        options["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
        options |= {"tool_choice": fields["tool_choice"]} if "tool_choice" in fields else {}
    if given := _parsed(fields.get("chat_template_kwargs")):
        if not isinstance(given, dict):
            raise Unusable("'chat_template_kwargs' must hold an object")
        options["chat_template_kwargs"] = given
    options |= {"reasoning_effort": fields["reasoning_effort"]} if "reasoning_effort" in fields else {}
    goes_on = fields.get("continue_final_message") is True
    return options | ({"continue_final_message": True, "add_generation_prompt": False} if goes_on else {})


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function", tool)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable("a tool or its call has no function with a name")
    return {"parameters" if key == "input_schema" else key: value for key, value in function.items() if key != "type"}


def _message(given: dict[str, Any]) -> dict[str, Any]:
    fields = {str(key).strip().lower(): value for key, value in given.items()}
    role = next((fields[key] for key in ("role", "from", "speaker") if fields.get(key)), None)
    content = next((fields[key] for key in ("content", "value", "text") if fields.get(key) is not None), None)
    calls = _parsed(fields.get("tool_calls")) or list(filter(None, [fields.get("function_call")]))
    if not isinstance(role, str) or not (content is not None or calls or "content" in fields):
        raise Unusable("a message needs a 'role' and 'content'")
    role = role.strip().lower()
    message = {"role": _ROLES.get(role, role), "content": _content(content)}
    message |= {key: fields[key] for key in ("name", "tool_call_id", "reasoning_content") if fields.get(key)}
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise Unusable("'tool_calls' must hold a list of calls")
    return message | ({"tool_calls": [_call(number, call) for number, call in enumerate(calls)]} if calls else {})


def _call(number: int, call: dict[str, Any]) -> dict[str, Any]:
    function = _function(call)
    arguments = function.get("arguments") or "{}"
    own = {"name": function["name"], "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
    if not isinstance(_parsed(own["arguments"].strip()), dict):
        raise Unusable("a tool call's arguments are not a JSON object")
    return {"id": call.get("id") or f"call_{number}", "type": "function", "function": own}


def _content(content: Any) -> str | list[dict[str, str]]:
    """Several parts stay apart, since engines join them differently."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in _as_list(content)]
    for part in parts:
        kind = part.get("type", "text") if isinstance(part, dict) else None
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise Unusable(f"it has a part that is not text ({kind!s:.30})")
    texts = [part["text"] for part in parts]
    return [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
