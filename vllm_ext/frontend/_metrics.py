"""Our metrics on vLLM's `/metrics`.

They ride to the front end inside the scheduler's statistics. A `vllm.stat_logger_plugins` entry point
would be simpler, but having one turns statistics on for every server, against `--disable-log-stats`.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics import reader

from dspark_plugin.runtime import Hook, hook
from dspark_plugin.runtime.monitoring import Exporter
from vllm_ext._messages import StatsWithReport
from vllm_ext.launch import launch_of

_LOGGER = "vllm.v1.metrics.loggers:PrometheusStatLogger"
RELIES_ON = (Hook(_LOGGER, "per_engine_labelvalues vllm_config"),)

exporters: dict[int, Exporter] = {}
"""Of the latest logger, by engine."""


def expect_reports() -> None:
    """Have the front end decode the extra field. It must precede the first decoder of engine outputs."""
    EngineCoreOutputs.__annotations__["scheduler_stats"] = StatsWithReport | None


@hook("vllm.v1.engine.core_client:MPClient._apply_ready_response", "payload")
def receive_info(original: Callable[..., None], client: Any, payload: bytes) -> None:
    """Ranks answer each API process in any order. All must keep one rank's labels, since their series are merged."""
    original(client, payload)
    launch = launch_of(client.vllm_config)
    if payload and launch and (info := msgspec.msgpack.decode(payload).get("dspark_info")):
        (infos := vars(client).setdefault("dspark_infos", [])).append(info)
        launch.info = min(infos, key=lambda each: each["server"])


@hook(f"{_LOGGER}.__init__", "vllm_config")
def create_logger(original: Callable[..., None], stat_logger: Any, vllm_config: Any, *rest: Any, **kwargs: Any) -> None:
    original(stat_logger, vllm_config, *rest, **kwargs)
    if launch := launch_of(vllm_config):
        block_size = vllm_config.speculative_config.num_speculative_tokens
        labels = stat_logger.per_engine_labelvalues
        given = block_size, launch.info, launch.settings.options
        stat_logger.dspark_exporters = {engine: Exporter(labels[engine], *given) for engine in labels}
        exporters.update(stat_logger.dspark_exporters)


@hook(f"{_LOGGER}.record", "scheduler_stats iteration_stats mm_cache_stats engine_idx")
def record(
    original: Callable[..., None],
    stat_logger: Any,
    scheduler_stats: Any,
    iteration_stats: Any,
    mm_cache_stats: Any = None,
    engine_idx: int = 0,
    **kwargs: Any,
) -> None:
    original(stat_logger, scheduler_stats, iteration_stats, mm_cache_stats, engine_idx, **kwargs)
    if report := getattr(scheduler_stats, "dspark_report", None):
        stat_logger.dspark_exporters[engine_idx](report)


@hook("vllm.v1.engine.llm_engine:get_metrics_snapshot")
def snapshot(original: Callable[[], list[Any]]) -> list[Any]:
    """For `LLM.get_metrics()`, which keeps only vLLM's own series. As there, a counter's name loses its `_total`."""
    kinds = {"counter": reader.Counter, "gauge": reader.Gauge}
    return original() + [
        kinds[family.type](name=family.name, labels=sample.labels, value=sample.value)
        for family in reader.REGISTRY.collect()
        for sample in family.samples
        if family.name.startswith("dspark_") and not sample.name.endswith("_created")
    ]
