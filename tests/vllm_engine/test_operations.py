"""One server under `auto` beside a plain one: requests of every kind, the audit, and Prometheus."""

import pytest
from transformers import AutoTokenizer

from dspark_plugin.support.servers._process import engine_server
from tests import operations
from tests.commands import trained_through
from tests.prometheus import check_dashboard_and_rules, needs_prometheus
from tests.support import CLEAN_ENV, PAIRS
from tests.vllm_engine.engines import counted, engine, speculation
from tests.vllm_engine.test_server import SMALL, serve

TARGET = PAIRS / "qwen3/target"


@pytest.fixture(scope="module")
def plain():
    with engine_server("vllm", [str(TARGET), *SMALL], env=CLEAN_ENV | {"DSPARK_CPU": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("trace") / "rounds.jsonl"


@pytest.fixture(scope="module")
def vllm(steep, trace):
    with serve(TARGET, speculation(options=steep | {"trace": str(trace)}), *SMALL) as server:
        yield server


def test_a_trace_that_is_rotated_under_load_loses_no_round(vllm, trace):
    """It comes first, while the trace is empty."""
    operations.check_trace_rotation(vllm, trace)


@needs_prometheus
def test_the_dashboard_and_the_rules(vllm):
    check_dashboard_and_rules(vllm, lambda: operations.texts(vllm, operations.WITH_REPEATS))


def test_schemas_stop_strings_and_several_choices(vllm, plain):
    operations.check_schemas_stop_strings_and_several_choices(vllm, plain)


def test_penalties(vllm, plain):
    requests, wanted = operations.penalised(plain)
    assert operations.with_trimmed_blocks(vllm, requests) == wanted


def test_logprobs(vllm, plain):
    operations.check_logprobs(vllm, plain)


def test_sampled_choices(vllm):
    operations.check_sampled_choices(vllm, AutoTokenizer.from_pretrained(TARGET).decode)


def test_length_limits(vllm, plain):
    found, wanted = operations.check_length_limits(vllm, plain)
    assert (found["choices"], found["usage"]) == (wanted["choices"], wanted["usage"])


def test_cancelled_streams(vllm, plain):
    operations.check_cancelled_streams(vllm, plain)


def test_the_audit_passes(vllm, plain, capsys):
    operations.check_audit_passes(vllm, plain, capsys)


def test_the_audit_of_a_server_that_verifies_no_draft_is_inconclusive(plain, capsys):
    operations.check_audit_is_inconclusive(plain, plain, capsys)
    with serve(TARGET, speculation(options={"policy": "plain"}), *SMALL) as server:
        operations.check_audit_is_inconclusive(server, plain, capsys)


def test_a_drafter_trained_on_its_answers_is_served_with_no_plugin(plain, tmp_path):
    (drafter, rounds), rows = trained_through(plain, tmp_path), operations.ROWS
    with engine(speculation(model=str(drafter)), env={"DSPARK_PLUGIN": "off"}) as stock, counted() as count:
        assert stock.generate([row["prompt_ids"] for row in rows]) == [row["output_ids"] for row in rows]
    assert (count["rounds"], count["vllm:spec_decode_num_drafts"]) == (0, sum(rounds))
