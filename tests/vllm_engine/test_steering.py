"""Steering `vllm serve`."""

import json
import re

import pytest

from dspark_plugin.support.servers import engine_server
from tests import logs, steering, swapping
from tests.support import PAIRS, with_config
from tests.vllm_engine.engines import speculation
from tests.vllm_engine.test_server import SMALL, WITH_TESTS, serve

TARGET = PAIRS / "qwen3/target"
EAGER = WITH_TESTS | {"DSPARK_CPU": "1"}


key, folder = steering.key, steering.folder

AGENTS = "--enable-auto-tool-choice", "--tool-call-parser=hermes", "--enable-log-requests", "--max-model-len=1024"
LOGGING = {"VLLM_LOGGING_LEVEL": "DEBUG"}  # it shows each prompt's ids


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return logs.target_with_template(tmp_path_factory.mktemp("model") / "t", "text")


@pytest.fixture(scope="module")
def plain(target):
    with engine_server("vllm", [str(target), *SMALL, *AGENTS], env=EAGER | LOGGING) as server:
        yield server


@pytest.fixture(scope="module")
def vllm(steep, folder):
    spec = speculation(options=steep | {"policy": "plain", "control": True, "trace_folder": str(folder)})
    with serve(TARGET, spec, *SMALL, f"--api-key={steering.KEY}", env=WITH_TESTS) as server:
        yield server


def test_every_policy_under_load(vllm, plain, capsys):
    steering.check_every_policy_under_load(vllm, plain, capsys)


def test_a_bad_value_or_a_wrong_key_changes_nothing(vllm, folder, capsys):
    steering.check_refusals(vllm, folder, capsys)


def test_a_trace_starts_and_stops(vllm, folder, capsys):
    steering.check_a_trace_starts_and_stops(vllm, folder, capsys)


def test_a_request_opts_out(vllm, plain):
    steering.check_a_request_opts_out(vllm, plain, "vllm_xargs")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_drafter_is_swapped_under_load(ranks, plain, steep, tmp_path, capsys):
    spec = speculation("weak", options=steep | {"control": True, "drafter_folder": str(swapping.drafters(tmp_path))})
    with serve(TARGET, spec, *SMALL, f"--tensor-parallel-size={ranks}", env=WITH_TESTS) as server:
        swapping.check_swaps(server, plain, tmp_path, capsys)


def last_prompt(server):
    return lambda: json.loads(re.findall(r"prompt_token_ids: (\[[\d, ]*\])", server.log())[-1])


@pytest.mark.every_release
def test_a_logged_request_gives_the_tokens_of_its_route(plain, target):
    logs.check_tokens(target, "vllm", plain, last_prompt(plain))


def test_so_it_does_where_the_template_takes_parts_and_a_launch_without_control_has_no_route(tmp_path, steep, capsys):
    target = logs.target_with_template(tmp_path / "t", "parts")
    with serve(target, speculation(options=steep), *SMALL, *AGENTS, env=EAGER | LOGGING) as server:
        logs.check_tokens(target, "vllm", server, last_prompt(server))
        steering.check_no_route(server, capsys)


@pytest.mark.parametrize("flag", ["--tensor-parallel-size=2", "--enable-lora"], ids=["two ranks", "one length"])
def test_every_policy_in_another_set_up(flag, plain, steep, capsys):
    with serve(TARGET, speculation(options=steep | {"control": True}), *SMALL, flag, env=WITH_TESTS) as server:
        steering.check_every_policy_under_load(server, plain, capsys)
        steering.check_a_request_opts_out(server, plain, "vllm_xargs")


def test_data_parallel_ranks_that_step_together_change_together(plain, steep, tmp_path, capsys):
    """vLLM makes them so for any config that names experts. Real ones would be slow on a CPU."""
    target, spec = with_config(TARGET, tmp_path / "t", num_experts=2), speculation(options=steep | {"control": True})
    with serve(target, spec, *SMALL, "--data-parallel-size=2", env=EAGER) as server:
        steering.check_every_policy_under_load(server, plain, capsys, graphs=False, ranks=2)
        # Its two API processes must label their series alike, or one would go on exporting the launch's policy.
        assert len({each.labels["server"] for each in server.metrics() if each.name == "dspark_info"}) == 1
        assert "cannot honour" in steering.command(capsys, "set", server, "max_p99_step_ms=50")[1]
