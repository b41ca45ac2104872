"""The load that `dspark bench` and `dspark profile` put on a server."""

from dspark_plugin.commands.load._traffic import Cell, Traffic
from dspark_plugin.commands.load._users import Answer, Turn, take_steps, take_turn, take_turns
