"""What a server says once it has started: one line in its log, and the same in `dspark_info`."""

import enum
from dataclasses import dataclass
from pathlib import Path

from dspark_plugin import __version__


class Mode(enum.Enum):
    RAGGED = "ragged"
    UNIFORM = "one length"
    WHOLE = "whole blocks"


@dataclass(frozen=True)
class Scheduling:
    """Of a server that has a controller."""

    policy: str
    description: str
    profile: Path | None = None
    """Where it saves what it learns."""


@dataclass(frozen=True, kw_only=True)
class StartCheck:
    """What the check at start found, by kind of step."""

    passed: tuple[str, ...] = ()
    turned_off: tuple[str, ...] = ()
    seconds: float = 0.0
    not_run: str | None = None
    """Why no kind could be checked, if so."""

    @property
    def result(self) -> str:
        return "not run" if self.not_run else "failed" if self.turned_off else "passed"

    @property
    def sentence(self) -> str:
        if self.not_run:
            return f"The check at start could not run ({self.not_run}), so try `dspark doctor --serve`."
        found = {"passed": self.passed, "turned off": self.turned_off}
        said = " and ".join(f"{verb} these steps: {', '.join(kinds)}" for verb, kinds in found.items() if kinds)
        return f"In {self.seconds:.1f} s, the check at start {said}."


@dataclass(frozen=True, kw_only=True)
class Startup:
    server: str
    """Drawn at random at each start."""
    engine: str
    mode: Mode
    reason: str
    scheduling: Scheduling | None = None
    check: StartCheck | None = None
    """None if the launch never meant to take other steps than the stock engine's."""
    confidences: str
    """Where they come from."""
    drafter_kv_tokens: int | None = None
    """How many more tokens the KV cache would hold without the drafter's layers."""

    @property
    def line(self) -> str:
        mode = {
            Mode.RAGGED: "ragged verification",
            Mode.UNIFORM: "one verify length for the whole batch",
            Mode.WHOLE: f"whole blocks, as in stock {self.engine}",
        }[self.mode]
        line = f"dspark-plugin {__version__}: {mode}, because {self.reason}."
        if self.scheduling:
            line += f" {self.scheduling.description}; confidences from {self.confidences}."
        if self.check:
            line += f" {self.check.sentence}"
        if self.drafter_kv_tokens:
            line += f" The drafter's KV cache takes the room of {self.drafter_kv_tokens:,} tokens."
        return line

    @property
    def info(self) -> dict[str, str]:
        """The labels of `dspark_info`. Anyone may read them, so they hold no path."""
        policy, profile = (self.scheduling.policy, self.scheduling.profile) if self.scheduling else ("", None)
        return {
            "version": __version__,
            "mode": self.mode.value,
            "policy": policy,
            "profile": profile.name if profile else "",
            "check": self.check.result if self.check else "",
            "turned_off": ",".join(self.check.turned_off) if self.check else "",
            "server": self.server,
        }
