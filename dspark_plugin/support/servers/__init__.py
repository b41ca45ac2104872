"""Starting an engine's server, and asking one."""

from ._client import FIRST_SECONDS, Http, counters_of, samples_in
from ._process import EngineServer, engine_process, engine_server
