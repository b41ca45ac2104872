"""Sending a change to a server."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from dspark_plugin.commands.steering._fleet import PROBES, require_one_server
from dspark_plugin.support import CONTROL_ROUTE, InputError
from dspark_plugin.support.servers import Http


def steer(http: Http, changes: Mapping[str, object]) -> dict[str, Any]:
    """The options that hold afterwards. Nothing is changed at an address that several servers share."""
    require_one_server(http, [_send(http, {}).get("server") for _ in range(PROBES)])
    return {name: value for name, value in _send(http, changes).items() if name != "server"}


def _send(http: Http, changes: Mapping[str, object]) -> dict[str, Any]:
    with http.reply(CONTROL_ROUTE, changes, accept=(HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND)) as reply:
        error, steered = reply.get("error"), "policy" in reply
    if isinstance(error, str):
        raise InputError(f"nothing was changed: {error}")
    if not steered:
        raise InputError(f"{http.url} cannot be steered. Launch it with the plugin's option `control` set to true")
    return reply
