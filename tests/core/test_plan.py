"""`dspark plan`, and `dspark profile` as a converter."""

import json

import numpy as np
import pytest

from dspark_plugin.cli import main
from dspark_plugin.commands import plan as planning
from dspark_plugin.commands.plan._workload import replayed, synthetic
from dspark_plugin.priced import MACHINES, with_target
from dspark_plugin.runtime.serving._recording import open_trace
from dspark_plugin.scheduler.confidence._trace import Trace, load_recording, load_trace, plain_line
from dspark_plugin.support._errors import InputError
from tests.support import ROOT, write_json

ROOFLINE = ROOT / "sps_profiles/qwen3-8b_roofline_h100-sxm.json"
TABLE = {"sample_batch_tokens": [8, 16, 32], "sample_steps_per_sec": [100, 80, 50], "max_batch_tokens": 32}


def dspark(capsys, *arguments):
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def test_json_has_every_policy_at_every_concurrency(tmp_path, capsys):
    status, out, _ = dspark(
        capsys, "plan", "--sps", write_json(tmp_path / "t.json", TABLE), "--concurrency", "64, 1", "--json"
    )
    report = json.loads(out)
    rates = {(row["policy"], row["concurrency"]): row["tokens_per_s"] for row in report["rows"]}
    policies = ["plain", *(f"fixed-{n}" for n in range(1, 8)), "threshold", "early-stop", "auto", "oracle"]
    policies += ["tree-15", "tree-31", "auto-trees"]
    assert (status, report["simulated"]) == (0, True)
    assert list(rates) == [(policy, concurrency) for concurrency in (1, 64) for policy in policies]
    assert rates["fixed-7", 1] == pytest.approx(4.727 * 100, rel=0.03)
    # Past the table's end, on its last slope, less the share that the draft pass is assumed to take.
    assert rates["plain", 64] == pytest.approx(64 / (0.02 + 32 * 0.0075 / 16 - 0.0015))
    assert rates["auto", 64] >= 0.98 * rates["oracle", 64] > rates["fixed-7", 64]
    assert all(phrase in " ".join(report["assumptions"]) for phrase in ("no draft cost", "last slope", "synthetic"))


def test_it_prints_a_table_and_draws_the_frontier(tmp_path, capsys):
    flags = "--concurrency", "256", "--accepted-length", "1.2", "--out", tmp_path / "frontier.PNG"
    status, out, _ = dspark(capsys, "plan", "--sps", ROOFLINE, *flags)
    assert status == 0
    assert out.startswith("This is a simulation")
    assert all(phrase in out for phrase in ("not a measurement", "tokens/s at concurrency", "auto stops drafting"))
    assert (tmp_path / "frontier.PNG").read_bytes().startswith(b"\x89PNG")


def test_trees_come_where_tokens_are_cheap_and_not_where_they_are_dear(tmp_path, capsys):
    for table, gains in ((ROOFLINE, True), (write_json(tmp_path / "t.json", TABLE), False)):
        rows = json.loads(dspark(capsys, "plan", "--sps", table, "--concurrency", 1, "--json")[1])["rows"]
        rates = {row["policy"]: row["tokens_per_s"] for row in rows}
        assert (rates["tree-15"] > rates["fixed-7"]) == (rates["auto-trees"] > 1.05 * rates["auto"]) == gains
        assert rates["auto-trees"] > 0.98 * max(rates["tree-15"], rates["tree-31"], rates["auto"])


DENSE = {"hidden_size": 4096, "num_hidden_layers": 36, "intermediate_size": 12288, "vocab_size": 151936}
DENSE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
SPARSE = {"hidden_size": 7168, "num_hidden_layers": 61, "intermediate_size": 18432, "vocab_size": 129280}
SPARSE |= {"num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
SPARSE |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "n_routed_experts": 256, "num_experts_per_tok": 8}
SPARSE |= {"moe_intermediate_size": 2048, "n_shared_experts": 1, "first_k_dense_replace": 3}
SPARSE |= {"quantization_config": {"quant_method": "fp8"}}


@pytest.mark.parametrize(("name", "config"), [("h100", DENSE), ("sparse", SPARSE)])
def test_the_config_of_a_stated_machines_target_gives_that_machines_prices(name, config):
    stated = MACHINES[name]
    modelled = with_target(stated, config, context=1024)
    for rows in (1, 32, 512):
        work = {"rows": rows, "kv_tokens": 4096, "pairs": 1024 * rows}
        wanted = stated.pass_seconds(stated.target, **work)
        assert modelled.pass_seconds(modelled.target, **work) == pytest.approx(wanted, rel=0.05)


def test_it_plans_for_a_targets_own_config(tmp_path, capsys):
    def planned(config, *flags):
        flags = "--target", write_json(tmp_path / "config.json", config).parent, "--concurrency", 1, "--json", *flags
        report = json.loads(dspark(capsys, "plan", *flags)[1])
        return {row["policy"]: row for row in report["rows"]}, report["assumptions"][0]

    (dense, about), (sparse, about_sparse) = planned({"text_config": DENSE}), planned(SPARSE, "--gpu", "H100")
    assert ("8.19 billion" in about, "NOT FIT" in about) == (True, False)
    assert all(words in about_sparse for words in ("671 billion", "a token uses 37.", "NOT FIT"))
    assert 140 < dense["plain"]["tokens_per_s"] < 170
    assert dense["fixed-7"]["speed_up"] > 1.8 * sparse["fixed-7"]["speed_up"]
    write_json(tmp_path / "config.json", {"model_type": "other"})
    assert "no 'hidden_size'" in dspark(capsys, "plan", "--target", tmp_path)[2]


def recorded(path, rounds=6000):
    """Of an overconfident head, with blocks cut at random."""
    workload, rng = synthetic(3.0, 5, overconfidence=2), np.random.default_rng(0)
    lengths = rng.integers(0, 6, rounds)
    accepted = np.minimum((rng.random((rounds, 5)) < workload.chances[:rounds]).cumprod(axis=1).sum(axis=1), lengths)
    open_trace(path, 5)
    with path.open("a") as file:
        file.write(Trace(workload.logits[:rounds], lengths, accepted, np.ones(rounds, int)).lines())
    return path


def test_a_trace_is_replayed_at_its_true_acceptance(tmp_path, capsys):
    path = recorded(tmp_path / "t.jsonl")
    assert replayed(load_trace(path)).accepted_length == pytest.approx(3.0, abs=0.1)
    rows = json.loads(dspark(capsys, "plan", "--sps", ROOFLINE, "--trace", path, "--concurrency", 4, "--json")[1])[
        "rows"
    ]
    assert {row["policy"]: row["accepted_length"] for row in rows}["fixed-5"] == pytest.approx(3.0, abs=0.1)


def test_text_on_which_the_server_stopped_drafting_counts_by_its_plain_rounds(tmp_path):
    """Half of the tokens were easy, and drafted for. The rest were hard, and one step in fifty was a probe."""

    def step(number, logit, accepted):
        return Trace(np.full((4, 5), logit), np.full(4, 5), np.full(4, accepted), np.zeros(4, int)).lines(number)

    easy = "".join(step(number, 6.0, 5) for number in range(500))
    for plain_steps, wanted in ((0, 5.45), (49, 1.72)):
        hard = "".join(step(500 + number, -6.0, 0) + plain_line(0, 4, 9) * plain_steps for number in range(60))
        (tmp_path / "t.jsonl").write_text(easy + hard)
        assert planning.recorded(load_recording(tmp_path / "t.jsonl")).accepted_length == pytest.approx(
            wanted, abs=0.06
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, encoding):
    wanted = load_trace(path := recorded(tmp_path / "t.jsonl", 20))
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").replace("logits", "Logits").encode(encoding))
    np.testing.assert_equal(vars(load_trace(path)), vars(wanted))


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_trace_loads_or_names_the_line(tmp_path, seed):
    rng, raw = np.random.default_rng(seed), bytearray(recorded(tmp_path / "t.jsonl", 4).read_bytes())
    raw[rng.integers(len(raw))] = rng.choice(list(b'9-"[}\n e\xff'))
    (tmp_path / "t.jsonl").write_bytes(raw)
    try:
        trace, message = load_trace(tmp_path / "t.jsonl"), "t.jsonl"
        assert np.isfinite(trace.logits).all()
        assert (trace.accepted <= trace.verify_lens).all()
    except InputError as error:
        message = str(error)
    assert "t.jsonl" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "--sps", "absent.json"], "cannot read"),
        (["plan", "--sps", ROOFLINE, "--concurrency", "1,x"], "'x' is not a whole number"),
        (["plan", "--sps", ROOFLINE, "--concurrency", "0"], "from 1 to 4096"),
        (["plan", "--sps", ROOFLINE, "--accepted-length", "nan"], "above 1 and below 8"),
        (["plan", "--sps", ROOFLINE, "--min-user-tokens-per-s", "-1"], "greater than 0"),
        (["plan", "--sps", ROOFLINE, "--trace", ROOFLINE], "line 1"),
        (["plan", "--sps", ROOFLINE, "--out", "frontier.txt"], "png, svg, pdf"),
        (["plan", "--sps", ROOFLINE, "--out", "absent/frontier.png"], "cannot write"),
        (["profile", "--target", "t"], "--target and --drafter"),
        (["profile", "--sps", ROOFLINE], "--out FILE or --json"),
        (["profile", "--sps", ROOFLINE, "--format", "sglang-tokens", "--json"], "is a model"),
    ],
)
def test_unusable_input_exits_2_with_the_cause(arguments, message, capsys):
    status, out, error = dspark(capsys, *arguments)
    assert (status, out) == (2, "")
    assert message in error
