"""From a row of a data set, a batch file or a log to the prompt that it stands for, and any answer that it holds."""

import re
from collections.abc import Iterator
from typing import Any

from dspark_plugin.support.prompts._kinds import (
    MOST_KEYS,
    Api,
    ApiRequest,
    Completion,
    Empty,
    Exchange,
    Fields,
    Prompt,
    Unusable,
    blocks_in,
    fields_of,
    is_ids,
    objects_in,
    parsed,
)
from dspark_plugin.support.prompts._messages import answer_of, content_of, is_message, message_of, tools_of

_CHATS = ("messages", "conversations", "conversation", "dialog", "chosen")
_TEXTS = ("turns", "prompt", "instruction", "question", "problem", "query", "input", "text")
KEYS = ("prompt_ids", *_CHATS[:2], *_TEXTS[:2], *_CHATS[2:], *_TEXTS[2:])  # the first that a row has wins
LOG_LINE = re.compile(
    r"(\x1b\[[\d;]*m ?|\([\w ]+ pid=\d+\) ?|[\w./-]+ +\| |\[pod/\S+\] )*"
    r"(\[?(\d{4}[-/]\d\d[-/]\d\d|\w{3} +\d\d?)[ T]\d\d:\d\d:\d\d"
    r"|\[?(INFO|DEBUG|WARN|WARNING|ERROR)(\]|:| +[\d\[])|time=|[\d.]{7,15} - \S+ \[)"
)
"""What a logger puts first: a time, a level or a client's address, perhaps after the name of a process."""
_ANSWERS = ("response", "output", "result", "completion", "choices", "answer")
_SYSTEM_KEYS = ("system", "system_prompt", "instructions")
_DEEPEST_REQUEST = 3
_OF_THE_ANSWER_OR_THE_LOG = re.compile(
    "model|n|seed|stop.*|stream.*|max_.*tokens|min_.*|temperature|top_.*|.*_penalty|logprobs|logit_bias|store"
    "|background|truncat.*|kv_transfer_params"
    "|user|metadata|id|.*_id|.*time.*|usage|domain|category|url|endpoint|path|method|chat_template|return_.*"
)
"""These keys of a request cannot change its prompt, and an engine could refuse the values that a log has for them."""
_COLUMNS_OF_A_REQUEST = re.compile(
    "tool.*|functions|chat_template_kwargs|reasoning_effort|continue_final_message|extra_body"
)
"""A data set's other columns are about its rows."""
_MEDIA = re.compile("image|audio|video|file|document")
_ANTHROPIC_BLOCKS = {"tool_use", "tool_result", "thinking", "redacted_thinking"}


def domain_of(row: Any) -> str:
    fields = fields_of(row)
    return str(fields.get("domain") or fields.get("category") or "").strip().lower()


def exchange_of(row: Any) -> Exchange:
    if isinstance(row, dict) and len(row) > MOST_KEYS:
        raise Unusable(f"it has over {MOST_KEYS:,} keys")
    outer = fields_of(row if isinstance(row, dict) else {"messages" if isinstance(row, list) else "prompt": row})
    route = str(outer.get("url") or outer.get("endpoint") or outer.get("path") or "").partition("?")[0].rstrip("/")
    if route.startswith("/") and not route.endswith(("completions", "responses", "messages", "generate")):
        raise Unusable("it is no request for text")
    if (fields := _request(outer)) is None:
        if not outer or any(str(key).strip().lower() in KEYS for key in row):
            raise Empty("it is empty")
        raise Unusable(f"a row needs one of prompt, messages or the like; this has {', '.join(outer):.80}")
    prompt, answer = _prompt(fields, outer, route)
    is_raw_text = isinstance(prompt, Completion) or is_ids(prompt)
    replies = [outer] if "choices" in outer else [value for key, value in outer.items() if key.startswith(_ANSWERS)]
    answers = (answer_of(reply, is_raw_text=is_raw_text) for reply in replies)
    return Exchange(prompt, answer or next(filter(None, answers), None))


def _prompt(fields: Fields, outer: Fields, route: str) -> Exchange:
    value = fields[key := next(key for key in KEYS if key in fields)]
    if key in ("prompt_ids", "turns", *_CHATS) or any(map(is_message, objects_in(value)[:1])):
        value = parsed(value)
    if key == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]  # later turns follow answers that do not exist yet
    if is_ids(value):
        return Exchange(value)
    if key == "prompt_ids":
        raise Unusable("'prompt_ids' must be a list of whole numbers")
    is_request = key in ("messages", "input") and ("model" in fields or route.startswith("/") or fields is not outer)
    body = _body(fields if is_request else {}, outer | fields, key)
    if isinstance(value, str) and key in _TEXTS:
        if key == "prompt" and (route.endswith("/v1/completions") or (fields is not outer and "model" in fields)):
            return Exchange(Completion(value))
        if key in ("input", "text") and (isinstance(parsed(value), dict) or LOG_LINE.match(value)):
            raise Unusable(f"its {key!r} holds a function's arguments or a line of a log, and no prompt")
        more = fields.get("input") or fields.get("context") if key == "instruction" else None
        text = f"{value}\n\n{more}" if isinstance(more, str) else value
        listed = [{"role": "user", "content": text}]
    elif isinstance(value, list) and all(isinstance(message, dict) for message in value):
        listed = value
    else:
        raise Unusable(f"{key!r} must hold {'text' if key in _TEXTS else 'a list of messages'}")
    api = _api(route, key, listed, body, is_request=is_request)
    if api != "chat" and not _is_plain(listed, body):
        return Exchange(_in_its_own_api(api, listed, body))
    prompt, answer = _chat(listed, body)
    return Exchange(text if isinstance(value, str) and prompt == listed else prompt, answer)


def _request(row: Fields) -> Fields | None:
    """The row, or the nearest object within it that holds a prompt. A vague key counts only if nothing better does."""
    level, seen = [row], []
    for _ in range(_DEEPEST_REQUEST + 1):
        if found := next((each for each in level if each.keys() & {*KEYS[:5]}), None):
            return found
        seen += level
        inner = (parsed(value) for each in level for key, value in each.items() if not key.startswith(_ANSWERS))
        level = [fields_of(value) for value in inner if isinstance(value, dict) and len(value) <= MOST_KEYS]
    return next((each for each in seen if any(not isinstance(each.get(key, {}), dict) for key in KEYS)), None)


def _body(request: Fields, row: Fields, key: str) -> Fields:
    """All else that may bear on the tokens. What an engine does with each key is left to that engine."""
    body = {name: value for name, value in row.items() if name in _SYSTEM_KEYS or _COLUMNS_OF_A_REQUEST.fullmatch(name)}
    body |= {name: value for name, value in request.items() if name != key and not name.startswith(_ANSWERS)}
    body |= {name: request[name] for name in ("response_format", "output_config") if name in request}
    if "previous_response_id" in body:
        raise Unusable("it goes on from an earlier response, which it does not hold")
    body = fields_of(parsed(body.pop("extra_body", None))) | body
    if "chat_template_kwargs" in body and not isinstance(parsed(body["chat_template_kwargs"]), dict):
        raise Unusable("'chat_template_kwargs' must hold an object")
    return {
        name: value if name in _SYSTEM_KEYS else parsed(value)
        for name, value in body.items()
        if not _OF_THE_ANSWER_OR_THE_LOG.fullmatch(name)
    }


def _api(route: str, key: str, listed: list[Fields], body: Fields, *, is_request: bool) -> Api:
    if route.endswith("responses") or any("role" not in item and "type" in item for item in listed):
        return "responses"
    blocks = {str(block.get("type")) for each in listed for block in blocks_in(each.get("content"))}
    has_schema = any("input_schema" in tool for tool in objects_in(body.get("tools")))
    has_calls = any("tool_calls" in each for each in listed)
    if (
        route.endswith("messages")
        or blocks & _ANTHROPIC_BLOCKS
        or (is_request and not has_calls and (has_schema or "system" in body))
    ):
        return "messages"
    return "responses" if key == "input" and is_request else "chat"


def _is_plain(messages: list[Fields], body: Fields) -> bool:
    """Turns of text alone give the same tokens by every route, so no engine is started for them."""

    def is_text(content: Any) -> bool:
        parts = content if isinstance(content, list) else []
        return isinstance(content, str) or (len(parts) == 1 and "text" in str(fields_of(parts[0]).get("type")))

    are_turns = all(
        fields_of(each).keys() <= {"role", "content"} and each.get("role") in ("system", "user", "assistant")
        for each in messages
    )
    contents = (*(each.get("content") or "" for each in messages), *body.values())
    return are_turns and body.keys() <= {*_SYSTEM_KEYS} and all(map(is_text, contents))


def _in_its_own_api(api: Api, listed: list[Fields], body: Fields) -> ApiRequest:
    """An engine would fetch an image from its address, so no such request reaches it."""
    if kind := next(filter(_MEDIA.search, _types_of_parts([*listed, *blocks_in(body.get("system"))])), None):
        raise Unusable(f"it has a part that is not text ({kind:.30})")
    return ApiRequest(api, body | {"input" if api == "responses" else "messages": listed})


def _types_of_parts(parts: list[Fields]) -> Iterator[str]:
    for part in parts:
        yield str(part.get("type") or " ".join(map(str, part)))
        for key in ("content", "output"):
            yield from _types_of_parts(blocks_in(part.get(key)))


def _chat(listed: list[Fields], body: Fields) -> Exchange:
    """An answer at the end is what is to be generated, unless the request was to go on with it."""
    messages, answer = list(map(message_of, listed)), None
    systems = [body.pop(key) for key in _SYSTEM_KEYS if key in body]
    if systems and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": content_of(systems[0])})
    if tools := body.pop("functions", None) or body.get("tools"):
        body["tools"] = tools_of(body.get("tools") or tools)
    if body.get("continue_final_message") is True:
        body["add_generation_prompt"] = False
    while messages and messages[-1]["role"] == "assistant" and body.get("continue_final_message") is not True:
        answer = messages.pop()
    if not any(message["role"] != "system" for message in messages):
        raise Unusable("no message is from the user")
    if not any(message["content"] or "tool_calls" in message for message in messages if message["role"] != "system"):
        raise Empty("it is empty")
    prompt: Prompt = messages if _is_plain(messages, body) else ApiRequest("chat", body | {"messages": messages})
    return Exchange(prompt, answer)
