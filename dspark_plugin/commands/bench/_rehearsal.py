"""Step costs and rounds, measured before the comparison. They set up stock SGLang, and bound the speed-up."""

from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from dspark_plugin.commands.calibrate import FEWEST_ROUNDS
from dspark_plugin.commands.load import Cell, Traffic, take_steps
from dspark_plugin.commands.plan import Scene, Workload, oracle, plain, recorded, replayed
from dspark_plugin.commands.profile import learning_path, saved_profile
from dspark_plugin.scheduler.confidence import Kind, Trace, load_recording
from dspark_plugin.scheduler.cost import Profile
from dspark_plugin.support.servers import EngineServer

_STEPS = 100  # at each load


@dataclass(frozen=True)
class Rehearsal:
    profile: Profile
    trace: Trace
    with_copies: Workload | None = None

    def allowed_speed_up(
        self, cell: Cell, traffic: Traffic, answer_tokens: float, accepted_length: float | None
    ) -> float | None:
        """Simulated: the oracle over plain decoding, if an idle drafter and trimming cost nothing. Both prefill.

        `accepted_length` is that of whole blocks on the very prompts that were timed, if an arm verified them.
        """
        own_kind = self.trace.kinds == (Kind.SAMPLED if cell.temperature else Kind.GREEDY)
        if len(rounds := self.trace if accepted_length else self.trace.select(own_kind)) < FEWEST_ROUNDS:
            return None
        workload = self.with_copies or replayed(rounds)
        workload = workload.at_length(accepted_length) if accepted_length else workload
        cost, users = replace(self.profile.cost, ragged_seconds=0.0), cell.concurrency
        context = traffic.cached_length(cell.context)
        scene = Scene(cost=cost, workload=workload, concurrency=users, context=context)
        usual, best = plain(scene), oracle(scene)
        with_prompt = float(scene.seconds(users, round(traffic.prompt_length(cell.context)), drafted=False))
        prefill = (with_prompt - usual.seconds) / answer_tokens
        return (1 / usual.tokens_per_s + prefill) / (1 / best.tokens_per_s + prefill)


def rehearse(server: EngineServer, traffic: Traffic, cells: list[Cell], trace: Path) -> Rehearsal | None:
    """On a server under the plugin that records `trace`. None if it learns no costs."""
    with server.awake():
        if not (path := learning_path(server, server.cache_home)):
            return None
    temperatures = cycle(sorted({cell.temperature for cell in cells}))
    for load, temperature in zip(sorted({replace(cell, temperature=0) for cell in cells}), temperatures, strict=False):
        take_steps(server, traffic, replace(load, temperature=temperature), _STEPS)
    profile, recording = saved_profile(server, traffic, path), load_recording(trace)
    return Rehearsal(profile, recording.drafted, recorded(recording) if recording.copied else None)
