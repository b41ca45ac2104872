"""Choosing what to draft and what to verify. docs/reference.md lists the names that are public."""

from . import _tuning as tuning
from ._abilities import Abilities, Drafting, DraftPass, TreeSize
from ._allocation import allocate, early_stop, survival, threshold, within
from ._controller import Controller
from ._drafter_record import DrafterRecord
from ._options import REFERENCE_POLICIES, STEERABLE, Options, Policy
from ._outcome import Outcome, Proposals
from ._step import Plan, StepShape, untimed_sample
from ._watchdog import Cause, Watchdog
from .sources import Sources
