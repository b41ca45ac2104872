"""Starting real engines in this process, and reading what they did."""

import gc
import os
from collections import Counter
from contextlib import contextmanager
from unittest import mock

from prometheus_client import REGISTRY
from vllm import LLM, EngineArgs, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention import selector

from dspark_plugin.runtime.monitoring import StartCheck
from tests.support import PAIRS
from vllm_ext.launch import launch_of

GREEDY = SamplingParams(temperature=0, max_tokens=96)
# A feature with which vLLM refuses ragged batches, and which costs nothing on a CPU.
UNIFORM = {"enable_lora": True}
EAGER = {"env": {"DSPARK_CPU": "1"}}


def speculation(drafter="markov", family="qwen3", options=None, **more):
    config = {
        "method": "dspark",
        "model": str(PAIRS / family / f"drafter-{drafter}"),
        "num_speculative_tokens": 7,
    }
    return config | ({} if options is None else {"speculator_options": options}) | more


def arguments(spec, family="qwen3", **more):
    defaults = {"model": str(PAIRS / family / "target"), "max_model_len": 256, "max_num_seqs": 8, "block_size": 16}
    defaults["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [1, 2, 4, 8]}  # so that some are padded
    return defaults | {"speculative_config": spec, "disable_log_stats": False} | more


def configure(spec, **more):
    """Everything that a launch does before it starts a worker."""
    return EngineArgs(**arguments(spec, **more)).create_engine_config()


class Engine:
    def __init__(self, llm):
        self.llm = llm
        self.core = llm.llm_engine.engine_core.engine_core

    @property
    def runner(self):
        return self.core.model_executor.driver_worker.worker.model_runner

    @property
    def launch(self):
        return self.core.vllm_config.speculative_config.dspark_launch

    @property
    def controller(self):
        return self.core.scheduler.dspark.planner.controller

    def outputs(self, prompts, params=GREEDY):
        results = self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        return [result.outputs[0] for result in results]

    def generate(self, prompts, params=GREEDY):
        return [list(output.token_ids) for output in self.outputs(prompts, params)]


@contextmanager
def engine(spec, *, env=None, faulty=False, **more):
    """Unless a test has made it `faulty`, no set-up may lose a kind of step to the check at start."""
    # vLLM collects garbage a dozen times in a start and a stop, which takes ten times as long as the rest.
    with mock.patch.object(gc, "collect"):
        selector._cached_get_attn_backend.cache_clear()  # it differs with DSPARK_CPU
        with mock.patch.dict(os.environ, env or {}):
            running = Engine(LLM(**arguments(spec, **more)))
        try:
            launch = launch_of(running.core.vllm_config)
            assert faulty or not (launch and launch.info["turned_off"])
            yield running
        finally:
            running.llm.llm_engine.engine_core.shutdown()
            vars(running).clear()
            cleanup_dist_env_and_memory()
    gc.collect()


def leave_out_the_check(monkeypatch):
    """For a control whose fault the check at start would find and turn off, and where it would only take time."""
    monkeypatch.setattr("vllm_ext.worker.starting.check_steps", lambda *_: StartCheck(not_run="a test has left it out"))


@contextmanager
def counted():
    """What the block adds to each Prometheus counter, by name less `dspark_` and `_total`."""

    def read():
        totals = Counter()
        for metric in REGISTRY.collect():
            for sample in metric.samples:
                if sample.name.endswith("_total"):
                    totals[sample.name.removeprefix("dspark_").removesuffix("_total")] += round(sample.value)
        return totals

    added, before = Counter(), read()
    yield added
    added.update(read() - before)
