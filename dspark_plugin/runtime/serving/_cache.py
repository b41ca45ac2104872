"""Where a server keeps what it has learned, and what tells one set-up from another."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

_PIECES, _PIECE_BYTES = 8, 4096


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


def fingerprint(model: str, revision: str | None = None) -> str:
    """Tells weights apart wherever they lie, from a few pieces of each file. Failing that, it is their name."""
    from huggingface_hub import try_to_load_from_cache

    try:
        folder = Path(model)
        if not folder.is_dir() and isinstance(
            found := try_to_load_from_cache(model, "config.json", None, revision), str
        ):
            folder = Path(found).parent
        digest = hashlib.sha256((folder / "config.json").read_bytes())
        for path in sorted(folder.glob("*.safetensors")):
            with path.open("rb") as file:
                for piece in range(_PIECES + 1):
                    file.seek(max(path.stat().st_size - _PIECE_BYTES, 0) * piece // _PIECES)
                    digest.update(file.read(_PIECE_BYTES))
    except (OSError, ValueError):
        return f"{model}@{revision}" if revision else model
    return digest.hexdigest()[:16]
