"""`dspark calibrate`."""

from ._calibrating import FEWEST_ROUNDS, calibrate
from ._fit import METHODS
from ._rounds import read_rounds, rounds_of
