"""Steps that are not the best known, so that the controller finds out when it is wrong."""

from collections.abc import Callable, Sequence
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
_WHILE_PLAIN = (
    _Trial(0.01, _probe(0.1)),
    _Trial(0.0007, _probe(1)),
    _Trial(0.0007, _probe(2.5)),
    _Trial(0.0003, _whole),
)

_FEWEST_STEPS_APART, _MOST_STEPS_APART = 12, 2000
# At a load that is new, a trial comes round after this many steps, and then ever more slowly. A dear one
# starts later and slows sooner.
_FIRST_WAIT, _WAIT_GROWTH = 3, 2.0
# Where drafting has paid for this many steps in a row, it may well again: probes come three times as often,
# falling back to the usual rate over the second number of steps.
_PAID_FOR, _HOPE = 64, 2000

_Load = tuple[int, int]  # the orders of magnitude of the requests and of their context


class Trials:
    """Each trial recurs as often as its share of the time allows."""

    def __init__(self, *, learns_costs: bool, settled: bool) -> None:
        """`settled` says that costs were learned on this very set-up, so that there is no hurry."""
        self._learns_costs = learns_costs
        self._first_wait = _FIRST_WAIT * (16 if settled else 1) if learns_costs else _MOST_STEPS_APART
        self._step = 0
        self._last_run: dict[_Trial, int] = {}
        self._waits: dict[tuple[_Trial, _Load], float] = {}
        self._paid_at: dict[_Load, int] = {}
        self._drafting_for = 0

    def idle(self) -> None:
        """A step has gone by unweighed."""
        self._step += 1

    def due(self, search: Search, *, drafting: bool, plain_seconds: float, may_skip: bool) -> Intent | None:
        self._step += 1
        shape = search.shape
        load = shape.requests.bit_length(), (shape.context_tokens // shape.requests // 512).bit_length() // 2
        self._note_history(load, drafting)
        trials: Sequence[_Trial]
        if drafting:  # one in each step, to keep steps cheap
            trial = _WHILE_DRAFTING[self._step % len(_WHILE_DRAFTING)]
            trials = [trial] if self._learns_costs and (trial.choose or may_skip) else []
        else:
            # The longer probes ask what verifying costs. That is moot if drafts would not pay even were it free.
            at_best = search.rates[-1] * search.seconds[-1] / search.seconds.min()
            trials = _WHILE_PLAIN[::-1] if at_best > shape.anchors / plain_seconds else _WHILE_PLAIN[:1]
        return next(filter(None, (self._weigh(trial, search, load, drafting, plain_seconds) for trial in trials)), None)

    def _weigh(self, trial: _Trial, search: Search, load: _Load, drafting: bool, plain_seconds: float) -> Intent | None:
        shape = search.shape
        early_wait = self._waits.get((trial, load), self._first_wait)
        if (waited := self._step - self._last_run.get(trial, 0)) < min(early_wait, _FEWEST_STEPS_APART):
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
        hope = max(1 - (self._step - self._paid_at.get(load, -_HOPE)) / _HOPE, 0) * (trial is _WHILE_PLAIN[0])
        usual_wait = min(steps_lost / trial.time_share / (1 + 2 * hope), _MOST_STEPS_APART)
        if waited < min(early_wait * max(4 * steps_lost, 1), usual_wait):
            return None
        self._waits[trial, load] = min(early_wait * _WAIT_GROWTH * max(2 * steps_lost, 1), _MOST_STEPS_APART)
        self._last_run[trial] = self._step
        if not drafting:  # any probe tells of the text
            self._last_run[_WHILE_PLAIN[0]] = self._step
        return intent

    def _note_history(self, load: _Load, drafting: bool) -> None:
        self._drafting_for = self._drafting_for + 1 if drafting else 0
        if self._drafting_for >= _PAID_FOR:
            self._paid_at[load] = self._step
