"""The reference decoder's Python interface."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dspark_plugin._errors import InputError
from dspark_plugin._options import REFERENCE_POLICIES, Options
from dspark_plugin.confidence._calibration import load_calibration
from dspark_plugin.cost._model import CostModel
from dspark_plugin.cost._profile import load_profile
from dspark_plugin.decoding._batch import Batch, Request
from dspark_plugin.decoding._caches import attention_windows
from dspark_plugin.decoding._policies import Controlled, EarlyStop, Policy, Threshold
from dspark_plugin.decoding._sampling import Sampling
from dspark_plugin.decoding._timing import time_rounds
from dspark_plugin.drafter._checkpoint import Checkpoint
from dspark_plugin.drafter._loading import empty_drafter, load_drafter
from dspark_plugin.scheduler._controller import Controller

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class Generation:
    prompt_ids: list[int]
    output_ids: list[int]
    """With the stop token, if one ended it."""
    text: str
    accepted_drafts_per_round: list[int]
    """The last round counts only drafts that are in the output."""
    verified_drafts_per_round: list[int]
    confidence_logits_per_round: list[list[float]]
    """Each round's whole block, before calibration."""


class Decoder:
    """A target and its drafter, loaded once. It is written to be read and trusted; the engines are for speed."""

    def __init__(
        self,
        target: str | PathLike[str],
        drafter: str | PathLike[str],
        *,
        dtype: str = "auto",
        device: str = "auto",
        target_revision: str | None = None,
        drafter_revision: str | None = None,
    ) -> None:
        """Each model is a folder or a hub id. `auto` is CUDA in the target's own type, or else the CPU in float32."""
        where = _device(device)
        if dtype != "auto" and dtype not in _DTYPES:
            raise InputError(f"dtype is {dtype!r}; it must be auto, {', '.join(_DTYPES)}")
        checkpoint = Checkpoint(str(drafter), drafter_revision)
        empty_drafter(checkpoint.description(), drafter)  # so that a bad config fails before a large target loads
        chosen = _DTYPES.get(dtype, torch.float32 if where.type == "cpu" else "auto")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(target, revision=target_revision)
            self._target = AutoModelForCausalLM.from_pretrained(target, revision=target_revision, dtype=chosen)
        except Exception as error:  # Transformers raises a dozen kinds for a wrong or damaged model
            raise InputError(f"cannot load the target {target}: {str(error).strip().splitlines()[0]}") from error
        self._target.to(where)
        self._config = self._target.config.get_text_config()
        attention_windows(self._config)
        self._drafter = load_drafter(checkpoint, self._target)
        self._timed: dict[int, CostModel] = {}

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        max_new_tokens: int = 256,
        stop_token_ids: Collection[int] | None = None,
        seed: int | None = None,
        batch_size: int = 8,
        policy: str | None = None,
        budget_fraction: float | None = None,
        threshold: float | None = None,
        profile: str | PathLike[str] | None = None,
        calibration: str | PathLike[str] | None = None,
    ) -> Iterator[Generation]:
        """One generation for each prompt, in order, a batch at a time. Arguments are checked at the call.

        A prompt is text or a list of messages, both of which go through the chat template, or token ids.
        Prompt i draws from `seed` + i. The policy is `auto`, unless a fraction or a threshold implies another.
        """
        if isinstance(prompts, str):
            raise InputError("prompts must be a list; for one prompt, pass [prompt]")
        for name, value in (("max_new_tokens", max_new_tokens), ("batch_size", batch_size)):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} is {value!r}; it must be a whole number, 1 or more")
        stop_tokens = self._stop_tokens() if stop_token_ids is None else set(stop_token_ids)
        first_seed = torch.Generator().seed() if seed is None else seed
        requests = [
            self._request(number, prompt, max_new_tokens, stop_tokens, (first_seed + number - 1) % 2**64)
            for number, prompt in enumerate(prompts, 1)
        ]
        given = {"budget_fraction": budget_fraction, "profile": profile, "calibration": calibration}
        rule = self._policy(policy, threshold, given, max(1, min(batch_size, len(requests))))
        return (
            generation
            for first in range(0, len(requests), batch_size)
            for generation in self._run(requests[first : first + batch_size], sampling or Sampling(), rule)
        )

    @torch.inference_mode()
    def _run(self, requests: list[Request], sampling: Sampling, policy: Policy) -> list[Generation]:
        batch = Batch(self._target, self._drafter, requests, sampling)
        while batch.live:
            batch.round(policy)
        return [
            Generation(
                prompt_ids=request.prompt,
                output_ids=request.output,
                text=self._tokenizer.decode(request.output, skip_special_tokens=True),
                accepted_drafts_per_round=request.accepted,
                verified_drafts_per_round=request.verified,
                confidence_logits_per_round=request.confidence_logits,
            )
            for request in requests
        ]

    def _stop_tokens(self) -> set[int]:
        listed = self._target.generation_config.eos_token_id
        return {*(listed if isinstance(listed, list) else [listed]), self._tokenizer.eos_token_id} - {None}

    def _request(self, number: int, prompt: Prompt, max_new_tokens: int, stop_tokens: set[int], seed: int) -> Request:
        ids = self._encode(number, prompt)
        if not ids:
            raise InputError(f"prompt {number} has no tokens")
        if outside := [token for token in ids if not 0 <= token < self._config.vocab_size]:
            raise InputError(
                f"prompt {number} has the id {outside[0]}, outside the target's {self._config.vocab_size} tokens"
            )
        room = getattr(self._config, "max_position_embeddings", 2**63) - len(ids)
        if room < 1:
            raise InputError(
                f"prompt {number} has {len(ids)} tokens, and the target has room for {len(ids) + room - 1}. Shorten it"
            )
        return Request(ids, min(max_new_tokens, room), stop_tokens, torch.Generator().manual_seed(seed))

    def _encode(self, number: int, prompt: Any) -> list[int]:
        if not isinstance(prompt, str) and all(isinstance(token, Integral) for token in prompt):
            return [int(token) for token in prompt]
        if not self._tokenizer.chat_template:
            if isinstance(prompt, str):
                return self._tokenizer.encode(prompt)
            raise InputError(
                f"prompt {number} is a list of messages, but the target has no chat template. Give text or ids"
            )
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        except Exception as error:  # a template may raise anything
            raise InputError(f"the target's chat template refuses prompt {number}: {error}") from error

    def _policy(self, name: str | None, threshold: float | None, given: dict[str, Any], batch_size: int) -> Policy:
        name = name or (
            "threshold" if threshold is not None else "auto" if given["budget_fraction"] is None else "fixed"
        )
        if name not in REFERENCE_POLICIES:
            raise InputError(f"policy is {name!r}; it must be one of {', '.join(REFERENCE_POLICIES)}")
        for option, value, owner in (
            ("threshold", threshold, "threshold"),
            ("budget_fraction", given["budget_fraction"], "fixed"),
        ):
            if value is not None and name != owner:
                raise InputError(f"{option} has no effect under policy {name!r}: use policy {owner!r}, or leave it out")
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"threshold is {threshold!r}; it must be from 0 to 1")
        controlled = name not in ("threshold", "early-stop")
        options = Options.parse(
            {key: value for key, value in given.items() if value is not None} | ({"policy": name} if controlled else {})
        )
        calibration = load_calibration(options.calibration, self._drafter.description.block_size)
        cost = load_profile(options.profile).cost if options.profile else None
        if name == "threshold":
            return Threshold(calibration, 0.5 if threshold is None else threshold)
        if name == "early-stop":
            return EarlyStop(calibration, cost or self._own_costs(batch_size))
        if name != "fixed":
            cost = cost or self._own_costs(batch_size)
        return Controlled(Controller(options=options, calibration=calibration, cost=cost, ragged=True))

    @torch.inference_mode()
    def _own_costs(self, batch_size: int) -> CostModel:
        if batch_size not in self._timed:
            self._timed[batch_size] = time_rounds(self._target, self._drafter, batch_size)
        return self._timed[batch_size]


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {name!r} cannot be used ({str(error).splitlines()[0]}). Try cpu") from None
    return device
