"""`dspark bench`."""

from ._arms import CONTROL, Arm, added, fixed, lookups, plugin
from ._figures import Figures, Limits
from ._intervals import estimate
from ._report import BenchReport
from ._run import Design, Match, Results, compare, room_for
from ._servers import Servers
