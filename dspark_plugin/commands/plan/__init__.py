"""The simulation behind `dspark plan`."""

from ._frontier import check_picture, save_picture
from ._report import simulate
from ._simulation import WARM_UP_STEPS, Scene, SimulatedServer, auto, fixed, mean_step, oracle, plain
from ._workload import Workload, recorded, replayed, synthetic
