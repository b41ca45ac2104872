"""Choosing what to verify. docs/reference.md lists the names that are public."""

from dspark_plugin.scheduler._allocation import allocate, early_stop, survival, threshold
from dspark_plugin.scheduler._controller import Controller, Drafting
from dspark_plugin.scheduler._options import REFERENCE_POLICIES, Options
from dspark_plugin.scheduler._step import Outcome, Plan, StepShape, untimed_sample
from dspark_plugin.scheduler._watchdog import Cause, Watchdog
