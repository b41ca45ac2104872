"""The simulation behind `dspark plan`. Private."""

from dspark_plugin.commands.plan._frontier import check_picture, frontier_text, save_picture
from dspark_plugin.commands.plan._report import simulate
from dspark_plugin.commands.plan._simulation import (
    WARM_UP_STEPS,
    Scene,
    SimulatedServer,
    auto,
    fixed,
    mean_step,
    oracle,
    plain,
)
from dspark_plugin.commands.plan._workload import PAPER_BLOCK_SIZE, Workload, replayed, synthetic
