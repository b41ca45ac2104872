"""Checks on a drafter's tensors."""

from collections.abc import Iterator
from typing import Any

import torch

from dspark_plugin.drafter import OWN_TARGET, Checkpoint, Description, Finding
from dspark_plugin.drafter.model import Drafter, as_if_unpacked, check_tensors, in_own_terms
from dspark_plugin.support import InputError

_ROWS_COMPARED = 4096
_UNRELATED, _SAME = 0.5, 0.999  # cosines


def check_weights(
    description: Description, drafter: Checkpoint, *, may_be_quantised: bool
) -> tuple[list[Finding], bool]:
    """The faults, and whether any layer is quantised. Such a layer must be there, and is not looked into."""
    again, unpacked = "Fetch the weights again, or take an earlier checkpoint", None
    try:
        given = in_own_terms(description, drafter.tensors().items())
        if description.has_mask_file:
            drafter.mask_vector(description)
        unpacked = as_if_unpacked(description, given, drafter.name) if may_be_quantised else None
        tensors = check_tensors(description, unpacked or given, drafter.name)
    except InputError as error:
        return [Finding.of_error("tensors", error, again)], bool(unpacked)
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        cause = f"{len(broken)} of the drafter's tensors hold NaN or infinity, the first being {broken[0]}"
        return [Finding("fault", "tensors", cause, again)], bool(unpacked)
    return [], bool(unpacked)


def check_embedding(drafter: Drafter, target: Any) -> Iterator[Finding]:
    """Trainers freeze a copy of the target's embedding in the drafter, which so tells what it was trained for."""
    ours, theirs = drafter.embed_tokens.weight, target.get_input_embeddings().weight
    if ours.shape != theirs.shape:
        return
    rows = slice(None, None, max(len(ours) // _ROWS_COMPARED, 1))
    cosine = float(torch.cosine_similarity(ours[rows].flatten().float(), theirs[rows].flatten().float(), dim=0))
    if cosine < _SAME:
        kind = "another model" if cosine < _UNRELATED else "another version of it, such as before fine-tuning"
        cause = f"The drafter's embedding is not the target's (cosine {cosine:.3f}), so it was trained for {kind}"
        yield Finding("warning", "target", cause, OWN_TARGET)
