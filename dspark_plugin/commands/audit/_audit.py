"""Running both tests against two servers."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice

from dspark_plugin.commands.audit._clients import Client, Scored
from dspark_plugin.commands.audit._distribution import Distribution, judge
from dspark_plugin.commands.audit._greedy import Difference, compare, tolerance
from dspark_plugin.support import InputError
from dspark_plugin.support.prompts import Prompt, spread
from dspark_plugin.support.reports import progress

_MAX_PROMPTS = 64
_ROOM_TO_SCORE = 8  # tokens; a server keeps some back
_FEWEST_PER_ANSWER = 4  # tokens on average, at which sampling gives up


@dataclass(frozen=True, kw_only=True)
class Greedy:
    prompts: int
    tokens: int
    tolerance: float
    differences: list[Difference]

    @property
    def passed(self) -> bool:
        return all(difference.kind != "fault" for difference in self.differences)


class Audit:
    def __init__(self, url: str, reference_url: str, *, max_new_tokens: int, concurrency: int) -> None:
        self._server, self._reference = Client.connect(url), Client.connect(reference_url)
        self._max_new_tokens, self._concurrency = max_new_tokens, concurrency
        self.warnings: list[str] = []
        self.verified_drafts: dict[str, int | None] = {}
        if self._server.model != self._reference.model:
            self.warnings.append(f"The servers name different models: {self._server.model}, {self._reference.model}.")

    def encode(self, prompts: Sequence[Prompt]) -> dict[int, list[int]]:
        """By their number in the file."""
        encoded = {at + 1: self._reference.encode(prompts[at]) for at in spread(len(prompts), _MAX_PROMPTS)}
        for number, ids in encoded.items():
            if self._room(ids) < 2:
                raise InputError(f"prompt {number} has {len(ids)} tokens, which leaves no room to answer. Shorten it")
        return encoded

    def greedy(self, prompts: dict[int, list[int]], within: float | None) -> Greedy:
        def plain(ids: list[int]) -> tuple[list[int], list[float], list[Scored]]:
            answer, logprobs = self._reference.generate(ids, self._room(ids), temperature=0, logprobs=True)
            return answer, logprobs, self._reference.score(ids, answer)

        progress(f"Comparing greedy answers to {len(prompts)} prompts")
        with self._phase("greedy") as pool:
            answers = list(pool.map(lambda ids: self._answer(ids, temperature=0), prompts.values()))
            wanted, logprobs, scored = zip(*pool.map(plain, prompts.values()), strict=True)
        within = tolerance(sum(logprobs, []), sum(scored, [])) if within is None else within  # noqa: RUF017
        found = [compare(*case, within) for case in zip(prompts, answers, wanted, strict=True)]
        tokens = sum(map(len, answers))
        return Greedy(prompts=len(prompts), tokens=tokens, tolerance=within, differences=list(filter(None, found)))

    def distribution(self, prompts: dict[int, list[int]], tokens: int) -> Distribution:
        scored: list[Scored] = []
        turns = islice(cycle(prompts.values()), max(tokens // _FEWEST_PER_ANSWER, 1))
        with self._phase("distribution") as pool:
            while len(scored) < tokens and (batch := list(islice(turns, 4 * self._concurrency))):
                progress(f"Sampling at temperature 1: {len(scored)} of {tokens} tokens")
                for answer in pool.map(lambda ids: self._answer(ids, temperature=1), batch):
                    scored += answer[1:]  # the first comes from the prefill
        result = judge(scored)
        if result.p_value is None:
            self.warnings.append(
                "The answers left too little to chance to test. Give freer --prompts, or more --sampled-tokens."
            )
        return result

    def _answer(self, ids: list[int], *, temperature: float) -> list[Scored]:
        answer, _ = self._server.generate(ids, self._room(ids), temperature=temperature)
        return self._reference.score(ids, answer) if answer else []

    def _room(self, ids: list[int]) -> int:
        longest = min(self._server.max_length, self._reference.max_length) - _ROOM_TO_SCORE
        return min(self._max_new_tokens, longest - len(ids))

    @contextmanager
    def _phase(self, name: str) -> Iterator[ThreadPoolExecutor]:
        clients, pool = (self._server, self._reference), ThreadPoolExecutor(self._concurrency)
        before = [client.verified_drafts() for client in clients]
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
        after = [client.verified_drafts() for client in clients]
        verified, by_reference = (None if a is None or b is None else b - a for a, b in zip(before, after, strict=True))
        self.verified_drafts[name] = verified
        if by_reference:
            self.warnings.append("The reference speculates too. Start it with no speculative flags.")
        if not verified:
            self.warnings.append(
                f"The server {'counts' if verified is None else 'verified'} no draft in the {name} test, which so says "
                "nothing of speculation. Check that --url is the server with the drafter and that its metrics are on; "
                "then lower --concurrency, or serve with policy fixed."
            )

    def verdict(self, name: str, passed: bool | None) -> bool | None:
        """None for a test that found nothing wrong because it met nothing to test."""
        return None if passed and not self.verified_drafts[name] else passed
