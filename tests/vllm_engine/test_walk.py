"""The manual's walk from a log to a better drafter, with the tiny pair."""

import gzip
import json
import re

from dspark_plugin.cli import main
from dspark_plugin.support.servers import engine_server
from tests.logs import user
from tests.manual import commands
from tests.prompts import reference_prompts
from tests.support import PAIRS, ROOT, expected
from tests.vllm_engine.test_server import SMALL, WITH_TESTS, complete_all

PAGE = ROOT / "docs/operating.md"
NAMES = {"$TARGET": PAIRS / "qwen3/target", "$DRAFTER": PAIRS / "qwen3/drafter-markov", "$DSPARK_API_KEY": "key"}


def shown(*start, **more):
    (words,) = commands(PAGE, *start)
    for name, value in (NAMES | more).items():
        words = [word.replace(name, str(value)) for word in words]
    return words[len(start) :]


def test_the_walk(tmp_path, monkeypatch, capsys):
    def run(name, *more, url=""):
        capsys.readouterr()
        assert main([name, *shown("dspark", name, **{"127.0.0.1:8000": url}), *more]) == 0
        said = "".join(reversed(capsys.readouterr()))
        with (tmp_path / "said").open("a") as file:
            file.write(said)
        return said

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSPARK_API_KEY", "key")
    texts = [row["prompt"] for row in json.loads(reference_prompts(tmp_path / "texts.json", 60).read_text())]
    image = [{"type": "image_url", "image_url": {"url": "cat.png"}}]
    log = "".join(json.dumps({"request": {"messages": [user(text)]}}) + "\n" for text in [*texts, image])
    (tmp_path / "requests.jsonl.gz").write_bytes(gzip.compress(log.encode()))

    assert "Skipped 1 of 61 rows" in run("doctor")
    assert "times plain decoding" in run("plan")
    env = WITH_TESTS | {"DSPARK_CPU": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    with engine_server("vllm", [*shown("vllm", "serve"), *SMALL], env=env) as server:
        assert re.search(r"importing.*loading the weights.*timing steps.*opening", capsys.readouterr().err, re.DOTALL)
        assert complete_all(server, expected()) == [row["output_ids"] for row in expected()]
        assert "under policy auto" in run("status", url=server.url)
        assert "policy=plain" in run("set", url=server.url)
        proposed = server.counters()["dspark_proposed_tokens_total"]
        said = run("train", "--steps=8", "--anchors=16", "--max-new-tokens=32", "--device=cpu", url=server.url)
        assert server.counters()["dspark_proposed_tokens_total"] == proposed
    assert "held-out prompts" in said
    assert "108 answers, from a pool of 54 prompts" in said
    assert (tmp_path / "better/model.safetensors").exists()
