"""Requests with all that bears on their tokens, and a chat template that shows all of it."""

import json
import shutil

from dspark_plugin.support.prompts import load_tokenizer, read_prompts, tokens_of
from tests.support import PAIRS

TOOL = {"type": "function", "function": {"name": "add", "description": "Add up", "parameters": {"type": "object"}}}
BARE_TOOL = {"type": "function", "function": {"parameters": {"type": "object"}, "name": "halve"}}
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"b": 2, "a": [7]}'}}
_TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}{{ message.role }}: CONTENT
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


def target_with_template(folder, kind):
    target = shutil.copytree(PAIRS / "qwen3/target", folder)
    tokenizer = load_tokenizer(target)
    tokenizer.chat_template = TEMPLATES[kind]
    tokenizer.save_pretrained(target)
    return target


def check_tokens(target, engine, tokens_of_route):
    """From a batch file, as the engine's chat route."""
    rows = ({"url": "/v1/chat/completions", "body": request} for request in REQUESTS)
    (log := target / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = load_tokenizer(target)
    ours = [tokens_of(tokenizer, prompt, 0, engine) for prompt in read_prompts(log)]
    theirs = [tokens_of_route(request) for request in REQUESTS]
    assert [tokenizer.decode(ids) for ids in ours] == [tokenizer.decode(ids) for ids in theirs]
    assert ours == theirs
    assert len({tuple(ids) for ids in ours}) == len(REQUESTS)
