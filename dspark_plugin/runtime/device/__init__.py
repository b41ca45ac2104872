"""The plugin's work on the device in each step, written once for both engines. None of it waits for the device."""

from . import kernels
from ._backlog import ROWS as BACKLOG_ROWS
from ._backlog import STEPS as BACKLOG_STEPS
from ._backlog import Backlog
from ._beam import Beam, NextLogits, for_each_path, with_base_logits
from ._buffers import DeviceGuard, HostRing, copy_to_device
from ._clock import UPKEEP, StepClock, hardware_name
from ._history import History
from ._lockstep import Lockstep
from ._lookups import LOOKUPS, Lookup, Texts
from ._ranks import PlanRelay, RankFailure, together
from ._shortlist import MOST_RANKS as MOST_SHORTLIST_RANKS
from ._shortlist import FullHeads, ShortlistHeads
from ._step import DeviceStep, DrafterOutput
from ._trees import Layout, Paths, TreeStep
