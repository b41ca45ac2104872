import functools
import os
import subprocess
import sys

import pytest

from tests.support import CLEAN_ENV, linear_profile


@pytest.fixture(autouse=True)
def profile_cache(tmp_path_factory, monkeypatch):
    """Each test starts with nothing learned, and leaves the user's own profiles and training runs alone."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setitem(CLEAN_ENV, "XDG_CACHE_HOME", os.environ["XDG_CACHE_HOME"])
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    monkeypatch.setitem(CLEAN_ENV, "XDG_STATE_HOME", os.environ["XDG_STATE_HOME"])
    return folder / "dspark-plugin/profiles"


@pytest.fixture(scope="session")
def steep(tmp_path_factory):
    """Options under which `auto` always drafts, and trims at any concurrency, whatever this machine's speed."""
    path = tmp_path_factory.mktemp("profile") / "steep.json"
    profile = linear_profile(path, fixed=0.004, per_token=0.002, draft=1e-9)
    return {"profile": str(profile), "learn": False}


@functools.cache
def has_gpu():
    """Asked of another process: the CPU back end hides the GPUs from this one."""
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], env=CLEAN_ENV, capture_output=True).returncode == 0


@pytest.fixture
def needs_gpu():
    if not has_gpu():
        pytest.skip("no CUDA device")
