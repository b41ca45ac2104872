"""From a server's options to a running controller."""

import logging
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from dspark_plugin.runtime._environment import DRILL
from dspark_plugin.runtime.monitoring import Scheduling
from dspark_plugin.runtime.planning import Watchers
from dspark_plugin.runtime.serving._cache import Key
from dspark_plugin.runtime.serving._drill import DrilledController, drills_chosen_in
from dspark_plugin.runtime.serving._recording import open_trace
from dspark_plugin.runtime.serving._writers import ProfileWriter, TraceWriter
from dspark_plugin.scheduler import Abilities, Controller, Options
from dspark_plugin.scheduler.confidence import Calibration, Kind, load_calibration
from dspark_plugin.scheduler.cost import CostModel, Graphs, LiveCost, Profile, StepSample, fit_cost_model, load_profile
from dspark_plugin.support import InputError

logger = logging.getLogger(__name__)

STEPS_WORTH_SAVING = 64


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options with their files, read once where the launch was typed."""

    options: Options
    calibration: Calibration
    profile: Profile | None
    typed: frozenset[str]
    """The options that the user gave. Each is honoured, or the launch stops."""

    @classmethod
    def read(cls, options: Options, block_size: int, *, typed: Iterable[str] | None = None) -> Self:
        """`typed` is for an adapter that derives further options from the engine's own flags."""
        profile = None if options.profile is None else load_profile(options.profile)
        calibration = load_calibration(options.calibration, block_size)
        if options.trace is not None:
            open_trace(options.trace, block_size)
        for name, folder in (("trace_folder", options.trace_folder), ("drafter_folder", options.drafter_folder)):
            if folder is not None and not folder.expanduser().is_dir():
                raise InputError(f"{name!r} is {folder}, which is no folder. Make it first")
        given = {*(options.model_fields_set if typed is None else typed)}
        given -= set() if options.control else {"control"}
        typed = frozenset(name for name in given if getattr(options, name) is not None)
        return cls(options=options, calibration=calibration, profile=profile, typed=typed)

    def require_whole_blocks_suffice(self, reason: str) -> None:
        """For a launch that has no controller. `reason` says why, and follows the word "because"."""
        whole = self.options.policy == "fixed" and self.options.budget_fraction == 1
        met = {
            "learn",
            "draft_window",
            *(name for name in ("copy", "tree", "shortlist") if not getattr(self.options, name)),
            *(("policy", "budget_fraction") if whole else ()),
        }
        self._refuse(self.typed - met, f"verifies only whole blocks, because {reason}")

    def require_no_copies(self, reason: str) -> None:
        self._refuse(self.typed & {"copy"} if self.options.copy else (), f"copies nothing, because {reason}")

    def require_no_trees(self, reason: str) -> None:
        self._refuse(self.typed & {"tree"} if self.options.tree else (), f"has no trees, because {reason}")

    def require_no_swaps(self, reason: str) -> None:
        self._refuse(self.typed & {"drafter_folder"}, f"cannot swap its drafter, because {reason}")

    def require_no_shortlist(self, reason: str) -> None:
        self._refuse(
            self.typed & {"shortlist"} if self.options.shortlist else (), f"has no shortlist, because {reason}"
        )

    def require_drafting_suffices(self, reason: str = "its data-parallel ranks step together") -> None:
        """For a launch that can take no plain step."""
        unmet = {
            "max_p99_step_ms",
            *(("policy",) if self.options.policy == "plain" and not self.options.control else ()),
        }
        self._refuse(self.typed & unmet, f"drafts in every step, because {reason}")

    def require_plain_steps_unused(self, reason: str) -> None:
        """For a launch whose plain steps are at fault. Unlike one that must draft, it cannot stand in for them."""
        self.require_drafting_suffices(reason)
        if self.options.policy == "plain":
            raise InputError(f"'policy' cannot be honoured: {reason}. Choose another")

    @staticmethod
    def _refuse(names: Collection[str], limit: str) -> None:
        if names:
            listed = " and ".join(map(repr, sorted(names)))
            raise InputError(f"{listed} cannot be honoured: this launch {limit}. Change that, or leave {listed} out")


def start_controller(
    settings: Settings,
    key: Key,
    abilities: Abilities,
    graphs: Graphs,
    time_steps: Callable[[], Sequence[StepSample]] = tuple,
) -> tuple[Controller, Watchers, Scheduling]:
    """The controller, what writes its files, and its part of the start-up line. It times steps if no profile fits."""
    options = settings.options
    watchers: Watchers = {"trace": TraceWriter(options.trace, key.block_size)} if options.trace else {}
    calibrated = f", calibrated by {options.calibration}" if options.calibration else ""
    given: dict[str, Any] = {"options": options, "calibration": settings.calibration, "abilities": abilities}
    if drill_file := os.environ.get(DRILL):  # nothing is learned from such steps
        line = f"Steps as `dspark doctor` chooses them, {_timed(time_steps(), graphs)[1]}"
        drilled = DrilledController(drills_chosen_in(Path(drill_file)), **given)
        return drilled, {}, Scheduling(options.policy, line)
    policy = f"Policy {options.policy}" + f" at {options.budget_fraction:g}" * (options.policy == "fixed")
    if options.policy in ("fixed", "plain") and not options.control:
        line = policy + calibrated * (options.policy == "fixed")
        return Controller(cost=None, **given), watchers, Scheduling(options.policy, line)

    profile, path = (settings.profile, options.profile) if settings.profile else (_cached(key), key.path)
    if misfit := profile and _misfit(profile, key):
        logger.warning("%s %s. Its costs are used as you asked, but not its calibration.", path, misfit)
    cost, source = (profile.cost, f"costs from {path}") if profile else _timed(time_steps(), graphs)
    # Under cap-accept every step verifies whole blocks, so its times say nothing of trimming. And with no
    # trials to bring labels from past the cap, one bad spell would hold its calibration down for good.
    live = options.learn and options.may_choose
    learning = LiveCost(cost, block_size=key.block_size, graphs=graphs)
    controller = Controller(cost=learning if live else learning.model, **given)
    if profile and not misfit and options.calibration is None:
        _restore_calibration(controller, profile, key.block_size)
    line = f"{policy}, {source}{calibrated}"
    if live:
        watchers["profile"] = ProfileWriter(key.path, lambda: _learned(controller, key))
        line += f"; learning into {key.path}"
    line += f"; copies of up to {abilities.max_lookup_slots} tokens" * bool(options.copies and abilities.copy_size)
    line += "; trees where they pay" * (bool(abilities.trees) and options.tree and options.policy == "auto")
    line += "; a shortlist where it pays" * (abilities.has_shortlist and options.policy == "auto")
    line += "; `dspark set` may steer it" * options.control
    return controller, watchers, Scheduling(options.policy, line, key.path if live else None)


def _cached(key: Key) -> Profile | None:
    try:
        profile = load_profile(key.path) if os.path.exists(key.path) else None
    except InputError as error:
        logger.warning("Ignoring a profile: %s.", error)
        return None
    if profile and (misfit := _misfit(profile, key)):
        logger.warning("Ignoring a profile: %s %s.", key.path, misfit)
        return None
    return profile


def _misfit(profile: Profile, key: Key) -> str | None:
    if profile.modelled:
        return "is a model for `dspark plan`, and not a measurement"
    return f"was learned with {'; '.join(differences)}" if (differences := key.differences(profile.key)) else None


def _timed(samples: Sequence[StepSample], graphs: Graphs) -> tuple[CostModel | None, str]:
    if samples:
        try:
            return fit_cost_model(samples, graphs), f"costs timed in {len(samples)} shapes"
        except (ValueError, RuntimeError):
            logger.exception("Could not fit a cost model to the steps that were timed.")
    return None, "costs assumed for now"


def _restore_calibration(controller: Controller, profile: Profile, block_size: int) -> None:
    for label, calibration in profile.calibrations.items():
        if len(calibration.scale) == block_size:
            controller.sources.set_calibration(Kind[label.upper()], calibration)


def _learned(controller: Controller, key: Key) -> Profile | None:
    """It reads only what the controller replaces whole, so another thread may call it."""
    assert controller.live_cost is not None
    if (steps := controller.live_cost.steps) < STEPS_WORTH_SAVING:
        return None
    return Profile.of(
        controller.live_cost.model,
        origin=f"Measured: {steps} live steps of {key.engine} on {key.hardware}",
        key=key.as_text(),
        calibrations={kind.label: controller.sources.calibration_of(kind) for kind in Kind},
    )
