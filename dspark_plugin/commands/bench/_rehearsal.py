"""Step costs and rounds, measured before the comparison. They set up stock SGLang, and bound the speed-up."""

import time
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from dspark_plugin.commands.bench._load import take_turn
from dspark_plugin.commands.bench._pausing import Player
from dspark_plugin.commands.bench._traffic import Cell, Traffic
from dspark_plugin.scheduler.confidence._live import Kind
from dspark_plugin.scheduler.confidence._trace import Trace, load_trace
from dspark_plugin.scheduler.cost._profile import Profile
from dspark_plugin.commands.calibrate._calibrating import FEWEST_ROUNDS
from dspark_plugin.commands.plan import _simulation
from dspark_plugin.commands.plan._workload import replayed
from dspark_plugin.commands.profile._profile import learning_path, saved_profile

_STEPS, _MOST_TURNS = 100, 50  # at each load


@dataclass(frozen=True)
class Rehearsal:
    profile: Profile
    trace: Trace

    def allowed_speed_up(
        self, cell: Cell, traffic: Traffic, answer_tokens: float, accepted_length: float | None
    ) -> float | None:
        """Simulated: the oracle over plain decoding, if an idle drafter and trimming cost nothing. Both prefill.

        `accepted_length` is that of whole blocks on the very prompts that were timed, if an arm verified them.
        """
        own_kind = self.trace.kinds == (Kind.SAMPLED if cell.temperature else Kind.GREEDY)
        if len(rounds := self.trace if accepted_length else self.trace.select(own_kind)) < FEWEST_ROUNDS:
            return None
        workload = replayed(rounds).at_length(accepted_length) if accepted_length else replayed(rounds)
        cost, users = replace(self.profile.cost, ragged_seconds=0.0), cell.concurrency
        context = traffic.cached_length(cell.context)
        scene = _simulation.Scene(cost=cost, workload=workload, concurrency=users, context=context)
        plain, best = _simulation.plain(scene), _simulation.oracle(scene)
        with_prompt = float(scene.seconds(users, round(traffic.prompt_length(cell.context)), drafted=False))
        prefill = (with_prompt - plain.seconds) / answer_tokens
        return (1 / plain.tokens_per_s + prefill) / (1 / best.tokens_per_s + prefill)


def rehearse(player: Player, traffic: Traffic, cells: list[Cell], trace: Path) -> Rehearsal | None:
    """On a server under the plugin that records `trace`. None if it learns no costs."""
    if not (path := learning_path(player.server.log())):
        return None

    def steps() -> int:
        with player.awake() as server:
            return server.counters()["dspark_steps_total"]

    asked, temperatures = 0, cycle(sorted({cell.temperature for cell in cells}))
    for load, temperature in zip(sorted({replace(cell, temperature=0) for cell in cells}), temperatures, strict=False):
        cell = replace(load, temperature=temperature)
        wanted = steps() + _STEPS
        for _ in range(_MOST_TURNS):
            take_turn(player, traffic, cell, range(asked, asked := asked + cell.concurrency))
            if steps() >= wanted:
                break
    ended = time.time()  # a turn ends in a pause, in which the server may have saved already
    take_turn(player, traffic, replace(cells[-1], concurrency=1), range(1))
    with player.awake() as server:
        return Rehearsal(saved_profile(server, path, ended=ended), load_trace(trace))
