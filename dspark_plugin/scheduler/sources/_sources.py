"""All the draft sources of a launch: what each is learned to be worth, alone and together."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dspark_plugin.scheduler import _tuning as tuning
from dspark_plugin.scheduler._abilities import Abilities
from dspark_plugin.scheduler._forecast import Floats
from dspark_plugin.scheduler._outcome import Outcome
from dspark_plugin.scheduler.confidence import COPY, Calibration, Kind
from dspark_plugin.scheduler.sources._depths import Depths
from dspark_plugin.scheduler.sources._lesson import Lesson
from dspark_plugin.scheduler.sources._realised import RealisedGains
from dspark_plugin.scheduler.sources._source import DrafterSource, DraftSource, LookupSource
from dspark_plugin.scheduler.sources._trees import TreeGains
from dspark_plugin.scheduler.sources._waiting import Waiting


@dataclass(frozen=True, kw_only=True, slots=True)
class Expected:
    """The mean block of each request of a batch, in the form of `as_blocks`, for each set of sources that may run."""

    with_lookups: list[Floats]
    """With the first lookup alone, with the first two, and so on."""
    with_drafter: Floats
    """With all the lookups and the drafter."""
    drafter_rounds: Floats
    """[requests]: the recent rounds with a draft pass that this rests on."""

    @property
    def drafter_doubt(self) -> float:
        return self.drafter_doubt_of(slice(None))

    def drafter_doubt_of(self, requests: NDArray[np.bool_] | slice) -> float:
        """The more requests a large batch has, the better one round of each shows what the drafter is worth to all."""
        rounds = self.drafter_rounds[requests]
        return float(1 / (rounds.sum() / min(len(rounds), tuning.ROUNDS_PER_STEP) + 1 / tuning.MAX_DOUBT))

    def without_drafter_for(self, requests: NDArray[np.bool_]) -> Self:
        """That it adds nothing for them is as certain as any number of rounds could make it."""
        return replace(
            self,
            with_drafter=np.where(
                requests[:, None], self.with_lookups[-1] if self.with_lookups else 0, self.with_drafter
            ),
            drafter_rounds=np.where(requests, tuning.REQUEST_MEMORY_STEPS, self.drafter_rounds),
        )


class Sources:
    """The lookups come first, since they are cheap, and each source is judged by what it adds to those before it.

    A lookup's proposal is scored in every round in which it runs, verified or not. So the drafter is compared with the
    lookups on the same text, however seldom it runs.
    """

    def __init__(self, calibration: Calibration, abilities: Abilities) -> None:
        self._slots = abilities.max_draft_length
        self.drafter = DrafterSource(calibration, self._slots)
        self.lookups = {
            name: LookupSource(name, self._lookups_own(name, calibration), abilities.block_size)
            for name in abilities.usable_lookups
        }
        self.all: list[DraftSource] = [*self.lookups.values(), self.drafter]
        has_short_passes = any(each.slots < abilities.block_size for each in abilities.light_passes)
        self.depths = Depths(abilities.block_size, self._slots) if has_short_passes else None
        self.realised = RealisedGains()
        self.trees = TreeGains() if abilities.trees else None
        self.lessons = 0
        """How often rounds have been learned from. Calibrations and shifts change only then."""
        self._overruns = self._delivered_tokens = 0.0
        self._waiting = Waiting()

    @property
    def overruns_per_token(self) -> float:
        return self._overruns / max(self._delivered_tokens, tuning.OVERRUN_MEMORY_TOKENS)

    def calibration_of(self, kind: Kind) -> Calibration:
        """In the form that is saved. It reads only what is replaced whole, so another thread may call it."""
        copies = self.lookups[COPY].calibration.of(kind) if COPY in self.lookups else None
        return self.drafter.calibration.of(kind).model_copy(update={"copies": copies})

    def set_calibration(self, kind: Kind, calibration: Calibration) -> None:
        self.drafter.calibration.set(kind, calibration)
        for name, lookup in self.lookups.items():
            lookup.calibration.set(kind, self._lookups_own(name, calibration))

    def forget_drafter(self) -> None:
        """Its calibration stays, since that notices a change by itself."""
        self.drafter.forget_yields()
        self._waiting = Waiting()
        self.lessons += 1

    def _lookups_own(self, name: str, saved: Calibration) -> Calibration:
        return saved.for_copies(self._slots) if name == COPY else Calibration.identity(self._slots)

    def scales_and_biases(self) -> NDArray[np.float32]:
        """[sources, kinds, 2, slots], with the drafter last."""
        tables = np.zeros((len(self.all), len(Kind), 2, self._slots), np.float32)
        for table, source in zip(tables, self.all, strict=True):
            table[..., : source.calibration.table.shape[-1]] = source.calibration.table
        return tables

    def shifts(self, ids: Sequence[Hashable], contexts: Sequence[int]) -> Floats:
        """[requests, sources], with the drafter last: the log-odds to add to each request's calibrated confidences."""
        return np.array([source.yields.shifts(ids, contexts) for source in self.all]).T

    def expect(
        self, ids: Sequence[Hashable], contexts: Sequence[int], declining: Collection[Hashable] = ()
    ) -> Expected:
        blocks: list[Floats] = []
        for source in self.all:
            runs = np.array(source.runs.now(ids)) if isinstance(source, LookupSource) else 0
            so_far = np.maximum(source.yields.expect(ids, contexts, runs) + (blocks[-1] if blocks else 0), 0)
            np.minimum(so_far[:, : self._slots], 1, out=so_far[:, : self._slots])
            blocks.append(so_far)
        drafter_rounds = self.drafter.yields.rounds(ids, contexts)
        if declining:  # these will take no draft, and that is as certain as any number of rounds could make it
            declines = np.array([request in declining for request in ids])
            blocks = [each * ~declines[:, None] for each in blocks]
            drafter_rounds[declines] = tuning.REQUEST_MEMORY_STEPS
        return Expected(with_lookups=blocks[:-1], with_drafter=blocks[-1], drafter_rounds=drafter_rounds)

    def count_step(self, outcome: Outcome) -> None:
        """Call for every step, before `learn`."""
        tokens = outcome.delivered
        kept = (1 - 1 / tuning.OVERRUN_MEMORY_TOKENS) ** tokens
        self._delivered_tokens = kept * self._delivered_tokens + tokens
        self._overruns = kept * self._overruns + outcome.overruns
        if not tokens:  # no text has moved on, as in a step that only prefills
            return
        self.realised.observe(outcome)
        if self.trees:
            self.trees.observe(outcome)
        for source in self.all:
            source.yields.step += 1
        for lookup in self.lookups.values():
            lookup.runs.count_step()
        self._waiting.steps_waited += bool(self._waiting.outcomes)

    def learn(self, outcome: Outcome, slot_price: float, *, calibrates: bool, least_wait_steps: int = 1) -> bool:
        """Now or within a few steps. Returns whether the step had anything to learn from."""
        teaches = bool(len(outcome.ids)) and (bool(outcome.lookups) or outcome.confidence_logits is not None)
        if teaches:
            layout = outcome.layout
            if self._waiting.outcomes and layout != self._waiting.layout:
                self._take_lesson(slot_price, calibrates=calibrates)
            self._let_wait(outcome, layout)
        for name, proposals in outcome.lookups.items():
            known, right = outcome.lookup_labels(name)
            self.lookups[name].runs.hear(outcome.ids, (proposals.matched + right) * (known == right))
        if self._waiting.is_due(least_wait_steps):
            self._take_lesson(slot_price, calibrates=calibrates)
        return teaches

    def _let_wait(self, outcome: Outcome, layout: tuple[object, ...]) -> None:
        waiting, ids = self._waiting, outcome.ids
        runs = {name: self.lookups[name].runs.as_planned(ids) for name in outcome.lookups}
        if not waiting.outcomes or ids != waiting.outcomes[-1].ids:
            contexts = outcome.each_context.tolist()
            rounds = [self.lookups[name].yields.rounds(ids, contexts, own).sum() for name, own in runs.items()]
            if outcome.confidence_logits is not None:
                rounds.append(self.drafter.yields.rounds(ids, contexts).sum())
            waiting.set_patience(min(rounds) / len(ids))
        waiting.outcomes.append(outcome)
        waiting.layout = layout
        for name, own in runs.items():
            waiting.runs[name] += own

    def _take_lesson(self, slot_price: float, *, calibrates: bool) -> None:
        waiting, self._waiting = self._waiting, Waiting()
        self.lessons += 1
        lesson = Lesson(waiting, self._slots, slot_price, calibrates=calibrates)
        for number, lookup in enumerate(self.lookups.values()):
            lesson.teach_lookup(number, lookup)
        lesson.teach_drafter(self.drafter, list(self.lookups.values()), self.depths)
