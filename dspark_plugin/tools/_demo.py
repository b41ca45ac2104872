"""`dspark demo`: a few prompts through a real server, with the bundled drafter."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from dspark_plugin._environment import cpu_selected, plugin_enabled
from dspark_plugin._errors import InputError
from dspark_plugin.drafter._bundled import DRAFTER, TARGET
from dspark_plugin.tools._server import Server, vllm_server

PROMPTS = (
    (
        "maths",
        "A baker packs 12 rolls in each of 7 boxes and sells 19 rolls. How many are left? Reason step by step.",
    ),
    ("maths", "A train covers 150 miles in 3 hours. How far does it go in 5 hours? Reason step by step."),
    ("code", "Write a python function to find the largest number in a list."),
    ("code", "Write a python function to check whether a given string is a palindrome."),
    ("chat", "Describe a quiet morning in a fishing village."),
    ("chat", "What should I keep in mind when I adopt an old cat?"),
)
_MAX_NEW_TOKENS = 96


@dataclass(frozen=True, kw_only=True)
class Answer:
    domain: str
    prompt: str
    text: str
    tokens: int
    rounds: int
    accepted_length: float
    """Tokens gained per round, the bonus token included."""
    verified_share: float
    """Verified drafts over proposed drafts."""


@dataclass(frozen=True, kw_only=True)
class Report:
    engine: str
    device: str
    target: str
    startup_line: str
    answers: list[Answer]


def run_demo(progress: Callable[[str], None]) -> Report:
    if importlib.util.find_spec("vllm") is None:
        raise InputError(
            "the demo needs vLLM in this environment. Install the plugin with its `vllm` extra; "
            'in a clone: pip install ".[vllm]"'
        )
    if not plugin_enabled():
        raise InputError("DSPARK_PLUGIN turns the plugin off, so there is nothing to show. Unset it")
    on_gpu = not cpu_selected() and _has_gpu()
    device = "GPU" if on_gpu else "CPU"
    env = dict(os.environ, VLLM_LOGGING_LEVEL="INFO")
    speculation = {"method": "dspark", "model": str(DRAFTER), "num_speculative_tokens": 5}
    arguments = [
        TARGET,
        "--speculative-config",
        json.dumps(speculation),
        "--max-model-len",
        "2048",
        "--max-num-seqs",
        "8",
    ]
    if on_gpu:
        arguments += ["--gpu-memory-utilization", "0.3"]
    elif not cpu_selected():
        env["DSPARK_CPU"] = "1"

    progress(f"Starting vLLM with {TARGET} on the {device}. The first start downloads 270 MB.")
    next_notice = 10.0

    def waiting(seconds: float) -> None:
        nonlocal next_notice
        if seconds >= next_notice:
            progress(f"  still starting ({seconds:.0f} s)")
            next_notice += 10

    with vllm_server(arguments, env=env, waiting=waiting) as server:
        if not (started := re.search(r"dspark-plugin \d\S*: .*", server.log())):
            raise server.failure("vLLM started without the plugin; check VLLM_PLUGINS and the version of vLLM")
        progress(started[0])
        answers = []
        for number, (domain, prompt) in enumerate(PROMPTS, 1):
            progress(f"\n[{number}/{len(PROMPTS)}] {prompt}")
            answers.append(_ask(server, domain, prompt))
            progress(answers[-1].text)
        progress("\nStopping vLLM.")
    return Report(engine="vllm", device=device, target=TARGET, startup_line=started[0], answers=answers)


def _has_gpu() -> bool:
    """Asked of another process, so that this one holds neither torch nor the device."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True, check=False).returncode == 0


def _ask(server: Server, domain: str, prompt: str) -> Answer:
    before = server.counters()
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0,
        "max_tokens": _MAX_NEW_TOKENS,
    }
    reply = server.post("/v1/chat/completions", body)
    added = server.counters() - before
    rounds = added["dspark_rounds_total"]
    return Answer(
        domain=domain,
        prompt=prompt,
        text=reply["choices"][0]["message"]["content"],
        tokens=reply["usage"]["completion_tokens"],
        rounds=rounds,
        accepted_length=1 + added["dspark_accepted_tokens_total"] / max(rounds, 1),
        verified_share=added["dspark_verified_tokens_total"] / max(added["dspark_proposed_tokens_total"], 1),
    )
