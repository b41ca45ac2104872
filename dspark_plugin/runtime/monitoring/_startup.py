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
class Startup:
    engine: str
    mode: Mode
    reason: str
    scheduling: Scheduling | None = None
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
        }
