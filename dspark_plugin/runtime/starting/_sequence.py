"""The order in which a server starts: check its steps, keep what passed, make the controller, and say what will run."""

import logging
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dspark_plugin.drafter import Description, check_target, length_limit
from dspark_plugin.runtime.device import LOOKUPS, RankFailure
from dspark_plugin.runtime.monitoring import Mode, Monitor, StartCheck, Startup
from dspark_plugin.runtime.planning import Planner
from dspark_plugin.runtime.serving import DrafterSwap, Key, Settings, Steering, Weights, start_controller
from dspark_plugin.runtime.starting._kinds import COPIES, PLAIN, TRIMMED, without
from dspark_plugin.scheduler import Abilities
from dspark_plugin.scheduler.cost import Graphs, StepSample
from dspark_plugin.support import first_sentence

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Ready:
    """An engine whose models are loaded and whose graphs are captured."""

    engine: str
    mode: Mode
    reason: str
    """For the mode. It follows the word "because"."""
    abilities: Abilities
    graphs: Callable[[], Graphs]
    """It is asked after the check at start, which may have dropped some."""
    target: tuple[str, str | None]
    """Its name and its revision."""
    drafter: Description | None
    confidences: str
    """Where they come from."""
    drafter_kv_tokens: int | None
    why_no_trees: str = "this engine verifies only chains"
    may_steer_to_cap: bool
    """The engine can take policy `cap-accept` while it runs."""
    weights: Callable[[Path], Weights]
    """Makes the drafter's weights ready to be swapped for others from that folder."""
    why_no_swaps: str | None
    shares_its_cache: bool
    """It publishes KV events, or passes blocks to other servers."""
    has_planner: bool = True
    """If not, this rank follows the plans of another."""


@dataclass(frozen=True, kw_only=True)
class Serving:
    mode: Mode
    reason: str
    abilities: Abilities
    planner: Planner | None = None
    steering: Steering | None = None
    swap: DrafterSwap | None = None
    startup: Startup | None = None


def start_serving(
    settings: Settings,
    ready: Ready,
    *,
    key: Callable[[], Key],
    check_steps: Callable[[Abilities], StartCheck],
    time_steps: Callable[[Abilities], Sequence[StepSample]] = lambda abilities: (),
    together: Callable[[Callable[[], Any]], Any] = lambda work: work(),
) -> Serving:
    """Every rank that has a scheduler must call this. `time_steps` is called only if no profile fits."""
    mode, reason, abilities = ready.mode, ready.reason, replace(ready.abilities, lookups=tuple(LOOKUPS))
    check, controller, watchers, scheduling = None, None, None, None
    if mode is not Mode.WHOLE:
        check = check_steps(abilities)
        abilities = without(abilities, check.turned_off)
        if TRIMMED in check.turned_off:
            mode, reason = Mode.WHOLE, "trimmed steps failed the check at start"
    if check is not None and mode is not Mode.WHOLE:
        _require_options_honoured(settings, check.turned_off)
        if not abilities.has_shortlist:
            settings.require_no_shortlist("it cannot have one with this drafter and these heads, or failed to make it")
        if not abilities.trees:
            settings.require_no_trees(ready.why_no_trees)

        def start() -> Any:
            return start_controller(settings, key(), abilities, ready.graphs(), lambda: time_steps(abilities))

        try:
            controller, watchers, scheduling = together(start if ready.has_planner else lambda: (None, None, None))
        except RankFailure as failure:
            logger.exception("dspark-plugin could not start its scheduler.")
            mode, reason = Mode.WHOLE, f"its scheduler did not start ({first_sentence(failure.__cause__ or failure)})"
    if mode is Mode.WHOLE:
        settings.require_whole_blocks_suffice(reason)
    swap, server = _swap(settings, ready), uuid.uuid4().hex[:12]
    if not ready.has_planner:
        return Serving(mode=mode, reason=reason, abilities=abilities, swap=swap)

    for finding in check_target(ready.drafter, *ready.target) if ready.drafter else ():
        logger.warning("DSpark (%s): %s", finding.check, finding)
    graphs = ready.graphs() if controller else None
    monitor = Monitor(controller, abilities.max_draft_length, graphs, length_limit(ready.drafter))
    planner, steering = Planner(abilities, controller, monitor, watchers), None
    if controller and settings.options.control:
        plain_failed = check is not None and PLAIN in check.turned_off
        steering = Steering(
            planner, can_cap=ready.may_steer_to_cap, plain_failed=plain_failed, swap=swap, server=server
        )
    if swap:
        planner.watchers["swap"], monitor.more_gauges = swap.observe, swap.gauges
        swap.controller = controller
    startup = Startup(
        server=server,
        engine=ready.engine,
        mode=mode,
        reason=reason,
        scheduling=scheduling,
        check=check,
        confidences=ready.confidences,
        drafter_kv_tokens=ready.drafter_kv_tokens,
    )
    return Serving(
        mode=mode, reason=reason, abilities=abilities, planner=planner, steering=steering, swap=swap, startup=startup
    )


def _swap(settings: Settings, ready: Ready) -> DrafterSwap | None:
    if (folder := settings.options.drafter_folder) is None:
        return None
    if obstacle := ready.why_no_swaps if ready.drafter else "it is no DSpark drafter that the plugin defines":
        settings.require_no_swaps(obstacle)
    return DrafterSwap(ready.weights(folder), may_salt=not ready.shares_its_cache)


def _require_options_honoured(settings: Settings, turned_off: Collection[str]) -> None:
    """An option that the user typed is honoured, or the launch stops."""
    if PLAIN in turned_off:
        settings.require_plain_steps_unused("plain steps failed the check at start")
    if COPIES in turned_off:
        settings.require_no_copies("copies failed the check at start")
