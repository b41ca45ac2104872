"""The step-time model, its fit, and profile files. Private."""

from dspark_plugin.scheduler.cost._fit import Samples, StepSample, fit_cost_model
from dspark_plugin.scheduler.cost._live import LiveCost
from dspark_plugin.scheduler.cost._model import ASSUMED_DRAFT_SHARE, CostModel, Curve, guessed_cost
from dspark_plugin.scheduler.cost._profile import (
    Profile,
    additive_table,
    load_profile,
    save_profile,
    stated_costs,
    token_table,
)
