"""Steering in vLLM: the front end's route calls a method of each engine core, between two of its steps."""

import functools
import json
from collections.abc import Callable
from typing import Any

from dspark_plugin.runtime import explain_mismatches, install
from dspark_plugin.runtime.serving import Reply, Steering, add_route
from dspark_plugin.support import InputError
from vllm_ext._hooks import STEERING_HOOKS
from vllm_ext._launch import steps_in_lockstep
from vllm_ext._metrics import exporters


@functools.cache
def open_front_end() -> None:
    """Only a launch with `control` loads the HTTP server's modules for this."""
    if mismatches := install(STEERING_HOOKS):
        raise InputError(f"{explain_mismatches('vllm', mismatches)} Install one of those versions, or remove 'control'")


def open_core(core: Any, steering: Steering) -> None:
    def steer(changes: str, apply: bool) -> Reply:
        return steering(json.loads(changes), apply) | {"engine": getattr(core, "engine_index", 0)}

    core.dspark_steer = steer


def register_routes(original: Callable[..., None], args: Any, app: Any, *rest: Any, **kwargs: Any) -> None:
    async def ask(changes: dict[str, Any], apply: bool) -> list[Reply]:
        engine = app.state.engine_client
        # Such ranks agree on the step at which they pause, and their requests wait where they are.
        pauses = apply and steps_in_lockstep(engine.vllm_config.speculative_config) and not await engine.is_paused()
        if pauses:
            await engine.pause_generation(mode="keep", clear_cache=False)
        try:
            replies = await engine.engine_core.call_utility_all_async("dspark_steer", json.dumps(changes), apply)
        finally:
            if pauses:
                await engine.resume_generation()
        for reply in replies:  # an idle engine sends no statistics
            if apply and (export := exporters.get(reply["engine"])):
                export(reply.get("gauges", {}))
        return replies

    add_route(app, ask)
    original(args, app, *rest, **kwargs)
