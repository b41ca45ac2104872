"""The planner: all that an engine's adapter, or the reference decoder, asks of the scheduler in a step."""

from ._batch import Batch, Request, SharedStep, StepLimits, declines_drafts, dormant_salt
from ._notes import NoteColumns, Notes
from ._planner import Planner, Watchers
from ._shortlist import own_tokens, shortlist_sizes
from ._step_plan import DRAFTED, FIRST_SHIFT, KIND, StepPlan
from ._verified import Verified
