"""The net under start-up: what cannot hold in the plugin's mode leaves the stock launch, and one line says why."""

import pytest
from vllm.config import VllmConfig
from vllm.v1.engine import core as engine_core
from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager
from vllm.v1.worker.worker_base import CompilationTimes

from dspark_plugin.runtime.monitoring import Mode
from tests.support import expected
from tests.vllm_engine.engines import UNIFORM, configure, counted, engine, speculation
from vllm_ext._entry import initialize_kv_caches
from vllm_ext.cpu._worker import TorchCpuWorker
from vllm_ext.launch import launch_of

ROWS = expected()[:4]
PROMPTS, OUTPUTS = [row["prompt_ids"] for row in ROWS], [row["output_ids"] for row in ROWS]
MODES = pytest.mark.parametrize("mode", [{}, UNIFORM], ids=["ragged", "uniform"])


def check_serves_as_stock(mode, plugin_log, reason):
    with engine(speculation(), env={"DSPARK_PLUGIN": "off"}, **mode) as stock:
        graphs = set(stock.runner.cudagraph_manager.graphs)
    with engine(speculation(), **mode) as vllm, counted() as count:
        assert vllm.generate(PROMPTS) == OUTPUTS
        assert set(vllm.runner.cudagraph_manager.graphs) == graphs
        vllm.core.vllm_config.__post_init__()
    assert count["rounds"] == sum(len(row["accepted_drafts_per_round"]) for row in ROWS)
    assert count["replayed_steps"] == count["steps"]
    [line] = plugin_log
    assert "whole blocks, as in stock vLLM, because" in line
    assert reason in line


def test_a_refusal_that_a_new_release_might_add_is_honoured(monkeypatch):
    def refuse(config):
        if config.speculative_config.enable_adaptive_verification:
            raise NotImplementedError("Checksums need whole lengths. Turn adaptive verification off.")

    monkeypatch.setattr(VllmConfig, "_validate_kv_checksum", refuse)
    launch = launch_of(configure(speculation()))
    assert (launch.mode, launch.reason) == (
        Mode.UNIFORM,
        "vLLM refuses ragged batches here (Checksums need whole lengths)",
    )


@pytest.mark.every_release
@MODES
def test_a_graph_that_only_our_mode_needs_fails_to_capture(mode, monkeypatch, plugin_log):
    stream = ModelCudaGraphManager._capture_stream

    def only_whole_blocks(manager, graph):
        if graph.uniform_token_count != 8 and graph.num_tokens < 32:  # by then some have been captured
            raise AssertionError("this back end takes one width")
        return stream(manager, graph)

    monkeypatch.setattr(ModelCudaGraphManager, "_capture_stream", only_whole_blocks)
    check_serves_as_stock(mode, plugin_log, "AssertionError: this back end takes one width")


def is_scheduled(config):
    return (launch := launch_of(config)) is not None and launch.mode is not Mode.WHOLE


@pytest.mark.every_release
@MODES
def test_our_graphs_would_leave_too_little_for_the_kv_cache(mode, monkeypatch, plugin_log):
    available = TorchCpuWorker.determine_available_memory
    less_ours = lambda worker: available(worker) // (100 if is_scheduled(worker.vllm_config) else 1)  # noqa: E731
    monkeypatch.setattr(TorchCpuWorker, "determine_available_memory", less_ours)
    check_serves_as_stock(mode, plugin_log, "the KV cache would not hold the longest request")


def test_the_same_when_it_shows_only_once_they_are_captured(monkeypatch, plugin_log):
    """A GPU's KV cache is sized after capture, by what is left. A CPU's cannot grow, so only the sums are done."""
    initialize = engine_core.EngineCore._initialize_kv_caches.__wrapped__

    def sized_after_capture(core, config):
        kv_cache = initialize(core, config)
        engine_core.finalize_extensible_kv_cache(config, kv_cache, [left(config, kv_cache.num_blocks)])
        return kv_cache

    def left(config, blocks):
        return CompilationTimes(0, 0, num_kv_blocks=2 if is_scheduled(config) else blocks)

    monkeypatch.setattr(
        engine_core.EngineCore, "_initialize_kv_caches", lambda *args: initialize_kv_caches(sized_after_capture, *args)
    )
    check_serves_as_stock(UNIFORM, plugin_log, "the KV cache would not hold the longest request")


def test_an_option_that_whole_blocks_cannot_honour_stops_the_launch_there(monkeypatch):
    available = TorchCpuWorker.determine_available_memory
    less_ours = lambda worker: available(worker) // (100 if is_scheduled(worker.vllm_config) else 1)  # noqa: E731
    monkeypatch.setattr(TorchCpuWorker, "determine_available_memory", less_ours)
    spec = speculation(options={"max_p99_step_ms": 50})
    with pytest.raises(ValueError, match=r"'max_p99_step_ms' cannot be honoured.*KV cache"), engine(spec):
        pass


def test_a_failure_that_is_not_the_modes_is_still_vllms_own():
    with pytest.raises(ValueError, match="KV cache"), engine(speculation(), kv_cache_memory_bytes=2**16):
        pass


def test_the_plugins_buffers_exist_when_vllm_measures_its_memory(monkeypatch):
    available, seen = TorchCpuWorker.determine_available_memory, []
    noting = lambda worker: (seen.append(worker.model_runner.dspark_buffers), available(worker))[1]  # noqa: E731
    monkeypatch.setattr(TorchCpuWorker, "determine_available_memory", noting)
    with engine(speculation(options={"policy": "fixed"})) as vllm:
        assert seen == [vllm.runner.dspark]
