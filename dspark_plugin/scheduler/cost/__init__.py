"""The step-time model, its fit, and profile files."""

from ._fit import Samples, StepSample, Timing, fit_cost_model
from ._graphs import Graphs
from ._live import LiveCost, Load
from ._model import CostModel, Curve
from ._profile import Profile, additive_table, in_format, load_profile, save_profile, stated_costs
