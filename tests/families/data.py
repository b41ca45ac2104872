"""Tiny targets of the families that people serve, with their drafters and Transformers' greedy answers."""

import json
import shutil

import torch

from tests.copying import repeating
from tests.support import PAIRS, ROOT, expected, in_dialect, with_tensors, write_json

FAMILIES = ROOT / "tests/data/families"
EAGLE3, DFLASH_FROM_MASKS = FAMILIES / "eagle3", FAMILIES / "dflash-from-masks"
"""Both are for the reference target."""
HYBRIDS = ["qwen3_next", "qwen3_5_text", "nemotron_h"]
NAMES = ["qwen3_moe", *HYBRIDS, "deepseek_v3"]
"""Those that both engines serve on a CPU."""
DFLASH_ROUNDS = {1: [7, 21], 2: [8, 25]}
"""By version, those of stock vLLM for the first and the last of `dense_rows`. A test there holds them."""
STOP = 3


def rows_of(family):
    """Eight prompts and answers. The last prompt is long, and its answer copies it."""
    return [json.loads(line) for line in (FAMILIES / family / "expected.jsonl").read_text().splitlines()]


def dense_rows():
    """For the reference target. The last four repeat themselves."""
    return expected()[:4] + repeating()


def dflash(folder, version=1, *, from_anchor=True):
    """The reference drafter with no sequential head. DFlash2 adds convolutions and a selector, here random.

    SGLang's stock DFLASH cannot draft from the anchor, so its drafter was fine-tuned to draft from masks.
    """
    if from_anchor:
        in_dialect("dflash", PAIRS / "qwen3/drafter-parallel", folder)
    else:
        shutil.copytree(DFLASH_FROM_MASKS, folder)
    if version == 1:
        return str(folder)
    config, random = json.loads((folder / "config.json").read_text()), torch.Generator().manual_seed(0)
    config["dflash_config"] |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 16, "selector_top_k": 4}
    write_json(folder / "config.json", config | {"architectures": ["DFlash2DraftModel"]})
    shapes = {"predecessor_codebook": (640, 16), "successor_codebook": (640, 16), "hidden_projection.weight": (16, 128)}
    shapes = {f"candidate_selector.{name}": shape for name, shape in shapes.items()}
    convolutions = [f"layers.{layer}.{part}_conv" for layer in range(2) for part in ("attention", "mlp")]
    shapes |= {f"{name}.kernel_projection.weight": (32, 128) for name in convolutions}
    tensors = {
        name: (0.3 if "selector" in name else 0.002) * torch.randn(shape, generator=random)
        for name, shape in shapes.items()
    }
    tensors |= {f"{name}.base_kernel": torch.tensor([1.0, 0.0])[:, None].repeat(2, 1, 128) for name in convolutions}
    return with_tensors(folder, **{name: tensor.bfloat16() for name, tensor in tensors.items()})
