"""Changing the options of a running controller."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dspark_plugin.runtime.monitoring import GuardedController, option_gauges
from dspark_plugin.runtime.serving._recording import open_trace
from dspark_plugin.runtime.serving._writers import TraceWriter
from dspark_plugin.scheduler import STEERABLE, Options
from dspark_plugin.support import InputError

logger = logging.getLogger(__name__)

Reply = dict[str, Any]
"""An `error`, or the `options` and the `gauges` that show them."""
_OPT_OUT_KEY = "dspark"


def declines_drafts(extra_arguments: Mapping[str, Any] | None) -> bool:
    """An engine's schema may have turned false into a number or a word."""
    return extra_arguments is not None and str(extra_arguments.get(_OPT_OUT_KEY)).lower() in ("false", "0", "0.0")


class Steering:
    """It runs between two steps, where the controller lives."""

    def __init__(
        self, guard: GuardedController, block_size: int, *, lockstep: bool, can_cap: bool, plain_failed: bool = False
    ) -> None:
        self._plain_failed = plain_failed
        self._guard, self._block_size, self._lockstep, self._can_cap = guard, block_size, lockstep, can_cap
        self._launched = guard.options

    def __call__(self, changes: Mapping[str, Any], apply: bool) -> Reply:
        """Without `apply` it only checks, so that every rank can agree before any changes."""
        before = self._guard.options
        try:
            options = self._checked(before, changes)
        except InputError as error:
            return {"error": str(error)}
        if apply and changes:
            if not self._guard.steer(options):
                return {"error": "the controller failed to take the change. See the server's log"}
            if options.trace != before.trace:
                self._guard.watchers.pop("trace", None)  # its thread still writes what it holds
                if options.trace:
                    self._guard.watchers["trace"] = TraceWriter(options.trace, self._block_size)
            said = ", ".join(f"{name} is {options.model_dump(mode='json')[name]!r}" for name in changes)
            logger.warning("DSpark was steered: %s.", said)
        now = self._guard.options
        return {"options": now.model_dump(mode="json", include={*STEERABLE}), "gauges": option_gauges(now)}

    def _checked(self, present: Options, changes: Mapping[str, Any]) -> Options:
        options = present.steered(changes)
        if options.policy == "cap-accept" and not self._can_cap:
            raise InputError("in this engine, policy 'cap-accept' needs a restart. Choose auto, fixed or plain")
        if options.policy == "plain" and self._plain_failed:
            raise InputError("plain steps failed the check at start. To decode plainly, restart with no speculation")
        if "copy" in changes and options.copy and self._guard.controller.sources.copies is None:
            raise InputError("this launch cannot copy, so 'copy' cannot be true. Leave it out")
        if options.max_p99_step_ms and self._lockstep:
            raise InputError("data-parallel ranks that step together cannot honour 'max_p99_step_ms'. Leave it out")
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
