"""A target and a drafter under the plugin, in whichever engine is installed."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dspark_plugin.drafter import Checkpoint, dialect_of, engine_family
from dspark_plugin.runtime import ENGINES, cpu_selected, plugin_enabled
from dspark_plugin.support import EngineError, InputError
from dspark_plugin.support.reports import progress, spinner
from dspark_plugin.support.servers import EngineServer, engine_server

_WITH_NO_CHECKPOINT = "mtp", "copy"


@dataclass(frozen=True, kw_only=True)
class EngineCommand:
    engine: str
    device: str
    target: str
    drafter: str
    """Empty where the method takes none."""
    block_size: int
    """With copies alone, 0 leaves it to the plugin."""
    method: str = "dspark"
    trace: Path | None = None
    priced: str | None = None
    """The stated machine on whose clock the engine runs, if it does."""

    @classmethod
    def find(
        cls,
        engine: str | None,
        *,
        target: str,
        drafter: str,
        block_size: int | None = None,
        method: str = "dspark",
        trace: Path | None = None,
        priced: str | None = None,
    ) -> Self:
        wanted = [engine] if engine else list(ENGINES)
        if not (installed := [name for name in wanted if importlib.util.find_spec(name)]):
            raise InputError(
                f"this needs {' or '.join(ENGINES[name] for name in wanted)} in this environment. Install the plugin "
                f'with its `{wanted[0]}` extra; in a clone: pip install ".[{wanted[0]}]"'
            )
        if not plugin_enabled():
            raise InputError("DSPARK_PLUGIN turns the plugin off, so there is nothing to show. Unset it")
        if bool(drafter) != (method not in _WITH_NO_CHECKPOINT):
            advice = "takes no --drafter" if drafter else "needs --drafter. With none, give --method copy"
            raise InputError(f"--method {method} {advice}")
        device = "GPU" if not (priced or cpu_selected()) and has_gpu() else "CPU"
        return cls(
            engine=installed[0],
            device=device,
            target=target,
            drafter=drafter,
            block_size=block_size or _own_block_size(method, drafter),
            method=method,
            trace=trace,
            priced=priced,
        )

    @contextmanager
    def serve(self, *, more: Sequence[str] = (), **limits: Any) -> Iterator[tuple[EngineServer, str]]:
        """The server, and the plugin's start-up line. `more` is the engine's own flags; `limits` go to `serving`."""
        name = ENGINES[self.engine]
        progress(f"Starting {name} with {self.target} on the {self.device}.")
        arguments = [*self.serving(**limits), *self.speculation(self.block_size), *more]
        with ExitStack() as stack:
            with spinner("Starting"):
                server = stack.enter_context(engine_server(self.engine, arguments, env=self.environment()))
            progress(line := self.startup_line(server))
            yield server, line
            progress(f"\nStopping {name}.")

    def environment(self, *, graphs: bool = False) -> dict[str, str]:
        """`graphs` chooses between the CPU's two back ends, unless the user has."""
        on_cpu = {"DSPARK_CPU": "graphs" if graphs else "1"} if self.device == "CPU" and not cpu_selected() else {}
        return dict(os.environ, VLLM_LOGGING_LEVEL="INFO", **on_cpu)

    def serving(self, max_requests: int = 0, max_length: int = 0, gpu_share: float = 0) -> list[str]:
        """The engine's arguments for the target alone."""
        if self.engine == "vllm":
            fixed, flags = [self.target], ("--max-num-seqs", "--max-model-len", "--gpu-memory-utilization")
        else:
            fixed = [f"--model-path={self.target}", "--enable-metrics"]
            flags = "--max-running-requests", "--context-length", "--mem-fraction-static"
        given = zip(flags, (max_requests, max_length, self.device == "GPU" and gpu_share), strict=True)
        return [*fixed, *(f"{flag}={value}" for flag, value in given if value)]

    def speculation(self, length: int, options: Mapping[str, object] | None = None, **for_vllm: object) -> list[str]:
        """And those that add the drafter. `options` are the plugin's."""
        options = {**(options or {}), **({"trace": str(self.trace)} if self.trace else {})}
        if self.engine == "vllm":
            given = {"method": self.method, "model": self.drafter, "num_speculative_tokens": length}
            config = {key: value for key, value in given.items() if value} | for_vllm
            return ["--speculative-config", json.dumps(config | ({"speculator_options": options} if options else {}))]
        flags = [f"--speculative-algorithm={'NEXTN' if self.method == 'mtp' else self.method.upper()}"]
        if self.method in ("mtp", "eagle3"):
            flags += [f"--speculative-num-steps={length}", "--speculative-eagle-topk=1"]
        flags += [f"--speculative-draft-model-path={self.drafter}"] * bool(self.drafter)
        if self.method == "dspark":
            options = {"block_size": length, **options}
        elif length:
            flags.append(f"--speculative-num-draft-tokens={length + 1}")
        return flags + [f"--speculative-dspark-{name.replace('_', '-')}={value}" for name, value in options.items()]

    def startup_line(self, server: EngineServer) -> str:
        """To show to the user. What a command needs to know of a server is in `server_info`."""
        if not (started := re.search(r"dspark-plugin \d\S*: .*", server.log())):
            name = ENGINES[self.engine]
            raise server.failure(f"{name} started without the plugin; check its version and its list of plugins")
        return started[0]


def _own_block_size(method: str, drafter: str) -> int:
    if method == "copy":
        return 0
    advice = "Give --block-size, the speculative tokens that you will serve with"
    if method not in ("dspark", "dflash"):
        raise InputError(f"A drafter of --method {method} has no length of its own. {advice}")
    if not dialect_of(config := Checkpoint(drafter).config()) and (what := engine_family(config)):
        raise InputError(f"{drafter} {what}. {advice}")
    return Checkpoint(drafter).description().block_size


def server_info(server: EngineServer) -> dict[str, str]:
    """The labels of `dspark_info`. Empty for a server without the plugin, or without metrics."""
    with suppress(EngineError):
        return next((each.labels for each in server.metrics() if each.name == "dspark_info" and each.value), {})
    return {}


def has_gpu() -> bool:
    """Asked of another process, so that this one holds neither torch nor the device."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True, check=False).returncode == 0
