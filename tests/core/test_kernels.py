"""The plugin's Triton kernels, with no GPU: each agrees with its twin in the interpreter, and compiles for an H100."""

import functools
import importlib.util
import inspect
import json
import subprocess
import sys
import tempfile

import pytest

from dspark_plugin.runtime.device.kernels import _on_host, _on_host_trees
from tests.core.kernel_cases import CASES, SEEDS
from tests.support import CLEAN_ENV, ROOT

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton comes with an engine")
NAMES = [case.__name__ for case in CASES]


@functools.cache
def checked(check):
    with tempfile.TemporaryDirectory() as cache:
        env = CLEAN_ENV | {"TRITON_INTERPRET": str(int(check == "compare")), "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-m", "tests.core.kernel_cases", check]
        return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)


def result(check, name):
    assert checked(check).returncode == 0, checked(check).stderr
    return json.loads(checked(check).stdout.splitlines()[-1])[name]


def test_every_kernel_has_cases():
    own = {
        name
        for twins in (_on_host, _on_host_trees)
        for name, each in inspect.getmembers(twins, inspect.isfunction)
        if inspect.getmodule(each) is twins
    }
    assert {name for name in own if not name.startswith("_")} == {*NAMES, "find_copy"}


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_gives_what_its_twin_does(name):
    found = result("compare", name)
    assert found["differing"] == []
    assert found["caught"] > SEEDS / 2, "the negative control: a kernel that does nothing fails"


@pytest.mark.parametrize("name", NAMES)
def test_a_kernel_compiles_for_sm_90(name):
    sizes = result("compile", name)
    assert len(sizes) == 3
    assert min(sizes) > 0
