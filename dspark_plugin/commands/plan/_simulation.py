"""Replaying a workload at one concurrency, on a cost model that stands in for the engine.

Every policy meets the same blocks, and is credited with their expected tokens, so no policy gets lucky.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from dspark_plugin.commands.plan._workload import Workload
from dspark_plugin.runtime.serving import COPY_GRAPH_TOKENS
from dspark_plugin.scheduler import (
    Abilities,
    Controller,
    Drafting,
    Options,
    Outcome,
    Plan,
    Proposals,
    StepShape,
    TreeSize,
    allocate,
    early_stop,
    survival,
    threshold,
    untimed_sample,
    within,
)
from dspark_plugin.scheduler.confidence import (
    ACCEPTED,
    COPY,
    DRAFTER,
    MOST_NODES,
    NODE_NOTES,
    ORIGIN,
    SURVIVAL,
    Calibration,
    Kind,
    Origin,
    choose_sources,
    lookup_logits,
)
from dspark_plugin.scheduler.cost import CostModel, LiveCost

Lengths = NDArray[np.intp]

TIMING_NOISE = 0.1
WARM_UP_STEPS = 1000
_OUTCOME_LAG = 2  # steps, as with an overlapped scheduler
_THRESHOLDS = (0.3, 0.5, 0.7)


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one step, or the mean step of a run, gained and took."""

    requests: float
    tokens: float
    seconds: float
    verified: float
    drafted: float
    plain: float
    """Both are shares of the requests: those for which the drafter ran, and those with no block at all."""

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


def mean_step(steps: Sequence[Step]) -> Step:
    return Step(**{name: sum(getattr(step, name) for step in steps) / len(steps) for name in vars(steps[0])})


@dataclass(frozen=True, kw_only=True)
class Scene:
    cost: CostModel
    workload: Workload
    concurrency: int
    context: int
    """Tokens, for each request."""
    steps: int = 2000

    @cached_property
    def sampled(self) -> float:
        return float(np.mean(self.workload.kinds == Kind.SAMPLED))

    def seconds(
        self, requests: int, verified: NDArray[np.integer] | int, *, drafted: float = 1.0, lookup_slots: int = 0
    ) -> NDArray[np.float64]:
        return self.cost.seconds(
            requests=requests,
            tokens=requests + verified,
            context_tokens=requests * self.context,
            drafts=drafted,
            sampled=self.sampled,
            trims=(drafted + lookup_slots > 0) & (verified < requests * (lookup_slots or self.workload.block_size)),
        )

    def step(
        self, chances: NDArray[np.float64], lengths: Lengths, *, drafted: float = 1.0, lookup_slots: int = 0
    ) -> Step:
        verified = np.arange(chances.shape[1]) < lengths[:, None]
        return Step(
            requests=len(chances),
            tokens=len(chances) + float(survival(chances)[verified].sum()),
            seconds=float(self.seconds(len(chances), int(lengths.sum()), drafted=drafted, lookup_slots=lookup_slots)),
            verified=int(lengths.sum()),
            drafted=drafted,
            plain=0 if lookup_slots else 1 - drafted,
        )

    def tree_step(self, chances: NDArray[np.float64], nodes: int) -> Step:
        """`chances` are those of the chains that the trees replace."""
        requests, cost = len(chances), self.cost
        seconds = cost.seconds_as_run(
            requests, requests * self.context, 1, False, requests * (nodes + 1), False, self.sampled
        )
        return Step(
            requests=requests,
            tokens=requests * (1 + self.workload.tree_surplus[nodes]) + float(survival(chances).sum()),
            seconds=float(seconds) + cost.tree_seconds,
            verified=requests * nodes,
            drafted=1,
            plain=0,
        )

    def batches(self) -> Iterator[Lengths]:
        """Those that are counted. Large batches need fewer steps for the same precision."""
        steps = min(self.steps, max(40_000 // self.concurrency, 1))
        return (self.workload.rows(WARM_UP_STEPS + step, self.concurrency) for step in range(steps))

    def run(self, cut: Callable[[NDArray[np.float64]], Lengths]) -> Step:
        """For a policy that always drafts, and cuts by the head's own confidences."""
        chances, logits = self.workload.chances, self.workload.logits
        return mean_step([self.step(chances[rows], cut(expit(logits[rows]))) for rows in self.batches()])


def plain(scene: Scene) -> Step:
    return scene.step(np.zeros((scene.concurrency, 1)), np.zeros(scene.concurrency, np.intp), drafted=False)


def fixed(scene: Scene, length: int) -> Step:
    # One length for the batch needs no ragged path.
    even = replace(scene, cost=replace(scene.cost, ragged_seconds=0.0))
    return even.run(lambda confidences: np.full(len(confidences), length))


def trees(scene: Scene, nodes: int) -> Step:
    chances = scene.workload.chances_of_the_better_source
    return mean_step([scene.tree_step(chances[rows], nodes) for rows in scene.batches()])


def best_threshold(scene: Scene) -> Step:
    runs = (scene.run(lambda confidences, at=at: threshold(confidences, at)) for at in _THRESHOLDS)  # type: ignore[misc]
    return max(runs, key=lambda step: step.tokens_per_s)


def algorithm_one(scene: Scene) -> Step:
    requests = scene.concurrency
    rates = (1 / scene.seconds(requests, np.arange(requests * scene.workload.block_size + 1))).tolist()
    return scene.run(lambda confidences: early_stop(survival(confidences), lambda tokens: rates[tokens - requests]))


def oracle(scene: Scene) -> Step:
    """It knows the true costs and chances but, like `auto`, fixes its budget before it sees the block."""
    workload, requests = scene.workload, scene.concurrency

    def best(survivals: NDArray[np.float64], drafted: float, lookup_slots: int = 0) -> Step:
        best_first = [np.sort(survivals[rows], axis=None)[::-1] for rows in scene.batches()]
        tokens = requests + np.cumsum([0, *np.mean(best_first, axis=0)])
        seconds = scene.seconds(requests, np.arange(len(tokens)), drafted=drafted, lookup_slots=lookup_slots)
        at = int((tokens / seconds).argmax())
        return Step(requests=requests, tokens=tokens[at], seconds=seconds[at], verified=at, drafted=drafted, plain=0)

    steps = [best(survival(workload.chances), 1), plain(scene)]
    if workload.copy_chances is not None:
        better, size = survival(workload.chances_of_the_better_source), workload.copy_size
        steps += [best(better, 1, size), best(survival(workload.copy_chances), 0, size)]
    return max(steps, key=lambda step: step.tokens_per_s)


def _tree_requests(scene: Scene) -> dict[int, int]:
    """By their nodes, the most requests that a server gives trees in one step."""
    return {nodes: COPY_GRAPH_TOKENS // (nodes + 1) for nodes in scene.workload.tree_surplus if nodes <= MOST_NODES}


class SimulatedServer:
    """The real controller, learning from noisy times and drawn acceptances that reach it late."""

    def __init__(self, scene: Scene, options: Options, *, start: CostModel | None = None, seed: int = 0) -> None:
        self.scene = scene
        """It may be replaced between steps."""
        block_size = scene.workload.block_size
        abilities = Abilities(
            block_size=block_size,
            ragged=True,
            drafting=Drafting.AT_START,
            may_rest=True,
            copy_size=scene.workload.copy_size * options.copies,
            trees=tuple(TreeSize(nodes, tuple(range(1, most + 1))) for nodes, most in _tree_requests(scene).items()),
        )
        cost = LiveCost(start, block_size=block_size, graphs=scene.cost)
        self.controller = Controller(
            options=options, calibration=Calibration.identity(block_size), cost=cost, abilities=abilities
        )
        self._rng = np.random.default_rng(seed)
        self._late: deque[Outcome] = deque()
        self._plan = Plan(budget=0)
        self._steps = 0

    def batch(self, requests: int) -> tuple[Sequence[int], Lengths, list[int]]:
        """The ids of a step's requests, their blocks and their contexts. Here no request ever ends."""
        return range(requests), self.scene.workload.rows(self._steps, requests), [self.scene.context] * requests

    def step(self) -> Step:
        scene, workload, block_size = self.scene, self.scene.workload, self.scene.workload.block_size
        ids, rows, contexts = self.batch(min(scene.concurrency, self._plan.max_requests or scene.concurrency))
        shape = replace(
            StepShape.decoding(ids, block_size, contexts, scene.sampled),
            max_lookup_slots=workload.copy_size,
            may_branch=True,
        )
        plan = self._plan = self.controller.plan(shape)
        self._steps += 1
        logits, kinds, chances = workload.logits[rows], workload.kinds[rows], workload.chances[rows]
        drafted = np.array([plan.draft and request not in plan.resting for request in ids])
        sources, shifts = self.controller.sources, self.controller.sources.shifts(ids, contexts)
        confidences = sources.drafter.calibration.confidences(logits, kinds, shifts[:, -1])
        is_right = self._rng.random(logits.shape) < chances
        offered, first_draft_was_right, copies = block_size * drafted, is_right[:, 0], None
        if plan.lookups and workload.matched is not None and workload.copy_chances is not None:
            matched, copy_chances, slots = workload.matched[rows], workload.copy_chances[rows], workload.copy_size
            lengths = (slots if workload.copy_lengths is None else workload.copy_lengths[rows]) * (matched > 0)
            of_copies = sources.lookups[COPY].calibration.confidences(
                lookup_logits(matched, slots), kinds, shifts[:, 0]
            )
            copy_is_right = self._rng.random(copy_chances.shape) < copy_chances
            chosen = np.zeros(len(ids), bool)
            if plan.lookup_slots:
                offered, copy_only = np.full(len(ids), plan.lookup_slots), {0: of_copies[:, : plan.lookup_slots]}
                chosen = choose_sources(confidences, drafted, copy_only, plan.slot_price) != DRAFTER
            pairs = (within(of_copies, lengths), confidences), (copy_chances, chances), (copy_is_right, is_right)
            padding = (0, 0), (0, slots - block_size)
            confidences, chances, is_right = (np.where(chosen[:, None], a, np.pad(b, padding)) for a, b in pairs)
            copies = Proposals(
                searched=np.ones(len(ids), bool),
                matched=matched,
                lengths=lengths,
                chosen=chosen,
                first_was_right=copy_is_right[:, 0],
            )
        lengths = allocate(survival(confidences), plan.budget, offered)
        step = scene.step(chances, lengths, drafted=float(drafted.mean()), lookup_slots=plan.lookup_slots)
        if plan.tree:
            step = scene.tree_step(chances, plan.tree.nodes)
        lookup_seconds = len(plan.lookups) * scene.cost.lookup_seconds

        sample = untimed_sample(
            shape.with_blocks_of(plan) if plan.lookup_slots else shape, plan, blocks=int(drafted.sum())
        )
        seconds = step.seconds * self._rng.lognormal(0, TIMING_NOISE) + lookup_seconds
        self.accepted = np.minimum(is_right.cumprod(axis=1).sum(axis=1), lengths)
        outcome = Outcome(
            ids=ids,
            proposed=offered,
            verify_lens=lengths,
            accepted=self.accepted,
            confidence_logits=logits if plan.draft else None,
            kinds=kinds,
            contexts=np.array(contexts),
            timed=[replace(sample, seconds=seconds, lookups=len(plan.lookups), lookup_seconds=lookup_seconds)],
        )
        if copies:
            outcome = outcome.with_lookups({COPY: copies}, block_size * drafted, first_draft_was_right)
        if plan.tree:
            outcome = outcome.with_trees(plan.tree.nodes, self._tree_notes(plan.tree.nodes), self.accepted)
        self._late.append(outcome)
        if len(self._late) >= _OUTCOME_LAG:
            self.observe(self._late.popleft())
        return replace(step, seconds=step.seconds + lookup_seconds) if lookup_seconds else step

    def _tree_notes(self, verified: int) -> NDArray[np.float32]:
        """Trees that accept what their chains did, and their surplus on average. No node has a label to learn from."""
        notes, smaller, before = np.zeros((len(self.accepted), MOST_NODES, NODE_NOTES), np.float32), 0, 0.0
        notes[..., ORIGIN], accepted = Origin.NONE, self.accepted
        for nodes, surplus in self.scene.workload.tree_surplus.items():
            added = max(surplus - before, 0)
            notes[:, smaller:nodes, SURVIVAL] = added / (nodes - smaller)
            accepted = accepted + self._rng.poisson(added, len(accepted))
            notes[:, smaller:nodes, ACCEPTED] = (np.arange(nodes - smaller) < accepted[:, None]) * (nodes <= verified)
            smaller, before, accepted = nodes, surplus, 0 * accepted
        return notes

    def observe(self, outcome: Outcome) -> None:
        self.controller.observe(outcome)

    def run(self, steps: int) -> Step:
        return mean_step([self.step() for _ in range(steps)])


def auto(scene: Scene, options: Options | None = None) -> Step:
    """From a cold start, with no profile. The first steps are not counted."""
    server = SimulatedServer(scene, options or Options())
    server.run(WARM_UP_STEPS)
    return server.run(scene.steps)


def compare(scene: Scene, options: Options | None = None) -> dict[str, Step]:
    without_trees = (options or Options()).model_copy(update={"tree": False})
    of_chains = auto(scene, without_trees)
    may_branch = scene.concurrency <= max(_tree_requests(scene).values(), default=0)
    with_trees = {f"tree-{nodes}": trees(scene, nodes) for nodes in scene.workload.tree_surplus}
    return {
        "plain": plain(scene),
        **{f"fixed-{length}": fixed(scene, length) for length in range(1, scene.workload.block_size + 1)},
        "threshold": best_threshold(scene),
        "early-stop": algorithm_one(scene),
        **(
            {"auto-no-copy": auto(scene, without_trees.model_copy(update={"copy": False}))}
            if scene.workload.copy_size
            else {}
        ),
        "auto": of_chains,
        "oracle": oracle(scene),
        **with_trees,
        **({"auto-trees": auto(scene, options) if may_branch else of_chains} if with_trees else {}),
    }
