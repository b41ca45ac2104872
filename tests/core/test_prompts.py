import random

import pytest

from dspark_plugin.support._errors import InputError
from dspark_plugin.support.prompts._reading import read_prompts

TEXTS = ["Add 2, then 3.", "Qué tal?"]
FILES = {
    "p.txt": "Add 2, then 3.\n\nQué tal?\n",
    "p.jsonl": '{"prompt": "Add 2, then 3."}\n\n{"Turns": ["Qué tal?", "More"], "domain": "chat"}\n',
    "p.json": '[\n  {"prompt": "Add 2, then 3."},\n  "Qué tal?"\n]',
    "no-suffix": '{"prompt": "Add 2, then 3."}\n{"prompt": "Qué tal?"}',
    "p.csv": 'id,Prompt\n1,"Add 2, then 3."\n,\n2,Qué tal?\n',
    "semicolons.csv": "My prompts\n\nid;prompt\n1;Add 2, then 3.\n2;Qué tal?\n",
    "fenced.csv": '```csv\nprompt\n"Add 2, then 3."\nQué tal?\n```\n',
    "p.tsv": "prompt\tid\nAdd 2, then 3.\t1\nQué tal?\t2\n",
}


def read(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return list(read_prompts(tmp_path / name))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_prompts(tmp_path, name, encoding, newline):
    assert read(tmp_path, name, FILES[name].replace("\n", newline), encoding) == TEXTS


def test_ids_win_and_a_final_answer_is_dropped(tmp_path):
    rows = """{"prompt": "x", "prompt_ids": [1, 2]}
{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}
{"messages": [{"role": "user", "content": "Hi"}]}
[{"role": "user", "content": "Hi"}]"""
    assert read(tmp_path, "p.jsonl", rows) == [[1, 2], *[[{"role": "user", "content": "Hi"}]] * 3]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": "b",}\n{b}\n', "2 of 3 rows.*line 2.* not valid JSON"),
        ("p.jsonl", '\n\n{"topic": "b"}', "line 3: a row needs one of prompt.*this has topic"),
        ("p.jsonl", '{"prompt_ids": [1.5]}', "whole numbers"),
        ("p.jsonl", '{"prompt": 7}', "must hold text"),
        ("p.jsonl", '{"prompt": ""}', "no prompts"),
        ("p.jsonl", '{"messages": [{"role": "user"}]}', "'content'"),
        ("p.json", "[" * 200_000, "nested too deeply"),
        ("p.csv", "a,b\n1,2", "no header"),
        ("p.csv", "prompt\nAdd 2, then 3", "line 2: more cells"),
        ("p.csv", 'prompt\n"open', "Check the quotes"),
        ("p.txt", "\n \n", "no prompts"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text)


def test_another_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 3: this is not UTF-8"):
        read(tmp_path, "p.txt", FILES["p.txt"], "cp1252")


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name):
    rng, results = random.Random(0), []
    for _ in range(200):
        at = rng.randrange(len(FILES[name]))
        text = (
            FILES[name][:at]
            + rng.choice(['"', "\n", ",", "[", "}", "\0", "null", "7"])
            + FILES[name][at + rng.randrange(9) :]
        )
        try:
            results.append(all(read(tmp_path, name, text)))
        except InputError as error:
            results.append(name in str(error))
    assert all(results)
