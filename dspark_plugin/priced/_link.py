"""How simulated users reach a priced engine.

Over HTTP, the step in which a request arrives would depend on how busy the CPU is. So the two sides take turns: the
engine runs until an answer ends, and then stands still until the users have said what they ask next.
"""

from collections.abc import Callable, Sequence
from typing import BinaryIO

from pydantic import BaseModel


class Order(BaseModel):
    """One request."""

    id: str
    prompt_ids: list[int]
    max_tokens: int
    temperature: float
    cache_salt: str
    ignore_eos: bool


class Orders(BaseModel):
    """From the users. With none of these set, the engine runs on."""

    requests: list[Order] = []
    cancels_all: bool = False
    flushes_caches: bool = False
    asks_for_metrics: bool = False


class Report(BaseModel):
    """From the engine, on all that has happened since its last."""

    now: float = 0.0
    arrivals: list[tuple[str, float, list[int]]] = []
    """A request's id, the time, and its new tokens."""
    ended: list[str] = []
    metrics: str = ""


class Link:
    """The engine's side. Each message is a line of JSON."""

    def __init__(self, pipe: BinaryIO, now: Callable[[], float], metrics: Callable[[], str]) -> None:
        self._pipe, self._now, self._metrics = pipe, now, metrics
        self._running: set[str] = set()
        self._report = Report()

    def orders(self) -> Orders | None:
        """Call before each step. Once the users have gone, it ends the process."""
        while self._report.ended or not self._running:
            report, self._report = self._report, Report()
            report.now = self._now()
            self._pipe.write(report.model_dump_json().encode() + b"\n")
            self._pipe.flush()
            if not (line := self._pipe.readline()):
                raise SystemExit
            orders = Orders.model_validate_json(line)
            if orders.asks_for_metrics:
                self._report.metrics = self._metrics()
                continue
            self._running = set() if orders.cancels_all else self._running | {each.id for each in orders.requests}
            return orders
        return None

    def deliver(self, request_id: str, tokens: Sequence[int], *, ended: bool) -> None:
        if request_id not in self._running:  # it was cancelled
            return
        if tokens:
            self._report.arrivals.append((request_id, self._now(), list(tokens)))
        if ended:
            self._running.remove(request_id)
            self._report.ended.append(request_id)
