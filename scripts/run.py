#!/usr/bin/env python3
"""Set up an environment under .venvs/ and run the demo, the tests or a benchmark in it.

    python3 scripts/run.py demo
    python3 scripts/run.py test [--older] [pytest arguments]
    python3 scripts/run.py bench [benchmark arguments]

It needs only Python 3.11 or later. Each engine release gets its own environment.
"""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENVS = ROOT / ".venvs"
NEWEST_VLLM, OLDER_VLLM = "0.35", "0.34"


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, cwd=ROOT, check=False).returncode:
        sys.exit(status)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def uv() -> Path:
    """uv installs an engine in two minutes, where pip takes ten."""
    home = VENVS / "uv"
    if not (home / "bin/uv").exists():
        run(sys.executable, "-m", "venv", "--clear", home)
        run(home / "bin/python", "-m", "pip", "install", "--quiet", "uv>=0.7")
    return home / "bin/uv"


def environment(vllm: str) -> Path:
    """The `bin` folder of an environment with this checkout, that vLLM release and the dev tools."""
    home = VENVS / f"vllm-{vllm}"
    stamp = home / "installed"
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        say(f"Installing vLLM {vllm} into {home.relative_to(ROOT)} (9 GB and a few minutes, the first time)")
        if not (home / "bin/python").exists():
            run(uv(), "venv", "--quiet", "--python", sys.executable, home)
        # Without bytecode, every start may compile torch and the engine again.
        install = ("pip", "install", "--quiet", "--compile-bytecode", "--python", home / "bin/python")
        run(uv(), *install, "--editable", ".[vllm]", f"vllm=={vllm}.*", "--group", "dev")
        stamp.write_text(wanted)
    return home / "bin"


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"This needs Python 3.11 or later; {sys.executable} is {sys.version.split()[0]}.")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("task", choices=["demo", "test", "bench"])
    parser.add_argument("--older", action="store_true", help=f"use vLLM {OLDER_VLLM} in place of {NEWEST_VLLM}")
    args, rest = parser.parse_known_args()
    tools = environment(OLDER_VLLM if args.older else NEWEST_VLLM)
    if args.task == "test" and not rest:
        run(tools / "ruff", "check")
        run(tools / "ruff", "format", "--check")
        run(tools / "mypy")
    command = {
        "demo": ["-m", "dspark_plugin", "demo"],
        "test": ["-m", "pytest"],
        "bench": ["benchmarks/vllm_cpu.py"],
    }[args.task]
    os.chdir(ROOT)
    os.execv(tools / "python", [str(tools / "python"), *command, *rest])


if __name__ == "__main__":
    main()
