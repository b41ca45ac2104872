"""An engine's own conversion of requests to tokens. It runs in a process of its own, which loads no model.

Both ends of its pipe are here. Each request and each reply is a line of JSON.
"""

import atexit
import functools
import importlib.util
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from dspark_plugin.support._errors import InputError
from dspark_plugin.support.prompts._chat import without_overrides
from dspark_plugin.support.prompts._kinds import Api, ApiRequest

Convert = Callable[[Api, dict[str, Any]], list[int]]
_ENVIRONMENT = {"DSPARK_CPU": "1", "DSPARK_PLUGIN": "off", "VLLM_NO_USAGE_STATS": "1"}


class Refused(InputError):
    """This one request cannot be turned into tokens."""


@functools.cache
def installed_engine() -> str | None:
    return next((engine for engine in ("vllm", "sglang") if importlib.util.find_spec(engine)), None)


class _Routes:
    def __init__(self, engine: str, target: str, revision: str | None) -> None:
        print(f"Loading {engine}'s own conversion of requests to tokens", file=sys.stderr, flush=True)
        self._engine, self._lock = engine, threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{engine}_ext._requests", target, *filter(None, [revision])],
            env={key: value for key, value in os.environ.items() if key != f"{engine.upper()}_PLUGINS"} | _ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # an engine's log may quote the requests
            text=True,
        )
        atexit.register(self._process.kill)
        if error := self._reply().get("error"):
            raise InputError(
                f"{engine} cannot convert requests for {target} ({error}). Check that it serves that model"
            )

    def tokens(self, request: ApiRequest) -> list[int]:
        with self._lock:
            print(json.dumps([request.api, without_overrides(request)]), file=self._process.stdin, flush=True)
            reply = self._reply()
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["tokens"]

    def _reply(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        if not (line := self._process.stdout.readline()):
            raise InputError(f"{self._engine} ended while converting requests. `dspark doctor` checks its install")
        return json.loads(line)


routes_of = functools.cache(_Routes)


def serve_conversions(load: Callable[[str, str | None], Convert]) -> None:
    """The program's side. Its arguments are the target and perhaps its revision."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the engines log to both

    def reply(work: Callable[[], Any]) -> None:
        try:
            content = {"tokens": work()}
        except Exception as error:  # a route or a template may raise anything
            content = {"error": f"{type(error).__name__}: {' '.join(str(error).split()):.300}"}
        print(json.dumps(content), file=replies, flush=True)

    loaded: list[Convert] = []
    reply(lambda: loaded.append(load(sys.argv[1], next(iter(sys.argv[2:]), None))))
    for line in sys.stdin if loaded else ():
        reply(functools.partial(loaded[0], *json.loads(line)))
