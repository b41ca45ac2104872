"""Starting real servers, and reading what they did."""

import json
import multiprocessing
import os
import re
import signal
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from dspark_plugin.support import EngineError
from dspark_plugin.support.servers._process import EngineServer, free_port
from tests.support import PAIRS

GREEDY = {"temperature": 0, "max_new_tokens": 96}
EAGER = {"DSPARK_CPU": "1"}
NO_OVERLAP = "--disable-overlap-schedule"
_checking = []
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.sglang_engine.preload"])


def speculation(drafter="markov", **options):
    path = PAIRS / "qwen3" / f"drafter-{drafter}" if isinstance(drafter, str) and "/" not in drafter else drafter
    flags = [f"--speculative-dspark-{name.replace('_', '-')}={value}" for name, value in options.items()]
    return ["--speculative-algorithm=DSPARK", f"--speculative-draft-model-path={path}", *flags]


def arguments(*more, target=PAIRS / "qwen3/target"):
    return [f"--model-path={target}", "--context-length=256", "--max-running-requests=8", *map(str, more)]


def note(what, **fields):
    """For a spy in any of a server's processes."""
    with open(os.environ["TEST_NOTES"], "a") as file:
        file.write(json.dumps({"what": what, "in_the_check": bool(_checking), **fields}) + "\n")


class Running(EngineServer):
    def notes(self, what, in_the_check=False):
        """Of the steps of serving, or of those of the check at start."""
        rows = map(json.loads, self.log_path.with_name("notes").read_text().splitlines())
        return [row for row in rows if (row["what"], row.pop("in_the_check")) == (what, in_the_check)]

    @property
    def startup_line(self):
        (line,) = re.findall(r"dspark-plugin \d\S*: .*", self.log())
        return line

    def outputs(self, prompts, params=GREEDY, **more):
        return self.post("/generate", {"input_ids": prompts, "sampling_params": params, **more})

    def generate(self, prompts, params=GREEDY):
        return [output["output_ids"] for output in self.outputs(prompts, params)]

    def in_batches(self, prompts, size, params=GREEDY):
        """Outputs, at this concurrency."""
        starts = range(0, len(prompts), size)
        return [output for start in starts for output in self.outputs(prompts[start : start + size], params)]

    @contextmanager
    def counted(self):
        """What the block adds to each counter, by name less `dspark_` and `_total`."""
        added, before = Counter(), self.counters()
        yield added
        for name, count in (self.counters() - before).items():
            added[name.removeprefix("dspark_").removesuffix("_total")] = count


def _child(function, args, env, log):
    os.setsid()
    os.environ.update(env)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*args)


def _mark_the_checks_notes():
    from dspark_plugin.runtime import starting

    check_steps = starting.check_steps
    starting.check_steps = lambda *given: (_checking.append(True), check_steps(*given), _checking.clear())[1]


def _serve(argv, spies):
    from prometheus_client import values
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    # SGLang's own processes are forked as well, and so inherit the spies.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    values.ValueClass = values.MultiProcessValue()  # it would be chosen at import, which has already happened
    for spy in (_mark_the_checks_notes, *spies):
        spy()
    run_server(prepare_server_args(argv))


@contextmanager
def _forked(function, args, env):
    with tempfile.TemporaryDirectory() as folder:
        log, notes = Path(folder, "log"), Path(folder, "notes")
        log.touch(), notes.touch()
        env = {"TEST_NOTES": str(notes), "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", folder), **(env or {})}
        process = _forks.Process(target=_child, args=(function, args, env | {"TMPDIR": folder}, log))
        process.start()
        try:
            yield process, log
        finally:
            print(log.read_text(errors="replace")[-6000:])
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def with_sglang(function, *args, env=None):
    """Run a function where SGLang is loaded, as a test of its own. Returns what it printed and logged."""
    with _forked(function, args, env) as (process, log):
        process.join(300)
        assert process.exitcode == 0, log.read_text()[-3000:]
        return log.read_text()


@contextmanager
def server(*more, env=None, spies=(), faulty=False, **kwargs):
    """Unless a test has made it `faulty`, no set-up may lose a kind of step to the check at start."""
    port = free_port()
    argv = arguments(*more, "--host=127.0.0.1", f"--port={port}", "--enable-metrics", "--skip-server-warmup", **kwargs)
    with _forked(_serve, (argv, spies), env) as (process, log):
        running, deadline = Running(f"http://127.0.0.1:{port}", process.pid, log), time.monotonic() + 300
        while True:
            if not process.is_alive() or time.monotonic() > deadline:
                failure = running.failure("the server did not start")
                failure.whole_log = running.log()  # the message has only its end, which any rank may have written
                raise failure
            with suppress(EngineError):
                running.get("/metrics")
                break
            time.sleep(0.1)
        assert faulty or "check at start has turned off" not in running.log()
        yield running
