"""One rank's part in a swap of the drafter: checking new weights, and writing them over an engine's own."""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.drafter._checkpoint import Checkpoint
from dspark_plugin.drafter._description import Description
from dspark_plugin.drafter.model._loading import check_tensors, in_own_terms
from dspark_plugin.drafter.model._padding import W1, W2, kept_tokens
from dspark_plugin.support import InputError

_FIXED = ("embed_tokens", "lm_head", "d2t", "draft_id_to_target_id")
"""An engine may share the first two with the target, so a swap never writes them."""
_MAY_DIFFER = {"dialect", "trained_for", "trained_length", "num_target_layers"}
_ROWS_COMPARED = 1024


class SwappableWeights:
    def __init__(self, model: Any, launched: Checkpoint, folder: Path, follow_change: Callable[[], None]) -> None:
        """`model` is the engine's drafter. `follow_change` renews whatever is derived from its parameters, in place."""
        self._model, self._follow_in_engine = model, follow_change
        self._folder = folder.expanduser().resolve()
        launched = Checkpoint(launched.name) if launched.is_local else launched  # SGLang gives a folder a revision
        self._description = launched.description()
        self._fixed_parts = _fixed_parts(launched, self._description, launched.tensors())
        self._staged: dict[str, Tensor] = {}
        self._earlier: dict[str, Tensor] = {}

    def stage(self, name: object) -> None:
        """Read and check the drafter of that name in the folder."""
        self._staged, path = {}, self._allowed(name)
        description = (checkpoint := Checkpoint(path)).description()
        if differences := _differences(self._description, description):
            raise InputError(f"{path} is not of the running drafter's shape: {differences}. It needs a restart")
        given = checkpoint.tensors()
        tensors = check_tensors(description, in_own_terms(description, given.items()), path)
        dtype = next(each.dtype for each in self._own_parameters().values())
        if broken := [key for key, each in tensors.items() if key != "d2t" and not each.to(dtype).isfinite().all()]:
            raise InputError(f"{path} holds NaN or infinity, first in {broken[0]}. Fetch it again")
        parts = _fixed_parts(checkpoint, description, given)
        if changed := [part for part, digest in parts.items() if self._fixed_parts.get(part, digest) != digest]:
            raise InputError(f"{path} has another {changed[0]} than the running drafter. It needs a restart")
        # These are copies, so that the files may change or go before they are loaded.
        left_out = *_FIXED, "t2d", "verifier_"
        self._staged = {key: each.clone() for key, each in given.items() if not any(part in key for part in left_out)}

    def _allowed(self, name: object) -> str:
        """Links are followed first, so none leads out of the folder."""
        path = Path(os.path.realpath(self._folder / name)) if isinstance(name, str) and "\0" not in name else None
        if path is None or not (path.is_relative_to(self._folder) and os.path.isdir(path)):
            raise InputError(f"'drafter' is {name!r:.200}, which is no folder within the launch's 'drafter_folder'")
        if any(not Path(os.path.realpath(file)).is_relative_to(self._folder) for file in path.iterdir()):
            raise InputError(f"{name!r:.200} links to a file outside the launch's 'drafter_folder'. Copy the files")
        return str(path)

    @torch.inference_mode()
    def apply(self) -> None:
        staged, self._staged = self._staged, {}
        self._synchronise()
        before = {name: each.to("cpu", copy=True) for name, each in self._own_parameters().items()}
        try:
            self._model.load_weights(staged.items())
            self._follow_change()
        except Exception:
            self._restore(before)
            raise
        self._earlier = before
        self._synchronise()

    @torch.inference_mode()
    def go_back(self) -> None:
        self._synchronise()
        self._restore(self._earlier)
        self._earlier = {}
        self._synchronise()

    def _restore(self, saved: Mapping[str, Tensor]) -> None:
        parameters = self._own_parameters()
        for name, tensor in saved.items():
            parameters[name].copy_(tensor)
        self._follow_change()

    def _follow_change(self) -> None:
        self._follow_in_engine()
        for layer in self._model.modules():
            if refill := getattr(layer, "dspark_refill", None):  # the CPU back ends keep packed copies
                refill()

    def _own_parameters(self) -> dict[str, Tensor]:
        return {
            name: each.data for name, each in self._model.named_parameters() if not any(map(name.__contains__, _FIXED))
        }

    def _synchronise(self) -> None:
        """A step may still be running on another stream, and the next will start on it."""
        device = next(self._model.parameters()).device
        torch.get_device_module(device).synchronize(device)


def _differences(running: Description, new: Description) -> str:
    before, after = (
        each.model_dump(exclude={*_MAY_DIFFER, "backbone"}) | (each.backbone.model_dump() if each.backbone else {})
        for each in (running, new)
    )
    changed = (key for key, value in before.items() if after.get(key) != value)
    return "; ".join(f"{key} is {after.get(key)!r:.60}, not {before[key]!r:.60}" for key in changed)


def _fixed_parts(checkpoint: Checkpoint, description: Description, given: Mapping[str, Tensor]) -> dict[str, str]:
    """A digest of each part that a swap cannot change. A checkpoint may leave the first two to its target."""
    tensors = in_own_terms(description, given.items())
    tables = {"embedding": tensors.get("embed_tokens.weight"), "LM head": tensors.get("lm_head.weight")}
    parts = {
        name: table[:: len(table) // _ROWS_COMPARED + 1].bfloat16()
        for name, table in tables.items()
        if table is not None
    }
    kept = kept_tokens(tensors[W1], tensors[W2]) if description.head == "vanilla" else None
    parts["set of tokens"] = next(each for each in (kept, tensors.get("d2t"), torch.zeros(0)) if each is not None)
    if description.has_mask_file:
        parts["mask vector"] = checkpoint.mask_vector(description).bfloat16()
    return {name: hashlib.sha256(each.float().numpy().tobytes()).hexdigest() for name, each in parts.items()}
