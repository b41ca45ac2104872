"""`dspark bench`: start the arms, and give them the same turns."""

import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import psutil

from dspark_plugin.commands._launch import EngineCommand
from dspark_plugin.commands.bench import _arms, _readings
from dspark_plugin.commands.bench._arms import CONTROL, Arm
from dspark_plugin.commands.bench._intervals import estimate
from dspark_plugin.commands.bench._pausing import PausableServer
from dspark_plugin.commands.bench._rehearsal import Rehearsal, rehearse
from dspark_plugin.commands.bench._servers import Servers
from dspark_plugin.commands.load import Cell, Traffic, Turn, take_turn, take_turns
from dspark_plugin.scheduler.confidence import COPY_SIZE
from dspark_plugin.support import EngineError, InputError
from dspark_plugin.support.reports import progress

_SPARE_TOKENS = 80  # for a block past an answer's end
# With a block drafter, SGLang holds new requests back until up to four slots are free. Plain decoding is not held, so
# a load at the limit would compare two ways of admitting requests.
_SPARE_SLOTS = {"vllm": 0, "sglang": 8}
_MEMORY_MARGIN = 1.1
_FEWEST_REPEATS = 3  # two can agree by chance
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
    copy_lengths: Sequence[int] = (COPY_SIZE,)
    within: float | None = None
    """With it, `repeats` is the most: a cell ends once the control's interval is this near to 1."""

    def repeats_prompts(self, traffic: Traffic) -> bool:
        """With several users, others keep up the load before and after those that are counted."""
        one_user = [cell.concurrency for cell in self.cells] == [1]
        return not one_user or self.repeats * self.requests + 1 > len(traffic)  # one more warms a server

    def questions(self, cell: Cell, repeat: int) -> range:
        count = max(self.requests, cell.concurrency)
        return range(repeat * count, (repeat + 1) * count)


@dataclass
class Results:
    turns: dict[tuple[Cell, str], list[Turn]] = field(default_factory=dict)
    """One for each repeat."""
    drafts: dict[tuple[Cell, str], Counter[str]] = field(default_factory=dict)
    memory: dict[tuple[Cell, str], tuple[int, int | None]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    rehearsal: Rehearsal | None = None
    together: bool = False

    def finished(self, cell: Cell, arm: str) -> bool:
        most = max(len(turns) for (at, _), turns in self.turns.items() if at == cell)
        return len(self.turns.get((cell, arm), ())) == most


def compare(launch: EngineCommand, traffic: Traffic, design: Design) -> Results:
    results, cells = Results(), design.cells
    common = [*room_for(launch, traffic, cells), *design.engine_arguments]
    with tempfile.TemporaryDirectory(prefix="dspark-bench-") as name:
        folder = Path(name)
        with closing(Servers(launch, common, folder)) as servers:
            results.rehearsal, size = _rehearsed(servers, launch, traffic, cells, folder)
            arms = _chosen(launch, traffic, design, results, folder)
            at_once = max(sum(arm.context in (None, cell.context) for arm in arms) for cell in cells)
            fits = launch.device == "CPU" and _MEMORY_MARGIN * size * at_once < psutil.virtual_memory().available
            results.together = fits and not design.relaunch
            Match(servers, traffic, design, results).play(arms)
    return results


def room_for(launch: EngineCommand, traffic: Traffic, cells: Sequence[Cell]) -> list[str]:
    """The engine's flags that every arm shares."""
    longest = traffic.longest(max(cell.context for cell in cells)) + _SPARE_TOKENS
    return launch.serving(max(cell.concurrency for cell in cells) + _SPARE_SLOTS[launch.engine], longest)


def _rehearsed(
    servers: Servers, launch: EngineCommand, traffic: Traffic, cells: list[Cell], folder: Path
) -> tuple[Rehearsal | None, int]:
    """With the bytes that one server takes."""
    name, trace = "a rehearsal, to measure costs and acceptance", folder / "rounds.jsonl"
    with closing(servers):
        server = servers.only([replace(_arms.plugin(replace(launch, trace=trace)), name=name)])[name]
        if isinstance(server, EngineError):
            raise server
        launch.startup_line(server)
        return rehearse(server, traffic, cells, trace), _readings.host_bytes(server)


def _chosen(launch: EngineCommand, traffic: Traffic, design: Design, results: Results, folder: Path) -> list[Arm]:
    lengths = [launch.block_size] * ("stock" in design.kinds) + [*design.lengths] * ("fixed" in design.kinds)
    arms = [Arm(name, learns=False) for name in ["plain", *[CONTROL] * bool(design.within)]]
    arms += [_arms.fixed(launch, length) for length in dict.fromkeys(lengths)]
    wanted = {f"stock-{kind}" for kind in ("adaptive", "estimator") if kind in design.kinds}
    for context in sorted({cell.context for cell in design.cells}) if wanted else ():
        try:
            trimming = _arms.adaptive(launch, traffic, context, results.rehearsal, folder)
            arms += [arm for arm in trimming if arm.name in wanted]
        except InputError as error:
            results.failed |= dict.fromkeys(sorted(wanted), str(error))
    for arm in _arms.lookups(launch, design.kinds, design.copy_lengths, repeats=design.repeats_prompts(traffic)):
        users = max(cell.concurrency for cell in design.cells)
        if arm.flushed and len(traffic) < (needed := max(design.requests, users) + 2 * users * (users > 1)):
            results.failed[arm.name] = f"it drafts from earlier answers, so it needs {needed} different --prompts"
        else:
            arms.append(arm)
    return [*arms, *design.added, _arms.plugin(launch)]


def _order(arms: list[Arm], design: Design, *, together: bool) -> list[tuple[list[Arm], Cell, int]]:
    """The arms that run side by side, in each cell and repeat. Where each runs alone, another goes first each time."""
    repeats = range(design.repeats)
    if together:
        order = [(arms, cell, n) for cell, n in product(design.cells, repeats)]
    else:
        places = product(repeats, range(len(arms)), design.cells)
        order = [([arms[(n + place) % len(arms)]], cell, n) for n, place, cell in places]
    fitting = (([arm for arm in group if arm.context in (None, cell.context)], cell, n) for group, cell, n in order)
    return [heat for heat in fitting if heat[0]]


class Match:
    def __init__(self, servers: Servers, traffic: Traffic, design: Design, results: Results) -> None:
        self._servers, self._traffic, self._design = servers, traffic, design
        self._results = results
        self._warm_for: dict[PausableServer, Cell] = {}

    def play(self, arms: list[Arm]) -> None:
        results, order = self._results, _order(arms, self._design, together=self._results.together)
        for count, (group, cell, repeat) in enumerate(order, 1):
            group = [arm for arm in group if arm.name not in results.failed and not self._settled(cell, repeat)]
            ready = self._ready(group, cell) if group else []
            running, numbers = [server for _, server, _ in ready], self._design.questions(cell, repeat)
            for (arm, server, before), turn in zip(
                ready, take_turns(running, self._traffic, cell, numbers), strict=True
            ):
                with self._or_leave_out(arm), server.awake():
                    if isinstance(turn, EngineError):
                        raise turn
                    key, drafts = (cell, arm.name), _readings.drafts_so_far(server, arm.drafts) - before
                    results.drafts.setdefault(key, Counter()).update(drafts)
                    results.turns.setdefault(key, []).append(turn)
                    results.memory[key] = _readings.host_bytes(server), _readings.kv_tokens(server)
                    progress(f"[{count}/{len(order)}] {cell}: {arm.name} {turn.tokens / turn.seconds:.1f} tokens/s")

    def _settled(self, cell: Cell, repeat: int) -> bool:
        """By the repeats before this one."""
        control, plain = (self._results.turns.get((cell, arm), [])[:repeat] for arm in (CONTROL, "plain"))
        if not (self._design.within and len(control) == len(plain) >= _FEWEST_REPEATS):
            return False
        return estimate(control, plain).within(self._design.within, of=1)

    def _ready(self, arms: list[Arm], cell: Cell) -> list[tuple[Arm, PausableServer, Counter[str]]]:
        """Those that start, warm, with their drafts so far."""
        ready = []
        for arm, server in zip(arms, self._servers.only(arms).values(), strict=True):
            with self._or_leave_out(arm):
                if isinstance(server, EngineError):
                    raise server
                self._warm(arm, server, cell)
                with server.awake():
                    if arm.flushed:
                        server.get("/flush_cache")
                    ready.append((arm, server, _readings.drafts_so_far(server, arm.drafts)))
        return ready

    def _warm(self, arm: Arm, server: PausableServer, cell: Cell) -> None:
        before, self._warm_for[server] = self._warm_for.get(server), cell
        if arm.learns and before != cell:
            waves = max(_WARM_UP_TOKENS // self._traffic.max_new_tokens - (cell.concurrency > 1), 1)
            take_turn(server, self._traffic, cell, range(-min(waves, 4) * cell.concurrency, 0))
        elif before is None or before.temperature != cell.temperature:  # kernels are compiled at first use
            take_turn(server, self._traffic, replace(cell, concurrency=1), range(-1, 0))

    @contextmanager
    def _or_leave_out(self, arm: Arm) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            if arm.name in ("plain", "plugin") and not any(name == arm.name for _, name in self._results.turns):
                raise EngineError(f"{arm.name}: {error}") from None
            self._results.failed[arm.name] = _readings.refusal(error)
            progress(f"Leaving out {arm.name}: {self._results.failed[arm.name]}")
