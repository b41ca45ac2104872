"""Steering an SGLang server."""

import httpx
import pytest

from dspark_plugin.support import CONTROL_ROUTE
from tests import copying, logs, steering, swapping
from tests.sglang_engine.servers import GREEDY, note, server, speculation
from tests.support import expected

key, folder = steering.key, steering.folder


@pytest.fixture(scope="module")
def plain():
    with server() as running:
        yield running


@pytest.fixture(scope="module")
def sglang(steep, folder):
    flags = speculation(**steep, policy="plain", control=True, trace_folder=folder)
    with server(*flags, f"--api-key={steering.KEY}") as running:
        yield running


def test_every_policy_under_load(sglang, plain, capsys):
    steering.check_every_policy_under_load(sglang, plain, capsys)


def test_a_bad_value_or_a_wrong_key_changes_nothing(sglang, folder, capsys):
    steering.check_refusals(sglang, folder, capsys)
    assert "needs a restart" in steering.command(capsys, "set", sglang, "policy=cap-accept")[1]


def test_a_trace_starts_and_stops(sglang, folder, capsys):
    steering.check_a_trace_starts_and_stops(sglang, folder, capsys)


def test_a_request_opts_out(sglang, plain):
    steering.check_a_request_opts_out(sglang, plain, "custom_params")


def test_under_whole_blocks_a_request_opts_out_and_only_returned_tokens_count():
    with server(*speculation(), env={"SGLANG_RAGGED_VERIFY_MODE": "static"}) as sglang:
        assert "whole blocks" in sglang.startup_line
        row, out = expected()[0], {"custom_params": {"dspark": False}}
        for more in ({}, {"temperature": 0.01}):
            declined, drafted = sglang.outputs([row["prompt_ids"]] * 2, [GREEDY | more | out, GREEDY])
            assert declined["output_ids"] == drafted["output_ids"] == row["output_ids"]
            assert declined["meta_info"]["spec_verify_ct"] == len(row["output_ids"]) - 1
            assert drafted["meta_info"]["spec_verify_ct"] == len(row["accepted_drafts_per_round"])
        with sglang.counted() as count:
            sglang.generate([row["prompt_ids"]], GREEDY | out)
        assert (count["plain_rounds"], count["proposed_tokens"]) == (count["rounds"], 0)
        params = GREEDY | {"stop_token_ids": [copying.FULL_STOP]}
        copying.check_only_returned_tokens_count(lambda prompts: sglang.generate(prompts, params), sglang.counted)


def test_where_there_is_an_admin_key_only_that_steers(steep):
    with server(*speculation(**steep, control=True), "--api-key=users", f"--admin-api-key={steering.KEY}") as sglang:
        headers = {"Authorization": "Bearer users"}
        reply = httpx.post(sglang.url + CONTROL_ROUTE, json={"policy": "plain"}, headers=headers, trust_env=False)
        assert (reply.status_code, steering.options(sglang)["policy"]) == (401, "auto")


def note_prompts():
    from sglang.srt.managers.scheduler import Scheduler

    handle = Scheduler.handle_generate_request
    Scheduler.handle_generate_request = lambda self, request, *rest, **more: (
        note("prompt", ids=list(request.input_ids)),
        handle(self, request, *rest, **more),
    )[1]


@pytest.mark.parametrize("kind", logs.TEMPLATES)
def test_a_logged_request_gives_the_tokens_of_its_route_and_there_is_no_route_unasked(kind, tmp_path, capsys):
    target = logs.target_with_template(tmp_path / "t", kind)
    with server(
        *speculation(), "--context-length=1024", target=target, spies=[note_prompts], env={"DSPARK_CPU": "1"}
    ) as sglang:
        logs.check_tokens(target, "sglang", sglang, lambda: sglang.notes("prompt")[-1]["ids"])
        steering.check_no_route(sglang, capsys)


@pytest.mark.parametrize("flag", ["--tp-size=2", "--attention-backend=triton"], ids=["two ranks", "one length"])
def test_every_policy_in_another_set_up(flag, plain, steep, capsys):
    with server(*speculation(**steep, control=True), flag) as sglang:
        assert ("one verify length" in sglang.startup_line) == ("triton" in flag)
        steering.check_every_policy_under_load(sglang, plain, capsys)
        steering.check_a_request_opts_out(sglang, plain, "custom_params")


@pytest.mark.parametrize("flag", ["--tp-size=1", "--tp-size=2"])
def test_a_drafter_is_swapped_under_load(flag, plain, steep, tmp_path, capsys):
    options = speculation("weak", **steep, control=True, drafter_folder=swapping.drafters(tmp_path), tree=False)
    with server(*options, flag) as sglang:
        swapping.check_swaps(sglang, plain, tmp_path, capsys)
