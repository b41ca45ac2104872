"""The `vllm.general_plugins` entry point.

Every vLLM process loads it, whatever it serves. So it hooks only the doors by which a speculative
configuration enters a process, and all other hooks are checked and applied when one of ours does.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from dspark_plugin.runtime import Hook, explain_mismatches, hook, hooks_in, install, plugin_enabled, refuse_dropped
from vllm_ext._names import ARGUMENTS, COPY_METHOD

logger = logging.getLogger("vllm.dspark_plugin")

DOORS = __name__
HOOKED_MODULES = tuple(f"vllm_ext.{name}" for name in ("launch", "frontend", "scheduler", "worker", "models"))
RELIES_ON = (Hook(ARGUMENTS, "speculative_config spec_method spec_model"),)


@functools.cache
def register() -> None:
    if plugin_enabled() and (mismatches := install(hooks_in(DOORS))):
        logger.warning("%s DSpark runs as in stock vLLM.", explain_mismatches("vllm", mismatches))


@functools.cache
def activate() -> str | None:
    """Apply the hooks, once. If the engine does not match them, apply none and return why."""
    if mismatches := install(hooks_in(*HOOKED_MODULES)):
        return explain_mismatches("vllm", mismatches)
    from vllm_ext.frontend import expect_reports
    from vllm_ext.models import register_models

    expect_reports()
    register_models()
    return None


@hook(f"{ARGUMENTS}.create_engine_config")
def create_engine_config(original: Callable[..., Any], args: Any, *rest: Any, **kwargs: Any) -> Any:
    """vLLM's own checks choose the mode: a configuration that they refuse is made again, in the next best one.

    So a restriction that a new release adds is honoured with no change here.
    """
    try:
        while True:
            try:
                config = original(args, *rest, **kwargs)
                break
            except Exception as refusal:
                spec = vars(args).get("dspark_tried")
                if spec is None or not spec.dspark_launch.step_down(spec, refusal):
                    raise
    finally:
        spec = vars(args).pop("dspark_tried", None)
    if spec is not None:
        spec.dspark_launch.require_options_honoured(spec)
        if spec.dspark_launch.settings.options.control:
            from vllm_ext.frontend import open_route

            open_route()
    return config


@hook(f"{ARGUMENTS}.create_speculative_config")
def create_speculative_config(original: Callable[..., Any], args: Any, *rest: Any, **kwargs: Any) -> Any:
    """The front end's door: the one place that sees what the user typed, apart from vLLM's defaults."""
    typed = {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    if not plugin_enabled() or not (typed or args.spec_model or args.spec_method):
        return original(args, *rest, **kwargs)
    method, has_options = typed.get("method") or args.spec_method, typed.get("speculator_options") is not None
    if method not in (None, "dspark", COPY_METHOD) and not has_options:
        return original(args, *rest, **kwargs)

    if method in ("dspark", COPY_METHOD):
        refuse_dropped("vllm")

    from vllm_ext import launch

    mismatch = activate()  # first, because a hook reads the drafter's config
    spec = launch.build_stock_config(lambda: original(args, *rest, **kwargs), args, typed)
    if spec is None or not launch.is_ours(spec, typed):
        return spec
    refuse_dropped("vllm")  # the method may have been left to the checkpoint
    if not mismatch:
        launch.attach(spec, typed, args, earlier=vars(args).get("dspark_tried"))
        args.dspark_tried = spec
    elif method == COPY_METHOD:
        raise ValueError(f"{mismatch} Install one of those versions, or use vLLM's own method ngram.")
    elif typed.get("speculator_options"):
        raise ValueError(f"{mismatch} Install one of those versions, or remove speculator_options.")
    else:
        logger.warning("%s DSpark runs as in stock vLLM.", mismatch)
    return spec


@hook("vllm.v1.worker.worker_base:WorkerBase.__init__", "vllm_config")
def start_worker(original: Callable[..., None], worker: Any, vllm_config: Any, *rest: Any, **kwargs: Any) -> None:
    """A worker's door."""
    ours = _activate_for(vllm_config)
    original(worker, vllm_config, *rest, **kwargs)
    if ours:
        from vllm_ext.worker.starting import guard_worker

        guard_worker(worker)


@hook("vllm.v1.engine.core:EngineCore._initialize_kv_caches", "vllm_config")
def initialize_kv_caches(original: Callable[..., Any], core: Any, vllm_config: Any) -> Any:
    """The engine core's door."""
    if not _activate_for(vllm_config):
        return original(core, vllm_config)
    from vllm_ext.scheduler.starting import start_engine_core

    return start_engine_core(lambda: original(core, vllm_config), core, vllm_config)


def _activate_for(vllm_config: Any) -> bool:
    if not hasattr(getattr(vllm_config, "speculative_config", None), "dspark_launch"):
        return False
    if mismatch := activate():
        raise RuntimeError(f"{mismatch} Install the same vLLM on every node.")
    return True
