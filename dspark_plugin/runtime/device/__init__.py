"""What passes between the controller and the device on each step."""

from ._backlog import ROWS as BACKLOG_ROWS
from ._backlog import STEPS as BACKLOG_STEPS
from ._backlog import Backlog
from ._buffers import CONFIDENCE_EPS, AllocationGuard, Calibrator, HostRing
from ._clock import UPKEEP, StepClock, hardware_name
from ._copier import NOTES, Blocks, Copier, Texts, read_notes
from ._ranks import RankFailure, together
