"""A streamed request that may be cancelled."""

import json
from typing import Any

import httpx

from dspark_plugin.support.servers import EngineServer


def stream(server: EngineServer, body: dict[str, Any], *, cancel_after: int | None) -> bool:
    """Whether every choice ended, or the request got as far as its cancellation."""
    ended, url = 0, f"{server.url}/v1/completions"
    with httpx.stream("POST", url, json=body | {"stream": True}, timeout=300, trust_env=False) as response:
        for number, line in enumerate(line for line in response.iter_lines() if line.startswith("data: {")):
            if number == cancel_after:
                return True
            ended += sum(choice["finish_reason"] in ("stop", "length") for choice in json.loads(line[6:])["choices"])
    return ended == body.get("n", 1)
