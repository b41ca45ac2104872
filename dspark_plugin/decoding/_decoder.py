"""The reference decoder's Python interface."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch

from dspark_plugin.decoding._batch import Batch, Lap, Request, no_lap
from dspark_plugin.decoding._passes import holds_only_tokens
from dspark_plugin.decoding._policies import EarlyStop, Policy, Threshold, WholeCopies, whole_blocks
from dspark_plugin.decoding._sampling import Sampling
from dspark_plugin.decoding._target import Prompt, Target
from dspark_plugin.decoding._timing import time_rounds
from dspark_plugin.drafter import Checkpoint, WindowOption
from dspark_plugin.drafter.model import empty_drafter, load_drafter
from dspark_plugin.scheduler import REFERENCE_POLICIES, Options
from dspark_plugin.scheduler.confidence import MOST_NODES, load_calibration
from dspark_plugin.scheduler.cost import CostModel, load_profile
from dspark_plugin.support import InputError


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
    copied_per_round: list[bool]
    """The round verified a copy from the request's own text, and not the drafter's block."""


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
        draft_window: str | int = "auto",
    ) -> None:
        """Each model is a folder or a hub id. `auto` is CUDA in the target's own type, or else the CPU in float32."""
        checkpoint = Checkpoint(str(drafter), drafter_revision)
        empty_drafter(checkpoint.description(), drafter)  # so that a bad config fails before a large target loads
        window = Options.parse({"draft_window": draft_window}).draft_window
        self._pair(Target(target, dtype=dtype, device=device, revision=target_revision), checkpoint, window)

    @classmethod
    def _of(cls, target: Target, checkpoint: Checkpoint, window: WindowOption = "auto") -> "Decoder":
        """With a target that is already loaded."""
        (decoder := cls.__new__(cls))._pair(target, checkpoint, window)
        return decoder

    def _pair(self, target: Target, checkpoint: Checkpoint, window: WindowOption) -> None:
        self._target = target
        self._drafter = load_drafter(checkpoint, self._target.model, window)
        self._timed: dict[int, CostModel] = {}
        self._lap: Lap = no_lap
        self._is_out_of_time: Callable[[], bool] = bool
        """If so, a batch ends after its present round."""
        self._rule: Policy | None = None
        """In place of the one that is asked for."""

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
        copy: bool | None = None,
        tree_nodes: int | None = None,
    ) -> Iterator[Generation]:
        """One generation for each prompt, in order, a batch at a time. Arguments are checked at the call.

        A prompt is text or a list of messages, both of which go through the chat template, or token ids.
        Prompt i draws from `seed` + i. The policy is `auto`, unless a fraction or a threshold implies another.
        With `tree_nodes`, every round verifies a tree of so many drafts.
        """
        if isinstance(prompts, str):
            raise InputError("prompts must be a list; for one prompt, pass [prompt]")
        for name, value in (("max_new_tokens", max_new_tokens), ("batch_size", batch_size)):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} is {value!r}; it must be a whole number, 1 or more")
        stop_tokens = self._target.stop_tokens if stop_token_ids is None else set(stop_token_ids)
        first_seed = torch.Generator().seed() if seed is None else seed
        requests = [
            self._request(number, prompt, max_new_tokens, stop_tokens, (first_seed + number - 1) % 2**64)
            for number, prompt in enumerate(prompts, 1)
        ]
        given = {"budget_fraction": budget_fraction, "profile": profile, "calibration": calibration, "copy": copy}
        if tree_nodes is not None:
            given |= {"policy": None if policy == "auto" else policy, "threshold": threshold}
        trees = None if tree_nodes is None else self._trees(tree_nodes, given)
        rule = self._rule or trees or self._policy(policy, threshold, given, max(1, min(batch_size, len(requests))))
        return (
            generation
            for first in range(0, len(requests), batch_size)
            for generation in self._run(requests[first : first + batch_size], sampling or Sampling(), rule)
        )

    @torch.inference_mode()
    def _run(self, requests: list[Request], sampling: Sampling, policy: Policy) -> list[Generation]:
        batch = Batch(self._target.model, self._drafter, requests, sampling, self._lap)
        while batch.live:
            batch.round(policy)
            if self._is_out_of_time():
                break
        return [
            Generation(
                prompt_ids=request.prompt,
                output_ids=request.output,
                text=self._target.tokenizer.decode(request.output, skip_special_tokens=True),
                accepted_drafts_per_round=request.accepted,
                verified_drafts_per_round=request.verified,
                confidence_logits_per_round=request.confidence_logits,
                copied_per_round=request.copied,
            )
            for request in requests
        ]

    def _request(self, number: int, prompt: Prompt, max_new_tokens: int, stop_tokens: set[int], seed: int) -> Request:
        ids = self._target.encode(prompt, number)
        room = self._target.max_length - len(ids)
        return Request(ids, min(max_new_tokens, room), stop_tokens, torch.Generator().manual_seed(seed))

    def _trees(self, nodes: int, given: dict[str, Any]) -> Policy:
        if not isinstance(nodes, int) or not 1 <= nodes <= MOST_NODES:
            raise InputError(f"tree_nodes is {nodes!r}; it must be a whole number from 1 to {MOST_NODES}")
        if unused := [name for name, value in given.items() if value is not None and name != "copy"]:
            raise InputError(f"{unused[0]} has no effect with tree_nodes, which verifies every node: leave one out")
        if not holds_only_tokens(self._target.model):
            raise InputError(
                "the reference decoder verifies no trees on a target with recurrent or compressing layers. "
                "Leave out the tree's size"
            )
        block_size = self._drafter.description.block_size
        return WholeCopies.learning(block_size, tree_nodes=nodes, copy=given["copy"] is not False)

    def _policy(self, name: str | None, threshold: float | None, given: dict[str, Any], batch_size: int) -> Policy:
        name = name or (
            "threshold" if threshold is not None else "auto" if given["budget_fraction"] is None else "fixed"
        )
        if name not in REFERENCE_POLICIES:
            raise InputError(f"policy is {name!r}; it must be one of {', '.join(REFERENCE_POLICIES)}")
        for option, value, owner in (
            ("threshold", threshold, "threshold"),
            ("budget_fraction", given["budget_fraction"], "fixed"),
            ("copy", given["copy"] or None, "auto"),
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
            return Threshold(whole_blocks(calibration), 0.5 if threshold is None else threshold)
        if name == "early-stop":
            return EarlyStop(whole_blocks(calibration), cost or self._own_costs(batch_size))
        return Policy.of(options, calibration, cost if name == "fixed" else cost or self._own_costs(batch_size))

    @torch.inference_mode()
    def _own_costs(self, batch_size: int) -> CostModel:
        if batch_size not in self._timed:
            self._timed[batch_size] = time_rounds(self._target.model, self._drafter, batch_size)
        return self._timed[batch_size]
