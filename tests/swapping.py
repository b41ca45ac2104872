"""What a server with a `drafter_folder` must do in either engine. It starts with the weak drafter."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.operations import texts
from tests.steering import command, eight_users, options
from tests.support import PAIRS, eventually, with_config

GOOD = PAIRS / "qwen3/drafter-markov"


def changed(source, folder, change):
    shutil.copytree(source, folder)
    save_file(change(load_file(source / "model.safetensors")), folder / "model.safetensors")


def scrambled(tensors):
    """Sound, and useless."""
    return tensors | {name: tensors[name].roll(1, 0) for name in ("fc.weight", "markov_head.markov_w2.weight")}


def drafters(parent):
    (folder := parent / "allowed").mkdir()
    shutil.copytree(GOOD, folder / "Good")
    shutil.copytree(GOOD, parent / "outside")
    (folder / "link").symlink_to(parent / "outside")
    changed(GOOD, folder / "worse", scrambled)
    changed(GOOD, folder / "nan", lambda tensors: tensors | {"norm.weight": tensors["norm.weight"] * torch.nan})
    changed(GOOD, folder / "head", lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"] * 2})
    with_config(GOOD, folder / "taps", block_size=3)
    (shutil.copytree(GOOD, folder / "cut") / "model.safetensors").write_bytes(b"\0" * 99)
    return folder


def gauge(server, name):
    return next(sample.value for sample in server.metrics() if sample.name == f"dspark_drafter_{name}")


def drafts_a_round(server, rounds=500):
    """The drafter's accepted tokens in a round, once the requests that were running have ended."""
    for wait in (8 * 40, rounds):
        before = server.counters()
        eventually(lambda: (server.counters() - before)["dspark_rounds_total"] >= wait)  # noqa: B023
    added = server.counters() - before
    drafted = added["dspark_accepted_tokens_total"] - added["dspark_copied_accepted_tokens_total"]
    return drafted / added["dspark_rounds_total"]


REFUSED = {
    "../outside": "no folder within",
    "link": "no folder within",
    "cut": "truncated or damaged",
    "nan": "NaN or infinity",
    "head": "another LM head",
    "taps": "block_size is 3, not 7",
}


def check_swaps(server, plain, parent, capsys):
    with eight_users(server, lambda rows: texts(plain, [(row, {}) for row in rows])):
        weak = drafts_a_round(server)
        assert command(capsys, "set", server, "drafter=Good")[0] == 0
        good = drafts_a_round(server)
        assert good > max(2 * weak, 0.5), "with so few drafts, the rest would compare chance with chance"

        for name, words in REFUSED.items():
            status, said = command(capsys, "set", server, f"drafter={name}", "policy=plain")
            assert (status, words in said) == (2, True), said
        assert command(capsys, "set", server, "drafter=worse", "policy=none")[0] == 2
        assert [options(server)[name] for name in ("drafter", "policy")] == ["Good", "auto"]
        assert (gauge(server, "swaps"), gauge(server, "rollbacks")) == (1, 0)

        assert command(capsys, "set", server, f"drafter={parent / 'allowed/worse'}")[0] == 0
        shutil.rmtree(parent / "allowed/Good")  # going back must need no file
        eventually(lambda: gauge(server, "rollbacks") == 1)
        assert options(server)["drafter"] == "Good"
        eventually(lambda: drafts_a_round(server) > 0.8 * good)
    assert "Rolled back for doing worse: 1." in " ".join(command(capsys, "status", server)[1].split())
    assert server.counters()["dspark_controller_errors_total"] == 0
