"""Telling models apart wherever they lie, from a few pieces of each file."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from dspark_plugin.drafter._config_checks import OWN_TARGET
from dspark_plugin.drafter._description import Description
from dspark_plugin.drafter._findings import Finding

_PIECES, _PIECE_BYTES = 8, 4096


def fingerprint(model: str, revision: str | None = None) -> str:
    """Of its config and its weights. Failing that, it is its name."""
    try:
        folder = _folder(model, revision)
        return _digest([(folder / "config.json").read_bytes(), *_pieces(folder)])
    except (OSError, ValueError):
        return f"{model}@{revision}" if revision else model


def weights_fingerprint(model: str, revision: str | None = None) -> str | None:
    """It outlasts an edit of the config. None if no weights in safetensors are on this machine."""
    try:
        pieces = list(_pieces(_folder(model, revision)))
    except (OSError, ValueError):
        return None
    return _digest(pieces) if pieces else None


def check_target(description: Description, target: str, revision: str | None = None) -> Iterator[Finding]:
    recorded = description.trained_for
    if recorded and recorded.weights and weights_fingerprint(target, revision) not in (None, recorded.weights):
        cause = (
            f"The drafter was made for {recorded.name}, and the target {target} has other weights. On a fine-tuned or "
            "quantised copy it may still do well, and on another model it will not"
        )
        yield Finding("warning", "target", cause, OWN_TARGET)


def _folder(model: str, revision: str | None) -> Path:
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(model, "config.json", None, revision)
    return Path(found).parent if isinstance(found, str) else folder


def _pieces(folder: Path) -> Iterator[bytes]:
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for piece in range(_PIECES + 1):
                file.seek(max(path.stat().st_size - _PIECE_BYTES, 0) * piece // _PIECES)
                yield file.read(_PIECE_BYTES)


def _digest(pieces: list[bytes]) -> str:
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:16]
