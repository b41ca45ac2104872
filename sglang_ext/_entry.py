"""The `sglang.srt.plugins` entry point.

Every SGLang process loads it, whatever it serves. So it hooks only the server's arguments, and the other
hooks are checked and applied when those name DSpark. SGLang's own hook registry is not used: it applies
hooks one by one, and only logs one that fails.
"""

import functools
import logging
import re
import sys
from collections.abc import Callable
from typing import Any

from dspark_plugin.runtime import Hook, explain_mismatches, hook, hooks_in, install, plugin_enabled, refuse_dropped
from dspark_plugin.support import InputError
from sglang_ext._paths import ARGS, STEPWISE

RELIES_ON = (Hook(ARGS, "speculative_algorithm _resolution_finished __dict__"),)

logger = logging.getLogger(__name__)

DOORS = "sglang_ext._flags", "sglang_ext._entry"
PACKAGES = "sglang_ext.launch", "sglang_ext.models", "sglang_ext.worker", "sglang_ext.scheduler"
STEPWISE_PACKAGE = "sglang_ext.stepwise"
_ON_REQUEST = "DFLASH", *STEPWISE
"""These are scheduled only if the launch has one of the plugin's flags."""


@functools.cache
def register() -> None:
    if not (plugin_enabled() and (mismatches := install(hooks_in(*DOORS)))):
        return
    # With no way in to the arguments, the command line is all that can tell a DSpark launch.
    if re.search(r"--speculative-algo\w*[= ]dspark\b", " ".join(sys.argv), re.IGNORECASE):
        try:
            refuse_dropped("sglang")
        except InputError as error:
            raise SystemExit(str(error)) from None  # SGLang only logs an Exception
    logger.warning("%s DSpark runs as in stock SGLang.", explain_mismatches("sglang", mismatches))


@functools.cache
def _apply(*packages: str) -> str | None:
    return explain_mismatches("sglang", mismatches) if (mismatches := install(hooks_in(*packages))) else None


def activate(*, stepwise: bool = False) -> str | None:
    """Apply the hooks, once. If the engine does not match them, apply none and return why."""
    return _apply(*PACKAGES) or (_apply(STEPWISE_PACKAGE) if stepwise else None)


@hook(f"{ARGS}.resolve_once")
def resolve(original: Callable[[Any], None], args: Any) -> None:
    """The launcher resolves its arguments here, and every other process passes with the result."""
    typed = vars(args).get("_dspark_typed")
    if getattr(args, "_resolution_finished", False):
        if (launch := vars(args).get("_dspark_launch")) and "sglang.srt.managers.scheduler" in sys.modules:
            if mismatch := activate(stepwise=launch.is_stepwise):
                raise RuntimeError(f"{mismatch} Install the same SGLang on every node.")
            from sglang_ext.models import serve_drafter_of

            if launch.has_drafter and not launch.is_stepwise:
                serve_drafter_of(args)
        return original(args)
    algorithm = str(args.speculative_algorithm).upper()
    if not (algorithm in ("DSPARK", "COPY") or (typed and algorithm in _ON_REQUEST)) or not plugin_enabled():
        if typed:
            raise ValueError(
                f"The options of dspark-plugin need --speculative-algorithm DSPARK, COPY, {', '.join(_ON_REQUEST)}."
            )
        return original(args)
    refuse_dropped("sglang")
    if mismatch := activate(stepwise=algorithm in STEPWISE):
        if typed or algorithm == "COPY":
            raise ValueError(f"{mismatch} Install that release, or remove the plugin's flags.")
        logger.warning("%s DSpark runs as in stock SGLang.", mismatch)
        return original(args)

    from sglang_ext.launch import resolve_with_launch

    return resolve_with_launch(original, args, typed or {})
