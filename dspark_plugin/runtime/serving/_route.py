"""The HTTP route by which a server is steered. The engine's own middleware guards it."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from dspark_plugin.runtime.serving._steering import Reply
from dspark_plugin.support import CONTROL_ROUTE, check_depth

Ask = Callable[[dict[str, Any], bool], Awaitable[list[Reply]]]
"""Calls each rank's `Steering`."""
_MOST_BYTES = 2**14
_STEPS_IN_FLIGHT = 2


def add_route(app: Any, ask: Ask) -> None:
    from starlette.responses import JSONResponse

    one_at_a_time = asyncio.Lock()

    async def change(changes: dict[str, Any]) -> Reply:
        async with one_at_a_time:
            for apply in (False, True):
                refusal = next((reply for reply in await ask(changes, apply) if "error" in reply), None)
                if refusal:
                    break
            # A rank answers between steps. So after these, the metrics hold every step of the earlier options.
            for _ in range(_STEPS_IN_FLIGHT):
                replies = await ask({}, False)
            if refusal:
                return {"error": refusal["error"]}
            return replies[0]["options"] | {"server": min(reply["server"] for reply in replies)}

    async def options(request: Any) -> Any:
        body = b""
        async for piece in request.stream():
            if len(body := body + piece) > _MOST_BYTES:
                return JSONResponse({"error": f"the request is over {_MOST_BYTES} bytes"}, 413)
        try:
            changes = json.loads(body)
            check_depth(changes)  # a rank parses it again, deeper in its own stack
            json.dumps(changes, ensure_ascii=False).encode()  # half of a surrogate pair is no text
        except (ValueError, RecursionError):
            changes = None
        if not isinstance(changes, dict):
            return JSONResponse({"error": 'send a JSON object, such as {"policy": "plain"}'}, 400)
        reply = await asyncio.shield(change(changes))  # a client that hangs up must not leave it half done
        return JSONResponse(reply, 400 if "error" in reply else 200)

    app.router.add_route(CONTROL_ROUTE, options, methods=["POST"])
