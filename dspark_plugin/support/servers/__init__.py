"""Starting an engine's server, and asking one."""

from dspark_plugin.support.servers._client import FIRST_SECONDS, Http
from dspark_plugin.support.servers._process import EngineServer, engine_server
