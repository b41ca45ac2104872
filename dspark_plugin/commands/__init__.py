"""The logic of each `dspark` command, and the engine's command line that they share."""

from ._launch import EngineCommand, server_info
