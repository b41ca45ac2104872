"""Write the bundled drafter with its tokens scrambled, for `dspark bench`. Its head is as hopeful as ever."""

import argparse
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dspark_plugin.drafter import DRAFTER
from dspark_plugin.drafter.model import W2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    shutil.copy(DRAFTER / "config.json", folder)
    tensors = load_file(DRAFTER / "model.safetensors")
    order = torch.randperm(len(tensors[W2]), generator=torch.Generator().manual_seed(0))
    save_file(tensors | {W2: 30 * tensors[W2][order]}, folder / "model.safetensors")


if __name__ == "__main__":
    main()
