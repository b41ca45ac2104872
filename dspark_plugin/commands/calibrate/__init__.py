"""`dspark calibrate`."""

from dspark_plugin.commands.calibrate._calibrating import FEWEST_ROUNDS, calibrate
from dspark_plugin.commands.calibrate._fit import METHODS
from dspark_plugin.commands.calibrate._rounds import read_rounds, rounds_of
