"""`dspark bench`: start the arms, and give them the same turns."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import psutil

from dspark_plugin.commands._launch import EngineCommand
from dspark_plugin.commands.bench import _arms, _readings
from dspark_plugin.commands.bench._arms import CONTROL, Arm
from dspark_plugin.commands.bench._intervals import estimate, rate
from dspark_plugin.commands.bench._rehearsal import Rehearsal, rehearse
from dspark_plugin.commands.bench._servers import Servers
from dspark_plugin.commands.load import Cell, PricedServer, Traffic, Turn, take_turn, take_turns
from dspark_plugin.scheduler.confidence import COPY_SIZE
from dspark_plugin.support import EngineError, InputError
from dspark_plugin.support.reports import progress
from dspark_plugin.support.servers import EngineServer

_SPARE_TOKENS = 80  # for a block past an answer's end
# With a block drafter, SGLang holds new requests back until up to four slots are free. Plain decoding is not held, so
# a load at the limit would compare two ways of admitting requests.
_SPARE_SLOTS = {"vllm": 0, "sglang": 8}
_MEMORY_MARGIN = 1.1
_FEWEST_REPEATS = 3  # two can agree by chance
_WARM_UP_TOKENS = 200  # for each user, roughly
_PRICED_WARM_UP_TOKENS = 1200
"""In all. For one user that is a few seconds of a GPU's time."""
_PRICED_BYTES = 6 * 2**30
"""What a priced engine takes with SmolLM2 and graphs for 64 users."""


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
        if launch.priced:
            return _compare_priced(launch, traffic, design, lambda: Servers(launch, common, folder), folder)
        with closing(Servers(launch, common, folder)) as servers:
            results.rehearsal, size = rehearsed(servers, launch, traffic, cells, folder)
            arms = _chosen(launch, traffic, design, results, folder)
            arms[-1:-1] = _tuned(launch, design, [launch.block_size])
            at_once = max(sum(arm.context in (None, cell.context) for arm in arms) for cell in cells)
            fits = launch.device == "CPU" and _MEMORY_MARGIN * size * at_once < psutil.virtual_memory().available
            results.together = fits and not design.relaunch
            Match(servers, traffic, design, results).play(arms)
    return results


def _compare_priced(
    launch: EngineCommand, traffic: Traffic, design: Design, new_servers: Callable[[], Servers], folder: Path
) -> Results:
    """No arm can slow another's clock. So each is started once, and as many run at a time as there are cores."""
    results, room = Results(together=True), psutil.virtual_memory().available // _PRICED_BYTES
    if launch.engine == "sglang" and {"adaptive", "estimator"} & {*design.kinds}:
        results.rehearsal, _ = rehearsed(new_servers(), launch, traffic, design.cells, folder)

    def play(arm: Arm) -> None:
        with closing(servers := new_servers()):
            running.append(servers)
            Match(servers, traffic, design, results).play([arm])

    running: list[Servers] = []
    pool = ThreadPoolExecutor(max(min(len(os.sched_getaffinity(0)), room), 1))
    try:
        # The plugin takes longest, so it goes first.
        list(pool.map(play, sorted(_chosen(launch, traffic, design, results, folder), key=lambda arm: not arm.learns)))
        list(pool.map(play, _tuned(launch, design, _best_lengths(launch, design, results))))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for servers in running:
            servers.close()
    return results


def _best_lengths(launch: EngineCommand, design: Design, results: Results) -> list[int]:
    """The stock engine's best block length at each load."""
    lengths = {_arms.fixed(launch, length).name: length for length in (launch.block_size, *design.lengths)}
    best = set()
    for cell in design.cells:
        rates = {length: rate(turns) for arm, length in lengths.items() if (turns := results.turns.get((cell, arm)))}
        best.add(max(rates, key=rates.__getitem__, default=launch.block_size))
    return sorted(best)


def _tuned(launch: EngineCommand, design: Design, lengths: Sequence[int]) -> list[Arm]:
    samples = any(cell.temperature for cell in design.cells)
    return [arm for n in lengths if "tuned" in design.kinds for arm in _arms.tuned(launch, n, samples=samples)]


def room_for(launch: EngineCommand, traffic: Traffic, cells: Sequence[Cell]) -> list[str]:
    """The engine's flags that every arm shares."""
    longest = traffic.longest(max(cell.context for cell in cells)) + _SPARE_TOKENS
    return launch.serving(max(cell.concurrency for cell in cells) + _SPARE_SLOTS[launch.engine], longest)


def rehearsed(
    servers: Servers, launch: EngineCommand, traffic: Traffic, cells: list[Cell], folder: Path
) -> tuple[Rehearsal | None, int]:
    """With the bytes that one server takes."""
    name, trace = "a rehearsal, to measure costs and acceptance", folder / "rounds.jsonl"
    has_drafter = launch.method != "copy"  # without one there is no trace, and only the size is of use
    with closing(servers):
        arm = _arms.plugin(replace(launch, trace=trace) if has_drafter else launch)
        server = servers.only([replace(arm, name=name)])[name]
        if isinstance(server, EngineError):
            raise server
        launch.startup_line(server)
        return rehearse(server, traffic, cells, trace) if has_drafter else None, _readings.host_bytes(server)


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
    arms += _arms.chains(launch) if "chains" in design.kinds else []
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
        self._warm_for: dict[EngineServer, Cell] = {}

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
                    progress(f"[{count}/{len(order)}] {cell}: {arm.name} {rate([turn]):.1f} tokens/s")

    def _settled(self, cell: Cell, repeat: int) -> bool:
        """By the repeats before this one."""
        control, plain = (self._results.turns.get((cell, arm), [])[:repeat] for arm in (CONTROL, "plain"))
        if not (self._design.within and len(control) == len(plain) >= _FEWEST_REPEATS):
            return False
        return estimate(control, plain).within(self._design.within, of=1)

    def _ready(self, arms: list[Arm], cell: Cell) -> list[tuple[Arm, EngineServer, Counter[str]]]:
        """Those that start, warm, with their drafts so far."""
        ready = []
        for arm, server in zip(arms, self._servers.only(arms).values(), strict=True):
            with self._or_leave_out(arm):
                if isinstance(server, EngineError):
                    raise server
                self._warm(arm, server, cell)
                with server.awake():
                    if arm.flushed:
                        server.flush_caches()
                    ready.append((arm, server, _readings.drafts_so_far(server, arm.drafts)))
        return ready

    def _warm(self, arm: Arm, server: EngineServer, cell: Cell) -> None:
        before, self._warm_for[server] = self._warm_for.get(server), cell
        if arm.learns and before != cell:
            waves = max(_WARM_UP_TOKENS // self._traffic.max_new_tokens - (cell.concurrency > 1), 1)
            least = _PRICED_WARM_UP_TOKENS // self._traffic.max_new_tokens if isinstance(server, PricedServer) else 0
            take_turn(server, self._traffic, cell, range(-max(min(waves, 4) * cell.concurrency, least), 0))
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
