"""Checking a checkpoint's tensors against its description, and building the drafter from them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from dspark_plugin.drafter._checkpoint import Checkpoint
from dspark_plugin.drafter._config_checks import OWN_TARGET
from dspark_plugin.drafter._description import Description, size_misfits
from dspark_plugin.drafter._tensor_keys import HEAD_TENSORS, own_name
from dspark_plugin.drafter._window import WindowOption, added_window, with_window
from dspark_plugin.drafter.model._model import Drafter
from dspark_plugin.support import InputError

_EMBEDDING, _LM_HEAD = "embed_tokens.weight", "lm_head.weight"
# What speculators keeps for training: the inverse of `d2t`, and copies of the target's last layers.
_TRAINING_ONLY = {"t2d", "verifier_lm_head.weight", "verifier_norm.weight"}
_DISPENSABLE = ("confidence_head.", "mask_embedding", "inv_freq")  # no draft token depends on them
_PLAIN_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def empty_drafter(description: Description, source: object) -> Drafter:
    """A drafter whose tensors have shapes and no memory."""
    if description.backbone is None:
        raise InputError(
            f"{source} holds DeepSeek-V4's MoE drafter, which runs only in the engines. Serve it with vLLM or SGLang"
        )
    try:
        with torch.device("meta"):
            return Drafter(description)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{source}: Transformers does not know its 'hidden_act' or 'rope_parameters' ({error!r})"
        ) from None


def in_own_terms(description: Description, weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """All or some of a checkpoint's tensors, with the names and the norms that our model and both engines take."""
    tensors = {own_name(name): tensor for name, tensor in weights}
    if description.backbone and description.backbone.zero_centred_norms:
        tensors |= {name: tensor.float() + 1 for name, tensor in tensors.items() if name.endswith("norm.weight")}
    return tensors


def check_tensors(description: Description, tensors: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """The tensors that the drafter uses. Anything missing, left over, misshapen or packed is an error."""
    wanted = empty_drafter(description, source).state_dict()
    given = {name: tensor for name, tensor in tensors.items() if name not in _TRAINING_ONLY}
    if "d2t" not in wanted and "d2t" in given and not given["d2t"].any():
        del given["d2t"]  # a full vocabulary, mapped to itself
    if packed := [f"{name} ({t.dtype})" for name, t in given.items() if name != "d2t" and t.dtype not in _PLAIN_FLOATS]:
        raise InputError(f"{source} holds packed or quantised weights: {_some(packed)}. Use the unquantised checkpoint")
    problems = {
        "missing": sorted(wanted.keys() - given.keys() - {_EMBEDDING, _LM_HEAD}),
        "not used by this config": sorted(given.keys() - wanted.keys()),
        "of the wrong shape": [
            f"{name} is {list(tensor.shape)}, not {list(wanted[name].shape)}"
            for name, tensor in given.items()
            if name in wanted and tensor.shape != wanted[name].shape
        ],
    }
    if found := [f"Tensors {kind}: {_some(names)}." for kind, names in problems.items() if names]:
        fix = _head_fix(description, given) or "Correct config.json, or fetch the weights again"
        raise InputError(f"{source} does not match its config. {' '.join(found)} {fix}")
    if (offsets := given.get("d2t")) is not None:
        ids = offsets + torch.arange(len(offsets), device=offsets.device)
        if (
            ids.is_floating_point()
            or ids.min() < 0
            or ids.max() >= description.vocab_size
            or len(ids.unique()) < len(ids)
        ):
            raise InputError(f"{source}: d2t must hold whole offsets that map each draft id to its own target id")
    return given


def as_if_unpacked(description: Description, tensors: Mapping[str, Tensor], source: object) -> dict[str, Tensor] | None:
    """Each quantised layer's tensors give way to a stand-in for its weight, so that the rest can be checked.

    None if no layer is quantised.
    """
    wanted = empty_drafter(description, source).state_dict()
    odd = (
        name for name, t in tensors.items() if name not in wanted or (name != "d2t" and t.dtype not in _PLAIN_FLOATS)
    )
    packed = {layer for name in odd if f"{(layer := name.rpartition('.')[0])}.weight" in wanted}
    rest = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] not in packed}
    stand_ins = {
        name: torch.zeros(()).expand(t.shape) for name, t in wanted.items() if name.rpartition(".")[0] in packed
    }
    return rest | stand_ins if packed else None


def _head_fix(description: Description, tensors: Mapping[str, Tensor]) -> str | None:
    if (table := tensors.get("markov_head.markov_w1.weight")) is None:
        return None
    head = next((head for head, name in HEAD_TENSORS.items() if name in tensors), "vanilla")
    if (head, table.shape[-1]) == (description.head, description.markov_rank):
        return None
    return f"By its tensors, set 'markov_head_type' to {head!r} and 'markov_rank' to {table.shape[-1]}"


def _check_served(
    description: Description, tensors: Mapping[str, Tensor], engine_names: Collection[str], source: object
) -> str | None:
    """For an engine's own model, whose parameters are `engine_names`. What it can serve despite is only returned."""
    given = dict(tensors)
    if description.draft_vocab_size == description.vocab_size:  # an engine may pad these, or use the target's
        given = {name: tensor for name, tensor in given.items() if name not in (_EMBEDDING, _LM_HEAD)}
    try:
        check_tensors(description, given, source)
    except InputError as error:
        bare = description.model_copy(update={"enable_confidence_head": False})
        needed = {name: tensor for name, tensor in given.items() if not any(part in name for part in _DISPENSABLE)}
        # Tensors that only the engine knows are of a drafter newer than our definition.
        unknown = needed.keys() - empty_drafter(bare, source).state_dict().keys() - _TRAINING_ONLY - {"d2t"}
        if description.head == "none" or not unknown & {name.removeprefix("model.") for name in engine_names}:
            check_tensors(bare, needed, source)
        return str(error)
    return None


def check_first_load(
    model: Any, tensors: Mapping[str, Tensor], *, source: object, engine: str, warn: Callable[..., None]
) -> None:
    """For an engine's own model, whose config holds our description. Later loads are updates, perhaps of a part."""
    if not hasattr(model, "dspark_checked"):
        model.dspark_checked = True
        description = Description.model_validate_json(model.config.dspark_plugin_description)
        if flaw := _check_served(description, tensors, model.state_dict(), source):
            warn("%s. %s loads it as it would without dspark-plugin.", flaw, engine)


def _some(names: list[str]) -> str:
    return "; ".join(names[:6]) + (f"; and {len(names) - 6} more" if len(names) > 6 else "")


def load_drafter(checkpoint: Checkpoint, target: Any, window: WindowOption = "auto") -> Drafter:
    """The drafter on the device and in the type of a Transformers `target`, which lends what it lacks."""
    description = checkpoint.description()
    description = with_window(description, added_window(description, window))
    drafter = empty_drafter(description, checkpoint.name)
    if misfits := size_misfits(description, target.config.get_text_config().to_dict()):
        raise InputError(f"{checkpoint.name} {next(iter(misfits.values()))}. {OWN_TARGET}")
    tensors = check_tensors(description, in_own_terms(description, checkpoint.tensors().items()), checkpoint.name)
    tensors = {name: t.to(target.device, torch.long if name == "d2t" else target.dtype) for name, t in tensors.items()}

    lent = {_EMBEDDING: target.get_input_embeddings().weight, _LM_HEAD: target.get_output_embeddings().weight}
    for name in lent.keys() - tensors.keys():
        if description.hidden_size != description.target_hidden_size:
            raise InputError(f"{checkpoint.name} has no {name}, and is not as wide as the target that would lend it")
        tensors[name] = lent[name].detach()
        if name == _LM_HEAD and (offsets := tensors.get("d2t")) is not None:
            tensors[name] = tensors[name][offsets + torch.arange(len(offsets), device=offsets.device)]
    drafter.load_state_dict(tensors, assign=True)
    if description.has_mask_file:
        drafter.mask_embedding = checkpoint.mask_vector(description).to(target.dtype)
    return drafter.to(target.device).requires_grad_(False).eval()
