"""A steady load: what each user asks in a turn, and which part of the turn is timed."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dspark_plugin.commands.load._traffic import Cell, Question, Traffic


@dataclass
class Answer:
    question: Question
    sent: float
    arrivals: list[tuple[float, int]] = field(default_factory=list)
    """When tokens came, and how many."""
    text: str = ""

    @property
    def tokens(self) -> int:
        return sum(count for _, count in self.arrivals)

    @property
    def seconds(self) -> float:
        return self.arrivals[-1][0] - self.sent

    @property
    def ttft(self) -> float:
        return self.arrivals[0][0] - self.sent

    @property
    def tpot(self) -> float:
        return (self.seconds - self.ttft) / max(self.tokens - 1, 1)


@dataclass(frozen=True)
class Turn:
    answers: list[Answer]
    tokens: int
    """That came to any user, in the `seconds` in which all were busy."""
    seconds: float


class Crowd:
    """Each user sends a request as soon as its last one ends. The turn is over once any user has no more to ask."""

    def __init__(self, traffic: Traffic, cell: Cell, numbers: range, now: Callable[[], float]) -> None:
        """`numbers` are the questions that count. Others keep the load up before and after them."""
        self.traffic, self.cell, self._numbers, self._now = traffic, cell, numbers, now
        self._next = itertools.count(numbers.start)
        self._all: list[Answer] = []
        self._openers: list[Answer] = []
        self.counted: list[Answer] = []

    def requests_of(self, user: int) -> Iterator[tuple[Answer, int]]:
        """Each one's answer, which the caller fills before it takes the next, and the most tokens that it may have."""
        traffic, users, context = self.traffic, self.cell.concurrency, self.cell.context
        if users > 1:  # first answers of every length, so that the users do not move in step
            self._openers.append(opener := self._sent(traffic.question(self._numbers.start - 1 - user, context)))
            yield opener, 1 + traffic.max_new_tokens * (user + 1) // (users + 1)
        while len(self.counted) < len(self._numbers):
            answer = self._sent(traffic.question(next(self._next), context))
            yield answer, traffic.max_new_tokens
            self.counted += [answer] * (answer.question.number in self._numbers)

    def turn(self) -> Turn:
        start = max((each.arrivals[0][0] for each in self._openers if each.arrivals), default=self.counted[0].sent)
        end = max(each.arrivals[-1][0] for each in self.counted)
        tokens = sum(count for each in self._all for when, count in each.arrivals if start < when <= end)
        return Turn(self.counted, tokens, end - start)

    def _sent(self, question: Question) -> Answer:
        self._all.append(answer := Answer(question, self._now()))
        return answer
