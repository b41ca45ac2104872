"""A worker's side of a step: carry out the plan, calibrate the next block, report the verified one.

All of it is device work on buffers made at start, outside the captured graphs, and none waits.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.distributed.parallel_state import get_tp_group

from dspark_plugin.confidence._calibration import Calibration
from dspark_plugin.cost._fit import StepSample
from dspark_plugin.scheduler._step import Plan
from vllm_ext._launch import Mode, launch_of
from vllm_ext._manager import BudgetManager
from vllm_ext._messages import OutputWithRounds, extend
from vllm_ext._profiling import time_steps
from vllm_ext._ring import OutcomeRing

logger = logging.getLogger("vllm.dspark_plugin")

# vLLM hands over probabilities. They are kept this far from 0 and 1, so that their logits are finite.
CONFIDENCE_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Readiness:
    """What the controller needs to know from the worker that samples."""

    mode: Mode
    reason: str
    has_confidence_head: bool
    buckets: tuple[int, ...]
    max_logits: int | None
    samples: list[StepSample]


class WorkerSide:
    def __init__(self, runner: Any, calibration: Calibration) -> None:
        device, block_size = runner.device, len(calibration.scale)
        self._speculator = runner.speculator
        self._manager: BudgetManager | None = runner.adaptive_verification
        self._scale = torch.tensor(calibration.scale, dtype=torch.float32, device=device)
        self._bias = torch.tensor(calibration.bias, dtype=torch.float32, device=device)
        # Each request's latest block, by its row in the runner's state.
        self._raw_confidences = torch.zeros(runner.max_num_reqs, block_size, dtype=torch.float32, device=device)
        self._ring = OutcomeRing(
            slots=runner.vllm_config.max_concurrent_batches + 1,
            requests=runner.max_num_reqs,
            block_size=block_size,
            device=device,
            main_stream=runner.main_stream,
            copy_stream=runner.output_copy_stream,
        )
        self._plan: Plan | None = None
        self._verified: tuple[torch.Tensor, NDArray[np.float32]] | None = None

    def begin(self, plan: Plan | None) -> None:
        self._plan = plan
        if self._manager is not None:
            self._manager.budget = None if plan is None or plan.cap_only else plan.budget

    def after_verify(self, batch: Any, num_sampled: torch.Tensor, num_rejected: torch.Tensor) -> None:
        verify_lens = batch.cu_num_logits.diff() - 1
        rounds = self._ring.send(self._raw_confidences[batch.idx_mapping], verify_lens)
        self._verified = batch.idx_mapping, rounds
        if self._plan is not None and self._plan.cap_only and self._plan.budget < batch.num_draft_tokens:
            # The token after the cap stays. Accepted or resampled, it is a draw from the target.
            dropped = (num_sampled - 1 - self._caps(self._plan, verify_lens, batch.idx_mapping)).clamp_(min=0)
            num_sampled -= dropped
            num_rejected += dropped

    def _caps(self, plan: Plan, lengths: torch.Tensor, idx_mapping: torch.Tensor) -> torch.Tensor:
        if self._manager is None or plan.budget == 0:
            return lengths.clamp_(max=plan.length or 0)
        self._manager.keep_best(lengths, idx_mapping, plan.budget)
        return lengths

    def after_draft(self, output: Any) -> None:
        if self._verified is None:
            return
        (idx_mapping, rounds), self._verified = self._verified, None
        output.model_runner_output = extend(output.model_runner_output, OutputWithRounds, dspark_rounds=rounds)
        raw = self._speculator.draft_token_confidence_probs[: len(idx_mapping)]
        self._raw_confidences[idx_mapping] = raw
        if self._manager is not None:
            confidences = torch.addcmul(self._bias, raw.logit(CONFIDENCE_EPS), self._scale).sigmoid_().nan_to_num_(0.0)
            # Ranks can differ in the last bit, and must still rank the slots alike.
            self._manager.confidences[idx_mapping] = get_tp_group().broadcast(confidences, src=0)


def get_ready(worker: Any) -> Readiness | None:
    """Runs on every worker, once it is warm. Earlier pipeline stages take part in the timing, and return None."""
    runner = worker.model_runner
    launch = launch_of(worker.vllm_config)
    assert launch is not None
    samples: list[StepSample] = []
    if runner.speculator is not None:
        # The sampler was made before a back end could refuse ragged batches.
        runner.rejection_sampler.enable_adaptive_verification = launch.mode is Mode.RAGGED
        if launch.mode is not Mode.WHOLE:
            runner.dspark = WorkerSide(runner, launch.calibration)
    if launch.mode is not Mode.WHOLE and launch.options.policy != "fixed" and launch.profile is None:
        try:
            samples = time_steps(worker)
        except Exception:
            logger.exception("dspark-plugin could not time the engine's steps.")
    if runner.speculator is None:
        return None
    manager = runner.adaptive_verification
    return Readiness(
        mode=launch.mode,
        reason=launch.reason,
        has_confidence_head=runner.speculator.use_confidence_head,
        # With one length for the batch, graphs pad requests, by a factor that is the same for every length.
        buckets=tuple(runner.cudagraph_manager.captured_token_counts()) if manager else (),
        max_logits=manager.max_logits if manager else None,
        samples=samples,
    )


def load_drafter(original: Callable[..., None], speculator: Any, target_model: Any) -> None:
    launch = launch_of(speculator.vllm_config)
    if launch and launch.mode is Mode.UNIFORM:
        # vLLM computes confidences only for ragged batches, but one length is chosen from them too.
        speculator.enable_adaptive_verification = speculator.use_acceptance_estimator = True
    original(speculator, target_model)


def begin_step(original: Callable[..., Any], runner: Any, scheduler_output: Any, *rest: Any, **kwargs: Any) -> Any:
    if side := getattr(runner, "dspark", None):
        side.begin(getattr(scheduler_output, "dspark_plan", None))
    return original(runner, scheduler_output, *rest, **kwargs)


def sample(
    original: Callable[..., Any], runner: Any, hidden_states: Any, input_batch: Any, *rest: Any, **kwargs: Any
) -> Any:
    output, num_sampled, num_rejected = original(runner, hidden_states, input_batch, *rest, **kwargs)
    if side := getattr(runner, "dspark", None):
        side.after_verify(input_batch, num_sampled, num_rejected)
    return output, num_sampled, num_rejected


def sample_tokens(original: Callable[..., Any], runner: Any, grammar_output: Any) -> Any:
    output = original(runner, grammar_output)
    if side := getattr(runner, "dspark", None):
        side.after_draft(output)
    return output
