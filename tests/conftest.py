import os

import pytest

from tests.support import CLEAN_ENV


@pytest.fixture(autouse=True)
def profile_cache(tmp_path_factory, monkeypatch):
    """Each test starts with nothing learned, and leaves the user's own profiles alone."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setitem(CLEAN_ENV, "XDG_CACHE_HOME", os.environ["XDG_CACHE_HOME"])
    return folder / "dspark-plugin/profiles"
