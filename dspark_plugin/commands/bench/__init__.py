"""`dspark bench`."""

from ._arms import CONTROL, Arm, adaptive, added, chains, fixed, lookups, plugin, tuned
from ._figures import Figures, Limits
from ._intervals import estimate
from ._report import BenchReport
from ._run import Design, Match, Results, compare, rehearsed, room_for
from ._servers import Servers
