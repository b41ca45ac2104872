"""One drafter, written as other trainers would write it. Each must draft just as the original does."""

import json

import torch
from safetensors.torch import load_file, save_file

from dspark_plugin.decoding import Decoder
from tests.support import PAIRS, with_config, write_json

SOURCE = PAIRS / "qwen3/drafter-gated"


def _scaled_values(config, tensors, folder):
    config["attention_value_scale"] = 2
    tensors |= {name: tensor / 2 for name, tensor in tensors.items() if "v_proj" in name}


def _half_turned(config, tensors, folder):
    """Each head gets a second half that holds nothing, and that RoPE must not mix in."""
    size = config["head_dim"]
    config |= {"head_dim": 2 * size, "rope_parameters": config["rope_parameters"] | {"rope_dim": size}}
    for name in [name for name in tensors if "self_attn" in name and "sink" not in name]:
        if "norm" in name:  # the zeros lower a head's root mean square, and the wider head lowers attention's scale
            tensors[name] = tensors[name].repeat(2) * (1 if "q_norm" in name else 2**-0.5)
        else:
            rows = tensors[name].T if "o_proj" in name else tensors[name]
            rows = torch.nn.functional.pad(rows.unflatten(0, (-1, size)), (0, 0, 0, size)).flatten(0, 1)
            tensors[name] = rows.T if "o_proj" in name else rows


def _zero_centred(config, tensors, folder):
    config["use_gemma_norm"] = True
    tensors |= {name: tensor - 1 for name, tensor in tensors.items() if name.endswith("norm.weight")}


def _mask_in_a_file(config, tensors, folder):
    torch.save(tensors["embed_tokens.weight"][config["mask_token_id"]].clone()[None], folder / "mask_embedding.pt")
    config["mask_token_id"] = 0


def with_sinks(config, tensors, folder, logit=-50.0):
    heads = config["num_attention_heads"]
    for layer in range(config["num_hidden_layers"]):
        tensors[f"layers.{layer}.self_attn.sinks"] = logit + torch.arange(heads).float()


def _other_names(config, tensors, folder):
    moved = {key: config.pop(key) for key in ("mask_token_id", "target_layer_ids", "markov_rank", "markov_head_type")}
    moved |= {
        "projector_type": "dspark",
        "shift_label": True,
        "use_confidence_head": config.pop("enable_confidence_head"),
    }
    config |= {"architectures": ["DFlashDraftModel"], "dflash_config": moved}
    for name in list(tensors):
        tensors[name.removeprefix("markov_head.").replace("confidence_head.", "confidence_")] = tensors.pop(name)


SAME = {
    "scaled values": _scaled_values,
    "partial RoPE": _half_turned,
    "zero-centred norms": _zero_centred,
    "the mask's file": _mask_in_a_file,
    "sinks that take nothing": with_sinks,
    "other names": _other_names,
}


def respelt(folder, *changes):
    config = json.loads((SOURCE / "config.json").read_text())
    tensors = {name: tensor.float() for name, tensor in load_file(SOURCE / "model.safetensors").items()}
    folder.mkdir()
    for change in changes:
        change(config, tensors, folder)
    write_json(folder / "config.json", config)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


def all_at_once(folder):
    """Its sinks take a real share of attention, so it drafts otherwise than the original."""
    changes = SAME | {"sinks that take nothing": lambda *given: with_sinks(*given, logit=3.0)}
    return respelt(folder, *changes.values())


def for_another_target(parent, rows):
    """`all_at_once`, made for "a/b", and the `rows` with the rounds that the reference decoder takes with it."""
    all_at_once(parent / "a")
    drafter = with_config(parent / "a", parent / "b", trained_for={"name": "a/b", "weights": "0"})
    found = Decoder(PAIRS / "qwen3/target", drafter, device="cpu").generate(
        [row["prompt_ids"] for row in rows], policy="fixed", max_new_tokens=96
    )
    rounds = ({"accepted_drafts_per_round": each.accepted_drafts_per_round} for each in found)
    return drafter, [row | own for row, own in zip(rows, rounds, strict=True)]
