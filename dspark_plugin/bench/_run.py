"""`dspark bench`: start the arms, and give them the same turns."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import psutil

from dspark_plugin._errors import InputError
from dspark_plugin.bench import _arms, _readings
from dspark_plugin.bench._arms import Arm
from dspark_plugin.bench._load import Turn, take_turn
from dspark_plugin.bench._rehearsal import Rehearsal, rehearse
from dspark_plugin.bench._servers import Servers
from dspark_plugin.bench._traffic import Cell, Traffic
from dspark_plugin.tools._launch import Launch
from dspark_plugin.tools._server import EngineError

_SPARE_TOKENS = 80  # for a block past an answer's end
_MEMORY_MARGIN = 1.25
_WARM_UP_TOKENS = 200  # for each user, roughly


@dataclass(frozen=True, kw_only=True)
class Design:
    cells: list[Cell]
    kinds: Collection[str]
    lengths: Sequence[int]
    added: Sequence[Arm]
    repeats: int
    requests: int
    """In a repeat, at least."""
    relaunch: bool
    engine_arguments: Sequence[str]

    def turns(self, cell: Cell, repeat: int) -> list[range]:
        """The questions of each. One user needs no lead-in, and so can take the shortest turns."""
        size = 1 if cell.concurrency == 1 else 2 * cell.concurrency
        count = math.ceil(self.requests / size)
        return [range(turn * size, (turn + 1) * size) for turn in range(repeat * count, (repeat + 1) * count)]


@dataclass
class Results:
    turns: dict[tuple[Cell, str], dict[int, list[Turn]]] = field(default_factory=dict)
    """By repeat."""
    drafts: dict[tuple[Cell, str], Counter[str]] = field(default_factory=dict)
    memory: dict[tuple[Cell, str], tuple[int, int | None]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    rehearsal: Rehearsal | None = None
    together: bool = False


def compare(launch: Launch, traffic: Traffic, design: Design, progress: Callable[[str], None]) -> Results:
    results, cells = Results(), design.cells
    longest = traffic.longest(max(cell.context for cell in cells)) + _SPARE_TOKENS
    common = [*launch.serving(max(cell.concurrency for cell in cells), longest), *design.engine_arguments]
    with tempfile.TemporaryDirectory(prefix="dspark-bench-") as name:
        folder = Path(name)
        with closing(Servers(launch, common, folder, progress)) as servers:
            recording = _arms.plugin(replace(launch, trace=folder / "rounds.jsonl"))
            server = servers.only(replace(recording, name="a rehearsal, to measure costs and acceptance"))
            launch.startup_line(server)
            results.rehearsal = rehearse(server, traffic, cells, folder / "rounds.jsonl")
            size = _MEMORY_MARGIN * _readings.host_bytes(server)
            servers.close()
            arms = _chosen(launch, traffic, design, results, folder)
            fits = launch.device == "CPU" and size * len(arms) < psutil.virtual_memory().available
            servers.together = results.together = fits and not design.relaunch
            _play(servers, arms, traffic, design, results, progress)
    return results


def _chosen(launch: Launch, traffic: Traffic, design: Design, results: Results, folder: Path) -> list[Arm]:
    lengths = [launch.block_size] * ("stock" in design.kinds) + [*design.lengths] * ("fixed" in design.kinds)
    arms = [Arm("plain"), *(_arms.fixed(launch, length) for length in dict.fromkeys(lengths))]
    for context in sorted({cell.context for cell in design.cells}) if "adaptive" in design.kinds else ():
        try:
            arms += _arms.adaptive(launch, traffic, context, results.rehearsal, folder)
        except InputError as error:
            results.failed["stock-adaptive"] = str(error)
    return [*arms, *design.added, _arms.plugin(launch)]


def _order(arms: list[Arm], design: Design, *, together: bool) -> list[tuple[Arm, Cell, int, range]]:
    """As finely interleaved as the servers allow. Another arm goes first each time."""

    def rotated(by: int) -> list[Arm]:
        return arms[by % len(arms) :] + arms[: by % len(arms)]

    repeats = range(design.repeats)
    if together:
        turns = [(cell, n, numbers) for cell, n in product(design.cells, repeats) for numbers in design.turns(cell, n)]
        order = [(arm, *turn) for count, turn in enumerate(turns) for arm in rotated(count)]
    else:
        visits = [(arm, cell, n) for n in repeats for arm, cell in product(rotated(n), design.cells)]
        order = [(arm, cell, n, numbers) for arm, cell, n in visits for numbers in design.turns(cell, n)]
    return [turn for turn in order if turn[0].context in (None, turn[1].context)]


def _play(
    servers: Servers,
    arms: list[Arm],
    traffic: Traffic,
    design: Design,
    results: Results,
    progress: Callable[[str], None],
) -> None:
    warm_for: dict[Path, Cell] = {}  # by each server's log
    order = _order(arms, design, together=servers.together)
    for count, (arm, cell, repeat, numbers) in enumerate(order, 1):
        if arm.name in results.failed:
            continue
        try:
            server = servers.only(arm)
            if warm_for.get(server.log_path) != cell:
                warm_for[server.log_path] = cell
                waves = max(_WARM_UP_TOKENS // traffic.max_new_tokens - (cell.concurrency > 1), 1)
                take_turn(server, traffic, cell, range(-min(waves, 4) * cell.concurrency, 0))
            before = _readings.drafts_so_far(server, arm.drafts)
            turn, key = take_turn(server, traffic, cell, numbers), (cell, arm.name)
            results.drafts.setdefault(key, Counter()).update(_readings.drafts_so_far(server, arm.drafts) - before)
        except (EngineError, OSError) as error:
            results.failed[arm.name] = _readings.refusal(error)
            if arm.name in ("plain", "plugin") and not any(name == arm.name for _, name in results.turns):
                raise EngineError(f"{arm.name}: {error}") from None
            progress(f"Leaving out {arm.name}: {results.failed[arm.name]}")
            continue
        results.turns.setdefault(key, {}).setdefault(repeat, []).append(turn)
        if numbers == design.turns(cell, design.repeats - 1)[-1]:
            results.memory[key] = _readings.host_bytes(server), _readings.kv_tokens(server)
        progress(f"[{count}/{len(order)}] {cell}: {arm.name} {turn.tokens / turn.seconds:.1f} tokens/s")
