"""Made-up requests take each kind of step on the engine's own device, before any real request does.

Whole blocks first give each a text, and its logits. Every other kind must then give the same logits for the same
tokens. Those steps also compile the kernels and open the communicators that serving will use.
"""

import functools
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from dspark_plugin.runtime.device import RankFailure
from dspark_plugin.runtime.monitoring import StartCheck
from dspark_plugin.runtime.planning import Planner
from dspark_plugin.runtime.serving import WHOLE, Drill, DrilledController
from dspark_plugin.runtime.starting._comparison import (
    Played,
    Reference,
    Round,
    distance,
    require_agreement,
    rounding_error,
)
from dspark_plugin.runtime.starting._kinds import SEEDED, TREES, TRIMMED, WIDE, StepKind, kinds_of, without
from dspark_plugin.scheduler import Abilities, Options
from dspark_plugin.scheduler.confidence import Calibration
from dspark_plugin.scheduler.cost import Graphs
from dspark_plugin.support import EngineError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_PROMPT_LENGTHS = 14, 9, 20, 27  # each text crosses the end of a page of 16 tokens in another step
_REFERENCE_STEPS = 22  # enough for a few tokens, a whole copy and the anchor after it
_PREFILLED_TOKENS = 3
_LONGEST_PROMPT = max(_PROMPT_LENGTHS) + _PREFILLED_TOKENS
_FORCED_STEP = 1
"""In this step of a greedy run the drafts are the reference's own tokens, so that the last slots are compared too."""
_PADDED_BATCH, _LARGE_BATCH, _LARGE_BATCH_ON_A_CPU = 5, 64, 8
_TEMPERATURE = 0.01  # requests then take the kernels that sample, and still follow the greedy text
_NOISE_MARGIN = 3
_USELESS_TOLERANCE = 1.0  # the logits of unrelated texts are about this far apart


@dataclass(frozen=True, kw_only=True)
class MadeUpRequest:
    prompt: list[int]
    temperature: float = 0.0
    filtered: bool = False
    seed: int | None = None

    @property
    def filters(self) -> dict[str, float]:
        """Both engines name these sampling parameters alike."""
        return {"top_k": 20, "top_p": 0.9} if self.filtered else {}


class MadeUpBatch(Protocol):
    first_tokens: list[int]
    """What the prefill gave each request."""

    def step(self, drafts: list[list[int]] | None) -> list[Round]:
        """Take the step that the controller plans, and wait for it. `drafts` replace those that were proposed."""


class Stage(Protocol):
    """An engine that is ready to serve. Each of its ranks has one, and all of them run the check."""

    device: torch.device
    dtype: torch.dtype
    layers: int
    vocab_size: int
    graphs: Graphs

    def room(self, *, prompt_tokens: int, all_tokens: int, wide: bool) -> int:
        """The most requests of these lengths that all ranks can take in one batch."""

    def prefill(
        self, requests: Sequence[MadeUpRequest], planner: Planner, all_tokens: int
    ) -> AbstractContextManager[MadeUpBatch]:
        """Afterwards nothing is left of the requests."""

    def together(self, work: Callable[[], Result]) -> Result:
        """Returns on all ranks, or raises `RankFailure` on all."""

    def turn_off(self, kind: StepKind) -> Sequence[str]:
        """Keep the engine from taking such a step unasked. Returns the other kinds that go with it."""


def check_steps(stage: Stage, abilities: Abilities, options: Options) -> StartCheck:
    """Every rank must call this, and all get the same result."""
    started, check = time.monotonic(), _Check(stage, abilities, options)
    try:
        check.take_reference()
    except RankFailure as failure:
        logger.debug("The check at start had no reference.", exc_info=failure)
        return StartCheck(not_run=str(cause if isinstance(cause := failure.__cause__, _CannotCheck) else failure))
    passed: list[str] = []
    turned_off: list[str] = []
    for kind in kinds_of(abilities, options):
        if kind not in kinds_of(check.abilities, options):  # it went with an earlier one
            continue
        try:
            check.try_out(kind)
            passed.append(kind.name)
        except RankFailure as failure:
            logger.debug("The check at start failed for %s steps.", kind.name, exc_info=failure)
            check.abilities = without(check.abilities, gone := [kind.name, *stage.turn_off(kind)])
            turned_off += gone
            check.require_whole_blocks_work(kind, failure)
            logger.error(
                "The check at start has turned off DSpark's %r steps (%s). Output stays exact, but it may be slower. "
                "Please report this as a bug.",
                kind.name,
                failure,
            )
            if kind.name == TRIMMED:  # all that follow have ragged batches too
                break
    return StartCheck(passed=tuple(passed), turned_off=tuple(turned_off), seconds=time.monotonic() - started)


class _Check:
    def __init__(self, stage: Stage, abilities: Abilities, options: Options) -> None:
        self._stage, self.abilities = stage, abilities
        # Under any other policy, a controller would leave out some of what a drill asks for.
        self._options = options if options.policy == "cap-accept" and not options.control else Options()
        self._random = np.random.default_rng(0)
        self._slots = abilities.max_draft_length
        self._whole = StepKind("whole blocks", (WHOLE,) * 2, abilities.block_size + 1)
        # One figure for all kinds, so that a lack of room stops the check at once and fails none of them.
        added = (len(kind.drills) * min(kind.tokens, self._slots + 1) for kind in kinds_of(abilities, options))
        self._all_tokens = _LONGEST_PROMPT + max(_REFERENCE_STEPS, *added) + self._slots + 2
        self._references: list[Reference] = []
        self._prompts: list[list[int]] = []
        self._tolerance = rounding_error(stage.dtype, stage.layers)

    def take_reference(self) -> None:
        """Whole blocks give each prompt its text. How they then differ from themselves widens the tolerance."""
        stage, whole = self._stage, self._whole
        for length in _PROMPT_LENGTHS[: self._most_requests(whole)]:
            self._prompts.append(list(islice(cycle(self._any_tokens(2 * length // 3)), length)))  # so that copies match
        requests = [MadeUpRequest(prompt=prompt) for prompt in self._prompts]
        # With wrong drafts each step gives one token. So every rank takes as many steps, and no text outgrows its room.
        wrong_drafts = [[self._any_tokens(self._slots) for _ in requests]] * _REFERENCE_STEPS
        texts, rounds = self._play(requests, [WHOLE] * _REFERENCE_STEPS, lambda step, _: wrong_drafts[step])
        self._references = stage.together(lambda: list(map(_reference, texts, rounds)))
        # Quantised activations and a choice of experts amplify rounding, by more than a type can tell.
        noise = max(
            distance(self._run(whole, self._requests(count, prefilled=_PREFILLED_TOKENS)))
            for count in {1, self._most_requests(whole)}
        )
        self._tolerance = max(self._tolerance, _NOISE_MARGIN * noise)
        stage.together(lambda: _require(self._tolerance < _USELESS_TOLERANCE, "whole blocks disagree with themselves"))

    def try_out(self, kind: StepKind) -> None:
        large = self._most_requests(kind)
        if kind.name == SEEDED:  # an engine compiles its sampler for one row and for many, with filters and without
            alone, batch = self._sampling(1)[0], self._sampling(large)
            batch[::2] = [replace(request, seed=1) for request in batch[::2]]
            batches = [[replace(alone, seed=1, filtered=filtered)] for filtered in (False, True)] + [batch]
        else:
            batches = [self._requests(1), self._sampling(min(_PADDED_BATCH, large)), self._requests(large)]
        for requests in batches:
            self._require_agreement(kind, requests)

    def require_whole_blocks_work(self, failed: StepKind, failure: RankFailure) -> None:
        """After an illegal access, a GPU does no more work for this process."""
        try:
            self._require_agreement(self._whole, self._requests(len(self._prompts)))
        except RankFailure as later:
            raise EngineError(
                f"DSpark's {failed.name!r} steps failed the check at start ({failure}), and left the engine unable to "
                f"serve ({later}). Start it with DSPARK_PLUGIN=off, and please report this as a bug"
            ) from failure

    def _require_agreement(self, kind: StepKind, requests: list[MadeUpRequest]) -> None:
        run = self._run(kind, requests)
        self._stage.together(lambda: require_agreement(run, self._tolerance))

    def _run(self, kind: StepKind, requests: list[MadeUpRequest]) -> list[Played]:
        references = list(islice(cycle(self._references), len(requests)))

        def drafts(step: int, texts: list[list[int]]) -> list[list[int]] | None:
            # A sampled draft must be a draw from the law that it is verified against, so it is never replaced.
            if step != _FORCED_STEP or any(request.temperature for request in requests):
                return None
            ahead = (reference.text[len(text) :] for reference, text in zip(references, texts, strict=True))
            return [(tokens + [0] * self._slots)[: self._slots] for tokens in ahead]

        texts, rounds = self._play(requests, kind.drills, drafts)
        temperatures = (request.temperature for request in requests)
        return list(map(Played, references, texts, temperatures, rounds))

    def _play(
        self,
        requests: list[MadeUpRequest],
        drills: Sequence[Drill],
        drafts: Callable[[int, list[list[int]]], list[list[int]] | None],
    ) -> tuple[list[list[int]], list[list[Round]]]:
        """Each request's text after the prefill, and its rounds."""
        stage, drill = self._stage, drills[0]  # an engine that drafts at a step's end does so in the prefill too
        calibration = Calibration.identity(self.abilities.block_size)
        given: dict[str, Any] = {"options": self._options, "calibration": calibration, "abilities": self.abilities}
        planner = Planner(self.abilities, DrilledController(lambda: drill, **given))
        prefill = stage.prefill(requests, planner, self._all_tokens)
        with ExitStack() as stack:
            batch = stage.together(lambda: stack.enter_context(prefill))
            first_texts = [[*each.prompt, token] for each, token in zip(requests, batch.first_tokens, strict=True)]
            texts, rounds = first_texts, []
            for step, drill in enumerate(drills):  # noqa: B007  (the controller reads it)
                rounds.append(stage.together(functools.partial(batch.step, drafts(step, texts))))
                texts = [text + taken.outputs for text, taken in zip(texts, rounds[-1], strict=True)]
        stage.together(lambda: _require(not planner.errors, "a step could not be planned"))
        return first_texts, [list(own) for own in zip(*rounds, strict=True)]

    def _most_requests(self, kind: StepKind) -> int:
        """A large batch that still has a graph, if any has."""
        stage, all_tokens = self._stage, self._all_tokens
        room = stage.room(prompt_tokens=_LONGEST_PROMPT, all_tokens=all_tokens, wide=kind.name == WIDE)
        stage.together(lambda: _require(room > 0, f"there is no room for a request of {all_tokens} tokens"))
        if kind.name == TREES:
            return min(room, self.abilities.trees[-1].requests[-1])
        sizes = np.arange(min(room, _LARGE_BATCH_ON_A_CPU if stage.device.type == "cpu" else _LARGE_BATCH)) + 1
        in_graphs = sizes[np.broadcast_to(stage.graphs.graph_tokens(sizes * kind.tokens, sizes) > 0, sizes.shape)]
        return int(in_graphs[-1] if len(in_graphs) else sizes[-1])

    def _requests(self, count: int, prefilled: int = 0) -> list[MadeUpRequest]:
        """Neighbours have different texts, so that a read of another request's rows shows."""
        pairs = islice(cycle(zip(self._prompts, self._references, strict=True)), count)
        return [MadeUpRequest(prompt=reference.text[: len(prompt) + prefilled]) for prompt, reference in pairs]

    def _sampling(self, count: int) -> list[MadeUpRequest]:
        requests = enumerate(self._requests(count))
        return [replace(request, temperature=_TEMPERATURE, filtered=at % 3 == 1) for at, request in requests]

    def _any_tokens(self, count: int) -> list[int]:
        """Special tokens lie at the ends of a vocabulary."""
        return self._random.integers(self._stage.vocab_size // 16, self._stage.vocab_size // 2, count).tolist()


def hide_in_trees(trees: torch.Tensor, drafts: list[list[int]]) -> torch.Tensor:
    """Write over [2, requests, width] trees, so that each draft is the second child of the draft before it.

    The path that the target takes then skips every other node, which shows a wrong mask, position or move.
    """
    width = trees.shape[2]
    for request, own in enumerate(drafts):
        tokens = [token for draft in own for token in (draft ^ 1, draft)][: width - 1]
        trees[0, request, 1 : len(tokens) + 1] = trees.new_tensor(tokens)
        trees[1, request, 1:] = trees.new_tensor([node // 2 * 2 * (node < len(tokens)) for node in range(width - 1)])
    return trees


def _reference(text: list[int], rounds: list[Round]) -> Reference:
    reference = Reference(list(text), {})
    for taken in rounds:
        for token, columns in zip(taken.outputs, taken.logits.columns, strict=False):
            # Dummy weights give such logits, and an engine for training gets its real ones only later.
            _require(not np.isnan(columns).any() and np.ptp(columns) > 0, "whole blocks give no usable logits")
            reference.columns[len(reference.text) - 1] = columns
            reference.text.append(token)
    return reference


class _CannotCheck(Exception):
    pass


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise _CannotCheck(otherwise)
