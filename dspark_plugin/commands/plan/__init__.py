"""The simulation behind `dspark plan`."""

from ._frontier import check_picture, save_picture
from ._modelling import modelled_profile
from ._report import simulate
from ._simulation import WARM_UP_STEPS, Scene, SimulatedServer, auto, fixed, mean_step, oracle, plain
from ._workload import PAPER_BLOCK_SIZE, Workload, recorded, replayed, synthetic
