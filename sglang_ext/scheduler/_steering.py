"""Steering in SGLang. It rides on the messages for a scheduler's internal state, which reach all ranks at one step.

Their values are numbers, so a change travels as a key, and its reply is fetched with the state.
"""

import json
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sglang.srt.managers.io_struct import SetInternalStateReq, SetInternalStateReqOutput
from sglang.srt.utils.auth import AUTH_LEVELS, AuthLevel

from dspark_plugin.runtime import Hook, hook
from dspark_plugin.runtime.serving import Reply, add_route
from dspark_plugin.support import CONTROL_ROUTE, InputError
from sglang_ext._paths import SCHEDULER
from sglang_ext.launch import launch_of

RELIES_ON = (
    Hook("sglang.srt.managers.tokenizer_manager:TokenizerManager", "set_internal_state get_internal_state"),
    Hook("sglang.srt.sampling.sampling_params:SamplingParams", "custom_params max_new_tokens top_k sampling_seed"),
    Hook("sglang.srt.managers.io_struct:GetInternalStateReqOutput", "internal_state"),
)

_MARK = "dspark-plugin "


@hook("sglang.srt.managers.tokenizer_manager:TokenizerManager.__init__", "server_args")
def open_front_end(original: Callable[..., None], manager: Any, server_args: Any, *rest: Any, **kwargs: Any) -> None:
    original(manager, server_args, *rest, **kwargs)
    launch, server = launch_of(server_args), sys.modules.get("sglang.srt.entrypoints.http_server")
    if not (server and launch and launch.settings.options.control):
        return

    async def ask(changes: dict[str, Any], apply: bool) -> list[Reply]:
        while True:
            key = _MARK + json.dumps([asked := uuid.uuid4().hex, changes, apply])
            await manager.set_internal_state(SetInternalStateReq(server_args={key: 0}))
            replies = [state["dspark"] for state in await manager.get_internal_state() if "dspark" in state]
            if all(reply["asked"] == asked for reply in replies):  # or another front end's change came between
                return replies or [{"error": "the plugin does not schedule this server. See its start-up line"}]

    AUTH_LEVELS[CONTROL_ROUTE] = AuthLevel.ADMIN_OPTIONAL
    add_route(server.app, ask)


@hook(f"{SCHEDULER}.set_internal_state", "recv_req")
def set_state(original: Callable[..., Any], scheduler: Any, recv_req: Any) -> Any:
    key, launch = next(iter(recv_req.server_args), ""), launch_of(scheduler.server_args)
    if not (key.startswith(_MARK) and launch and launch.settings.options.control):
        return original(scheduler, recv_req)
    try:
        asked, changes, apply = json.loads(key.removeprefix(_MARK))
    except (ValueError, TypeError, RecursionError):
        return SetInternalStateReqOutput(updated=False)
    if (side := vars(scheduler).get("dspark")) and side.relay:
        side.relay.drop_earlier_plan()  # it was made under the old options
    if side and side.steering:
        reply = side.steering(changes, bool(apply))
        if (gauges := reply.pop("gauges", None)) and side.export:
            side.export(gauges)
        side.reply = reply | {"asked": str(asked)}
    elif side and side.swap and "drafter" in changes:
        with suppress(InputError):  # the first rank replies
            side.swap.change(changes["drafter"], bool(apply))
    return SetInternalStateReqOutput(updated=True)


@hook(f"{SCHEDULER}.get_internal_state", "recv_req")
def get_state(original: Callable[..., Any], scheduler: Any, recv_req: Any) -> Any:
    output = original(scheduler, recv_req)
    if (side := vars(scheduler).get("dspark")) and side.reply:
        output.internal_state["dspark"] = side.reply
    return output
