"""Checks on the installed engines. Each adapter checks its own hooks, in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, entry_points, version

from dspark_plugin.commands._launch import has_gpu
from dspark_plugin.drafter import Finding
from dspark_plugin.runtime import ENGINES, cpu_selected, plugin_enabled, refuse_dropped
from dspark_plugin.support import InputError
from dspark_plugin.support.reports import progress

_ENTRY_POINT_GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
_PROBE_SECONDS = 600


def check_engines() -> Iterator[Finding]:
    if not (installed := {engine: release for engine in ENGINES if (release := _release(engine))}):
        fix = 'Install the plugin with its `vllm` or `sglang` extra; in a clone: pip install ".[vllm]"'
        yield Finding("fault", "engine", "Neither vLLM nor SGLang is installed in this environment", fix)
        return
    if not plugin_enabled():
        yield Finding("warning", "engine", "DSPARK_PLUGIN turns the plugin off", "Unset it")
    if (on_cpu := cpu_selected() or not has_gpu()) and not cpu_selected():
        yield Finding("note", "engine", "There is no GPU here", "Put DSPARK_CPU=1 in front of the engine's command")
    for engine, release in installed.items():
        name, variable = f"{ENGINES[engine]} {release}", f"{engine.upper()}_PLUGINS"
        if "dspark" not in entry_points(group=_ENTRY_POINT_GROUPS[engine]).names:
            cause = f"{name} cannot find the plugin, which is on the path but not installed"
            yield Finding("fault", "engine", cause, "Install it with pip, in the engine's environment")
        allowed = os.environ.get(variable)
        # To SGLang an empty list allows all, and to vLLM none.
        if (allowed or (allowed == "" and engine == "vllm")) and "dspark" not in map(str.strip, allowed.split(",")):
            cause = f"{variable} is {allowed!r}, so {name} does not load the plugin"
            yield Finding("fault", "engine", cause, "Add dspark to that list, or unset it")
        try:
            refuse_dropped(engine)
        except InputError as error:
            yield Finding.of_error("engine", error, "Upgrade it")
            continue
        progress(f"Checking the plugin's hooks in {name}")
        yield _hooks(engine, name, on_cpu=on_cpu)


def _release(engine: str) -> str | None:
    try:
        return version(engine)
    except PackageNotFoundError:
        return None


def _hooks(engine: str, name: str, *, on_cpu: bool) -> Finding:
    env = {**os.environ, "VLLM_NO_USAGE_STATS": "1", **({"DSPARK_CPU": "1"} if on_cpu else {})}
    env = {key: value for key, value in env.items() if key != f"{engine.upper()}_PLUGINS"}
    command, mend = [sys.executable, "-m", f"{engine}_ext._probe"], f"Install {name} again, in a fresh environment"
    try:
        probe = subprocess.run(command, env=env, capture_output=True, text=True, timeout=_PROBE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return Finding("fault", "engine", f"{name} had not loaded after {_PROBE_SECONDS} s", mend)
    if not (lines := [line for line in probe.stdout.splitlines() if line.startswith('{"hooks"')]):
        last_words = (probe.stderr.strip().splitlines() or [f"status {probe.returncode}"])[-1]
        return Finding("fault", "engine", f"{name} does not load: {last_words}", mend)
    found = json.loads(lines[-1])
    if mismatches := found["mismatches"]:
        cause = f"{len(mismatches)} of {found['hooks']} hooks do not fit {name}: {'; '.join(mismatches[:3])}"
        mend = f"Upgrade the plugin, or install a release that it works with: {ENGINES[engine]} {found['supported']}"
        return Finding("fault", "hooks", cause, mend)
    return Finding("note", "hooks", f"All {found['hooks']} hooks fit {name}", "Nothing to do")
