"""From an engine that has loaded its models to a planner: the check at start, the timing of steps, and their order."""

from ._check import MadeUpBatch, MadeUpRequest, Stage, check_steps, hide_in_trees
from ._comparison import Logits, Round
from ._kinds import COPIES, PLAIN, SEEDED, SHORT, TREES, TRIMMED, WIDE, StepKind
from ._sequence import Ready, Serving, start_serving
from ._timing import TimedBatch, TimingStage, time_steps
