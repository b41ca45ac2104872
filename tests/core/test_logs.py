"""Request logs and data sets as prompts."""

import gzip
import json
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from dspark_plugin.cli import main
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import Completion, read_exchanges, read_prompts
from dspark_plugin.support.prompts import _reading as reading
from tests.logs import CALL, TOOL, user

ASKED = [user("Name a river.")]
WITH_SYSTEM = [{"role": "system", "content": "Be brief."}, *ASKED]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(tmp_path, *rows, tail=""):
    (tmp_path / "log.jsonl").write_text(lines(*rows) + tail)
    return list(read_prompts(tmp_path / "log.jsonl"))


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"custom_id": "a", "url": "/v1/chat/completions", "body": {"model": "m", "messages": ASKED}}, ASKED),
        ({"request": {"messages": ASKED}, "response": {"messages": [user("no")]}}, ASKED),
        ({"text": "200 OK", "event": {"Request_Body": json.dumps({"messages": ASKED})}}, ASKED),
        ({"messages": [user([{"type": "input_text", "text": "Name a river."}])]}, ASKED),
        ({"url": "/v1/responses", "body": {"input": ASKED, "instructions": "Be brief."}}, WITH_SYSTEM),
        ({"system": [{"type": "text", "text": "Be brief."}], "messages": ASKED}, WITH_SYSTEM),
        ({"system_prompt": "Be brief.", "question": "Name a river.", "response": "Nile"}, WITH_SYSTEM),
        ({"conversation": [{"From": "Human", "Value": "Name a river."}, {"from": "bard", "value": "Nile"}]}, ASKED),
        ({"instruction": "Name a river.", "input": "", "output": "Nile"}, "Name a river."),
        ({"instruction": "Name a river.", "context": "In Peru."}, "Name a river.\n\nIn Peru."),
        ({"prompt": ASKED, "chosen": [*ASKED, {"role": "assistant", "content": "Nile"}]}, ASKED),
    ],
)
def test_the_ways_that_a_request_is_kept(tmp_path, row, prompt):
    assert read(tmp_path, row) == [prompt]


def test_a_request_to_the_completions_route_gets_no_template(tmp_path):
    (prompt,) = read(tmp_path, {"url": "/v1/completions", "body": {"model": "m", "prompt": "Once"}})
    assert isinstance(prompt, Completion)


def test_tools_calls_and_template_arguments_are_kept(tmp_path):
    messages = [*ASKED, {"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "7"}]
    (chat,) = read(tmp_path, {"messages": messages, "tools": [TOOL], "chat_template_kwargs": {"terse": True}})
    kept = [messages[0], messages[1] | {"content": ""}, messages[2]]
    assert chat == {"messages": kept, "tools": [TOOL], "chat_template_kwargs": {"terse": True}}


def test_a_key_that_is_new_to_us_is_left_to_the_engine_and_one_for_sampling_is_dropped(tmp_path):
    (chat,) = read(tmp_path, {"model": "m", "messages": ASKED, "style": "terse", "max_tokens": 10**9, "stream": True})
    assert (chat.api, chat) == ("chat", {"messages": ASKED, "style": "terse"})


SAID = {"role": "assistant", "content": "Nile"}
WITH_TOOLS = {"messages": ASKED, "tools": [TOOL]}


def _parts(role, *parts):
    return {"role": role, "parts": [dict(zip(("type", "content"), part, strict=True)) for part in parts]}


def _otlp(**attributes):
    pairs = [
        {"key": key.replace("_", ".").replace("gen.ai", "gen_ai"), "value": {"stringValue": json.dumps(value)}}
        for key, value in attributes.items()
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": [{"name": "GET /"}, {"attributes": pairs}]}]}]}


@pytest.mark.parametrize(
    ("rows", "prompt"),
    [
        ([{"type": "TOOL", "input": "x"}, {"type": "generation", "input": WITH_TOOLS, "output": SAID}], WITH_TOOLS),
        ([{"traceId": 1, "input": json.dumps(ASKED), "output": "Nile"}], ASKED),
        (
            [
                {"call_type": "aembedding", "messages": "x"},
                {
                    "call_type": "completion",
                    "messages": ASKED,
                    "optional_params": {"tools": [TOOL], "top_p": 1},
                    "response": {"choices": [{"message": SAID}]},
                },
            ],
            WITH_TOOLS,
        ),
        (
            [
                {
                    "proxy_server_request": json.dumps({"body": WITH_TOOLS}),
                    "response": json.dumps({"content": [{"type": "text", "text": "Nile"}]}),
                }
            ],
            WITH_TOOLS,
        ),
        (
            [
                _otlp(
                    gen_ai_input_messages=[_parts("user", ("text", "Name a river."))],
                    gen_ai_output_messages=[_parts("assistant", ("text", "Nile"))],
                )
            ],
            ASKED,
        ),
        (
            [
                {
                    "attributes": {
                        "gen_ai.prompt.0.role": "user",
                        "gen_ai.prompt.0.content": "Name a river.",
                        "gen_ai.completion.0.content": "Nile",
                    }
                }
            ],
            ASKED,
        ),
        (
            [
                {
                    "body": {"model": "m", "input": ASKED},
                    "response": {"output": [{"type": "message", "content": [{"type": "output_text", "text": "Nile"}]}]},
                }
            ],
            ASKED,
        ),
        ([{"messages": [*ASKED, SAID]}], ASKED),
    ],
    ids=["Langfuse", "its traces", "LiteLLM", "its spend", "OTLP", "numbered", "Responses", "a data set"],
)
def test_a_gateways_record_gives_its_request_and_its_answer(tmp_path, rows, prompt):
    (tmp_path / "log.jsonl").write_text(lines(*rows))
    assert list(read_exchanges(tmp_path / "log.jsonl")) == [(prompt, SAID)]


@pytest.mark.parametrize(
    ("name", "prefix"),
    [("a.jsonl", ""), ("a.jsonl", "[2026-05-01 10:00:00 TP0] "), ("a.txt", "web-1  | 2026-05-01T10:00:00Z ")],
)
def test_sglangs_log_gives_each_request_once(tmp_path, name, prefix):
    def event(kind, rid=None, out=None, **request):
        return prefix + json.dumps({"event": f"request.{kind}", "rid": rid, "obj": request, "out": out})

    events = [
        *(event("received.openai", messages=ASKED), event("received", "a", input_ids=[1, 2])),
        *(event("received.openai", messages=WITH_SYSTEM), event("received", "b", input_ids="[1] ... [3]")),
        event("received", "c", text="Once"),
        *(
            event("finished", "b", input_ids="[1] ... [3]"),
            event("finished", "a", {"output_ids": [7]}, input_ids=[1, 2]),
        ),
    ]
    (tmp_path / name).write_text("\n".join([*[prefix + "Decode batch"] * bool(prefix), *events]))
    assert list(read_exchanges(tmp_path / name)) == [(WITH_SYSTEM, None), ([1, 2], [7]), ("Once", None)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("out.txt", "\x1b[1;36m(EngineCore pid=7)\x1b[0m INFO 05-01 10:00:00 [core.py:9] Loading\n" * 3),
        ("nohup.out", "[2026-05-01 10:00:00] Receive: obj=GenerateReqInput(rid='a', sampling_params={'n': 1})\n" * 3),
        ("access", '10.0.0.1 - - [01/May/2026:10:00:00 +0000] "POST /v1/chat/completions" 200\n' * 3),
        ("server.log", "Banner\nof\nlines\nINFO:     Started server process\n"),
        ("app.jsonl", lines(*[{"text": "2026-05-01 10:00:00 | INFO | started"}] * 3)),
        ("spans.jsonl", lines(*[{"name": "step", "input": json.dumps({"args": [1]})}] * 3)),
        ("metrics", "# HELP a_total A counter\na_total 1\n"),
        ("prompts", "<!DOCTYPE html>\n<title>Sign in</title>\n"),
    ],
)
def test_a_file_that_holds_no_prompts_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"no prompts|no prompt\)"):
        read_prompts(tmp_path / name)


def test_no_request_with_an_image_reaches_an_engine_which_would_fetch_it(tmp_path):
    image = {"type": "image", "source": {"type": "url", "url": "cat.png"}}
    result = {"model": "m", "messages": [user([{"type": "tool_result", "tool_use_id": "a", "content": [image]}])]}
    output = {"model": "m", "input": [{"type": "function_call_output", "output": [{"type": "input_image"}]}]}
    with pytest.raises(InputError, match=r"2 of 2 rows.*not text \(image\).*not text \(input_image\)"):
        read(tmp_path, result, output)


def test_rows_that_cannot_be_used_are_counted_by_cause(tmp_path, capsys):
    image = {"messages": [user([{"type": "image_url", "image_url": {"url": "secret.png"}}])]}
    rows = [*[{"messages": ASKED}] * 5, image, image, {"prompt": " "}, {"url": "/v1/embeddings", "input": "x"}]
    assert read(tmp_path, *rows, tail='{"messages": [{"ro') == [ASKED] * 5
    said = capsys.readouterr()
    for words in (
        "Skipped 5 of 10 rows",
        "line 6 and 1 more",
        "(image_url)",
        "line 8: it is empty",
        "10: it is cut off",
    ):
        assert words in said.err
    assert not said.out
    assert "secret" not in said.err
    with pytest.raises(InputError, match="2 of 3 rows cannot be used"):
        read(tmp_path, rows[0], image, image)


def test_gzip_and_parquet_give_the_same(tmp_path):
    rows = [
        {"messages": ASKED, "domain": "chat"},
        {"messages": [*WITH_SYSTEM[:1], ASKED[0] | {"name": "a"}], "domain": None},
    ]
    (tmp_path / "LOG.JSONL.GZ").write_bytes(gzip.compress(lines(*rows).encode()))
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "part-0")
    for name in ("LOG.JSONL.GZ", "part-0"):
        assert list(read_prompts(tmp_path / name)) == read(tmp_path, *rows)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:10] + b"\7" * 40)
        with pytest.raises(InputError, match="is damaged"):
            read_prompts(tmp_path / name)


def test_a_log_that_is_cut_anywhere_keeps_its_whole_rows(tmp_path):
    whole = lines(*({"prompt": f"Qué {n}"} for n in range(3))).replace("\\u00e9", "é").encode()
    for end in range(whole.rindex(b"{"), len(whole) - 1):
        (tmp_path / "log.jsonl").write_bytes(whole[:end])
        assert list(read_prompts(tmp_path / "log.jsonl")) == ["Qué 0", "Qué 1"]


@pytest.mark.parametrize("name", ["log.jsonl", "log.json"])
def test_memory_does_not_grow_with_the_log(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reading, "_IN_MEMORY_BYTES", 2**16)
    rows = [{"messages": [user(f"{n} " + "word " * 2000)]} for n in range(4000)]
    (tmp_path / name).write_text(lines(*rows) if name.endswith("l") else json.dumps(rows))
    tracemalloc.start()
    prompts = read_prompts(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert prompts[1999] == rows[1999]["messages"]
    assert peak < (tmp_path / name).stat().st_size / 8


def test_prompts_given_as_a_trace_are_named_for_what_they_are_not(tmp_path, capsys):
    read(tmp_path, {"messages": ASKED})
    assert main(["calibrate", "--trace", str(tmp_path / "log.jsonl"), "--out", str(tmp_path / "c.json")]) == 2
    assert "None" not in (said := capsys.readouterr().err)
    assert "is not a 'dspark-trace' file" in said
