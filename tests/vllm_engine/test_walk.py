"""The manual's walk from an agent's log to a better drafter in two live replicas, with the tiny target."""

import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from dspark_plugin.cli import main
from dspark_plugin.decoding import Target
from dspark_plugin.support.servers import engine_server
from tests import swapping
from tests.logs import user
from tests.manual import commands
from tests.prompts import reference_prompts
from tests.steering import users
from tests.support import PAIRS, ROOT, eventually, expected
from tests.vllm_engine.test_server import SMALL, WITH_TESTS

PAGE = ROOT / "docs/operating.md"
NAMES = {"$TARGET": PAIRS / "qwen3/target", "$DRAFTER": PAIRS / "qwen3/drafter-weak", "$DSPARK_API_KEY": "key"}


def shown(*start, which=0, **more):
    words = list(commands(PAGE, *start))[which]
    for name, value in (NAMES | more).items():
        words = [word.replace(name, str(value)) for word in words]
    return words[len(start) :]


def agents_log(folder, target):
    """Every tenth request has read a long file. Returns the ids of one such prompt."""
    texts = [row["prompt"] for row in json.loads(reference_prompts(folder / "texts.json", 120).read_text())]
    long_file = [user(" the fox saw a dog ." * 700), {"role": "assistant", "content": "7"}]
    chats = [[*long_file * (number % 10 == 0), user(text)] for number, text in enumerate(texts)]
    chats.append([user([{"type": "image_url", "image_url": {"url": "cat.png"}}])])
    log = "".join(json.dumps({"request": {"messages": chat}}) + "\n" for chat in chats)
    (folder / "requests.jsonl.gz").write_bytes(gzip.compress(log.encode()))
    return target.encode(chats[0], 0)


def test_the_walk(tmp_path, monkeypatch, capsys, steep):
    def run(name, *more, which=0, status=0):
        capsys.readouterr()
        assert main([name, *shown("dspark", name, which=which, **urls), *more]) == status
        said = "".join(reversed(capsys.readouterr()))
        with (tmp_path / "said").open("a") as file:
            file.write(said)
        return said

    def swap(name, status=0):
        assert main(["set", *(f"--url={url}" for url in urls.values()), f"drafter={name}"]) == status

    def gauges(name):
        return [swapping.gauge(replica, name) for replica in replicas]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSPARK_API_KEY", "key")
    target, urls = Target(NAMES["$TARGET"]), {}
    long_prompt = agents_log(tmp_path, target)
    assert len(long_prompt) > 4096
    assert "Skipped 1 of 121 rows" in run("doctor")
    assert "times plain decoding" in run("plan")

    (tmp_path / "drafters").mkdir()
    flags = shown("vllm", "serve")
    config = json.loads(flags.pop())
    config["speculator_options"] |= steep | {"copy": False}  # so that it drafts whatever this machine's speed
    flags += [json.dumps(config), *SMALL, "--max-model-len=4608"]
    rows = [*expected()[:5], {"prompt_ids": long_prompt}]
    answers = [target.answer([row["prompt_ids"]], 40)[0] for row in rows]
    wanted = [target.tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        env = WITH_TESTS | {"DSPARK_CPU": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
        replicas = [stack.enter_context(engine_server("vllm", flags, env=env)) for _ in range(2)]
        assert re.search(r"importing.*loading the weights.*opening", capsys.readouterr().err, re.DOTALL)
        urls |= {f"127.0.0.1:800{number}": replica.url for number, replica in enumerate(replicas)}
        said = run(
            "train", "--steps=60", "--anchors=24", "--max-new-tokens=40", "--answers-per-prompt=1", "--device=cpu"
        )
        assert ("Training on 110 answers" in said, "Left out" in said, "got worse" in said) == (True, False, False)

        for replica in replicas:
            stack.enter_context(users(replica, rows, wanted))
        before = list(pool.map(swapping.drafts_a_round, replicas))
        assert run("set").count("drafter=better") == 2
        after = list(pool.map(swapping.drafts_a_round, replicas))
        assert min(after) > 1.2 * max(before), (before, after)

        swapping.changed(tmp_path / "drafters/better", tmp_path / "drafters/worse", swapping.scrambled)
        swap("worse")
        eventually(lambda: gauges("rollbacks") == [1, 1])
        (tmp_path / "drafters/worse/model.safetensors").write_bytes(b"damaged")
        swap("worse", status=2)
        assert (gauges("swaps"), gauges("on_trial")) == ([2, 2], [0, 0])
        assert run("set", which=1).count("policy=plain") == 2
        capsys.readouterr()
        main(["status", *shown("dspark", "status", **urls)])
        (tmp_path / "status").write_text(said := capsys.readouterr().out)
        assert [len(re.findall(rf"{url} +0 +plain +yes .* 2 +1\n", said + "\n")) for url in urls.values()] == [1, 1]
