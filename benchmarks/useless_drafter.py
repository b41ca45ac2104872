"""The bundled drafter with its tokens scrambled. Its head is as hopeful as ever."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dspark_plugin.drafter import DRAFTER
from dspark_plugin.drafter.model import W2


def write_useless_drafter(folder: Path) -> None:
    folder.mkdir(parents=True)
    shutil.copy(DRAFTER / "config.json", folder)
    tensors = load_file(DRAFTER / "model.safetensors")
    order = torch.randperm(len(tensors[W2]), generator=torch.Generator().manual_seed(0))
    save_file(tensors | {W2: 30 * tensors[W2][order]}, folder / "model.safetensors")
