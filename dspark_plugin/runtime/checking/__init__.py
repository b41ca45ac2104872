"""The check at start: each kind of step that the stock engine would not take, against one that it would."""

from ._check import MadeUpBatch, MadeUpRequest, Stage, check_steps, require_options_honoured
from ._comparison import Logits, Round
from ._kinds import COPIES, PLAIN, SEEDED, TRIMMED, WIDE, Abilities, StepKind
