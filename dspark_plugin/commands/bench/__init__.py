"""`dspark bench`."""

from ._arms import added
from ._figures import Figures, Limits
from ._report import BenchReport
from ._run import Design, compare
