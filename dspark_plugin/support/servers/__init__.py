"""Starting an engine's server, and asking one."""

from ._client import FIRST_SECONDS, Http, counters_of
from ._process import EngineServer, engine_server
