"""Steering in vLLM: the front end's route calls a method of each engine core, between two of its steps."""

import functools
import json
from collections.abc import Callable
from typing import Any

from dspark_plugin.runtime import Hook, explain_mismatches, install
from dspark_plugin.runtime.serving import Reply, add_route
from dspark_plugin.support import InputError
from vllm_ext.frontend._metrics import exporters
from vllm_ext.launch import steps_in_lockstep

_HOOKS_FOR_STEERING = (
    Hook("vllm.entrypoints.launchers.app:register_api_routers", "args app", f"{__name__}:register_routes"),
    Hook("vllm.v1.engine.async_llm:AsyncLLM", "engine_core vllm_config is_paused pause_generation resume_generation"),
    Hook("vllm.v1.engine.core_client:AsyncMPClient.call_utility_all_async", "method"),
)


@functools.cache
def open_route() -> None:
    """Only a launch with `control` loads the HTTP server's modules for this."""
    if mismatches := install(_HOOKS_FOR_STEERING):
        raise InputError(f"{explain_mismatches('vllm', mismatches)} Install one of those versions, or remove 'control'")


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
