"""Requests with all that bears on their tokens, and a chat template that shows all of it."""

import json
import shutil

from dspark_plugin.support.prompts import load_tokenizer, read_prompts, tokens_of
from tests.support import PAIRS

TOOL = {"type": "function", "function": {"name": "add", "description": "Add up", "parameters": {"type": "object"}}}
BARE_TOOL = {"type": "function", "function": {"parameters": {"type": "object"}, "name": "halve"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"b": 2, "a": [7]}'}}
_TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}{{ message.role }}: {{ message.reasoning_content or "" }} CONTENT
{% for call in message.tool_calls or () %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{{ message.tool_call_id }}{% endfor %}{% if terse %}tersely {% endif %}
{% if add_generation_prompt %}assistant:{% endif %}"""
TEMPLATES = {
    "text": _TEMPLATE.replace("CONTENT", "{{ message.content }}"),
    "parts": _TEMPLATE.replace(
        "CONTENT",
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}",
    ),
}


def user(content):
    return {"role": "user", "content": content}


_PARTS = [{"type": "text", "text": "count from 7"}, {"type": "text", "text": "by 2"}]
_CALLED = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "9"},
]
REQUESTS = [
    {"messages": [user("count from 7")]},
    {"messages": [{"role": "system", "content": _PARTS}, user(_PARTS)]},
    {"messages": [user("count")], "tools": [TOOL, BARE_TOOL]},
    {"messages": [user("count")], "tools": [TOOL], "tool_choice": "none"},
    {"messages": [user("count"), *_CALLED], "tools": [TOOL]},
    {"messages": [user("count")], "chat_template_kwargs": {"terse": True}},
]
_THOUGHT = "the sum comes first"
_SCHEMA = TOOL["function"]["parameters"]
TOOL_LOOPS = {
    "/v1/chat/completions": {
        "messages": [user("count"), _CALLED[0] | {"reasoning": _THOUGHT}, _CALLED[1]],
        "tools": [TOOL],
    },
    "/v1/responses": {
        "instructions": "be brief",
        "input": [
            user("count"),
            {"type": "reasoning", "id": "r1", "summary": [], "content": [{"type": "reasoning_text", "text": _THOUGHT}]},
            {"type": "function_call", "call_id": "c1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "c1", "output": "9"},
        ],
        "tools": [{"type": "function", **TOOL["function"]}],
    },
    "/v1/messages": {
        "system": _PARTS,
        "messages": [
            user("count"),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": _THOUGHT, "signature": ""},
                    {"type": "tool_use", "id": "c1", "name": "add", "input": {"b": 2}},
                ],
            },
            user([{"type": "tool_result", "tool_use_id": "c1", "content": "9"}, _PARTS[1]]),
        ],
        "tools": [{"name": "add", "description": "Add up", "input_schema": _SCHEMA}],
    },
}
"""By route."""


def target_with_template(folder, kind):
    target = shutil.copytree(PAIRS / "qwen3/target", folder)
    tokenizer = load_tokenizer(target)
    tokenizer.chat_template = TEMPLATES[kind]
    tokenizer.save_pretrained(target)
    return target


def check_tokens(target, engine, server, last_prompt):
    """From a log that does not name the routes. `last_prompt` gives the ids that the server last prefilled."""
    sent = [*(("/v1/chat/completions", request) for request in REQUESTS), *TOOL_LOOPS.items()]
    sent = [(route, request | {"model": server.model["id"]}) for route, request in sent]
    (log := target / "log.jsonl").write_text("\n".join(json.dumps(request) for _, request in sent))
    tokenizer, theirs = load_tokenizer(target), []
    ours = [tokens_of(tokenizer, prompt, 0, engine) for prompt in read_prompts(log)]
    for route, request in sent:
        server.post(route, request | {"max_output_tokens" if "input" in request else "max_tokens": 1})
        theirs.append(last_prompt())
    assert [tokenizer.decode(ids) for ids in ours] == [tokenizer.decode(ids) for ids in theirs]
    assert ours == theirs
    assert len({tuple(ids) for ids in ours}) == len(sent)
    assert _THOUGHT in tokenizer.decode(ours[len(REQUESTS)])
