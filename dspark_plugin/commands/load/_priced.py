"""An engine on the priced clock, and its users' side of the link to it."""

import itertools
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dspark_plugin.commands.load._crowd import Answer, Crowd, Turn
from dspark_plugin.priced import Order, Orders, Report
from dspark_plugin.support import EngineError
from dspark_plugin.support.servers import EngineServer, engine_process, samples_in

# The order of a set, and the rounding of a sum over several threads, could each change what is drafted.
_REPEATABLE = {"DSPARK_CPU": "graphs", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}


class PricedServer(EngineServer):
    """It has no port. Its clock stands between calls."""

    def __init__(self, link: socket.socket, pid: int, log_path: Path) -> None:
        self.pid, self.log_path, self._link, self._lines = pid, log_path, link, link.makefile("rb")
        self._request_numbers, self._turns, self._now = itertools.count(), 0, 0.0
        self._exchange(None)

    def now(self) -> float:
        return self._now

    def metrics(self) -> list[Any]:
        return samples_in(self._exchange(Orders(asks_for_metrics=True)).metrics)

    def flush_caches(self) -> None:
        self._exchange(Orders(flushes_caches=True))

    def serve(self, crowd: Crowd) -> Turn | EngineError:
        try:
            return self._serve(crowd)
        except EngineError as error:
            return error

    def _serve(self, crowd: Crowd) -> Turn:
        self._turns += 1
        free_users = [crowd.requests_of(user) for user in range(crowd.cell.concurrency)]
        running: dict[str, tuple[Answer, Iterator[tuple[Answer, int]]]] = {}
        while all(requests := [next(user, None) for user in free_users]):
            orders = Orders()
            for user, (answer, max_tokens) in zip(free_users, filter(None, requests), strict=True):
                orders.requests.append(order := self._order(crowd, answer, max_tokens))
                running[order.id] = answer, user
            report = self._exchange(orders)
            for request, when, tokens in report.arrivals:
                answer = running[request][0]
                answer.arrivals.append((when, len(tokens)))
                answer.text += "".join(f" {token}" for token in tokens)
            ended = [running.pop(request) for request in report.ended]
            if not all(answer.tokens for answer, _ in ended):
                raise self.failure("the engine failed a request (an answer had no tokens)")
            free_users = [user for _, user in ended]
        self._exchange(Orders(cancels_all=True))
        return crowd.turn()

    def _order(self, crowd: Crowd, answer: Answer, max_tokens: int) -> Order:
        return Order(
            id=f"request-{next(self._request_numbers)}.",
            prompt_ids=answer.question.ids,
            max_tokens=max_tokens,
            temperature=crowd.cell.temperature,
            cache_salt=f"{self._turns}.{answer.question.lap}",
            ignore_eos=crowd.traffic.ignore_eos,
        )

    def _exchange(self, orders: Orders | None) -> Report:
        line = b""
        with suppress(OSError):
            if orders is not None:
                self._link.sendall(orders.model_dump_json().encode() + b"\n")
            line = self._lines.readline()
        if not line:
            raise self.failure("the engine exited")
        report = Report.model_validate_json(line)
        self._now = report.now
        return report


@contextmanager
def priced_server(
    engine: str, machine: str, arguments: Sequence[str], *, env: Mapping[str, str]
) -> Iterator[PricedServer]:
    """Run the engine with these arguments until the block ends."""
    ours, theirs = socket.socketpair()
    command = [f"{engine}_ext.cpu.priced", machine, str(theirs.fileno()), *arguments]
    with ours, engine_process(command, env={**env, **_REPEATABLE}, pass_fds=[theirs.fileno()]) as (process, log):
        theirs.close()
        yield PricedServer(ours, process.pid, log)
