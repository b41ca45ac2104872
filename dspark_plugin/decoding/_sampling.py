"""Sampling options, and rejection sampling that keeps the law which they define."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dspark_plugin.support import InputError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """They apply in vLLM's order: penalties, temperature, top-k, top-p."""

    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    """Scales the logits of tokens in the prompt or the output."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    """These two are subtracted for tokens in the output."""
    sample_drafts: bool = False
    """Draw drafts at the temperature. By default each draft is the drafter's best token."""

    def __post_init__(self) -> None:
        for name, fine, wanted in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", isinstance(self.top_k, int) and self.top_k >= 0, "a whole number, 0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("presence_penalty", math.isfinite(self.presence_penalty), "finite"),
            ("frequency_penalty", math.isfinite(self.frequency_penalty), "finite"),
        ):
            if not fine:
                raise InputError(f"{name} is {getattr(self, name)!r}; it must be {wanted}")


def probabilities(logits: Tensor, temperature: float) -> Tensor:
    """At temperature 0, all on the best token: greedy decoding is then a case of sampling."""
    if temperature == 0:
        return F.one_hot(logits.argmax(-1), logits.shape[-1]).double()
    logits = logits.double()
    return ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)


def target_law(
    logits: Tensor, sampling: Sampling, prompt: Sequence[int], output: Sequence[int], drafts: Sequence[int]
) -> Tensor:
    """[drafts + 1, vocab]: the target's distribution after the output and each prefix of the drafts."""
    logits = _penalised(logits.double(), sampling, prompt, output, drafts)
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -math.inf)
    probs = probabilities(logits, sampling.temperature)
    if sampling.top_p < 1 and sampling.temperature:
        ranked, order = probs.sort(descending=True)
        probs = probs.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < sampling.top_p))
    return probs / probs.sum(-1, keepdim=True)


def _penalised(
    logits: Tensor, sampling: Sampling, prompt: Sequence[int], output: Sequence[int], drafts: Sequence[int]
) -> Tensor:
    if (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) == (1, 0, 0):
        return logits

    def count(tokens: Sequence[int]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=logits.device).bincount(minlength=logits.shape[-1])

    # A row is reached only if the drafts before it were accepted, so they count as output there.
    counts = torch.stack([count(output), *(count([draft]) for draft in drafts)]).cumsum(0).double()
    scaled = torch.where(logits > 0, logits / sampling.repetition_penalty, logits * sampling.repetition_penalty)
    logits = torch.where(counts + count(prompt) > 0, scaled, logits)
    return logits - sampling.frequency_penalty * counts - sampling.presence_penalty * counts.sign()


def draw(probs: Tensor, generator: torch.Generator) -> int:
    """One index, in proportion to [vocab] `probs`. The noise comes from the CPU, whatever the device."""
    bounds = probs.cumsum(-1)
    return int(torch.searchsorted(bounds, bounds[-1] * (1 - _uniform(generator))))


def _uniform(generator: torch.Generator) -> float:
    return float(torch.rand((), dtype=torch.float64, generator=generator))


def verify(target_probs: Tensor, draft_probs: Tensor, drafts: Sequence[int], generator: torch.Generator) -> list[int]:
    """The accepted drafts and one more token. `draft_probs` is what each draft was really drawn from.

    Drafts past its last row are copies, whose law is all on one token.
    """
    for slot, draft in enumerate(drafts):
        law = (
            draft_probs[slot]
            if slot < len(draft_probs)
            else F.one_hot(torch.tensor(draft), target_probs.shape[1]).to(target_probs)
        )
        if _uniform(generator) * law[draft] >= target_probs[slot, draft]:
            residual = (target_probs[slot] - law).clamp(min=0)
            return [*drafts[:slot], draw(residual if residual.any() else target_probs[slot], generator)]
    return [*drafts, draw(target_probs[len(drafts)], generator)]
