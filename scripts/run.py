#!/usr/bin/env python3
"""Set up an environment under .venvs/ and run the demo or the tests in it.

    python3 scripts/run.py demo [--engine sglang]
    python3 scripts/run.py test [--quick | --older] [--engine E] [pytest arguments]

It needs only Python 3.11 or later. Each engine release gets its own environment.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENVS = ROOT / ".venvs"
NEWEST = {"vllm": "0.36", "sglang": "1.0"}
OLDER = {"vllm": "0.35"}
_OLDER_TESTS = "tests/vllm_engine", "-m", "every_release"
_NO_TESTS_SELECTED = 5
_PRINT_PINS = """
from importlib.metadata import requires
print(*(pin for pin in requires("sglang") if "[" not in pin and "extra ==" not in pin), sep="\\n")
"""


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


def environment(engine: str, release: str = "") -> Path:
    """The `bin` folder of an environment with this checkout, the dev tools, and that engine release or only torch."""
    home = VENVS / f"{engine}-{release}".rstrip("-")
    python, stamp = home / "bin/python", home / "installed"
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return home / "bin"
    say(f"Installing {home.name} into {home.relative_to(ROOT)} (6 to 9 GB and a few minutes, the first time)")
    if not python.exists():
        run(uv(), "venv", "--quiet", "--python", sys.executable, home)
    install: tuple[str | Path, ...] = (uv(), "pip", "install", "--quiet", "--python", python)
    if engine == "torch":
        run(*install, "--editable", ".[train]", "--group", "dev")
    elif engine == "vllm":
        run(*install, "--editable", ".[vllm]", f"vllm=={release}.*", "--group", "dev")
    elif Path("/dev/nvidiactl").exists():
        run(*install, "--editable", ".[sglang]", f"sglang=={release}.*", "--group", "dev")
    else:  # some of SGLang's GPU kernels are not on every index, and a CPU needs none of them
        run(*install, "--no-deps", f"sglang=={release}.*")
        (pins := home / "pins.txt").write_bytes(subprocess.check_output([python, "-c", _PRINT_PINS]))
        run(*install, "--editable", ".", "--group", "dev", "--group", "sglang-cpu", "--constraints", pins)
    stamp.write_text(wanted)
    return home / "bin"


def install_prometheus() -> None:
    """The tests of the dashboard and the alert rules run one, and skip without it."""
    home = VENVS / "prometheus"
    if shutil.which("micromamba") and not (shutil.which("prometheus") or (home / "bin/prometheus").exists()):
        say(f"Installing Prometheus into {home.relative_to(ROOT)}")
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(home)]
        subprocess.run([*create, "--override-channels", "--channel", "conda-forge", "prometheus"], check=False)


def test_all(arguments: list[str]) -> None:
    """Two suites at a time, the longest first."""
    env = {"OMP_NUM_THREADS": "1", **os.environ}
    vllm, sglang = (environment(engine, release) for engine, release in NEWEST.items())
    folders = {"vllm_engine": vllm, "sglang_engine": sglang, "vllm_models": vllm, "sglang_models": sglang}
    folders |= {"core": vllm, "reference": sglang}
    suites: list[tuple[Path, tuple[str, ...]]] = [(home, (f"tests/{name}",)) for name, home in folders.items()]
    if not arguments:
        for linter in (("ruff", "check"), ("ruff", "format", "--check"), ("lint-imports", "--no-cache"), ("mypy",)):
            run(vllm / linter[0], *linter[1:])
        suites.append((environment("vllm", OLDER["vllm"]), _OLDER_TESTS))

    def test(suite: tuple[Path, tuple[str, ...]]) -> int:
        say(f"Testing {suite[1][0]} in {suite[0].parent.name}")
        command = [str(suite[0] / "python"), "-m", "pytest", *suite[1], *arguments]
        done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout, end="", flush=True)
        return abs(done.returncode)

    with ThreadPoolExecutor(2) as pool:
        sys.exit(max({*pool.map(test, suites)} - {_NO_TESTS_SELECTED}, default=_NO_TESTS_SELECTED))


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"This needs Python 3.11 or later; {sys.executable} is {sys.version.split()[0]}.")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("task", choices=["demo", "test"])
    parser.add_argument("--engine", choices=list(NEWEST), help="by default vllm, and both for the tests")
    parser.add_argument("--older", action="store_true", help=f"use vLLM {OLDER['vllm']}; test only hooks and exactness")
    parser.add_argument("--quick", action="store_true", help="test only the core, with no engine")
    args, rest = parser.parse_known_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would compile torch and the engine again
    if args.quick:
        if args.task != "test" or args.older or args.engine:
            parser.error("--quick goes with test alone, and uses no engine")
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        run(environment("torch") / "python", "-m", "pytest", "tests/core", "--numprocesses=2", *rest)
        return
    releases = OLDER if args.older else NEWEST
    named_tests = [argument for argument in rest if args.task == "test" and argument.startswith("tests")]
    if args.task == "test" and args.older and not named_tests:
        rest = [*_OLDER_TESTS, *rest]
    elif args.task == "test":
        install_prometheus()
    if args.task == "test" and not (args.engine or named_tests or args.older):
        test_all(rest)
    engine = args.engine or ("sglang" if any("sglang" in name for name in named_tests) else "vllm")
    if engine not in releases:
        parser.error(f"only one release of {engine} is supported, so leave out --older")
    python = str(environment(engine, releases[engine]) / "python")
    command = ["-m", "dspark_plugin", "demo", "--engine", engine] if args.task == "demo" else ["-m", "pytest"]
    os.chdir(ROOT)
    os.execv(python, [python, *command, *rest])


if __name__ == "__main__":
    main()
