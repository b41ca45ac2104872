"""Running a simulation's test on several seeds. `SEEDS=20 pytest -k seed` tries more than the usual two."""

import os

import pytest

from dspark_plugin.commands.plan import SimulatedServer
from tests.mixes import MixedServer

_SEEDS = range(int(os.environ.get("SEEDS", "2")))


@pytest.fixture(params=_SEEDS, ids="seed {}".format)
def any_seed(request, monkeypatch):
    """Moves the seed of every simulated server, which sets its noise, its acceptances and its arrivals."""
    for server, step in ((SimulatedServer, 1000), (MixedServer, 100)):

        def seeded(self, *given, seed=0, start_server=server.__init__, step=step, **more):
            start_server(self, *given, seed=seed + step * request.param, **more)

        monkeypatch.setattr(server, "__init__", seeded)
