"""What a server did in each drill of `dspark doctor --serve`, and what that says of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from dspark_plugin.drafter import INCONCLUSIVE, OWN_TARGET, Finding

PAST_THE_GRAPHS = "a batch past the largest graph"
_REPORT = "Report this as a bug, with this output, and meanwhile serve with DSPARK_PLUGIN=off"
# Whole blocks of the same answers are accepted alike with graphs and without, but for rounding.
_LEAST_SHARE_ACCEPTED = 0.8
_FEWEST_ROUNDS, _FEWEST_DRAFTS = 30, 0.05


@dataclass(frozen=True, kw_only=True)
class Drilled:
    name: str
    answers: int
    steps: int
    replayed_steps: int
    rounds: int
    plain_rounds: int
    proposed_tokens: int
    verified_tokens: int
    accepted_tokens: int
    nan_rounds: int
    controller_errors: int
    near_ties: int = 0
    wrong_answers: int = 0

    @classmethod
    def counted(cls, name: str, counters: Mapping[str, int], *, answers: int) -> Self:
        names = "steps replayed_steps rounds plain_rounds proposed_tokens verified_tokens accepted_tokens nan_rounds"
        counts = {each: counters[f"dspark_{each}_total"] for each in (*names.split(), "controller_errors")}
        return cls(name=name, answers=answers, **counts)

    @property
    def drafts_per_round(self) -> float:
        """Those that were accepted."""
        return self.accepted_tokens / max(self.rounds, 1)


def judge(drills: Sequence[Drilled], *, schedules: bool, turned_off: str = "") -> Iterator[Finding]:
    """`schedules` is false where the engine takes only whole blocks. `turned_off` is that label of `dspark_info`."""
    if turned_off:
        cause = f"These steps failed the server's check at start, and it turned them off: {turned_off}"
        yield Finding(
            "fault", "serve", cause, "Report this as a bug, with this output. The server goes on without them"
        )
    for drill in drills:
        if drill.wrong_answers:
            cause = f"With {drill.name}, {drill.wrong_answers} of {drill.answers} answers are not plain decoding's"
            yield Finding("fault", "output", cause, _REPORT)
        if drill.controller_errors:
            cause = f"With {drill.name}, the plugin had {drill.controller_errors} errors"
            yield Finding("fault", "serve", cause, _REPORT)
        if drill.nan_rounds:
            cause = f"With {drill.name}, the drafter gave NaN in {drill.nan_rounds} of {drill.rounds} rounds"
            yield Finding(
                "fault", "serve", cause, "If the type is float16, try bfloat16. Otherwise report this as a bug"
            )
    plain, trimmed, whole, *_, past = drills
    if not whole.verified_tokens:
        fix = "Leave the engine's metrics on, and give --prompts whose answers are longer than one token"
        yield Finding(
            "warning", INCONCLUSIVE, "The server counted no verified draft, so speculation was not tested", fix
        )
        return
    if whole.rounds >= _FEWEST_ROUNDS and whole.drafts_per_round < _FEWEST_DRAFTS:
        cause = f"The drafter does not work with this target: its accepted length is {1 + whole.drafts_per_round:.2f}"
        yield Finding("fault", "acceptance", cause, OWN_TARGET)
    untested = {
        "plain steps": not plain.plain_rounds,
        "trimmed blocks": not 0 < trimmed.verified_tokens < trimmed.proposed_tokens,
    }
    if names := " and ".join(name for name, missed in untested.items() if missed):
        cause = f"This launch {'took' if schedules else 'can take'} no {names}, so they were not tested"
        yield Finding("warning", "serve", cause, "Its start-up line gives the mode and the policy, and the reason")
    yield from _graphs(drills[:-1], whole, past)


def _graphs(within: Sequence[Drilled], whole: Drilled, past: Drilled) -> Iterator[Finding]:
    if not whole.replayed_steps:
        cause = "No step was a replayed graph, so graphs were not tested"
        yield Finding("warning", "graphs", cause, "If you serve with CUDA graphs, remove the flag that turns them off")
        return
    for drill in within:
        if 2 * drill.replayed_steps < drill.steps:
            cause = f"With {drill.name}, only {drill.replayed_steps} of {drill.steps} steps were replayed graphs"
            yield Finding("warning", "graphs", cause, "Those steps are slower. Raise the engine's limit on graphs")
    if past.replayed_steps == past.steps:
        cause = "Every batch that the server admitted had a graph, so none past the largest was tested"
        yield Finding("warning", "graphs", cause, "To test one, allow more requests at once than the largest graph has")
    elif min(rates := (whole.drafts_per_round, past.drafts_per_round)) < _LEAST_SHARE_ACCEPTED * max(rates):
        cause = f"A round accepts {rates[0]:.2f} drafts in a graph and {rates[1]:.2f} past the largest one"
        yield Finding("fault", "graphs", f"{cause}, so one of the two drafts from the wrong state", _REPORT)
