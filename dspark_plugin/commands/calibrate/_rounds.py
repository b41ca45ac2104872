"""Where rounds come from: the reference decoder, our traces, or SGLang's recordings."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dspark_plugin.commands.calibrate._fit import METHODS
from dspark_plugin.scheduler.confidence import Calibration, Kind, Trace, load_recording, load_trace
from dspark_plugin.support import InputError

if TYPE_CHECKING:
    from dspark_plugin.decoding import Generation


def rounds_of(generation: "Generation", block_size: int) -> Trace:
    """Less the last, which the end of the answer may have cut short."""
    verified, accepted = generation.verified_drafts_per_round[:-1], generation.accepted_drafts_per_round[:-1]
    logits = np.nan_to_num(np.reshape(generation.confidence_logits_per_round[:-1], (-1, block_size)), nan=-99)
    return Trace(logits, np.array(verified, int), np.array(accepted, int), np.zeros(len(accepted), int))


def read_rounds(paths: Sequence[Path], kind: str | None) -> Trace:
    """A folder stands for the recordings in it. With no `kind`, only requests with a grammar are left out."""
    files = [file for path in paths for file in ((sorted(path.glob("*.pt")) or [path]) if path.is_dir() else [path])]
    parts = [_recording(file) if file.suffix.lower() == ".pt" else _trace(file, kind) for file in files]
    for file, part in zip(files, parts, strict=True):
        if (size := part.logits.shape[1]) != (first := parts[0].logits.shape[1]):
            raise InputError(f"{file} has blocks of {size}, and {files[0]} of {first}. Give one drafter's rounds")
    return Trace.join(parts)


def _trace(path: Path, kind: str | None) -> Trace:
    return _of_kind(load_trace(path), kind)


def calibrate_copies(paths: Sequence[Path], kind: str | None) -> Calibration | None:
    """From those that are traces with copies in them."""
    traces = (load_recording(path).copied for path in paths if path.suffix.lower() != ".pt" and not path.is_dir())
    if not (parts := [_of_kind(trace, kind) for trace in traces if trace]):
        return None
    rounds = Trace.join(parts)
    return METHODS["scale-bias"](rounds.select(rounds.verify_lens > 0))


def _of_kind(trace: Trace, kind: str | None) -> Trace:
    return trace.select(trace.kinds == Kind[kind.upper()] if kind else trace.kinds != Kind.CONSTRAINED)


def _recording(path: Path) -> Trace:
    """A shard from `SGLANG_DSPARK_STS_COLLECT_PATH`, in which every block was verified whole."""
    try:
        import torch
    except ImportError:
        raise InputError(f"reading {path} needs torch. Run this in SGLang's environment") from None
    try:
        shard = torch.load(path, weights_only=True, map_location="cpu")
        logits, survived = (shard[name].float().numpy() for name in ("logits", "prefix_mask"))
        if logits.ndim != 2 or logits.shape != survived.shape or not logits.size:
            raise ValueError("its tensors differ in shape")
    except Exception as error:  # torch raises many kinds for a damaged file
        raise InputError(
            f"{path} is not a recording of SGLang's, with 'logits' and 'prefix_mask' ({type(error).__name__}). "
            "Check the path, or leave the file out"
        ) from None
    rounds, block_size = logits.shape
    accepted = (survived > 0.5).cumprod(axis=1).sum(axis=1)
    return Trace(np.nan_to_num(logits, nan=-99), np.full(rounds, block_size), accepted, np.zeros(rounds, int))
