"""`dspark calibrate`."""

from ._calibrating import FEWEST_ROUNDS, calibrate
from ._fit import METHODS
from ._rounds import calibrate_copies, read_rounds, rounds_of
