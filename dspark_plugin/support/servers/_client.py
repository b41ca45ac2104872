"""Requests to an engine's server."""

import functools
import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from dspark_plugin.support._errors import InputError

_KEY_VARIABLE = "DSPARK_API_KEY"
FIRST_SECONDS, _REQUEST_SECONDS = 30, 900

_tls_context = functools.cache(httpx.create_ssl_context)
"""Reading the certificates takes longer than asking a replica, so a fleet's clients share them."""


class Http:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = httpx.URL(self.url)
            usable = parts.scheme in ("http", "https") and parts.host and parts.port in (None, *range(1, 2**16))
        except httpx.InvalidURL:
            usable = False
        if not usable:
            raise InputError(f"{url!r} is not a server's address. Write it like http://127.0.0.1:8000")
        is_remote = parts.host not in ("127.0.0.1", "localhost", "::1")  # a proxy could not reach these
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if (key := os.environ.get(_KEY_VARIABLE)) else None,
            trust_env=is_remote,
            verify=_tls_context(trust_env=is_remote),
            follow_redirects=True,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def send(
        self, route: str, body: object = None, *, seconds: float = _REQUEST_SECONDS, accept: Container[int] = ()
    ) -> httpx.Response:
        try:
            response = self._client.request(
                "GET" if body is None else "POST", self.url + route, json=body, timeout=seconds
            )
        except httpx.HTTPError as error:
            raise InputError(f"{self.url} does not answer ({error}). Check the address, and that it is up") from None
        if (status := response.status_code) >= httpx.codes.BAD_REQUEST and status not in accept:
            said = f"Put its key in {_KEY_VARIABLE}" if status in (401, 403) else f"It says: {response.content[:300]!r}"
            raise InputError(f"{self.url}{route} answers with status {status}. {said}")
        return response

    @contextmanager
    def reply(
        self, route: str, body: object = None, *, seconds: float = _REQUEST_SECONDS, accept: Container[int] = ()
    ) -> Iterator[Any]:
        """A reply that lacks what the block reads from it is an error too."""
        response = self.send(route, body, seconds=seconds, accept=accept)
        try:
            yield response.json()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{self.url}{route} does not answer as vLLM or SGLang does ({error!r:.80}). "
                "Give the engine's own address, and not a gateway's"
            ) from None

    def metrics(self, prefix: str = "") -> list[Any]:
        """The samples on `/metrics` whose names begin so, each with its `name`, `labels` and `value`."""
        lines = self.send("/metrics", seconds=FIRST_SECONDS).text.split("\n")
        return samples_in("\n".join(line for line in lines if line.startswith(prefix)))

    def counters(self) -> Counter[str]:
        return counters_of(self.metrics())


def samples_in(metrics: str) -> list[Any]:
    # An engine in this process must have set its folder for metrics before this is first imported.
    from prometheus_client.parser import text_string_to_metric_families

    return [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]


def counters_of(samples: Iterable[Any]) -> Counter[str]:
    """Summed over their labels."""
    totals: Counter[str] = Counter()
    for sample in samples:
        if sample.name.endswith("_total"):
            totals[sample.name] += round(sample.value)
    return totals
