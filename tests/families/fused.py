"""The tiny trained DeepSeek-V4 as DeepSeek releases one: in its own names, with the drafter in the same checkpoint."""

import itertools
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.families.data import FAMILIES, rows_of
from tests.support import write_json

BLOCK_SIZE, _RANK = 3, 128
_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}


def with_fused_drafter(folder):
    """No library defines that drafter, so it is not trained. Its layer is the target's first, and adds little. Its
    Markov head proposes the token that first followed each one in the answers, which is often right."""
    shutil.copytree(FAMILIES / "deepseek_v4/target", folder, dirs_exist_ok=True)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    for old, new in _NAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    width, following = config["hidden_size"], {}
    for row in rows_of("deepseek_v4"):
        following = dict(itertools.pairwise(row["output_ids"])) | following
    markov = torch.zeros(2, config["vocab_size"], _RANK)
    for place, pair in enumerate(following.items()):
        markov[(0, 1), pair, place] = 8
    own = {name.removeprefix("layers.0."): each for name, each in tensors.items() if name.startswith("layers.0.")}
    own |= {name: each for name, each in tensors.items() if name.startswith(("norm.", "hc_head"))}
    own |= {"main_proj.weight": torch.eye(width), "main_norm.weight": torch.ones(width)}
    own |= {"markov_head.markov_w1.weight": markov[0], "markov_head.markov_w2.weight": markov[1]}
    own |= {"confidence_head.proj.weight": torch.zeros(1, width + _RANK)}
    save_file(tensors | {f"mtp.0.{name}": each.clone() for name, each in own.items()}, folder / "model.safetensors")
    drafter = {"block_size": BLOCK_SIZE, "noise_token_id": 4, "target_layer_ids": [1], "markov_rank": _RANK}
    config |= {f"dspark_{key}": value for key, value in drafter.items()} | {"n_mtp_layers": 1}
    write_json(folder / "config.json", config)
    return str(folder)
