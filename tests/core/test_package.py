import re
import runpy
import subprocess
import sys
import tomllib
import zipfile
from contextlib import nullcontext

import pytest

from dspark_plugin import __version__
from dspark_plugin.runtime._releases import SUPPORTED, refuse_dropped
from dspark_plugin.runtime.monitoring._metrics import COUNTERS, GAUGES
from dspark_plugin.scheduler._options import Options
from tests.support import CLEAN_ENV, ROOT


def python(*arguments, **env):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=CLEAN_ENV | env, cwd=ROOT)


def test_help_and_the_scheduler_load_neither_torch_nor_an_engine():
    program = """
import contextlib, sys
import dspark_plugin.scheduler._controller, vllm_ext._entry, vllm_ext.cpu._entry, sglang_ext.cpu._entry
from dspark_plugin.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print([name for name in ("torch", "vllm", "sglang", "triton") if name in sys.modules])
"""
    printed = python("-c", program).stdout
    assert "demo" in printed
    assert printed.endswith("[]\n")


def test_the_core_imports_no_engine_and_no_adapter():
    pattern = re.compile(r"^\s*(from|import) (vllm|sglang)", re.MULTILINE)
    assert [path for path in (ROOT / "dspark_plugin").rglob("*.py") if pattern.search(path.read_text())] == []


@pytest.mark.parametrize(("adapter", "other"), [("vllm_ext", "sglang"), ("sglang_ext", "vllm")])
def test_an_adapter_holds_no_policy_and_knows_nothing_of_the_other(adapter, other):
    """It reaches the scheduler only through the controller's guard, and the records that pass it."""
    text = "".join(path.read_text() for path in (ROOT / adapter).rglob("*.py"))
    assert not re.search(rf"^\s*(from|import) {other}", text, re.MULTILINE)
    used = {
        name for names in re.findall(r"from dspark_plugin.scheduler\S* import (.*)", text) for name in names.split(", ")
    }
    assert used <= {"Drafting", "GuardedController", "Outcome", "Plan", "StepShape", "untimed_sample"}


def test_the_extras_and_the_tests_cover_the_releases_that_are_supported():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    script = runpy.run_path(str(ROOT / "scripts/run.py"))
    for engine, releases in SUPPORTED.items():
        (major, minor), (last_major, last_minor) = releases[0], releases[-1]
        assert extras[engine] == [f"{engine}>={major}.{minor},<{last_major}.{last_minor + 1}"]
        tested = {script[name][engine] for name in ("OLDER", "NEWEST") if engine in script[name]}
        assert tested == {f"{major}.{minor}" for major, minor in releases}


@pytest.mark.parametrize(
    ("engine", "installed", "dropped"),
    [
        ("vllm", "0.34.9+cu130", True),
        ("vllm", "0.35.0rc1", False),
        ("vllm", "0.37.0", False),
        ("vllm", "0.1.dev1+g0123abc", False),
        ("sglang", "0.5.23.post1", True),
        ("sglang", "1.0.1", False),
    ],
)
def test_only_a_release_that_is_too_old_is_refused(engine, installed, dropped, monkeypatch):
    monkeypatch.setattr("dspark_plugin.runtime._releases.version", lambda name: installed)
    with pytest.raises(ValueError, match=f'pip install "{engine}>=') if dropped else nullcontext():
        assert refuse_dropped(engine) is None


def test_version():
    assert python("-m", "dspark_plugin", "--version").stdout == f"dspark-plugin {__version__}\n"


@pytest.mark.parametrize("arguments", [[], ["dmeo"], ["demo", "--engine", "other"]])
def test_a_bad_command_line_exits_2(arguments):
    assert python("-m", "dspark_plugin", *arguments).returncode == 2


def test_the_demo_without_an_engine_says_what_to_install():
    program = (
        "import sys; sys.modules.update(vllm=None, sglang=None); "
        " from dspark_plugin.cli import main; sys.exit(main(['demo', '--json']))"
    )
    result = python("-c", program)
    assert (result.returncode, result.stdout) == (2, "")
    assert "[vllm]" in result.stderr


@pytest.mark.parametrize("value", [None, "0", ""])
@pytest.mark.parametrize("adapter", ["vllm_ext", "sglang_ext"])
def test_the_cpu_back_end_is_inert_unless_selected(adapter, value):
    program = f"""
import os
from {adapter}.cpu._entry import select_platform
before = dict(os.environ)
print(select_platform(), dict(os.environ) == before)
"""
    assert python("-c", program, **({} if value is None else {"DSPARK_CPU": value})).stdout == "None True\n"


def test_the_reference_lists_every_option_and_metric():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in (*Options.model_fields, *COUNTERS, *GAUGES) if f"`{name}`" not in reference] == []


def test_the_wheel_holds_the_drafter_and_the_profiles_within_25_mb(tmp_path):
    assert python("-m", "hatchling", "build", "--target", "wheel", "--directory", str(tmp_path)).returncode == 0
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert wheel.stat().st_size <= 25_000_000
    assert {
        "dspark_plugin/drafter/smollm2/model.safetensors",
        "vllm_ext/cpu/_kernels/_noise.py",
        "sglang_ext/cpu/_kernels.py",
    } <= set(names)
    assert any(name.startswith("sps_profiles/") and name.endswith(".json") for name in names)
