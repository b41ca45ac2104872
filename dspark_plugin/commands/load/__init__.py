"""The load that `dspark bench` and `dspark profile` put on a server."""

from ._traffic import Cell, Traffic
from ._users import Answer, Turn, take_steps, take_turn, take_turns
