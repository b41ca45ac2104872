"""JSON requests to a server that the user names."""

import json
import os
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from dspark_plugin.support._errors import InputError

_KEY_VARIABLE = "DSPARK_API_KEY"
FIRST_SECONDS, _REQUEST_SECONDS = 30, 900


class Http:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise InputError(f"{url!r} is not a server's address. Write it like http://127.0.0.1:8000")
        direct = parts.hostname in ("127.0.0.1", "localhost", "::1")  # a proxy could not reach these
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if direct else None))

    def text(self, route: str, body: object = None, *, seconds: float = _REQUEST_SECONDS) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        if key := os.environ.get(_KEY_VARIABLE):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with self._opener.open(request, timeout=seconds) as response:
                return response.read().decode(errors="replace")
        except HTTPError as error:
            said = f"Put its key in {_KEY_VARIABLE}" if error.code in (401, 403) else f"It says: {error.read(300)!r}"
            raise InputError(f"{self.url}{route} answers with status {error.code}. {said}") from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise InputError(f"{self.url} does not answer ({cause}). Check the address, and that it is up") from None

    @contextmanager
    def reply(self, route: str, body: object = None, *, seconds: float = _REQUEST_SECONDS) -> Iterator[Any]:
        """A reply that lacks what the block reads from it is an error too."""
        text = self.text(route, body, seconds=seconds)
        try:
            yield json.loads(text)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{self.url}{route} does not answer as vLLM or SGLang does ({error!r:.80}). "
                "Give the engine's own address, and not a gateway's"
            ) from None
