"""Changing the options of a running controller."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dspark_plugin.runtime.monitoring import option_gauges
from dspark_plugin.runtime.planning import Planner
from dspark_plugin.runtime.serving._recording import open_trace
from dspark_plugin.runtime.serving._swapping import DrafterSwap
from dspark_plugin.runtime.serving._writers import TraceWriter
from dspark_plugin.scheduler import STEERABLE, Options
from dspark_plugin.support import InputError

logger = logging.getLogger(__name__)

Reply = dict[str, Any]
"""An `error`, or the `options`, the `gauges` that show them and the `server`."""


class Steering:
    """It runs between two steps, where the controller lives."""

    def __init__(
        self,
        planner: Planner,
        *,
        can_cap: bool,
        plain_failed: bool = False,
        swap: DrafterSwap | None = None,
        server: str = "",
    ) -> None:
        """`server` tells this one from others that answer at the same address."""
        assert planner.controller is not None
        self._planner, self._controller = planner, planner.controller
        self._can_cap, self._plain_failed = can_cap, plain_failed
        self._block_size = planner.abilities.block_size
        self._launched, self._swap, self._server = self._controller.options, swap, server

    def __call__(self, changes: Mapping[str, Any], apply: bool) -> Reply:
        """Without `apply` it only checks, so that every rank can agree before any changes."""
        before = self._controller.options
        try:
            if "drafter" in changes:  # first, since the other ranks take part in it whatever else is asked
                self._change_drafter(changes["drafter"], apply)
            options = self._checked(before, changes := {name: changes[name] for name in changes if name != "drafter"})
        except InputError as error:
            return {"error": str(error)}
        if apply and changes:
            if not self._planner.steer(options):
                return {"error": "the controller failed to take the change. See the server's log"}
            if options.trace != before.trace:
                self._planner.watchers.pop("trace", None)  # its thread still writes what it holds
                if options.trace:
                    self._planner.watchers["trace"] = TraceWriter(options.trace, self._block_size)
            said = ", ".join(f"{name} is {options.model_dump(mode='json')[name]!r}" for name in changes)
            logger.warning("DSpark was steered: %s.", said)
        now = self._controller.options
        shown, gauges = now.model_dump(mode="json", include={*STEERABLE}), option_gauges(now)
        if self._swap:
            shown, gauges = shown | {"drafter": self._swap.name}, gauges | self._swap.gauges()
        return {"options": shown, "gauges": gauges, "server": self._server}

    def _change_drafter(self, name: object, apply: bool) -> None:
        if self._swap is None:
            raise InputError("'drafter' can be changed only if the launch has set 'drafter_folder'")
        self._swap.change(name, apply)
        if apply:
            logger.warning("DSpark was steered: its drafter is now %r, which is on trial.", name)

    def _checked(self, present: Options, changes: Mapping[str, Any]) -> Options:
        options = present.steered(changes)
        if not self._controller.abilities.has_drafter:
            options.require_no_drafter_needed()
        if options.policy == "cap-accept" and not self._can_cap:
            raise InputError("in this engine, policy 'cap-accept' needs a restart. Choose auto, fixed or plain")
        if options.policy == "plain" and self._plain_failed:
            raise InputError("plain steps failed the check at start. To decode plainly, restart with no speculation")
        if "copy" in changes and options.copy and not self._controller.abilities.copy_size:
            raise InputError("this launch cannot copy, so 'copy' cannot be true. Leave it out")
        if options.max_p99_step_ms and not self._controller.abilities.may_skip_drafter:
            raise InputError("this launch drafts in every step, so it cannot honour 'max_p99_step_ms'. Leave it out")
        if "trace" in changes and options.trace:
            open_trace(path := self._allowed(options.trace), self._block_size)
            options = options.model_copy(update={"trace": path})
        return options

    def _allowed(self, trace: Path) -> Path:
        """The launch's own file, or one in its folder. Links are followed first."""
        own, folder = (
            path and path.expanduser().resolve() for path in (self._launched.trace, self._launched.trace_folder)
        )
        if "\0" not in str(trace):
            if own and (trace == self._launched.trace or Path(os.path.realpath(trace)) == own):
                return own
            if folder and (path := Path(os.path.realpath(folder / trace))).parent == folder:
                return path
        raise InputError(
            "'trace' may name only the file that the server was launched with, or one directly in its 'trace_folder'"
        )
