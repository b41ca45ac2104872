"""Data-parallel ranks with one length: each turn of their engine cores' loop is one pass, real or dummy, on all."""

from collections.abc import Callable
from typing import Any

from dspark_plugin.runtime import Hook, hook, swapped
from vllm_ext._names import RUNNER

_CORE = "vllm.v1.engine.core:DPEngineCoreProc"
RELIES_ON = (Hook(_CORE, "dp_group"), Hook(RUNNER, "decode_query_len"))


@hook(f"{_CORE}._has_global_unfinished_reqs")
def end_turn(original: Callable[..., bool], core: Any, *given: Any, **more: Any) -> bool:
    """vLLM counts these calls to pair its own collectives, so every rank makes as many."""
    if (side := getattr(core.scheduler, "dspark", None)) and side.lockstep:
        before = side.lockstep.step
        side.lockstep.advance()
        if before and before.length != side.lockstep.step.length:
            vars(core)["dspark_idle_width"] = 1 + side.lockstep.step.length
    return original(core, *given, **more)


@hook(f"{_CORE}.execute_dummy_batch")
def idle(original: Callable[[Any], None], core: Any) -> None:
    """A dummy pass of another width than the busy ranks' would take all of them out of their graphs."""
    if width := vars(core).pop("dspark_idle_width", None):
        core.collective_rpc(_set_idle_width, args=(width,))
    return original(core)


def _set_idle_width(worker: Any, width: int) -> None:
    worker.model_runner.dspark_idle_width = width


@hook("vllm.v1.worker.gpu_worker:Worker.execute_dummy_batch")
def run_idle_pass(original: Callable[[Any], Any], worker: Any) -> Any:
    runner = worker.model_runner
    with swapped(runner, "decode_query_len", vars(runner).get("dspark_idle_width", runner.decode_query_len)):
        return original(worker)
