"""The random numbers of vLLM's samplers, so that a seed gives the same text in torch as in Triton.

They are counter-based: MurmurHash3 for Gumbel noise and Philox 4x32-10 for the acceptance test.
NumPy computes them, because torch has no unsigned 32-bit arithmetic.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_WORD = 0xFFFFFFFF
_DRAFT_STREAM = 1 << 30  # added to the position, to keep a draft's noise apart from the target's
# Noise is never under -2.82, and is under 6.94 unless its bits are lucky. So a token far behind needs luck to win.
_LUCKY_BITS, _FAR_BEHIND = 1 << 22, 10


def draw(logits: NDArray[np.float32], seed: int, position: int, *, drafting: bool) -> int:
    """The token whose logit is highest with Gumbel noise. That is worked out only for those that could be."""
    state = 0
    for word in (seed, seed >> 32, position + _DRAFT_STREAM * drafting):
        state = _mix(_rotate(state ^ _scramble(word & _WORD), 13)) & _WORD
    bits = _mix(_rotated_tokens(len(logits)) ^ _rotate(state, 13))
    bits ^= 16  # the message is 16 bytes long
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits ^= bits >> shift
        bits *= factor
    tokens = np.flatnonzero(~(logits < logits.max() - _FAR_BEHIND) | (bits < _LUCKY_BITS))
    bits = bits[tokens]
    uniform = (((bits ^ bits >> 16) + 0.5) * 2.0**-32).astype(np.float32).clip(max=1 - 2.0**-24)
    noise = -np.log(-torch.from_numpy(-uniform).log1p_().numpy())  # NumPy's log1p is fast only with AVX-512
    return int(tokens[(logits[tokens] + noise).argmax()])


def uniform(seed: int, position: int) -> float:
    """One draw from (0, 1)."""
    a, b, c, d = position & _WORD, position >> 32 & _WORD, 0, 0
    low_key, high_key = seed & _WORD, seed >> 32 & _WORD
    for _ in range(10):
        first, second = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = second >> 32 ^ b ^ low_key, second & _WORD, first >> 32 ^ d ^ high_key, first & _WORD
        low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
    return max(min(a, _WORD - a), 1) * 4.6566127342e-10


def _rotate(word: Any, by: int) -> Any:
    return (word << by | word >> 32 - by) & _WORD


def _scramble(word: Any) -> Any:
    return _rotate(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD


def _mix(word: Any) -> Any:
    return word * 5 + 0xE6546B64


@functools.cache
def _rotated_tokens(vocab_size: int) -> NDArray[np.uint32]:
    return _rotate(_scramble(np.arange(vocab_size, dtype=np.uint32)), 13)
