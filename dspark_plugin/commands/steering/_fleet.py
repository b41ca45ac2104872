"""Asking several replicas at once, and telling whether an address stands for just one."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from dspark_plugin.support import InputError
from dspark_plugin.support.servers import Http

Result = TypeVar("Result")

PROBES = 8
"""Each is a new connection. A balancer that picks one of two servers at random gets past so many once in 128 times."""
_MOST_AT_ONCE = 64


class Replies(NamedTuple, Generic[Result]):
    """Both are by address, in the order in which those were given."""

    reached: dict[str, Result]
    failed: dict[str, str]


def ask_each(urls: Sequence[str], ask: Callable[[Http], Result]) -> Replies[Result]:
    """With one address, a failure is raised."""
    servers = {http.url: http for http in map(Http, urls)}
    replies: Replies[Result] = Replies({}, {})
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        for url, future in [(url, pool.submit(ask, http)) for url, http in servers.items()]:
            try:
                replies.reached[url] = future.result()
            except InputError as error:
                if len(servers) == 1:
                    raise
                replies.failed[url] = str(error)
    return replies


def require_one_server(http: Http, identities: Collection[object]) -> None:
    if (count := len({*identities})) > 1:
        raise InputError(
            f"{http.url} answers as {count} servers, so it is a load balancer, or its server has just restarted. "
            "Give each replica's own address, with a --url for each"
        )
