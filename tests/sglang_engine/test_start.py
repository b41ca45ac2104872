"""The net under start-up: where the plugin's mode cannot hold, the next best one runs, and one line says why."""

import functools
import gc
from datetime import timedelta

import pytest

from dspark_plugin.support import EngineError
from tests.sglang_engine import spies
from tests.sglang_engine.servers import note, server, speculation
from tests.sglang_engine.test_drafters import check_rounds
from tests.support import PAIRS, expected, with_config, with_tensors

ROWS = expected()[:3]
ONE_LENGTH = "one verify length for the whole batch"
KV_BYTES_PER_TOKEN = (4 + 2) * 2 * 64 * 4  # the target's and the drafter's layers, keys and values, in float32


def check_whole_blocks(sglang, reason, mode="whole blocks, as in stock SGLang"):
    with sglang.counted() as count:
        check_rounds(sglang, ROWS)
    assert count["replayed_steps"] == count["steps"]
    assert f"{mode}, because" in sglang.startup_line
    assert reason in sglang.startup_line


def on_a_device_with(kv_bytes):
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
    from sglang.srt.runtime_context import max_speculative_num_draft_tokens

    def measure(scheduler):
        gc.collect()
        worker = scheduler.draft_worker
        epilogue = worker._verify_epilogue
        note(
            "memory",
            kv_cache=scheduler.max_total_num_tokens * KV_BYTES_PER_TOKEN,
            ragged=epilogue.strided_logits.nbytes + epilogue.strided_hidden.nbytes if epilogue else 0,
            logits_rows=scheduler.tp_worker.model_runner.graph_shared_output.max_rows,
            window=max_speculative_num_draft_tokens(),
            drafters=sum(type(each) is type(worker.draft_model) for each in gc.get_objects()),
        )

    KVCacheConfigurator._profile_available_bytes = lambda *args: kv_bytes
    spies.once_started(measure)


def memory_of(kv_bytes, plugin, check=lambda sglang: check_rounds(sglang, ROWS)):
    # As on a GPU with default flags, the limit for graphs is far above that for requests.
    flags = *speculation(), "--mem-fraction-static=0.5", "--cuda-graph-max-bs-decode=256"
    flags += ("--speculative-dspark-policy=fixed",) * (plugin == "on")
    with server(*flags, env={"DSPARK_PLUGIN": plugin}, spies=[functools.partial(on_a_device_with, kv_bytes)]) as sglang:
        if plugin == "on":
            check(sglang)
        assert sglang.generate([ROWS[0]["prompt_ids"]]) == [ROWS[0]["output_ids"]]
        (noted,) = sglang.notes("memory")
    return noted


def test_the_ragged_buffers_come_out_of_the_kv_cache():
    stock, ours = (memory_of(2**23, plugin) for plugin in ("off", "on"))
    assert stock["kv_cache"] == pytest.approx(2**23, abs=2 * KV_BYTES_PER_TOKEN)
    assert ours["ragged"] == 8 * 8 * (640 + 3 * 128) * 4
    assert ours["kv_cache"] + ours["ragged"] == pytest.approx(stock["kv_cache"], abs=KV_BYTES_PER_TOKEN)


def test_with_no_room_for_them_the_launch_takes_stocks_memory():
    check = functools.partial(
        check_whole_blocks, reason="0.2 MiB of the 0.8 MiB that are left for the KV cache", mode=ONE_LENGTH
    )
    assert memory_of(800_000, "on", check) == memory_of(800_000, "off")


@pytest.mark.parametrize(("kv_bytes", "window"), [(2**25, 32), (2**23, 8)], ids=["copies and trees", "given up"])
def test_room_for_long_copies_takes_no_more_logits_than_the_widest_graph_has(kv_bytes, window):
    flags = *speculation(), "--mem-fraction-static=0.5", "--max-running-requests=32", "--cuda-graph-bs-decode", 32
    with server(*flags, spies=[functools.partial(on_a_device_with, kv_bytes)]) as sglang:
        assert sglang.generate([ROWS[0]["prompt_ids"]]) == [ROWS[0]["output_ids"]]
        assert ("copies of up to 15" in sglang.startup_line) == (window == 32)
        (noted,) = sglang.notes("memory")
    assert (noted["logits_rows"], noted["window"]) == (32 * 8, window)


def test_a_drafter_that_sglang_loads_only_without_its_head_gets_one_length(tmp_path):
    drafter = with_config(PAIRS / "qwen3/drafter-markov", tmp_path / "d", architectures=["LingDSparkModel"])
    with_tensors(drafter, drop=["confidence_head.proj.weight", "confidence_head.proj.bias"])
    with server(*speculation(drafter)) as sglang:
        assert sglang.generate([row["prompt_ids"] for row in ROWS]) == [row["output_ids"] for row in ROWS]
        assert f"{ONE_LENGTH}, because SGLang refuses any other here (DSpark confidence head" in sglang.startup_line


def breaking(name):
    from dspark_plugin.runtime.starting import _sequence
    from sglang_ext.scheduler import _start

    setattr(_start if name == "obstacle" else _sequence, name, lambda *args, **kwargs: 1 / 0)


@pytest.mark.parametrize(
    ("name", "reason"), [("obstacle", "could not check this set-up"), ("start_controller", "did not start")]
)
def test_an_error_of_the_plugins_own_fails_no_launch(name, reason):
    with server(*speculation(), spies=[functools.partial(breaking, name)]) as sglang:
        check_whole_blocks(sglang, f"{reason} (division by zero)")


def without_widths():
    from sglang_ext.worker import _widths

    _widths.Widths._build = lambda *args: 1 / 0


def test_where_narrower_steps_cannot_be_captured_the_launch_is_stocks():
    with server(*speculation(), "--attention-backend=triton", spies=[without_widths]) as sglang:
        check_whole_blocks(sglang, "the graphs of a narrower step could not be captured")


def without_widths_on_the_second_rank():
    from dspark_plugin.runtime.device import _ranks
    from sglang_ext.worker import _widths

    build, _ranks._PATIENCE = _widths.build_width, timedelta(seconds=1)
    _widths.build_width = lambda worker, *given, **more: (
        1 / 0 if worker._tp_sync._tp_group.rank_in_group else build(worker, *given, **more)
    )


def test_a_width_that_fails_on_one_rank_alone_stops_the_launch_and_does_not_hang_it():
    flags = *speculation(), "--tp-size=2", "--cuda-graph-bs-decode", 1
    with pytest.raises(EngineError) as stopped, server(*flags, spies=[without_widths_on_the_second_rank]):
        pass
    assert "This rank cannot go on starting" in stopped.value.whole_log


@pytest.mark.parametrize(
    ("flags", "spy", "reason"),
    [
        (["--attention-backend=triton"], without_widths, "the graphs of a narrower step could not"),
        ([], functools.partial(breaking, "start_controller"), "its scheduler did not start"),
    ],
    ids=["graphs", "an error"],
)
def test_an_option_that_whole_blocks_cannot_honour_stops_the_launch(flags, spy, reason, tmp_path):
    flags = *speculation(max_p99_step_ms=50, trace=tmp_path / "t.jsonl"), *flags
    refusal = "--speculative-dspark-max-p99-step-ms and --speculative-dspark-trace cannot be honoured: .* because "
    with pytest.raises(EngineError, match=refusal + reason), server(*flags, spies=[spy] * bool(spy)):
        pass


def test_options_that_ask_for_whole_blocks_get_them():
    with server(*speculation(policy="fixed", learn=False), "--attention-backend=triton") as sglang:
        check_whole_blocks(sglang, "the triton attention back end", ONE_LENGTH)
