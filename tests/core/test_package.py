import ast
import re
import runpy
import subprocess
import sys
import tomllib
import zipfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from dspark_plugin import __version__
from dspark_plugin.cli import main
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


def test_a_package_is_used_only_through_its_interface():
    """`lint-imports` checks the direction of imports. A private module serves its own package and those inside it."""
    reaching_in = []
    for folder in ("dspark_plugin", "vllm_ext", "sglang_ext", "benchmarks", "scripts", "examples"):
        for path in (ROOT / folder).rglob("*.py"):
            own = ".".join(path.relative_to(ROOT).parts[:-1]) + "."
            imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
            for name in (f"{node.module}.{alias.name}" for node in imports for alias in node.names):
                private = re.match(r"((?:dspark_plugin|\w+_ext)(?:\.[a-z]\w*)*\.)_[^_]", name)
                if private and not own.startswith(private[1]):
                    reaching_in.append((path, name))
    assert reaching_in == []


def test_what_a_server_loads_of_the_core_holds_nothing_for_commands():
    program = """
import sys
import dspark_plugin.drafter, dspark_plugin.runtime.monitoring, dspark_plugin.runtime.serving
unwanted = ("dspark_plugin.commands", "dspark_plugin.cli", "httpx", "jinja2", "matplotlib", "rich")
print([name for name in sys.modules if name.startswith(unwanted)])
"""
    assert python("-c", program).stdout == "[]\n"


def test_the_bundled_files_are_found_from_any_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for what, file in (("drafter", "config.json"), ("profiles", "qwen3-8b_roofline_b200.json")):
        assert main(["path", what]) == 0
        assert Path(capsys.readouterr().out.strip(), file).is_file()


def test_the_extras_and_the_tests_cover_the_releases_that_are_supported():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    script = runpy.run_path(str(ROOT / "scripts/run.py"))
    for engine, releases in SUPPORTED.items():
        (major, minor), (last_major, last_minor) = releases[0], releases[-1]
        assert extras[engine][0] == f"{engine}>={major}.{minor},<{last_major}.{last_minor + 1}"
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
    assert [
        name for name in (*Options.model_fields, "dspark_info", *COUNTERS, *GAUGES) if f"`{name}`" not in reference
    ] == []


def test_the_wheel_holds_the_drafter_and_the_profiles_within_25_mb(tmp_path):
    assert python("-m", "hatchling", "build", "--target", "wheel", "--directory", str(tmp_path)).returncode == 0
    [wheel] = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert wheel.stat().st_size <= 25_000_000
    assert {
        "dspark_plugin/drafter/smollm2/model.safetensors",
        "vllm_ext/cpu/_kernels/_noise.py",
        "sglang_ext/cpu/_kernels.py",
        "dspark_plugin/support/reports/_page.html.jinja",
    } <= set(names)
    assert any(name.startswith("sps_profiles/") and name.endswith(".json") for name in names)
