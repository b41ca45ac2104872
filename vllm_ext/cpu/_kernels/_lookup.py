"""NumPy versions of the n-gram and suffix methods, so that a benchmark of them times no interpreter."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.suffix import speculator as suffix

Tokens = NDArray[np.int32]

_MATCH_BUCKETS = [1, 2, 3, 4, 5, 6, 10, 20]  # the longest match in each but the last


def _continuation(text: Tokens, most: int, size: int) -> tuple[int, list[int]]:
    """The length of the longest earlier match of the text's end, and what followed the latest such."""
    ends, matched = np.arange(1, len(text)), 0
    while matched < min(most, len(text)):
        longer = ends[(ends > matched) & (text[ends - 1 - matched] == text[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return matched, text[ends[-1] :][:size].tolist() if matched else []


def _texts(speculator: Any, batch: Any) -> list[tuple[int, Tokens]]:
    tokens, lengths = speculator.req_states.all_token_ids.gpu.numpy(), speculator.req_states.total_len.gpu.numpy()
    return [(state, tokens[state, : lengths[state]]) for state in batch.idx_mapping.tolist()]


def _write(speculator: Any, row: int, drafts: list[int], filler: Tensor) -> None:
    speculator.drafts.numpy()[row] = [*drafts, *[int(filler)] * (speculator.num_speculative_steps - len(drafts))]


def ngram(self: Any, input_batch: Any, num_sampled: Tensor, last_sampled: Tensor, **more: Any) -> Tensor:
    if more.get("dummy_run"):
        return NotImplemented
    for row, (state, text) in enumerate(_texts(self, input_batch)):
        matched, drafts = _continuation(text, self.max_n, self.num_speculative_steps)
        _write(self, row, drafts if matched >= self.min_n and num_sampled[row] else [], last_sampled[state])
    return self.drafts[: input_batch.num_reqs]


def suffixes(
    self: Any, input_batch: Any, num_sampled: Tensor, num_rejected: Tensor, last_sampled: Tensor, **more: Any
) -> Tensor:
    if more.get("dummy_run"):
        return NotImplemented
    texts, size, counts = _texts(self, input_batch), self.num_speculative_steps, self.accept_stats.numpy()
    buckets, valid = self.last_bucket.numpy(), self.last_valid.numpy()
    if self.enable_adaptive_verification:
        buckets[self.new_slots] = -1
        self.new_slots.clear()
        for (state, _), sampled, rejected in zip(texts, num_sampled.tolist(), num_rejected.tolist(), strict=True):
            if buckets[state] >= 0 and sampled:
                known = min(sampled, sampled - 1 + rejected, valid[state])
                counts[buckets[state], :known] += np.column_stack([np.arange(known) < sampled - 1, np.ones(known, int)])
        self.num_steps += 1
        counts >>= int(self.num_steps % suffix._STATS_HALF_LIFE == 0)
    for row, (state, text) in enumerate(texts):
        own = _continuation(text, self.max_depth, size)
        remembered = _from_earlier_answers(self, text) if self.has_corpus else (0, [])
        matched, drafts = max(own, remembered, key=lambda found: found[0])
        drafts *= bool(num_sampled[row])
        _write(self, row, drafts, last_sampled[state])
        self.num_valid[row] = len(drafts)
        if self.enable_adaptive_verification:
            bucket = np.searchsorted(_MATCH_BUCKETS, matched) + (len(_MATCH_BUCKETS) + 1) * (remembered[0] > own[0])
            chances = (counts[bucket, :, 0] + 1) / (counts[bucket, :, 1] + 2) * (np.arange(size) < len(drafts))
            self.draft_token_confidence_probs[row] = torch.from_numpy(chances)
            buckets[state], valid[state] = bucket if drafts else -1, len(drafts)
    return self.drafts[: input_batch.num_reqs]


def _bucket(latest_first: Tokens, count: int) -> int:
    mixed = 0
    for token in latest_first.tolist():
        mixed = (mixed ^ token) * suffix._HASH_MUL % 2**64
    return (mixed >> 29 ^ mixed) % count


def _from_earlier_answers(speculator: Any, text: Tokens) -> tuple[int, list[int]]:
    """The index names a few places in the corpus. For each length of match, those that reach it vote on a chain."""
    corpus, size, end = speculator.corpus.numpy(), speculator.num_speculative_steps, text[::-1][: speculator.max_depth]
    places: dict[int, tuple[int, int, list[int]]] = {}  # the entry, which is larger if newer; the match; what follows
    for table, key in zip(speculator.table.numpy(), (4, 2), strict=True):
        for entry in table[_bucket(text[::-1][:key], speculator.num_buckets)].tolist():
            place = entry % 2**32
            if entry >= 0 and place < len(corpus) and corpus[place] >= 0:
                before = corpus[max(place - len(end), 0) : place][::-1]
                after = [*corpus[place : place + size].tolist(), -1]
                if (matched := int(np.cumprod(before == end[: len(before)]).sum())) >= key:
                    places.setdefault(place, (entry, matched, after[: after.index(-1)]))

    def vote(least: int) -> tuple[float, int, list[int]]:
        voters = sorted((each for each in places.values() if each[1] >= least), reverse=True)
        at_first, votes, chain = len(voters), 0, list[int]()
        while voters := [each for each in voters if len(each[2]) > len(chain)]:
            [(token, count)] = Counter(each[2][len(chain)] for each in voters).most_common(1)
            voters, votes = [each for each in voters if each[2][len(chain)] == token], votes + count
            chain.append(token)
        return votes / at_first, least, chain

    return max(map(vote, {each[1] for each in places.values()}), default=(0, 0, []))[1:]
