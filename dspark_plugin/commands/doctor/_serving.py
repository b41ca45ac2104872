"""`dspark doctor --serve`: each kind of step in the real engine, against plain decoding.

The two servers run one after the other, so one device holds them.
"""

import dataclasses
import platform
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import cycle, islice
from pathlib import Path

from dspark_plugin import __version__
from dspark_plugin.commands._launch import EngineCommand, server_info
from dspark_plugin.commands.audit import Client, compare, tolerance
from dspark_plugin.commands.doctor._drills import PAST_THE_GRAPHS, Drilled, judge
from dspark_plugin.drafter import Finding
from dspark_plugin.runtime import DRILL, ENGINES
from dspark_plugin.runtime.serving import DRILLS, choose_drill
from dspark_plugin.support import EngineError, InputError
from dspark_plugin.support.prompts import Prompt, spread
from dspark_plugin.support.reports import progress
from dspark_plugin.support.servers import EngineServer, engine_server

_NEW_TOKENS = 32
# In requests. The load is no power of two, so that graphs are padded.
_LOAD, _LARGEST_GRAPH, _REQUESTS, _MOST_REQUESTS = 6, 8, 18, 2304
_GRAPH_LIMIT = {"vllm": "-cc.max_decode_cudagraph_capture_requests", "sglang": "--cuda-graph-max-bs-decode"}
_NAME_DEVICE = """
import sys, torch
from dspark_plugin.runtime.device import hardware_name
print(hardware_name(torch.device(sys.argv[1])))
"""

Answers = list[list[int]]


@dataclass(kw_only=True)
class Serving:
    """What a report of a bug needs. It holds no prompt and no answer."""

    versions: dict[str, str]
    device: str
    arguments: list[str]
    startup_line: str | None = None
    drills: list[Drilled] = field(default_factory=list)


class ServingCheck:
    def __init__(self, launch: EngineCommand, engine_flags: Sequence[str]) -> None:
        self._launch, self._info = launch, dict[str, str]()
        self._environment = launch.environment(graphs=True)
        limit = f"{_GRAPH_LIMIT[launch.engine]}={_LARGEST_GRAPH}"
        common = [*launch.serving(_REQUESTS), limit]
        self._plain_arguments = [*common, *_without_speculation(engine_flags)]
        kind = "cuda" if launch.device == "GPU" else "cpu"
        named = subprocess.run([sys.executable, "-c", _NAME_DEVICE, kind], capture_output=True, text=True, check=False)
        self.report = Serving(
            versions={"dspark-plugin": __version__, "Python": platform.python_version()}
            | {ENGINES[launch.engine]: version(launch.engine), "torch": version("torch")},
            device=named.stdout.strip() or launch.device,
            arguments=[*common, *launch.speculation(launch.block_size), *engine_flags],
        )

    def run(self, prompts: Sequence[Prompt]) -> Iterator[Finding]:
        try:
            encoded, runs = self._drill([prompts[at] for at in spread(len(prompts), _REQUESTS)])
        except EngineError as error:
            yield self._blame(error)
            return
        progress("Starting it again with no speculation, for comparison.")
        with engine_server(self._launch.engine, self._plain_arguments, env=self._environment) as server:
            self.report.drills = _compared(Client.connect(server.url), encoded, runs)
        yield from judge(
            self.report.drills, schedules=bool(self._info.get("policy")), turned_off=self._info.get("turned_off", "")
        )

    def _drill(self, prompts: list[Prompt]) -> tuple[Answers, list[tuple[Drilled, Answers]]]:
        progress(f"Starting {ENGINES[self._launch.engine]} with the plugin on the {self._launch.device}.")
        with tempfile.TemporaryDirectory() as folder:
            choose_drill(drill_file := Path(folder, "drill"), "whole blocks")
            environment = self._environment | {DRILL: str(drill_file)}
            with engine_server(self._launch.engine, self.report.arguments, env=environment) as server:
                self.report.startup_line = self._launch.startup_line(server)
                self._info = server_info(server)
                client, runs = Client.connect(server.url), []
                encoded = list(islice(cycle(map(client.encode, prompts)), _REQUESTS))
                if max(map(len, encoded)) + 2 * _NEW_TOKENS > client.max_length:
                    raise InputError(f"a prompt leaves no room for {_NEW_TOKENS} new tokens. Give shorter --prompts")
                for name in DRILLS:
                    progress(f"Forcing {name}")
                    choose_drill(drill_file, name)
                    runs.append(_answer(name, server, client, encoded, _LOAD))
                progress(f"Forcing {PAST_THE_GRAPHS}")
                choose_drill(drill_file, "whole blocks")
                return encoded, [*runs, _past_the_graphs(server, client, encoded)]

    def _blame(self, error: EngineError) -> Finding:
        name = ENGINES[self._launch.engine]
        fix = "Report this as a bug, and meanwhile serve with DSPARK_PLUGIN=off"
        if self.report.startup_line is None:
            progress("It did not start. Trying the same without the plugin.")
            try:
                with engine_server(
                    self._launch.engine, self.report.arguments, env=self._environment | {"DSPARK_PLUGIN": "off"}
                ):
                    pass
            except EngineError:
                fix = f"Stock {name} does not start with these arguments either, so change them as its log says"
        return Finding("fault", "serve", f"With the plugin, {error}", fix)


def _without_speculation(flags: Sequence[str]) -> list[str]:
    kept, dropping = [], False
    for word in flags:
        dropping = word.replace("_", "-").startswith("--speculative-") if word.startswith("-") else dropping
        kept += [word] * (not dropping)
    return kept


def _answer(
    name: str, server: EngineServer, client: Client, prompts: Answers, concurrency: int
) -> tuple[Drilled, Answers]:
    before = server.counters()
    try:
        with ThreadPoolExecutor(concurrency) as pool:
            answers = list(pool.map(lambda ids: client.generate(ids, _NEW_TOKENS, temperature=0)[0], prompts))
        added: Counter[str] = server.counters() - before
    except InputError as error:
        raise server.failure(f"the engine failed on {name} ({error})") from None
    return Drilled.counted(name, added, answers=len(answers)), answers


def _past_the_graphs(server: EngineServer, client: Client, prompts: Answers) -> tuple[Drilled, Answers]:
    """The user's own flags may have raised the limits. So the load doubles while that gives larger batches."""
    batch = 0.0
    while True:
        drilled, answers = _answer(PAST_THE_GRAPHS, server, client, prompts, len(prompts))
        before, batch = batch, drilled.rounds / max(drilled.steps, 1)
        if drilled.replayed_steps < drilled.steps or batch < 1.3 * before or len(prompts) >= _MOST_REQUESTS:
            return drilled, answers
        prompts = 2 * prompts


def _compared(plain: Client, prompts: Answers, runs: list[tuple[Drilled, Answers]]) -> list[Drilled]:
    def reference(ids: tuple[int, ...]) -> tuple[list[int], list[float]]:
        return plain.generate(list(ids), _NEW_TOKENS, temperature=0, logprobs=True)

    distinct = list(dict.fromkeys(map(tuple, prompts)))
    with ThreadPoolExecutor(_LOAD) as pool:
        wanted = dict(zip(distinct, pool.map(reference, distinct), strict=True))
    logprobs = [logprob for _, each in wanted.values() for logprob in each]
    within = tolerance(logprobs, [each for ids, (answer, _) in wanted.items() for each in plain.score([*ids], answer)])
    compared = []
    for drilled, answers in runs:
        kinds: Counter[str] = Counter()
        for ids, answer in zip(cycle(prompts), answers):
            if answer != (right := wanted[tuple(ids)][0]):
                difference = compare(0, plain.score(ids, answer) if answer else [], right, within)
                kinds[difference.kind if difference else "fault"] += 1
        compared.append(dataclasses.replace(drilled, near_ties=kinds["near-tie"], wrong_answers=kinds["fault"]))
    return compared
