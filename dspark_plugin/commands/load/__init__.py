"""The load that `dspark bench` and `dspark profile` put on a server."""

from ._crowd import Answer, Turn
from ._priced import PricedServer, priced_server
from ._traffic import Cell, Traffic
from ._users import take_steps, take_turn, take_turns
