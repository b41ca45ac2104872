"""The engine core's process, which has vLLM's scheduler and the plugin's planner. `starting` sets it up."""

from ._masks import first_mask_rows
from ._step import WIDE_STEP_DIVISOR, SchedulerSide, cut_drafts
