"""Request logs and data sets as prompts."""

import gzip
import json
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet

from dspark_plugin.cli import main
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import Completion, read_prompts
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
    assert chat.options == {"tools": [TOOL], "chat_template_kwargs": {"terse": True}}
    assert chat == [messages[0], messages[1] | {"content": ""}, messages[2]]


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
