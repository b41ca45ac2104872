"""From turns to figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from dspark_plugin.commands.bench._arms import CHAINS, CONTROL
from dspark_plugin.commands.bench._intervals import Estimate, estimate, rate
from dspark_plugin.commands.bench._run import Results
from dspark_plugin.commands.load import Answer, Cell, Traffic, Turn

_PERCENTILES = (50, 95, 99)


@dataclass(frozen=True)
class Limits:
    """A request counts towards goodput if it keeps both."""

    ttft_ms: float | None
    tpot_ms: float | None

    def kept_by(self, answer: Answer) -> bool:
        return 1000 * answer.ttft <= (self.ttft_ms or np.inf) and 1000 * answer.tpot <= (self.tpot_ms or np.inf)


@dataclass(frozen=True, kw_only=True)
class Row:
    arm: str
    concurrency: int
    temperature: float
    context: int
    requests: int
    tokens_per_s: Estimate
    speed_up: Estimate
    """Over plain decoding."""
    estimated_speed_up: float | None
    """What the plugin in that server took it to be."""
    user_tokens_per_s: float
    """After a request's first token."""
    goodput: float
    ttft_ms: dict[str, float]
    tpot_ms: dict[str, float]
    speed_up_by_domain: dict[str, float]
    """Of a request's tokens over its whole time."""
    accepted_length: float | None
    verify_waste: float | None
    """The share of verified drafts that were rejected."""
    same_as_plain: float | None
    """The share of greedy answers."""
    host_mib: int
    kv_tokens: int | None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The plugin in one cell."""

    concurrency: int
    temperature: float
    context: int
    best_other: str
    over_best_other: Estimate
    speed_up: Estimate
    estimated_speed_up: float | None
    allowed_speed_up: float | None
    share_of_allowed: float | None


def _own_rate(answers: Sequence[Answer]) -> float:
    return sum(answer.tokens for answer in answers) / sum(answer.seconds for answer in answers)


def _accepted_length(drafts: Counter[str]) -> float | None:
    return 1 + drafts["accepted"] / drafts["rounds"] if drafts["rounds"] else None


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{share}": 1000 * float(np.percentile(seconds or [0], share)) for share in _PERCENTILES}


class Figures:
    def __init__(self, results: Results, traffic: Traffic, limits: Limits) -> None:
        """With no limit given, a token may take twice what it does in plain decoding at the lightest load."""
        self._results = results
        finished = [key for key in results.turns if results.finished(*key) and results.finished(key[0], "plain")]
        finished.sort(key=lambda key: (key[0], key[1] != "plain", key[1] == "plugin", key[1]))
        if finished and limits == Limits(None, None):
            limits = replace(limits, tpot_ms=2000 * float(np.median([a.tpot for a in self._answers(*finished[0])])))
        self.limits = limits
        self.rows = [self._row(cell, arm) for cell, arm in finished]
        self.verdicts = [
            self._verdict(
                cell, [other for at, other in finished if at == cell and other not in (arm, CHAINS, CONTROL)], traffic
            )
            for cell, arm in finished
            if arm == "plugin"
        ]

    def _turns(self, cell: Cell, arm: str) -> list[Turn]:
        return self._results.turns[cell, arm]

    def _answers(self, cell: Cell, arm: str, domain: str | None = None) -> list[Answer]:
        answers = (answer for turn in self._turns(cell, arm) for answer in turn.answers)
        return [answer for answer in answers if domain in (None, answer.question.domain)]

    def _estimate(self, cell: Cell, arm: str, over: str | None = None) -> Estimate:
        return estimate(self._turns(cell, arm), self._turns(cell, over) if over else None)

    def _row(self, cell: Cell, arm: str) -> Row:
        answers, drafts, speed = self._answers(cell, arm), self._results.drafts[cell, arm], self._estimate(cell, arm)
        tokens, (host_bytes, kv_tokens) = sum(answer.tokens for answer in answers), self._results.memory[cell, arm]
        plain = {answer.question.number: answer.text for answer in self._answers(cell, "plain")}
        return Row(
            arm=arm,
            **vars(cell),
            requests=len(answers),
            tokens_per_s=speed,
            speed_up=self._estimate(cell, arm, "plain"),
            estimated_speed_up=drafts["plain_ms"] / drafts["busy_ms"] if drafts["busy_ms"] else None,
            user_tokens_per_s=(tokens - len(answers)) / (sum(each.seconds - each.ttft for each in answers) or np.inf),
            goodput=speed.value * sum(answer.tokens for answer in answers if self.limits.kept_by(answer)) / tokens,
            ttft_ms=_percentiles([answer.ttft for answer in answers]),
            tpot_ms=_percentiles([answer.tpot for answer in answers if answer.tokens > 1]),
            speed_up_by_domain={
                domain: _own_rate(self._answers(cell, arm, domain)) / _own_rate(self._answers(cell, "plain", domain))
                for domain in sorted({answer.question.domain for answer in answers} - {""})
            },
            accepted_length=_accepted_length(drafts),
            verify_waste=1 - drafts["accepted"] / drafts["verified"] if drafts["verified"] else None,
            same_as_plain=None if cell.temperature else fmean(a.text == plain[a.question.number] for a in answers),
            host_mib=host_bytes // 2**20,
            kv_tokens=kv_tokens,
        )

    def _verdict(self, cell: Cell, others: list[str], traffic: Traffic) -> Verdict:
        best, rehearsal = max(others, key=lambda arm: rate(self._turns(cell, arm))), self._results.rehearsal
        speed_up, length = (
            self._estimate(cell, "plugin", "plain"),
            fmean(a.tokens for a in self._answers(cell, "plain")),
        )
        whole = self._results.drafts[cell, "stock"] if "stock" in others else Counter[str]()
        allowed = rehearsal.allowed_speed_up(cell, traffic, length, _accepted_length(whole)) if rehearsal else None
        return Verdict(
            **vars(cell),
            best_other=best,
            over_best_other=self._estimate(cell, "plugin", best),
            speed_up=speed_up,
            estimated_speed_up=self._row(cell, "plugin").estimated_speed_up,
            allowed_speed_up=allowed,
            share_of_allowed=allowed and speed_up.value / allowed,
        )
