"""Where a server keeps what it has learned, and what tells one set-up from another."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Key:
    """All that a step's cost and a drafter's calibration depend on."""

    hardware: str
    engine: str
    target: str
    drafter: str
    block_size: int
    dtype: str
    parallelism: str
    back_end: str

    def as_text(self) -> dict[str, str]:
        return {name: str(value) for name, value in dataclasses.asdict(self).items()}

    def differences(self, other: dict[str, str]) -> list[str]:
        mine = self.as_text()
        return [f"{name} {value!r}, not {mine.get(name)!r}" for name, value in other.items() if mine.get(name) != value]

    @property
    def path(self) -> Path:
        return profiles_folder() / f"{hashlib.sha256(json.dumps(self.as_text()).encode()).hexdigest()[:20]}.json"


def profiles_folder(cache_home: Path | None = None) -> Path:
    return (
        Path(cache_home or os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "dspark-plugin" / "profiles"
    )
