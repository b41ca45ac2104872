"""The `vllm.general_plugins` entry point.

Every vLLM process loads it, whatever it serves. So it hooks only the doors by which a DSpark
configuration enters a process, and the rest of the table is checked and applied when one does.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from dspark_plugin.runtime import explain_mismatches, install, plugin_enabled, refuse_dropped
from vllm_ext._hooks import DOORS, HOOKS

logger = logging.getLogger("vllm.dspark_plugin")


@functools.cache
def register() -> None:
    if plugin_enabled() and (mismatches := install(DOORS)):
        logger.warning("%s DSpark runs as in stock vLLM.", explain_mismatches("vllm", mismatches))


@functools.cache
def activate() -> str | None:
    """Apply the hooks, once. If the engine does not match them, apply none and return why."""
    if mismatches := install(HOOKS):
        return explain_mismatches("vllm", mismatches)
    from vllm_ext._metrics import expect_reports
    from vllm_ext._models import register_models

    expect_reports()
    register_models()
    return None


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
            from vllm_ext._steering import open_front_end

            open_front_end()
    return config


def create_speculative_config(original: Callable[..., Any], args: Any, *rest: Any, **kwargs: Any) -> Any:
    """The front end's door: the one place that sees what the user typed, apart from vLLM's defaults."""
    typed = {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    if not plugin_enabled() or not (typed or args.spec_model or args.spec_method):
        return original(args, *rest, **kwargs)
    if (typed.get("method") or args.spec_method) not in (None, "dspark"):
        return original(args, *rest, **kwargs)

    if "dspark" in (typed.get("method"), args.spec_method):
        refuse_dropped("vllm")

    from vllm_ext import _launch

    mismatch = activate()  # first, because a hook reads the drafter's config
    spec = _launch.build_stock_config(lambda: original(args, *rest, **kwargs), args, typed)
    if spec is None or spec.method != "dspark":
        return spec
    refuse_dropped("vllm")  # the method may have been left to the checkpoint
    if not mismatch:
        _launch.attach(spec, typed, args, earlier=vars(args).get("dspark_tried"))
        args.dspark_tried = spec
    elif typed.get("speculator_options"):
        raise ValueError(f"{mismatch} Install one of those versions, or remove speculator_options.")
    else:
        logger.warning("%s DSpark runs as in stock vLLM.", mismatch)
    return spec


def start_worker(original: Callable[..., None], worker: Any, vllm_config: Any, *rest: Any, **kwargs: Any) -> None:
    """A worker's door."""
    ours = _activate_for(vllm_config)
    original(worker, vllm_config, *rest, **kwargs)
    if ours:
        from vllm_ext._drafting import write_backlog_before_pauses
        from vllm_ext._fallback import guard_worker

        guard_worker(worker)
        write_backlog_before_pauses(worker)


def initialize_kv_caches(original: Callable[..., Any], core: Any, vllm_config: Any) -> Any:
    """The engine core's door. Once this returns the workers are warm, and the scheduler is yet to be made."""
    if not _activate_for(vllm_config):
        return original(core, vllm_config)
    from vllm_ext._fallback import size_kv_cache
    from vllm_ext._start import prepare

    kv_cache_config = size_kv_cache(lambda: original(core, vllm_config), core, vllm_config)
    prepare(core, vllm_config)
    return kv_cache_config


def _activate_for(vllm_config: Any) -> bool:
    if not hasattr(getattr(vllm_config, "speculative_config", None), "dspark_launch"):
        return False
    if mismatch := activate():
        raise RuntimeError(f"{mismatch} Install the same vLLM on every node.")
    return True
