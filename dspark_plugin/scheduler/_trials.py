"""Steps that are not the best known, so that the controller finds out when it is wrong."""

from collections.abc import Callable
from dataclasses import dataclass

from dspark_plugin.scheduler._budget import Search


@dataclass(frozen=True, slots=True)
class Intent:
    draft: bool
    share: float | None = None
    """Of all drafts, to verify. None leaves it to the search."""


@dataclass(frozen=True, eq=False)
class _Trial:
    time_share: float
    """Of the server's time, that this trial may lose."""
    choose: Callable[[Search], int | None] | None
    """None for a plain step."""


def _near(factor: float) -> Callable[[Search], int | None]:
    """The best step with at least, or at most, this many times the tokens of the best of all."""

    def choose(search: Search) -> int | None:
        anchors = search.shape.anchors
        edge = factor * (anchors + search.budgets[search.best]) - anchors
        return search.best_between(edge, search.shape.max_drafts) if factor > 1 else search.best_between(0, edge)

    return choose


def _whole(search: Search) -> int:
    return len(search.budgets) - 1


def _probe(drafts_per_block: float) -> Callable[[Search], int | None]:
    """A probe verifies some drafts even where none would pay, since confidences need labels."""
    return lambda search: search.best_between(drafts_per_block * search.shape.blocks, search.shape.max_drafts)


_WHILE_DRAFTING = (
    _Trial(0.002, None),
    _Trial(0.001, _whole),
    *(_Trial(0.001, _near(factor)) for factor in (0.9, 1.1, 0.65, 1.5)),
)
_WHILE_PLAIN = (_Trial(0.007, _probe(0.25)), _Trial(0.002, _probe(1)), _Trial(0.0005, _whole))

_FEWEST_STEPS_APART, _MOST_STEPS_APART = 24, 2000
# At a load that is new, a trial comes round after this many steps, and then ever more slowly.
_FIRST_WAIT, _WAIT_GROWTH = 3, 1.7


class Trials:
    """Each trial recurs as often as its share of the time allows. One is weighed in each step."""

    def __init__(self, *, learns_costs: bool, settled: bool) -> None:
        """`settled` says that costs were learned on this very set-up, so that there is no hurry."""
        self._learns_costs = learns_costs
        self._first_wait = _FIRST_WAIT * (16 if settled else 1) if learns_costs else _MOST_STEPS_APART
        self._step = 0
        self._last_run: dict[_Trial, int] = {}
        self._waits: dict[tuple[_Trial, int, int], float] = {}

    def due(self, search: Search, *, drafting: bool, plain_seconds: float, may_skip: bool) -> Intent | None:
        self._step += 1
        trials = _WHILE_DRAFTING if drafting else _WHILE_PLAIN
        trial = trials[self._step % len(trials)]
        if drafting and not (self._learns_costs and (trial.choose or may_skip)):
            return None
        shape = search.shape
        load = trial, shape.requests.bit_length(), (shape.context_tokens // shape.requests // 512).bit_length() // 2
        early_wait, waited = self._waits.get(load, self._first_wait), self._step - self._last_run.get(trial, 0)
        if waited < min(early_wait, _FEWEST_STEPS_APART):
            return None

        plain = shape.anchors / plain_seconds, plain_seconds
        if trial.choose is None:
            intent, (rate, seconds) = Intent(draft=False), plain
        elif (choice := trial.choose(search)) is not None:
            intent = Intent(draft=True, share=search.budgets[choice] / shape.max_drafts)
            rate, seconds = search.rates[choice], search.seconds[choice]
        else:
            return None
        usual_rate, usual_seconds = (search.rates[search.best], search.seconds[search.best]) if drafting else plain
        steps_lost = seconds * (1 - rate / usual_rate) / usual_seconds
        if waited < min(early_wait, steps_lost / trial.time_share, _MOST_STEPS_APART):
            return None
        self._last_run[trial], self._waits[load] = self._step, min(early_wait * _WAIT_GROWTH, _MOST_STEPS_APART)
        return intent
