"""The simulation behind `dspark plan`. Private."""

from ._frontier import check_picture, frontier_text, save_picture
from ._report import simulate
from ._simulation import WARM_UP_STEPS, Scene, SimulatedServer, auto, fixed, mean_step, oracle, plain
from ._workload import Workload, replayed, synthetic
